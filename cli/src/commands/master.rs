use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail, ensure};
use saltern_common::Value;
use saltern_master::Options;

use crate::arguments::Master;
use crate::output::{NOTABLE, Output, paint};

const START_DEADLINE: Duration = Duration::from_secs(120);

pub(super) fn run(dir: &Path, flags: &Master, output: &Output) -> Result<bool> {
    if flags.detached {
        // After an upgrade it has its session already.
        let _ = nix::unistd::setsid();
    } else if flags.daemon {
        return start_in_background(output).map(|()| true);
    }
    let settings = [
        ("log_level", &flags.log_level),
        ("log_file", &flags.log_file),
        ("log_level_logfile", &flags.log_file_level),
        ("user", &flags.user),
        ("pidfile", &flags.pid_file),
    ];
    let overrides = settings
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), Value::from(value.as_ref()?))))
        .collect();
    saltern_master::run(Options { config_dir: dir.into(), overrides, last_good: flags.last_good })
        .map(|()| true)
}

/// Plays systemd's part for a second copy of this command, so a start that fails is an error here.
fn start_in_background(output: &Output) -> Result<()> {
    // The master may be another user by the time that it reports. The path is unguessable.
    let dir = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o711)).tempdir()?;
    let path = dir.path().join(saltern_common::crypto::nonce()?);
    let notices = UnixDatagram::bind(&path)?;
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
    notices.set_read_timeout(Some(Duration::from_millis(20)))?;

    let mut command = Command::new(env::current_exe()?);
    // An upgrade goes by this name, which may be a link.
    command.arg0(env::args_os().next().unwrap_or_default());
    command.args(env::args_os().skip(1)).arg("--detached").env("NOTIFY_SOCKET", &path);
    let mut master =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    saltern_master::signals::unblock();
    let complaints = master.stderr.take().map(|mut stream| {
        thread::spawn(move || {
            let mut text = String::new();
            stream.read_to_string(&mut text).map(|_| text)
        })
    });
    let (began, mut notice) = (Instant::now(), [0; 4096]);
    while master.try_wait()?.is_none() {
        let said = notices
            .recv(&mut notice)
            .map(|len| String::from_utf8_lossy(&notice[..len]).into_owned())
            .unwrap_or_default();
        if let Some(status) = said.strip_prefix("READY=1\nSTATUS=") {
            if status.contains("rejected") {
                output.note(paint(NOTABLE, status.trim_end()));
            }
            return Ok(());
        }
        ensure!(
            began.elapsed() < START_DEADLINE,
            "the master, process {}, is still not ready; see its log",
            master.id()
        );
    }
    let complaints = complaints.and_then(|reader| reader.join().ok()?.ok()).unwrap_or_default();
    bail!("{}\nthe master did not start", complaints.trim_end().replace("error: ", ""))
}
