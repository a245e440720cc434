//! Runs `git`, with a deadline and no terminal.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use saltern_common::GitSource;

use crate::disk::{At, Error, Result};

pub(super) const FETCH_DEADLINE: Duration = Duration::from_secs(300);
pub(super) const LOCAL_DEADLINE: Duration = Duration::from_secs(50);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);
const MAX_OUTPUT: u64 = 16 << 20;
/// `printf` is built into the shell, so the login is never an argument of any process.
const LOGIN_HELPER: &str = concat!(
    r#"!answer() { if [ "$1" = get ]; then printf 'username=%s\npassword=%s\n' "#,
    r#""$SALTERN_GIT_USER" "$SALTERN_GIT_PASSWORD"; fi; }; answer"#,
);

pub(super) fn git(repository: &Path) -> Command {
    let mut git = Command::new("git");
    git.env("GIT_DIR", repository)
        .env("GIT_TERMINAL_PROMPT", "0")
        .env("LC_ALL", "C")
        .env_remove("GIT_WORK_TREE");
    git.args(["-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"]);
    git
}

/// Makes `source` the remote `origin`. Secrets go by the environment, which other users cannot read
/// as they can the arguments.
pub(super) fn git_with_remote(repository: &Path, source: &GitSource) -> Command {
    let mut git = git(repository);
    let mut settings = Vec::new();
    let mut set = |key: &str, value: &str| settings.push((key.to_owned(), value.to_owned()));
    set("remote.origin.url", source.url.expose());
    set("http.sslVerify", &source.verifies_tls.to_string());
    set("http.lowSpeedLimit", "1");
    set("http.lowSpeedTime", "60");
    if let Some(proxy) = &source.proxy {
        set("http.proxy", proxy.expose());
    }
    if let Some((user, password)) = &source.login {
        // git turns to a helper only when a server asks for a login, and to this one only for these
        // origins, wherever a redirect has led it.
        for origin in origins(source.url.expose()) {
            let helpers = format!("credential.{origin}.helper");
            if password.expose().is_empty() {
                // The user's own helpers come first, and may know the password of this name.
                set(&format!("credential.{origin}.username"), user);
            } else {
                // This drops the user's own helpers, which would store the password.
                set(&helpers, "");
            }
            set(&helpers, LOGIN_HELPER);
            git.env("SALTERN_GIT_USER", user).env("SALTERN_GIT_PASSWORD", password.expose());
        }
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

/// Returns the origins that may be told the login of this URL. A server may move a client to https,
/// but not back.
fn origins(url: &str) -> Vec<String> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let host = rest.split(['/', '?', '#']).next().unwrap_or_default();
    match scheme {
        // To git, an origin with no host stands for every host.
        _ if host.is_empty() => Vec::new(),
        "http" => vec![format!("http://{host}"), format!("https://{host}")],
        "https" => vec![format!("https://{host}")],
        _ => Vec::new(),
    }
}

/// Returns what git printed, which is gathered in unnamed files in `scratch`.
pub(super) fn run(git: &mut Command, scratch: &Path, limit: Duration) -> Result<String> {
    let mut stdout = tempfile::tempfile_in(scratch).at(scratch)?;
    let mut stderr = tempfile::tempfile_in(scratch).at(scratch)?;
    git.process_group(0)
        .stdin(Stdio::null())
        .stdout(stdout.try_clone().at(scratch)?)
        .stderr(stderr.try_clone().at(scratch)?);
    let program = Path::new("git");
    let mut child = git.spawn().at(program)?;

    let began = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait().at(program)? {
            break status;
        }
        if began.elapsed() > limit {
            if killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL).is_ok() {
                let _ = child.wait();
            }
            return Err(Error::other(program, format!("it took more than {} s", limit.as_secs())));
        }
        thread::sleep((began.elapsed() / 10).clamp(SHORTEST_POLL, LONGEST_POLL));
    };

    let file = if status.success() { &mut stdout } else { &mut stderr };
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.take(MAX_OUTPUT).read_to_end(&mut bytes)).at(scratch)?;
    let text = String::from_utf8_lossy(&bytes);
    if !status.success() {
        return Err(Error::other(program, cause(&text)));
    }
    // The start of a list of branches must not pass for all of it.
    if bytes.len() as u64 == MAX_OUTPUT {
        return Err(Error::other(program, format!("it printed {} MiB or more", MAX_OUTPUT >> 20)));
    }
    Ok(text.into())
}

/// Returns git's first error, without any URL that holds a login.
fn cause(stderr: &str) -> String {
    let line = stderr
        .lines()
        .find(|line| !line.is_empty() && !line.starts_with("warning"))
        .unwrap_or("it failed");
    let is_secret = |word: &str| word.contains("://") && word.contains('@');
    let words: Vec<_> =
        line.split(' ').map(|word| if is_secret(word) { "(the remote)" } else { word }).collect();
    format!("{:.500}", words.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_may_follow_a_server_to_https_and_nowhere_else() {
        assert_eq!(origins("http://a.test/r.git"), ["http://a.test", "https://a.test"]);
        assert_eq!(origins("https://a.test:8443/r.git"), ["https://a.test:8443"]);
        for url in ["git@a.test:r.git", "ssh://git@a.test/r", "file:///r", "https:///r"] {
            assert_eq!(origins(url), [""; 0], "{url}");
        }
    }
}
