//! The checkouts of a mirror: a directory for each commit that is served.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use super::command::LOCAL_DEADLINE;
use super::{Mirror, Refs, age};
use crate::disk::{self, At, Draft, PRIVATE_DIR, PRIVATE_FILE, Result};

/// A checkout that no branch or tag names any more may still be in the middle of being served.
const CHECKOUT_GRACE: Duration = Duration::from_secs(3600);

impl Mirror<'_> {
    /// Returns a directory with the files of `commit`. It appears whole, and never changes.
    pub fn checkout(&self, commit: &str) -> Result<PathBuf> {
        // A commit that is asked for by its id is in use, though no branch or tag leads to it.
        let _ = disk::remove(&self.unused_mark(commit));
        let checkouts = self.checkouts_dir();
        let checkout = checkouts.join(commit);
        if checkout.exists() {
            return Ok(checkout);
        }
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

        let renamed = fs::rename(&files, &checkout);
        // Another worker may have been quicker, with the same result.
        if !checkout.exists() {
            renamed.at(&checkout)?;
        }
        Ok(checkout)
    }

    /// Root may run `saltern pillar show` beside a master that is another user. Files that stayed
    /// root's would lock that master out.
    fn give_to_owner(&self, tree: &Path) -> Result<()> {
        let owner = fs::metadata(&self.dir).at(&self.dir)?;
        if owner.uid() == 0 || fs::metadata(tree).at(tree)?.uid() != 0 {
            return Ok(());
        }
        give_tree(tree, &owner).at(tree)
    }

    /// Marks each checkout that no branch or tag leads to, and removes those whose mark is old.
    pub(super) fn remove_unused_checkouts(&self, refs: &Refs) -> Result<()> {
        let checkouts = self.checkouts_dir();
        for commit in disk::list(&checkouts)? {
            let mark = self.unused_mark(&commit);
            if refs.leads_to(&commit) {
                disk::remove(&mark)?;
                continue;
            }
            match age(&mark) {
                None => Draft::new(&mark, b"", PRIVATE_FILE)?.replace()?,
                Some(unused_for) if unused_for > CHECKOUT_GRACE => {
                    remove_checkout(&checkouts.join(&commit))?;
                    disk::remove(&mark)?;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    pub(super) fn checkouts_dir(&self) -> PathBuf {
        self.dir.join("checkouts")
    }

    /// Returns the path of the empty file whose age says for how long a checkout has been unused.
    fn unused_mark(&self, commit: &str) -> PathBuf {
        self.dir.join("unused").join(commit)
    }
}

/// The checkout is renamed first, so that half of one is never taken for a whole one.
fn remove_checkout(checkout: &Path) -> Result<()> {
    let renamed = checkout.with_extension("old");
    fs::rename(checkout, &renamed)
        .and_then(|()| fs::remove_dir_all(&renamed))
        .if_present(checkout)?;
    Ok(())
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

#[cfg(test)]
mod tests {
    use saltern_common::GitSource;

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
        let checkouts = mirror.checkouts_dir();
        let commits = ["pinned", "left"];
        for commit in commits {
            fs::create_dir_all(checkouts.join(commit)).unwrap();
        }
        mirror.remove_unused_checkouts(&Refs::default()).unwrap();
        for commit in commits {
            let mark = fs::File::open(mirror.unused_mark(commit)).unwrap();
            mark.set_modified(std::time::SystemTime::now() - 2 * CHECKOUT_GRACE).unwrap();
        }
        mirror.checkout("pinned").unwrap();
        mirror.remove_unused_checkouts(&Refs::default()).unwrap();
        assert_eq!(disk::list(&checkouts).unwrap(), ["pinned"]);
    }
}
