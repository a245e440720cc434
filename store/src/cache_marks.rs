//! Tells the keeper of an external `cache` what has changed in the minions' data.
//!
//! saltern always keeps that data in `cachedir`, as `localfs` does. The keeper, which is
//! `python/saltern_host/caches.py`, makes the directories here. Until it has, nothing is marked.

use std::fs::File;
use std::path::Path;

use crate::disk::{At, Result};

const DIR: &str = "saltern/cache/v1";

/// Has the file at `path` stored in the external cache, or removed from that if it is gone.
pub fn mark(cachedir: &Path, path: &Path) -> Result<()> {
    let relative = path.strip_prefix(cachedir).ok().and_then(Path::to_str).unwrap_or_default();
    let steps: Vec<_> = relative.strip_suffix(".p").unwrap_or_default().split('/').collect();
    match steps[..] {
        ["minions", id, kind] | [kind @ ("grains" | "pillar" | "mine"), id] => {
            touch(&cachedir.join(DIR).join("changed").join(kind).join(id))
        }
        _ => Ok(()),
    }
}

/// Has the keeper look for what a runner has changed in the external cache.
pub fn ask_for_check(cachedir: &Path) -> Result<()> {
    touch(&cachedir.join(DIR).join("check"))
}

fn touch(path: &Path) -> Result<()> {
    File::create(path).if_present(path).map(drop)
}
