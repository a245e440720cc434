//! Warns of a site's own copy of a Salt module whose work saltern does itself, since saltern does
//! not load that copy.

use std::path::PathBuf;

use crate::{Config, Files, Problem, resolve};

const DEFAULT_DIR: &str = "/var/cache/salt/master/extmods";

/// The path of each such module in `extension_modules`, and the work that saltern does without it.
const NATIVE: [(&str, &str); 11] = [
    ("cache/localfs.py", "stores grains, pillar and the mine"),
    ("cache/localfs_key.py", "reads and stores keys"),
    ("fileserver/gitfs.py", "serves files from git"),
    ("fileserver/roots.py", "serves `file_roots`"),
    ("modules/grains.py", "renders everyday pillar"),
    ("modules/pillar.py", "renders everyday pillar"),
    ("pillar/git_pillar.py", "serves pillar from git"),
    ("renderers/jinja.py", "renders everyday pillar and reactions"),
    ("renderers/json.py", "renders everyday pillar and reactions"),
    ("renderers/yaml.py", "renders everyday pillar and reactions"),
    ("returners/local_cache.py", "stores jobs and returns"),
];

pub(crate) fn warnings(files: &Files, config: &Config) -> Vec<Problem> {
    let written = files.settings.text("extension_modules").unwrap_or(DEFAULT_DIR);
    let dir = PathBuf::from(resolve::under_root(&config.root_dir, written));
    let warning = |(module, duty): (&str, &str)| {
        let path = dir.join(module);
        let message = format!(
            "saltern {duty} by itself, as Salt's own module would, and does not use this \
             replacement there"
        );
        path.exists().then(|| Problem::at(&path, None, message))
    };
    NATIVE.into_iter().filter_map(warning).collect()
}
