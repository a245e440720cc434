//! `saltern master`.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Result, bail, ensure};
use saltern_common::{Map, crypto};
use saltern_master::Options;

use crate::arguments::MasterArgs;
use crate::output::{NOTABLE, Output, paint};

const START_DEADLINE: Duration = Duration::from_secs(120);
/// This is how often a start in the background looks whether the master has exited.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) fn run(dir: &Path, args: &MasterArgs, output: &Output) -> Result<bool> {
    if args.detached {
        // This fails after an upgrade, when the process leads its own session already.
        let _ = nix::unistd::setsid();
    } else if args.daemon {
        start_in_background(output)?;
        return Ok(true);
    }

    let overrides = overrides(args);
    saltern_master::run(Options { config_dir: dir.into(), overrides, last_good: args.last_good })?;
    Ok(true)
}

/// Returns the settings that were given as flags.
fn overrides(args: &MasterArgs) -> Map {
    let flags = [
        ("log_level", &args.log_level),
        ("log_file", &args.log_file),
        ("log_level_logfile", &args.log_file_level),
        ("user", &args.user),
        ("pidfile", &args.pid_file),
    ];
    let mut overrides = Map::new();
    for (setting, value) in flags {
        if let Some(value) = value {
            overrides.set(setting, value);
        }
    }
    overrides
}

/// Starts a second copy of this command and waits, as systemd would, until that reports that it is
/// ready. So a start that fails is an error here.
fn start_in_background(output: &Output) -> Result<()> {
    // The master may run as another user by the time that it reports, so anyone may write to the
    // socket. Its path cannot be guessed.
    let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o711)).tempdir()?;
    let socket_path = dir.path().join(crypto::nonce()?);
    let socket = UnixDatagram::bind(&socket_path)?;
    fs::set_permissions(&socket_path, Permissions::from_mode(0o666))?;
    socket.set_read_timeout(Some(POLL_INTERVAL))?;

    let mut master = spawn_detached(&socket_path)?;
    saltern_master::signals::unblock();
    let stderr = master.stderr.take();
    let stderr_reader = thread::spawn(move || io::read_to_string(stderr?).ok());

    let began = Instant::now();
    while master.try_wait()?.is_none() {
        if let Some(status) = receive_ready_status(&socket) {
            // With `--last-good`, a master can be ready although its files were rejected.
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

    let errors = stderr_reader.join().ok().flatten().unwrap_or_default();
    bail!("{}\nthe master did not start", errors.trim_end().replace("error: ", ""))
}

fn spawn_detached(notify_socket: &Path) -> io::Result<Child> {
    let mut arguments = env::args_os();
    Command::new(env::current_exe()?)
        // An upgrade finds the new binary by this name, which may be a link.
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .arg("--detached")
        .env("NOTIFY_SOCKET", notify_socket)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
}

/// Returns the master's status line, if its next notification says that it is ready.
fn receive_ready_status(socket: &UnixDatagram) -> Option<String> {
    let mut buffer = [0; 4096];
    let length = socket.recv(&mut buffer).ok()?;
    let notification = String::from_utf8_lossy(&buffer[..length]);
    notification.strip_prefix("READY=1\nSTATUS=").map(String::from)
}
