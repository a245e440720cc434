//! Git repositories for the tests of gitfs and git_pillar.

use std::process::Command;

use crate::{Site, run};

/// A real repository in a site's folder, whose first branch is `master`.
pub struct Repository<'a> {
    site: &'a Site,
    name: &'a str,
}

impl<'a> Repository<'a> {
    pub fn new(site: &'a Site, name: &'a str, files: &[(&str, &str)]) -> Self {
        std::fs::create_dir_all(site.path(name)).unwrap();
        let repository = Self { site, name };
        repository.git(&["init", "--initial-branch=master"]);
        repository.commit("master", files);
        repository
    }

    /// Commits `files` to `branch`. A new branch starts from the branch of the last commit.
    pub fn commit(&self, branch: &str, files: &[(&str, &str)]) {
        let checkout = run(self.command().args(["checkout", branch, "--"]));
        if checkout.code != 0 {
            self.git(&["checkout", "-b", branch]);
        }
        for (path, text) in files {
            self.site.write(&format!("{}/{path}", self.name), text);
        }
        self.git(&["add", "--all"]);
        self.git(&["commit", "--allow-empty", "--message=change"]);
    }

    pub fn git(&self, arguments: &[&str]) {
        run(self.command().args(arguments)).ok();
    }

    fn command(&self) -> Command {
        let mut git = Command::new("git");
        git.current_dir(self.site.path(self.name)).env("GIT_CONFIG_GLOBAL", "/dev/null");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]);
        git
    }
}
