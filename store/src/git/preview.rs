//! The branches and tags that a fetch would bring, found without one.

use super::command::{self, FETCH_DEADLINE};
use super::{Mirror, Refs};
use crate::disk::{At, Result};

impl Mirror<'_> {
    /// Logs in as a fetch does, and leaves the mirror alone. An annotated tag is given with its own
    /// id, not with that of its commit.
    pub fn preview(&self) -> Result<Refs> {
        let cachedir = tempfile::tempdir().at(&std::env::temp_dir())?;
        let scratch = Mirror::new(cachedir.path(), self.source)?;
        scratch.create()?;
        let mut git = command::git_with_remote(&scratch.repository(), self.source);
        let listed = scratch.run(git.args(["ls-remote", "--refs", "origin"]), FETCH_DEADLINE)?;
        let mut commits = Vec::new();
        for (commit, name) in listed.lines().filter_map(|line| line.split_once('\t')) {
            let names = self.source.refspecs.iter().filter_map(|refspec| local_name(refspec, name));
            commits.extend(names.map(|name| (name, commit)));
        }
        let commits = commits.iter().map(|(name, commit)| (name.as_str(), *commit));
        // The user who asks may have no right to read the mirror.
        Ok(Refs::new(commits, self.refs().ok().flatten().as_ref()))
    }
}

/// Returns the name that `refspec` gives to the remote's ref `name`, if it matches that.
fn local_name(refspec: &str, name: &str) -> Option<String> {
    let (from, to) = refspec.trim_start_matches('+').split_once(':')?;
    match from.split_once('*') {
        Some((start, end)) => Some(to.replace('*', name.strip_prefix(start)?.strip_suffix(end)?)),
        None => matches!(name.strip_suffix(from)?, "" | "refs/" | "refs/heads/" | "refs/tags/")
            .then(|| to.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refspec_renames_what_it_matches() {
        let pulls = "+refs/pull/*/head:refs/remotes/origin/pr/*";
        assert_eq!(local_name(pulls, "refs/pull/7/head").unwrap(), "refs/remotes/origin/pr/7");
        assert_eq!(local_name(pulls, "refs/pull/7/merge"), None);
        assert_eq!(local_name("main:refs/tags/a", "refs/heads/main").unwrap(), "refs/tags/a");
        assert_eq!(local_name("main:refs/tags/a", "refs/heads/domain"), None);
    }
}
