//! A local mirror of a git remote. The master fetches it; workers check commits out of it, and serve
//! them like any other directory.
//!
//! Workers go by a list of branches and tags that is replaced only after a whole fetch, so a remote
//! that is down keeps its last good content.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use saltern_common::GitSource;
use saltern_common::crypto::{self, HashType};
use serde::{Deserialize, Serialize};

use crate::disk::{self, At, Draft, Error, PRIVATE_DIR, PRIVATE_FILE, Result};

const VERSION: u64 = 1;
const FETCH_DEADLINE: Duration = Duration::from_secs(300);
const LOCAL_DEADLINE: Duration = Duration::from_secs(50);
/// A checkout that no branch or tag names any more may still be in the middle of being served.
const CHECKOUT_GRACE: Duration = Duration::from_secs(3600);
const MAX_OUTPUT: u64 = 16 << 20;
/// Minions must get the bytes that were committed, whatever `.gitattributes` says.
const NO_CONVERSIONS: &str = "* -text -ident -filter -working-tree-encoding\n";

/// Commits by name.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refs {
    version: u64,
    pub branches: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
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
        let stored = disk::read(&self.dir.join("refs.json"))?;
        Ok(stored
            .and_then(|json| serde_json::from_slice(&json).ok())
            .filter(|refs: &Refs| refs.version == VERSION))
    }

    /// Whether anything changed. One mirror must not be fetched twice at once.
    pub fn fetch(&self) -> Result<bool> {
        let attributes = self.dir.join("repository/info/attributes");
        if !attributes.exists() {
            disk::create_dir(&self.dir, PRIVATE_DIR)?;
            self.run(
                self.git().args(["init", "--quiet", "--bare", "--template="]),
                LOCAL_DEADLINE,
            )?;
            Draft::new(&attributes, NO_CONVERSIONS.as_bytes(), PRIVATE_FILE)?.replace()?;
        }
        let mut fetch = self.git_with_remote();
        fetch
            .args(["fetch", "--quiet", "--prune", "--no-tags", "origin", "--"])
            .args(&self.source.refspecs);
        if let Err(error) = self.run(&mut fetch, FETCH_DEADLINE) {
            // A git that was killed leaves them, and they would fail every later fetch.
            remove_locks(&self.dir.join("repository"))?;
            return Err(error);
        }

        let listed = self.run(
            self.git().args(["for-each-ref", "--format=%(refname) %(objectname) %(*objectname)"]),
            LOCAL_DEADLINE,
        )?;
        let mut refs = Refs { version: VERSION, ..Refs::default() };
        for line in listed.lines() {
            // The last word is the commit, also for an annotated tag.
            let (Some(name), Some(commit)) =
                (line.split(' ').next(), line.split_whitespace().last())
            else {
                continue;
            };
            refs.tags
                .extend(name.strip_prefix("refs/tags/").map(|tag| (tag.into(), commit.into())));
            refs.branches.extend(
                name.strip_prefix("refs/remotes/origin/")
                    .filter(|name| *name != "HEAD")
                    .map(|name| (name.into(), commit.into())),
            );
        }
        let has_changed = self.refs()?.as_ref() != Some(&refs);
        if has_changed {
            Draft::new(
                &self.dir.join("refs.json"),
                serde_json::json!(refs).to_string().as_bytes(),
                PRIVATE_FILE,
            )?
            .replace()?;
        }
        self.tidy(&refs).map(|()| has_changed)
    }

    /// The commit that `revision` names, trying each of `kinds` in turn.
    pub fn resolve(&self, refs: &Refs, revision: &str, kinds: &[String]) -> Option<String> {
        kinds.iter().find_map(|kind| match kind.as_str() {
            "branch" => refs.branches.get(revision).cloned(),
            "tag" => refs.tags.get(revision).cloned(),
            _ if !(7..=64).contains(&revision.len())
                || !revision.bytes().all(|byte| byte.is_ascii_hexdigit()) =>
            {
                None
            }
            _ if self.dir.join("checkouts").join(revision).exists() => Some(revision.into()),
            _ => self
                .run(
                    self.git().args(["rev-parse", "--verify", &format!("{revision}^{{commit}}")]),
                    LOCAL_DEADLINE,
                )
                .ok()
                .map(|id| id.trim().into()),
        })
    }

    /// A directory with the files of `commit`, which appears whole and never changes.
    pub fn checkout(&self, commit: &str) -> Result<PathBuf> {
        let (checkouts, done) =
            (self.dir.join("checkouts"), self.dir.join("checkouts").join(commit));
        // One that is asked for by its id is in use, though no branch or tag leads to it.
        let _ = disk::remove(&self.dir.join("unused").join(commit));
        if !done.exists() {
            disk::create_dir(&checkouts, PRIVATE_DIR)?;
            let scratch =
                tempfile::Builder::new().prefix("draft-").tempdir_in(&checkouts).at(&checkouts)?;
            let files = scratch.path().join("files");
            disk::create_dir(&files, PRIVATE_DIR)?;
            let mut git = self.git();
            git.env("GIT_INDEX_FILE", scratch.path().join("index")).env("GIT_WORK_TREE", &files);
            self.run(git.args(["read-tree", "--reset", "-u", commit]), LOCAL_DEADLINE)?;
            // Another worker may have been quicker, with the same result.
            fs::rename(&files, &done)
                .or_else(|error| if done.exists() { Ok(()) } else { Err(error) })
                .at(&done)?;
        }
        Ok(done)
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

    fn git(&self) -> Command {
        let mut git = Command::new("git");
        git.env("GIT_DIR", self.dir.join("repository"))
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("LC_ALL", "C")
            .env_remove("GIT_WORK_TREE");
        git.args(["-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"]);
        git
    }

    /// Secrets go by the environment, which other users cannot read as they can the arguments.
    fn git_with_remote(&self) -> Command {
        let (source, mut git) = (self.source, self.git());
        let mut settings = vec![
            ("remote.origin.url", source.url.expose().to_owned()),
            ("http.sslVerify", source.verifies_tls.to_string()),
        ];
        settings.extend([("http.lowSpeedLimit", "1".into()), ("http.lowSpeedTime", "60".into())]);
        settings.extend(source.proxy.as_ref().map(|proxy| ("http.proxy", proxy.expose().into())));
        if let Some((user, password)) = &source.login {
            let login = crypto::base64(format!("{user}:{}", password.expose()).as_bytes());
            settings.extend([
                ("http.extraHeader", format!("Authorization: Basic {login}")),
                ("http.followRedirects", "false".into()),
            ]);
        }
        git.env("GIT_CONFIG_COUNT", settings.len().to_string());
        for (index, (key, value)) in settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{index}"), key)
                .env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        if let Some(key) = &source.private_key {
            git.env("SALTERN_SSH_KEY", key).env(
                "GIT_SSH_COMMAND",
                r#"ssh -o BatchMode=yes -o IdentitiesOnly=yes -i "$SALTERN_SSH_KEY""#,
            );
        }
        git
    }

    fn run(&self, git: &mut Command, limit: Duration) -> Result<String> {
        let (mut out, mut complaints) = (
            tempfile::tempfile_in(&self.dir).at(&self.dir)?,
            tempfile::tempfile_in(&self.dir).at(&self.dir)?,
        );
        git.process_group(0)
            .stdin(Stdio::null())
            .stdout(out.try_clone().at(&self.dir)?)
            .stderr(complaints.try_clone().at(&self.dir)?);
        let (mut child, began) = (git.spawn().at(Path::new("git"))?, Instant::now());
        let status = loop {
            if let Some(status) = child.try_wait().at(&self.dir)? {
                break status;
            }
            if began.elapsed() > limit {
                let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)
                    .map(|()| child.wait());
                return Err(Error::other(
                    Path::new("git"),
                    format!("it took more than {} s", limit.as_secs()),
                ));
            }
            thread::sleep(
                (began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            );
        };
        let (file, mut bytes) =
            (if status.success() { &mut out } else { &mut complaints }, Vec::new());
        file.rewind().and_then(|()| file.take(MAX_OUTPUT).read_to_end(&mut bytes)).at(&self.dir)?;
        let text = String::from_utf8_lossy(&bytes);
        if status.success() {
            return Ok(text.into());
        }
        let cause = text
            .lines()
            .find(|line| !line.is_empty() && !line.starts_with("warning"))
            .unwrap_or("it failed");
        let is_secret = |word: &str| word.contains("://") && word.contains('@');
        let cause: Vec<_> = cause
            .split(' ')
            .map(|word| if is_secret(word) { "(the remote)" } else { word })
            .collect();
        Err(Error::other(Path::new("git"), format!("{:.500}", cause.join(" "))))
    }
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
