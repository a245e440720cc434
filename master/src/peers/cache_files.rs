//! The files of `cachedir` that every master has a copy of: jobs, returns, grains, pillar and mine.
//!
//! A copy keeps the time of its original. Which of two versions wins depends on them alone, so the
//! masters come to agree in whatever order the copies arrive.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use saltern_common::msgpack;
use saltern_config::Config;
use saltern_store::cache_marks;
use saltern_store::disk::{self, At, Draft, PRIVATE_FILE, SHARED_FILE};

use crate::format::v1::cluster::messages::{CacheFile, Listed};

/// The directories with the data of minions, in the layouts of both series.
const DATA_DIRS: [&str; 6] =
    ["minions", "grains", "pillar", "mine", "saltern/environments", "saltern/pillarenvs"];
const JOBS_DIR: &str = "jobs";
const JOB_BUCKETS: usize = 256;
/// The cache is listed in parts. The data of minions comes first, because targeting needs it.
pub(crate) const DATA_PARTS: usize = DATA_DIRS.len();
pub(crate) const PARTS: usize = DATA_PARTS + JOB_BUCKETS;
/// A return lies this deep in a bucket: under its job, and then its minion.
const MAX_DEPTH: usize = 3;

#[derive(Clone)]
pub(crate) struct CacheFiles {
    cachedir: PathBuf,
}

/// Which version of a file stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    First,
    Newest,
    /// A job's list of minions only grows.
    Longest,
    /// A job's request stands against the stand-in that a master makes from an early return.
    Request,
}

impl CacheFiles {
    pub(crate) fn new(config: &Config) -> Self {
        Self { cachedir: config.cachedir.clone() }
    }

    /// `path` is absolute, or inside `cachedir`. Returns `None` if there is no such shared file.
    pub(crate) fn read(&self, path: &Path) -> disk::Result<Option<CacheFile>> {
        let relative = path.strip_prefix(&self.cachedir).unwrap_or(path).to_str();
        let Some(relative) = relative.filter(|path| rule_of(path).is_some()) else {
            return Ok(None);
        };
        let path = self.cachedir.join(relative);
        let Some(mut file) = File::open(&path).if_present(&path)? else { return Ok(None) };
        let modified = file.metadata().and_then(|found| found.modified()).at(&path)?;
        let mut content = Vec::new();
        file.read_to_end(&mut content).at(&path)?;
        Ok(Some(CacheFile { path: relative.into(), modified, content: content.into() }))
    }

    /// Stores a copy, unless the version that is here stands. A file that is not shared is skipped.
    pub(crate) fn store(&self, file: &CacheFile) -> disk::Result<()> {
        let Some(rule) = rule_of(&file.path) else { return Ok(()) };
        let path = self.cachedir.join(&file.path);
        let stands = match (rule, fs::metadata(&path).if_present(&path)?) {
            (_, None) => false,
            (Rule::First, Some(_)) => true,
            (Rule::Newest, Some(here)) => {
                // File times are coarse, so two versions can have the same.
                let modified = here.modified().at(&path)?;
                let is_same =
                    || disk::read(&path).is_ok_and(|own| own.as_deref() == Some(&file.content));
                modified > file.modified || (modified == file.modified && is_same())
            }
            (Rule::Longest, Some(here)) => here.len() >= file.content.len() as u64,
            (Rule::Request, Some(_)) => {
                is_stand_in(&file.content) || !is_stand_in(&disk::read(&path)?.unwrap_or_default())
            }
        };
        if stands {
            return Ok(());
        }
        let mode = if file.path.starts_with(JOBS_DIR) { SHARED_FILE } else { PRIVATE_FILE };
        let draft = Draft::new(&path, &file.content, mode)?;
        draft.file().set_modified(file.modified).at(&path)?;
        let is_weak = rule == Rule::First || (rule == Rule::Request && is_stand_in(&file.content));
        if is_weak { draft.create().map(drop) } else { draft.replace() }?;
        cache_marks::mark(&self.cachedir, &path)
    }

    /// Whether the listed version may win against what is here.
    pub(crate) fn lacks(&self, listed: &Listed) -> bool {
        let Some(rule) = rule_of(&listed.path) else { return false };
        let Ok(here) = fs::metadata(self.cachedir.join(&listed.path)) else { return true };
        match rule {
            Rule::First => false,
            Rule::Newest => here.modified().is_ok_and(|modified| modified < listed.modified),
            Rule::Longest => here.len() < listed.size,
            Rule::Request => here.len() != listed.size,
        }
    }

    /// Lists the files of one of the [`PARTS`] that were put there `since` then.
    pub(crate) fn list(&self, part: usize, since: SystemTime) -> disk::Result<Vec<Listed>> {
        let dir = match DATA_DIRS.get(part) {
            Some(dir) => (*dir).to_owned(),
            None => format!("{JOBS_DIR}/{:02x}", part - DATA_PARTS),
        };
        let mut listed = Vec::new();
        self.walk(&dir, MAX_DEPTH, since, &mut listed)?;
        // Readers take a job's request to mean that the job is there, so the request goes last.
        listed.sort_by_key(|file| rule_of(&file.path) == Some(Rule::Request));
        Ok(listed)
    }

    /// Files land by rename, so a directory that has not changed has no new ones. A new return
    /// changes its job's directory too, by making its own.
    fn walk(
        &self,
        dir: &str,
        depth: usize,
        since: SystemTime,
        listed: &mut Vec<Listed>,
    ) -> disk::Result<()> {
        let absolute = self.cachedir.join(dir);
        for entry in fs::read_dir(&absolute).if_present(&absolute)?.into_iter().flatten() {
            let entry = entry.at(&absolute)?;
            let Some(found) = entry.metadata().if_present(&absolute)? else { continue };
            let Ok(name) = entry.file_name().into_string() else { continue };
            let path = format!("{dir}/{name}");
            if changed_at(&found) < since {
                continue;
            }
            if found.is_dir() && depth > 1 {
                self.walk(&path, depth - 1, since, listed)?;
            } else if found.is_file() && rule_of(&path).is_some() {
                let modified = found.modified().at(&absolute)?;
                listed.push(Listed { path, modified, size: found.len() });
            }
        }
        Ok(())
    }
}

/// Returns `None` for every path that is not shared, so another master can reach no other file.
fn rule_of(path: &str) -> Option<Rule> {
    let steps: Vec<_> = path.split('/').collect();
    let (name, dirs) = steps.split_last()?;
    let is_plain = |step: &&str| !step.is_empty() && !step.starts_with('.');
    if !dirs.iter().all(is_plain) {
        return None;
    }
    match (dirs, *name) {
        ([JOBS_DIR, _, _], ".load.p") => Some(Rule::Request),
        ([JOBS_DIR, _, _], name) if name.starts_with(".minions.") => Some(Rule::Longest),
        ([JOBS_DIR, _, _], "endtime") => Some(Rule::Newest),
        ([JOBS_DIR, _, _], "jid" | "nocache") => Some(Rule::First),
        ([JOBS_DIR, _, _, _], "return.p" | "out.p") => Some(Rule::First),
        (["minions", _], "data.p" | "mine.p") => Some(Rule::Newest),
        (["grains" | "pillar" | "mine"] | ["saltern", "environments" | "pillarenvs"], _) => {
            is_plain(name).then_some(Rule::Newest)
        }
        _ => None,
    }
}

fn is_stand_in(request: &[u8]) -> bool {
    msgpack::has_key(request, "return")
}

fn changed_at(file: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use saltern_common::map;

    use super::*;

    fn file(path: &str, second: u64, content: impl Into<bytes::Bytes>) -> CacheFile {
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        CacheFile { path: path.into(), modified, content: content.into() }
    }

    #[test]
    fn the_same_version_wins_in_either_order() {
        let request = msgpack::encode_map(&map! { "fun" => "test.ping" });
        let stand_in = msgpack::encode_map(&map! { "fun" => "test.ping", "return" => true });
        for (winner, loser) in [
            (file("grains/a.p", 2, "new"), file("grains/a.p", 1, "older")),
            (file("jobs/00/1/.minions.p", 1, "longer"), file("jobs/00/1/.minions.p", 2, "short")),
            (file("jobs/00/1/.load.p", 2, request), file("jobs/00/1/.load.p", 1, stand_in)),
        ] {
            for order in [[&winner, &loser], [&loser, &winner]] {
                let dir = tempfile::tempdir().unwrap();
                let files = CacheFiles { cachedir: dir.path().into() };
                for file in order {
                    files.store(file).unwrap();
                }
                let stored = files.read(Path::new(&winner.path)).unwrap().unwrap();
                assert_eq!(
                    (stored.content, stored.modified),
                    (winner.content.clone(), winner.modified)
                );
            }
        }
    }

    #[test]
    fn no_other_file_can_be_named() {
        for path in [
            ".root_key",
            "saltern/keyring.json",
            "grains/../.root_key",
            "grains/..",
            "/grains/a.p",
            "minions/a/files/upload",
            "jobs/../../x/return.p",
            "extmods/runners/a.py",
        ] {
            assert!(rule_of(path).is_none(), "{path}");
        }
    }
}
