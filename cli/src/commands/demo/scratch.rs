//! A real master that has all of its files in a temporary directory.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use saltern_common::{Map, Value, map};
use saltern_config::yaml;
use tempfile::TempDir;

use crate::arguments::DemoArgs;

const NODEGROUPS_FILE: &str = "master.d/groups.conf";

/// Dropping this kills the master and then removes its directory, unless it has been kept.
pub(super) struct ScratchMaster {
    process: Child,
    dir: TempDir,
    is_kept: bool,
}

impl ScratchMaster {
    pub(super) fn start(args: &DemoArgs, nodegroups: &str) -> io::Result<Self> {
        Self::spawn(Map::new(), nodegroups, args.keep)
    }

    /// `changes` take the place of the usual settings.
    pub(super) fn start_with(changes: Map) -> io::Result<Self> {
        Self::spawn(changes, "", false)
    }

    fn spawn(changes: Map, nodegroups: &str, is_detached: bool) -> io::Result<Self> {
        let dir = tempfile::Builder::new().prefix("saltern-").tempdir()?;
        let root = dir.path();
        for name in ["master.d", "states", "pillar"] {
            fs::create_dir(root.join(name))?;
        }
        let mut settings = settings(root)?;
        settings.extend(changes);
        fs::write(root.join("master"), yaml::emit(&settings.into()))?;
        fs::write(root.join(NODEGROUPS_FILE), nodegroups)?;
        fs::write(root.join("pillar/top.sls"), "base:\n  '*': [greeting]\n")?;
        fs::write(root.join("pillar/greeting.sls"), "greeting: Hello, {{ grains['id'] }}\n")?;

        let mut command = saltern_command(root)?;
        if is_detached {
            detach(&mut command);
        }
        let process = command.arg("master").spawn()?;
        Ok(Self { process, dir, is_kept: false })
    }

    pub(super) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(super) fn write_nodegroups(&self, text: &str) -> io::Result<()> {
        fs::write(self.dir().join(NODEGROUPS_FILE), text)
    }

    /// Lets the master and its directory outlive this process. Returns the master's process id.
    pub(super) fn keep(&mut self) -> u32 {
        self.is_kept = true;
        self.dir.disable_cleanup(true);
        self.process.id()
    }
}

impl Drop for ScratchMaster {
    fn drop(&mut self) {
        if !self.is_kept && self.process.kill().is_ok() {
            let _ = self.process.wait();
        }
    }
}

/// Returns a command that runs this binary on the configuration in `dir`.
pub(super) fn saltern_command(dir: &Path) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg("-c")
        .arg(dir)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    Ok(command)
}

/// A process that outlives the demo must not hold on to the demo's terminal or pipe.
pub(super) fn detach(command: &mut Command) {
    command.process_group(0).stderr(Stdio::null());
}

/// The kernel picks the ports, which are released again when this function returns.
pub(super) fn free_ports<const N: usize>() -> io::Result<[u16; N]> {
    let mut listeners = Vec::new();
    let mut ports = [0; N];
    for port in &mut ports {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        *port = listener.local_addr()?.port();
        listeners.push(listener);
    }
    Ok(ports)
}

fn settings(root: &Path) -> io::Result<Map> {
    let [publish_port, request_port] = free_ports()?;

    let path = |name: &str| root.join(name).to_string_lossy().into_owned();
    Ok(map! {
        "root_dir" => path(""),
        "sock_dir" => "run",
        "interface" => "127.0.0.1",
        "publish_port" => publish_port,
        "ret_port" => request_port,
        "auto_accept" => true,
        "log_level" => "quiet",
        "log_level_logfile" => "info",
        "file_roots" => map! { "base" => Value::from_iter([path("states")]) },
        "pillar_roots" => map! { "base" => Value::from_iter([path("pillar")]) },
    })
}
