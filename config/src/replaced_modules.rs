//! Finds a site's own copy of a Salt module whose work saltern does itself.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use saltern_common::{Map, Value};

use crate::{Config, Files, Problem, paths};

const DEFAULT_DIR: &str = "/var/cache/salt/master/extmods";

/// The path of each such module in `extension_modules`, and the work that saltern does without it.
const NATIVE: [(&str, &str); 9] = [
    ("cache/localfs.py", "stores grains, pillar and the mine"),
    ("cache/localfs_key.py", "reads and stores keys"),
    ("fileserver/gitfs.py", "serves files from git"),
    ("fileserver/roots.py", "serves `file_roots`"),
    ("pillar/git_pillar.py", "serves pillar from git"),
    ("renderers/jinja.py", "renders everyday reactions"),
    ("renderers/json.py", "renders everyday reactions"),
    ("renderers/yaml.py", "renders everyday reactions"),
    ("returners/local_cache.py", "stores jobs and returns"),
];
/// Pillar uses the site's copies of these too, but only through Python.
const NATIVE_WITHOUT_PYTHON: [&str; 10] = [
    "modules/file.py",
    "modules/grains.py",
    "modules/logmod.py",
    "modules/match.py",
    "modules/pillar.py",
    "modules/slsutil.py",
    "renderers/gpg.py",
    "renderers/jinja.py",
    "renderers/json.py",
    "renderers/yaml.py",
];

/// Returns the names of the site's own modules of one kind, which Salt loads in place of its own.
/// `kind` is a directory of Salt's loader, such as `modules`.
pub fn own_modules(config: &Config, settings: &Map, kind: &str) -> HashSet<String> {
    let dirs_in = |setting| {
        let dirs = settings.field(setting).as_list().unwrap_or_default();
        dirs.iter().filter_map(Value::as_str).map(PathBuf::from)
    };
    let of_kind = match kind {
        "modules" => "module_dirs",
        "renderers" => "render_dirs",
        "matchers" => "matchers_dirs",
        _ => "pillar_dirs",
    };
    let mut dirs = vec![extension_modules(config, settings).join(kind)];
    dirs.extend(dirs_in(of_kind));
    for dir in dirs_in("module_dirs") {
        dirs.extend([dir.join(kind), dir.join(format!("_{kind}"))]);
    }
    let files = dirs.iter().flat_map(fs::read_dir).flatten().flatten();
    files.filter_map(|file| Some(file.path().file_stem()?.to_str()?.into())).collect()
}

fn extension_modules(config: &Config, settings: &Map) -> PathBuf {
    let written = settings.text("extension_modules").unwrap_or(DEFAULT_DIR);
    paths::under_root(&config.root_dir, written).into()
}

/// Warns of the copies that saltern does not load.
pub(crate) fn warnings(files: &Files, config: &Config) -> Vec<Problem> {
    let dir = extension_modules(config, &files.settings);
    let warning = |(module, duty): (&str, &str)| {
        let path = dir.join(module);
        let message = format!(
            "saltern {duty} by itself, as Salt's own module would, and does not use this \
             replacement there"
        );
        path.exists().then(|| Problem::at(&path, None, message))
    };
    let in_pillar = NATIVE_WITHOUT_PYTHON.map(|module| (module, "renders everyday pillar"));
    let in_pillar = in_pillar.into_iter().filter(|_| config.saltern.python.is_none());
    NATIVE.into_iter().chain(in_pillar).filter_map(warning).collect()
}
