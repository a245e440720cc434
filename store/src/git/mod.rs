//! A local mirror of a git remote. The master fetches it; workers check commits out of it, and serve
//! them like any other directory.
//!
//! Workers go by a list of branches and tags that is replaced only after a whole fetch, so a remote
//! that is down keeps its last good content.

mod command;
mod demand;
mod preview;
mod salt_cache;

use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use saltern_common::GitSource;
use saltern_common::crypto::HashType;
use serde::{Deserialize, Serialize};

use command::{FETCH_DEADLINE, LOCAL_DEADLINE};
pub use salt_cache::{SaltCache, SaltCopy, SaltFetch};

use crate::disk::{self, At, Draft, PRIVATE_DIR, PRIVATE_FILE, Result};

const VERSION: u64 = 1;
/// A checkout that no branch or tag names any more may still be in the middle of being served.
const CHECKOUT_GRACE: Duration = Duration::from_secs(3600);
/// Minions must get the bytes that were committed, whatever `.gitattributes` says.
const NO_CONVERSIONS: &str = "* -text -ident -filter -working-tree-encoding\n";

/// Commits by name.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refs {
    version: u64,
    pub branches: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    /// Whether an earlier fetch found a branch `master`, Salt's default for `base`, that is gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_master: bool,
}

impl Refs {
    /// `commits` are by their full names in the mirror.
    fn new<'a>(commits: impl Iterator<Item = (&'a str, &'a str)>, before: Option<&Self>) -> Self {
        let mut refs = Self { version: VERSION, ..Self::default() };
        for (name, commit) in commits {
            if let Some(tag) = name.strip_prefix("refs/tags/") {
                refs.tags.insert(tag.into(), commit.into());
            } else if let Some(branch) = name.strip_prefix("refs/remotes/origin/")
                && branch != "HEAD"
            {
                refs.branches.insert(branch.into(), commit.into());
            }
        }
        let has_master = |refs: &Self| refs.branches.contains_key("master");
        refs.has_lost_master = !has_master(&refs)
            && before.is_some_and(|before| before.has_lost_master || has_master(before));
        refs
    }
}

/// Whether `revision` has the form of a commit's id, whole or cut short.
pub fn is_commit_id(revision: &str) -> bool {
    (7..=64).contains(&revision.len()) && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub struct Mirror<'a> {
    source: &'a GitSource,
    dir: PathBuf,
}

impl<'a> Mirror<'a> {
    pub fn new(cachedir: &Path, source: &'a GitSource) -> Result<Self> {
        let identity = [source.url.expose(), &source.refspecs.join(" ")].join(" ");
        let name = HashType::Sha256.hex(identity.as_bytes()).at(cachedir)?;
        Ok(Self { source, dir: cachedir.join("saltern/git").join(&name[..32]) })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// `None` until a fetch has succeeded.
    pub fn refs(&self) -> Result<Option<Refs>> {
        let stored = disk::read(&self.refs_path())?;
        Ok(stored
            .and_then(|json| serde_json::from_slice(&json).ok())
            .filter(|refs: &Refs| refs.version == VERSION))
    }

    /// Whether it was never fetched, or has been removed. One that cannot be read is not absent.
    pub fn is_absent(&self) -> bool {
        self.refs_path().try_exists().is_ok_and(|exists| !exists)
    }

    /// Whether anything changed. One mirror must not be fetched twice at once.
    pub fn fetch(&self) -> Result<bool> {
        self.create()?;
        let mut fetch = command::git_with_remote(&self.repository(), self.source);
        fetch
            .args(["fetch", "--quiet", "--prune", "--no-tags", "origin", "--"])
            .args(&self.source.refspecs);
        if let Err(error) = self.run(&mut fetch, FETCH_DEADLINE) {
            // A git that was killed leaves them, and they would fail every later fetch.
            remove_locks(&self.repository())?;
            return Err(error);
        }

        let listed = self.run(
            self.git().args(["for-each-ref", "--format=%(refname) %(objectname) %(*objectname)"]),
            LOCAL_DEADLINE,
        )?;
        // The last word is the commit, also for an annotated tag.
        let commits = listed
            .lines()
            .filter_map(|line| Some((line.split(' ').next()?, line.split_whitespace().last()?)));
        let before = self.refs()?;
        let refs = Refs::new(commits, before.as_ref());
        let has_changed = before.as_ref() != Some(&refs);
        if has_changed {
            Draft::new(
                &self.refs_path(),
                serde_json::json!(refs).to_string().as_bytes(),
                PRIVATE_FILE,
            )?
            .replace()?;
        }
        self.tidy(&refs).map(|()| has_changed)
    }

    fn create(&self) -> Result<()> {
        let attributes = self.repository().join("info/attributes");
        if !attributes.exists() {
            disk::create_dir(&self.dir, PRIVATE_DIR)?;
            self.run(
                self.git().args(["init", "--quiet", "--bare", "--template="]),
                LOCAL_DEADLINE,
            )?;
            Draft::new(&attributes, NO_CONVERSIONS.as_bytes(), PRIVATE_FILE)?.replace()?;
        }
        Ok(())
    }

    /// As [`find_commit`](Self::find_commit), but a mirror that cannot be read has no commits.
    pub fn resolve(&self, refs: &Refs, revision: &str, kinds: &[String]) -> Option<String> {
        self.find_commit(refs, revision, kinds).ok().flatten()
    }

    /// The commit that `revision` names, trying each of `kinds` in turn.
    pub fn find_commit(
        &self,
        refs: &Refs,
        revision: &str,
        kinds: &[String],
    ) -> Result<Option<String>> {
        for kind in kinds {
            let commit = match kind.as_str() {
                "branch" => refs.branches.get(revision).cloned(),
                "tag" => refs.tags.get(revision).cloned(),
                _ => self.commit_by_id(revision)?,
            };
            if commit.is_some() {
                return Ok(commit);
            }
        }
        Ok(None)
    }

    fn commit_by_id(&self, id: &str) -> Result<Option<String>> {
        if !is_commit_id(id) {
            return Ok(None);
        }
        if self.dir.join("checkouts").join(id).exists() {
            return Ok(Some(id.into()));
        }
        // Unlike `rev-parse`, this succeeds for an unknown id, and so fails only for a fault.
        let mut git = self.git();
        git.args(["rev-list", "--ignore-missing", "--no-walk", &format!("{id}^{{commit}}"), "--"]);
        Ok(self.run(&mut git, LOCAL_DEADLINE)?.lines().next().map(String::from))
    }

    /// A directory with the files of `commit`, which appears whole and never changes.
    pub fn checkout(&self, commit: &str) -> Result<PathBuf> {
        let (checkouts, done) =
            (self.dir.join("checkouts"), self.dir.join("checkouts").join(commit));
        // One that is asked for by its id is in use, though no branch or tag leads to it.
        let _ = disk::remove(&self.dir.join("unused").join(commit));
        if !done.exists() {
            if !checkouts.exists() {
                disk::create_dir(&checkouts, PRIVATE_DIR)?;
                self.give_to_owner(&checkouts)?;
            }
            let scratch =
                tempfile::Builder::new().prefix("draft-").tempdir_in(&checkouts).at(&checkouts)?;
            let files = scratch.path().join("files");
            disk::create_dir(&files, PRIVATE_DIR)?;
            let mut git = self.git();
            git.env("GIT_INDEX_FILE", scratch.path().join("index")).env("GIT_WORK_TREE", &files);
            self.run(git.args(["read-tree", "--reset", "-u", commit]), LOCAL_DEADLINE)?;
            self.give_to_owner(&files)?;
            // Another worker may have been quicker, with the same result.
            fs::rename(&files, &done)
                .or_else(|error| if done.exists() { Ok(()) } else { Err(error) })
                .at(&done)?;
        }
        Ok(done)
    }

    /// Root may run `saltern pillar show` beside a master that is another user, and would lock it out.
    fn give_to_owner(&self, tree: &Path) -> Result<()> {
        let owner = fs::metadata(&self.dir).at(&self.dir)?;
        if owner.uid() == 0 || fs::metadata(tree).at(tree)?.uid() != 0 {
            return Ok(());
        }
        give_tree(tree, &owner).at(tree)
    }

    /// Marks the checkouts that are in use as fresh, and removes those that have long not been.
    fn tidy(&self, refs: &Refs) -> Result<()> {
        for name in disk::list(&self.dir.join("checkouts"))? {
            let (checkout, mark) =
                (self.dir.join("checkouts").join(&name), self.dir.join("unused").join(&name));
            let unused_for = fs::metadata(&mark)
                .and_then(|mark| mark.modified())
                .ok()
                .map(|since| since.elapsed().unwrap_or_default());
            match unused_for {
                _ if refs
                    .branches
                    .values()
                    .chain(refs.tags.values())
                    .any(|commit| *commit == name) =>
                {
                    _ = disk::remove(&mark)?
                }
                None => Draft::new(&mark, b"", PRIVATE_FILE)?.replace()?,
                Some(time) if time > CHECKOUT_GRACE => {
                    // Renamed first, so that half a checkout is never taken for a whole one.
                    let doomed = checkout.with_extension("old");
                    fs::rename(&checkout, &doomed)
                        .and_then(|()| fs::remove_dir_all(&doomed))
                        .if_present(&checkout)?;
                    disk::remove(&mark)?;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn repository(&self) -> PathBuf {
        self.dir.join("repository")
    }

    fn refs_path(&self) -> PathBuf {
        self.dir.join("refs.json")
    }

    fn git(&self) -> Command {
        command::git(&self.repository())
    }

    fn run(&self, git: &mut Command, limit: Duration) -> Result<String> {
        command::run(git, &self.dir, limit)
    }
}

/// A directory is given last, so that its new owner cannot put a link in the way.
fn give_tree(path: &Path, owner: &fs::Metadata) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            give_tree(&entry?.path(), owner)?;
        }
    }
    lchown(path, Some(owner.uid()), Some(owner.gid()))
}

fn remove_locks(dir: &Path) -> Result<()> {
    for name in disk::list(dir)?.into_iter().filter(|name| name != "objects") {
        if name.ends_with(".lock") {
            disk::remove(&dir.join(name))?;
        } else {
            remove_locks(&dir.join(name))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkout_that_no_branch_names_stays_while_it_is_asked_for() {
        let source = GitSource {
            url: saltern_common::crypto::Secret::new("file:///nowhere"),
            refspecs: Vec::new(),
            login: None,
            private_key: None,
            proxy: None,
            verifies_tls: true,
        };
        let cachedir = tempfile::tempdir().unwrap();
        let mirror = Mirror::new(cachedir.path(), &source).unwrap();
        let (checkouts, commits) = (mirror.dir.join("checkouts"), ["pinned", "left"]);
        commits.iter().for_each(|commit| fs::create_dir_all(checkouts.join(commit)).unwrap());
        mirror.tidy(&Refs::default()).unwrap();
        for commit in commits {
            let mark = fs::File::open(mirror.dir.join("unused").join(commit)).unwrap();
            mark.set_modified(std::time::SystemTime::now() - 2 * CHECKOUT_GRACE).unwrap();
        }
        mirror.checkout("pinned").unwrap();
        mirror.tidy(&Refs::default()).unwrap();
        assert_eq!(disk::list(&checkouts).unwrap(), ["pinned"]);
    }
}
