//! A local mirror of a git remote. The master fetches it; workers check commits out of it, and
//! serve them like any other directory.
//!
//! Workers go by a list of branches and tags that is replaced only after a whole fetch, so a remote
//! that is down keeps its last good content.

mod checkout;
mod command;
mod demand;
mod preview;
mod salt_cache;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use saltern_common::GitSource;
use saltern_common::crypto::HashType;
use serde::{Deserialize, Serialize};

use command::{FETCH_DEADLINE, LOCAL_DEADLINE};
pub use salt_cache::{SaltCache, SaltCopy, SaltFetch};

use crate::disk::{self, At, Draft, PRIVATE_DIR, PRIVATE_FILE, Result};

const VERSION: u64 = 1;
/// Minions must get the bytes that were committed, whatever `.gitattributes` says.
const NO_CONVERSIONS: &str = "* -text -ident -filter -working-tree-encoding\n";

/// The ids of the commits that the branches and tags of a remote lead to.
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
    /// Each of `commits` is a ref's full name in the mirror, and the id of its commit.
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

    fn leads_to(&self, commit: &str) -> bool {
        self.branches.values().chain(self.tags.values()).any(|named| named == commit)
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

    /// Returns `None` until a fetch has succeeded.
    pub fn refs(&self) -> Result<Option<Refs>> {
        let stored = disk::read(&self.refs_path())?;
        Ok(stored
            .and_then(|json| serde_json::from_slice(&json).ok())
            .filter(|refs: &Refs| refs.version == VERSION))
    }

    /// Whether the mirror was never fetched, or has been removed. A mirror that cannot be read is
    /// not absent.
    pub fn is_absent(&self) -> bool {
        self.refs_path().try_exists().is_ok_and(|exists| !exists)
    }

    /// Returns whether anything changed. One mirror must not be fetched twice at once.
    pub fn fetch(&self) -> Result<bool> {
        self.create()?;
        let mut fetch = command::git_with_remote(&self.repository(), self.source);
        fetch
            .args(["fetch", "--quiet", "--prune", "--no-tags", "origin", "--"])
            .args(&self.source.refspecs);
        if let Err(error) = self.run(&mut fetch, FETCH_DEADLINE) {
            // A git that was killed leaves its locks, and they would fail every later fetch.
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
            let json = serde_json::json!(refs).to_string();
            Draft::new(&self.refs_path(), json.as_bytes(), PRIVATE_FILE)?.replace()?;
        }
        self.remove_unused_checkouts(&refs)?;
        Ok(has_changed)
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

    /// Does as [`find_commit`](Self::find_commit), but a mirror that cannot be read has no commits.
    pub fn resolve(&self, refs: &Refs, revision: &str, kinds: &[String]) -> Option<String> {
        self.find_commit(refs, revision, kinds).ok().flatten()
    }

    /// Returns the commit that `revision` names, trying each of `kinds` in turn.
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
        if self.checkouts_dir().join(id).exists() {
            return Ok(Some(id.into()));
        }
        // Unlike `rev-parse`, this succeeds for an unknown id, and so fails only for a fault.
        let mut git = self.git();
        git.args(["rev-list", "--ignore-missing", "--no-walk", &format!("{id}^{{commit}}"), "--"]);
        Ok(self.run(&mut git, LOCAL_DEADLINE)?.lines().next().map(String::from))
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

/// Returns how long ago a file was written, or `None` if it is not there.
fn age(file: &Path) -> Option<Duration> {
    Some(fs::metadata(file).ok()?.modified().ok()?.elapsed().unwrap_or_default())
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
