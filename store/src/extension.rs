//! The minion extension, put on disk so that the file server can serve it like any other file.

use std::path::{Path, PathBuf};

use crate::disk::{self, Draft, Result, SHARED_FILE};

const RELOAD_HOOK: &str = include_str!("../../python/minion/reload_hook.py");
const FILES: [(&str, &str); 11] = [
    ("_grains/saltern_reload.py", RELOAD_HOOK),
    ("_log_handlers/saltern_reload.py", RELOAD_HOOK),
    ("_modules/saltern.py", include_str!("../../python/minion/functions.py")),
    ("_modules/saltern_command.py", include_str!("../../python/minion/commands.py")),
    ("_modules/saltern_copy.py", include_str!("../../python/minion/copies.py")),
    ("_modules/saltern_diff.py", include_str!("../../python/minion/diffs.py")),
    ("_modules/saltern_job.py", include_str!("../../python/minion/jobs.py")),
    ("_modules/saltern_service.py", include_str!("../../python/minion/services.py")),
    ("_modules/saltern_unit.py", include_str!("../../python/minion/units.py")),
    ("_modules/saltern_wanted.py", include_str!("../../python/minion/wanted.py")),
    ("_states/saltern.py", include_str!("../../python/minion/states.py")),
];

/// Returns each file's path, with a directory that holds that file alone. So a site can replace
/// any one of the files.
pub fn roots(cachedir: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    FILES.iter().map(move |(path, _)| {
        (*path, cachedir.join("saltern/extension").join(path.replace('/', "-")))
    })
}

/// Writes the files that are missing or differ from those in this binary.
pub fn install(cachedir: &Path) -> Result<()> {
    for ((path, root), (_, source)) in roots(cachedir).zip(FILES) {
        let file = root.join(path);
        if disk::read_text(&file)?.as_deref() != Some(source) {
            Draft::new(&file, source.as_bytes(), SHARED_FILE)?.replace()?;
        }
    }
    Ok(())
}
