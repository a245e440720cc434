//! The scratch folder and the loopback address on which one master runs.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use saltern_config::yaml;
use saltern_store::disk::{Draft, SHARED_FILE};
use tempfile::TempDir;

use crate::peers::master_pem;
use crate::{Master, Ran, run};

/// Below the range from which the kernel gives ports to clients.
const PUBLISH_PORT: u16 = 24505;
const RET_PORT: u16 = 24506;

/// Returns the root of saltern's own source tree.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns the `saltern` that was built beside the running test.
pub fn binary() -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("saltern");
    assert!(path.exists(), "{} is not built; use tests/run", path.display());
    path
}

/// The directories of one master, with a loopback address that no other test has.
pub struct Site {
    root: TempDir,
    pub host: Ipv4Addr,
}

impl Site {
    /// `settings` is laid over the few that keep a master inside its folder.
    pub fn new(settings: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed));
        // The folder is directly under /tmp, because a socket's path has to be short.
        let root = tempfile::Builder::new()
            .prefix("st")
            .permissions(PermissionsExt::from_mode(0o755))
            .tempdir_in("/tmp")
            .unwrap();
        let site = Self { root, host };
        site.configure(settings);
        site.write("pki/master.pem", master_pem());
        site
    }

    /// Replaces the file `master`. Settings of an earlier call do not stay.
    pub fn configure(&self, settings: &str) {
        let root = self.root.path().display();
        let host = self.host;
        let base = format!(
            "{{root_dir: {root}, pki_dir: pki, cachedir: cache, sock_dir: run, \
             log_file: log/master, pidfile: master.pid, interface: {host}, \
             publish_port: {PUBLISH_PORT}, ret_port: {RET_PORT}, worker_threads: 2, \
             file_roots: {{base: [{root}/states]}}, pillar_roots: {{base: [{root}/pillar]}}}}"
        );
        let mut all = yaml::parse(&base).unwrap().into_map().unwrap();
        all.extend(yaml::parse(&self.expand(settings)).unwrap().into_map().unwrap_or_default());
        self.write("etc/master", &yaml::emit(&all.into()));
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// Puts this site's folder in place of `$ROOT`, and its address in place of `$HOST`.
    pub fn expand(&self, text: &str) -> String {
        text.replace("$ROOT", self.root.path().to_str().unwrap())
            .replace("$HOST", &self.host.to_string())
    }

    /// Expands `text`, and writes it whole, by rename.
    pub fn write(&self, relative: &str, text: &str) {
        let text = self.expand(text);
        Draft::new(&self.path(relative), text.as_bytes(), SHARED_FILE).unwrap().replace().unwrap();
    }

    /// Returns the text of a file, which is empty if the file is missing.
    pub fn read(&self, relative: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(relative)).unwrap_or_default()).into()
    }

    /// Whether the master has written `text` to its database, though it may have deleted it since.
    pub fn has_stored(&self, text: &str) -> bool {
        ["db-wal", "db"]
            .iter()
            .any(|suffix| self.read(&format!("cache/saltern/state.{suffix}")).contains(text))
    }

    pub fn mode(&self, relative: &str) -> u32 {
        fs::metadata(self.path(relative)).unwrap().permissions().mode() & 0o777
    }

    /// Puts these programs of the machine's on saltern's PATH.
    pub fn lend(&self, programs: &[&str]) {
        fs::create_dir_all(self.path("bin")).unwrap();
        for program in programs {
            let found = crate::locate(program).unwrap_or_else(|| panic!("{program} is missing"));
            std::os::unix::fs::symlink(found, self.path("bin").join(program)).unwrap();
        }
    }

    pub fn request_address(&self) -> SocketAddr {
        (self.host, RET_PORT).into()
    }

    pub fn publish_address(&self) -> SocketAddr {
        (self.host, PUBLISH_PORT).into()
    }

    /// Prepares a `saltern` command for this site, with its arguments expanded.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(&binary(), arguments)
    }

    /// Puts a link at `$ROOT/saltern`, as a package would put a binary.
    pub fn install(&self, binary: &Path) {
        std::os::unix::fs::symlink(binary, self.path("saltern.new")).unwrap();
        fs::rename(self.path("saltern.new"), self.path("saltern")).unwrap();
    }

    /// Starts a master through the link that `install` replaces, so that it can be upgraded.
    pub fn start_installed(&self) -> Master<'_> {
        self.install(&binary());
        Master::spawn(self, &mut self.command_of(&self.path("saltern"), &["master"])).ready()
    }

    /// Starts a master from a shell that first runs `script`, with a mount table of its own.
    pub fn start_after(&self, script: &str) -> Master<'_> {
        let script = format!("PATH=/usr/bin:/bin; {script} && PATH=$ROOT/bin exec \"$0\" \"$@\"");
        let unshare = crate::locate("unshare").unwrap();
        let binary = binary();
        let arguments = ["--mount", "/bin/sh", "-c", &script, binary.to_str().unwrap(), "master"];
        Master::spawn(self, &mut self.command_of(&unshare, &arguments)).ready()
    }

    fn command_of(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.iter().map(|argument| self.expand(argument)))
            .arg("-c")
            .arg(self.path("etc"));
        // PATH has only what a test has lent, so there is no Python. If the test has lent Salt,
        // PATH also has the system's programs, which Salt needs.
        let system =
            if self.path("bin/salt").exists() { ":/usr/sbin:/usr/bin:/sbin:/bin" } else { "" };
        command.env_clear().env("PATH", self.expand("$ROOT/bin") + system).stdin(Stdio::null());
        command.env("PYTHONPATH", repository().join("tests/oracle"));
        command
    }

    pub fn saltern(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// Runs a command with `--json`, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> serde_json::Value {
        run(self.command(arguments).arg("--json")).ok().json()
    }

    pub fn start(&self) -> Master<'_> {
        Master::spawn(self, &mut self.command(&["master"])).ready()
    }
}
