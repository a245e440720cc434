//! The released binaries, which `tests/build-releases` makes from the project's history.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Master, Site};

/// The released commits, one to a line, oldest first.
const COMMITS: &str = include_str!("../releases.txt");

pub struct Release {
    /// The short form of its commit's id.
    pub name: &'static str,
    pub binary: PathBuf,
}

impl Release {
    /// Returns the releases that are built, oldest first. A missing one is reported as NOT RUN, or
    /// fails the test under `SALTERN_TEST_STRICT`.
    pub fn all() -> Vec<Self> {
        let cache = std::env::var_os("SALTERN_TEST_CACHE")
            .expect("the releases are built by tests/run; run the tests through it");
        let mut releases = Vec::new();
        for commit in COMMITS.split_whitespace() {
            let binary = Path::new(&cache).join("releases").join(commit);
            let release = Self { name: &commit[..7], binary };
            if release.binary.exists() {
                releases.push(release);
            } else {
                release.report_missing();
            }
        }
        releases
    }

    /// Installs this release as `$ROOT/saltern`, and starts it with these further flags.
    pub fn start<'a>(&self, site: &'a Site, flags: &[&str]) -> Master<'a> {
        site.install(&self.binary);
        Master::spawn(site, installed_command(site, &["master"]).args(flags)).ready()
    }

    fn report_missing(&self) {
        let complaint = format!(
            "{} needs release {}, which tests/run builds from the git history; in a shallow clone, \
            run `git fetch --unshallow` first",
            std::thread::current().name().unwrap_or("a test"),
            self.name
        );
        assert!(std::env::var_os("SALTERN_TEST_STRICT").is_none(), "{complaint}");
        // The test runner would capture what `eprintln!` writes.
        let _ = writeln!(std::io::stderr(), "\nNOT RUN: {complaint}");
    }
}

/// Returns [`Site::command`], but for whichever binary is installed as `$ROOT/saltern`.
pub fn installed_command(site: &Site, arguments: &[&str]) -> Command {
    let model = site.command(arguments);
    let mut command = Command::new(site.path("saltern"));
    command.args(model.get_args()).env_clear().stdin(Stdio::null());
    command.envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}
