//! Salt's own copies of the git remotes, which `salt-run` and the plug-in host read.
//!
//! Salt makes each copy, empty. It is then filled from the mirror, so both hold the same commits.
//! A runner such as `fileserver.update` does fetch a copy, and that tells the master to fetch too.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::Mirror;
use super::command::{self, FETCH_DEADLINE};
use crate::disk::{self, At, Draft, PRIVATE_FILE, Result};

/// The file in a copy's git directory that holds the [`FileVersion`] of the mirror's refs, as they
/// were when the copy was last filled.
const FILLED_FROM: &str = "saltern-filled";
/// The file in a copy's git directory that holds the [`FileVersion`] of its `FETCH_HEAD`, as that
/// was when the mirror was last fetched.
const FOLLOWED: &str = "saltern-followed";
/// Salt's own directories, beside those of the remotes.
const RESERVED: [&str; 4] = ["hash", "links", "refs", "work"];
/// A remote for `__env__` has a copy for each branch, whose name may have this many parts.
const MAX_DEPTH: usize = 8;
const REFSPECS: [&str; 3] =
    ["+refs/remotes/*:refs/remotes/*", "^refs/remotes/origin/HEAD", "+refs/tags/*:refs/tags/*"];

/// The directory `cachedir/gitfs` or `cachedir/git_pillar`.
#[derive(Clone)]
pub struct SaltCache {
    dir: PathBuf,
    file_lists: PathBuf,
}

/// One repository in a [`SaltCache`].
pub struct SaltCopy {
    cache: SaltCache,
    git_dir: PathBuf,
    update_lock: PathBuf,
}

/// A text that differs after any write to a file. It is only ever compared, so a text in another
/// format counts as stale.
struct FileVersion(String);

/// A fetch that one of Salt's runners has made.
pub struct SaltFetch {
    version: FileVersion,
    /// The time since the fetch ended.
    pub age: Duration,
}

impl SaltCache {
    /// `role` is `gitfs` or `git_pillar`.
    pub fn new(cachedir: &Path, role: &str) -> Self {
        Self { dir: cachedir.join(role), file_lists: cachedir.join("file_lists").join(role) }
    }

    /// Returns the copies that Salt has made of the remote that it calls `name`.
    pub fn copies(&self, name: &str) -> Result<Vec<SaltCopy>> {
        let mut copies = Vec::new();
        let mut waiting = Vec::from_iter(relative_dir(name).map(|place| (place, 0)));
        while let Some((parent, depth)) = waiting.pop() {
            for step in disk::list(&self.dir.join(&parent))? {
                let relative = parent.join(step);
                let dir = self.dir.join(&relative);
                let is_repository = |dir: &PathBuf| dir.join("HEAD").is_file();
                if let Some(git_dir) = [dir.join(".git"), dir].into_iter().find(is_repository) {
                    let update_lock = self.dir.join("work").join(relative).join("update.lk");
                    copies.push(SaltCopy { cache: self.clone(), git_dir, update_lock });
                } else if depth < MAX_DEPTH {
                    waiting.push((relative, depth + 1));
                }
            }
        }
        Ok(copies)
    }

    /// Has Salt work out its environments and file lists anew.
    pub fn forget_lists(&self) -> Result<()> {
        disk::remove(&self.dir.join("envs.p"))?;
        for name in disk::list(&self.file_lists)?.iter().filter(|name| name.ends_with(".p")) {
            disk::remove(&self.file_lists.join(name))?;
        }
        Ok(())
    }

    /// Removes the copies of all remotes but these.
    pub fn retain(&self, names: &[&str]) -> Result<()> {
        let kept: Vec<_> =
            RESERVED.iter().chain(names).filter_map(|name| relative_dir(name)).collect();
        for entry in disk::list(&self.dir)? {
            let is_kept = kept.iter().any(|place| place.starts_with(&entry));
            let dir = self.dir.join(entry);
            if !is_kept && dir.is_dir() {
                fs::remove_dir_all(&dir).if_present(&dir)?;
            }
        }
        Ok(())
    }
}

impl SaltCopy {
    /// Returns this copy's last fetch, if that has ended and the mirror has not been fetched since.
    pub fn unfollowed_fetch(&self) -> Option<SaltFetch> {
        let fetch_head = fs::metadata(self.git_dir.join("FETCH_HEAD")).ok()?;
        let version = FileVersion::of(&fetch_head);
        if self.is_marked(FOLLOWED, &version) || self.is_being_fetched() {
            return None;
        }
        let age = fetch_head.modified().ok()?.elapsed().unwrap_or_default();
        Some(SaltFetch { version, age })
    }

    /// Notes that a fetch of the mirror, begun after `fetch`, has ended.
    pub fn mark_followed(&self, fetch: &SaltFetch) -> Result<()> {
        self.mark(FOLLOWED, &fetch.version)
    }

    /// Has the next [`fill`](Self::fill) run, even if the mirror has not changed.
    pub fn mark_stale(&self) -> Result<()> {
        disk::remove(&self.git_dir.join(FILLED_FROM)).map(drop)
    }

    /// Gives the copy the branches and tags of the mirror, unless it has them. One copy must not be
    /// filled twice at once.
    pub fn fill(&self, mirror: &Mirror<'_>) -> Result<()> {
        let refs = mirror.refs_path();
        let Some(metadata) = fs::metadata(&refs).if_present(&refs)? else { return Ok(()) };
        let version = FileVersion::of(&metadata);
        if self.is_marked(FILLED_FROM, &version) {
            return Ok(());
        }
        let mut git = command::git(&self.git_dir);
        git.args(["fetch", "--quiet", "--prune", "--no-tags", "--no-recurse-submodules"])
            .arg("--no-write-fetch-head")
            .arg(mirror.repository())
            .args(REFSPECS);
        command::run(&mut git, mirror.dir(), FETCH_DEADLINE)?;
        self.cache.forget_lists()?;
        self.mark(FILLED_FROM, &version)
    }

    /// Salt's lock is respected but never taken: a runner that met it would skip its fetch, and the
    /// master would not learn that one was asked for.
    pub fn is_being_fetched(&self) -> bool {
        let holder = || {
            let age = fs::metadata(&self.update_lock).ok()?.modified().ok()?.elapsed().ok()?;
            let pid = fs::read_to_string(&self.update_lock).ok()?.lines().next()?.parse().ok()?;
            (age < FETCH_DEADLINE && pid > 0).then(|| Pid::from_raw(pid))
        };
        holder().is_some_and(|pid| kill(pid, None) != Err(Errno::ESRCH))
    }

    fn is_marked(&self, name: &str, version: &FileVersion) -> bool {
        fs::read_to_string(self.git_dir.join(name)).is_ok_and(|text| text == version.0)
    }

    fn mark(&self, name: &str, version: &FileVersion) -> Result<()> {
        // A draft would make the directory again, and Salt would refuse that as a broken copy.
        fs::metadata(&self.git_dir).at(&self.git_dir)?;
        Draft::new(&self.git_dir.join(name), version.0.as_bytes(), PRIVATE_FILE)?.replace()
    }
}

impl FileVersion {
    fn of(file: &fs::Metadata) -> Self {
        Self(format!("v1 {} {} {}.{}", file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
    }
}

/// Returns where in the cache Salt keeps a remote of this name. A fill prunes branches and tags, so
/// a name that leads to other repositories gets `None`.
fn relative_dir(name: &str) -> Option<PathBuf> {
    let steps = Path::new(name).components();
    let place: PathBuf =
        steps.filter(|step| !matches!(step, Component::RootDir | Component::CurDir)).collect();
    let is_inside = place.components().all(|step| step != Component::ParentDir);
    (is_inside && place != Path::new("")).then_some(place)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_remote_leads_to_its_own_copies_alone() {
        let root = tempfile::tempdir().unwrap();
        for repository in ["gitfs/srv/own/_", "foreign/work"] {
            fs::create_dir_all(root.path().join(repository)).unwrap();
            fs::write(root.path().join(repository).join("HEAD"), "").unwrap();
        }
        let cache = SaltCache::new(root.path(), "gitfs");
        let foreign = root.path().join("foreign");
        for name in [foreign.to_str().unwrap(), "../foreign", "", "."] {
            assert_eq!(cache.copies(name).unwrap().len(), 0, "{name}");
        }
        cache.retain(&["/srv/own"]).unwrap();
        assert_eq!(cache.copies("/srv/own").unwrap().len(), 1);
    }
}
