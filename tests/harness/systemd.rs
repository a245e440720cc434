//! A real systemd, as a user manager in namespaces of its own.
//!
//! It sees overlays in place of /etc, /usr and /var, so a test can install a package and use the
//! standard paths, and the machine keeps none of it. It needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Daemon, Ran, Site, binary, repository, run, wait_until};

const RUNTIME_DIR: &str = "/run/manager";

/// The script that mounts the overlays and starts the manager. `$1` is its runtime directory.
const SANDBOX: &str = r#"
set -e
mount -t tmpfs scratch /run
for dir in etc usr var; do
  layer="/run/layers/$dir"
  mkdir -p "$layer/upper" "$layer/work"
  mount -t overlay -o "lowerdir=/$dir,upperdir=$layer/upper,workdir=$layer/work" overlay "/$dir"
done
rm -rf /etc/salt /var/cache/salt /var/log/salt
mount -t tmpfs scratch /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/systemd/system /run/units /run/empty "$1"
# The hardening options need these, which PID 1 would have made.
ln -s "$1/systemd/inaccessible" /run/systemd/inaccessible
for target in default basic network-online sockets; do
  echo '[Unit]' >"/run/units/$target.target"
done
exec env -i XDG_RUNTIME_DIR="$1" XDG_CONFIG_HOME=/run/config \
  SYSTEMD_UNIT_PATH=/run/config/systemd/user:/run/units \
  SYSTEMD_GENERATOR_PATH=/run/empty \
  SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/empty /lib/systemd/systemd --user --log-target=console
"#;

pub struct Systemd<'a> {
    site: &'a Site,
    manager: Daemon,
    cgroup: PathBuf,
}

impl<'a> Systemd<'a> {
    pub const NEEDS: &'static [&'static str] =
        &["root", "systemctl", "unshare", "nsenter", "findmnt"];

    /// Starts the manager, and writes an `/etc/salt/master` that has the site's address and
    /// Salt's standard paths.
    pub fn start(site: &'a Site) -> Self {
        let flags = ["--noheadings", "--list", "--types=cgroup2", "--output=TARGET"];
        let hierarchies = run(Command::new("findmnt").args(flags)).ok().out;
        let cgroup = Path::new(hierarchies.lines().next().unwrap())
            .join(format!("saltern-test-{}", site.host));
        fs::create_dir(&cgroup).unwrap();
        let enter =
            r#"echo $$ >"$1/cgroup.procs" && exec unshare --mount --cgroup sh -c "$2" sh "$3""#;
        let manager = Daemon::start(
            Command::new("sh").args(["-c", enter, "sh"]).arg(&cgroup).args([SANDBOX, RUNTIME_DIR]),
            &site.path("systemd.out"),
        );
        let mut systemd = Self { site, manager, cgroup };
        // Until the manager runs, the overlays may not be in place, and nothing may be run inside.
        wait_until("systemd to run", || {
            assert!(systemd.manager.is_running(), "systemd did not start");
            fs::read_to_string(format!("/proc/{}/comm", systemd.manager.pid()))
                .is_ok_and(|name| name == "systemd\n")
        });
        wait_until("systemd to answer", || {
            systemd.shell("systemctl is-active default.target").code == 0
        });
        let ports = [site.publish_address().port(), site.request_address().port()];
        systemd.write(
            "/etc/salt/master",
            &format!(
                "interface: $HOST\npublish_port: {}\nret_port: {}\nworker_threads: 2\n",
                ports[0], ports[1]
            ),
        );
        // Scripts that call for the system's manager get this one.
        systemd.write(
            "/usr/local/sbin/systemctl",
            "#!/bin/sh\n[ \"$1\" != --system ] || shift\nexec /bin/systemctl --user \"$@\"\n",
        );
        // The system's manager takes notices from a service that has given up root.
        systemd
            .shell(
                "chmod +x /usr/local/sbin/systemctl && chmod 777 $XDG_RUNTIME_DIR/systemd/notify",
            )
            .ok();
        systemd
    }

    /// Puts the built binary and the shipped units in place, with `drop_in` laid over the service.
    pub fn install(&self, drop_in: &str) {
        let units = repository().join("packaging");
        self.shell(&format!(
            "cp '{}' /usr/bin/ && cp '{}'/saltern.s* /run/units/",
            binary().display(),
            units.display()
        ))
        .ok();
        self.load_units(drop_in);
    }

    pub fn load_units(&self, drop_in: &str) {
        // There is no journal here.
        self.write(
            "/run/units/saltern.service.d/test.conf",
            &format!("[Service]\nStandardOutput=append:/run/saltern.out\n{drop_in}"),
        );
        self.shell("systemctl daemon-reload").ok();
    }

    /// Runs a script in the manager's mount namespace.
    pub fn shell(&self, script: &str) -> Ran {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.manager.pid())).args(["--mount", "sh", "-c"]);
        command.arg(format!(
            "systemctl() {{ /bin/systemctl --user \"$@\"; }}\n{}",
            self.site.expand(script)
        ));
        run(command
            .env_clear()
            .env("PATH", "/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env("XDG_RUNTIME_DIR", RUNTIME_DIR))
    }

    /// Writes a file in the manager's mount namespace.
    pub fn write(&self, path: &str, text: &str) {
        self.site.write("handover", text);
        self.shell(&format!("install -D -m 644 $ROOT/handover '{path}'")).ok();
    }

    /// Returns a property of `saltern.service`.
    pub fn property(&self, name: &str) -> String {
        let shown =
            self.shell(&format!("systemctl show --value --property={name} saltern.service")).ok();
        shown.out.trim().into()
    }
}

impl Drop for Systemd<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = format!("/proc/{}/root/run/saltern.out", self.manager.pid());
            eprintln!("{}", fs::read_to_string(output).unwrap_or_default());
        }
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        wait_until("the manager's processes to end", || remove_cgroup(&self.cgroup));
    }
}

/// Removes a cgroup and those below it. Returns false while any of them has a process.
fn remove_cgroup(cgroup: &Path) -> bool {
    if let Ok(entries) = fs::read_dir(cgroup) {
        for child in entries.flatten().filter(|entry| entry.path().is_dir()) {
            remove_cgroup(&child.path());
        }
    }
    fs::remove_dir(cgroup).is_ok()
}
