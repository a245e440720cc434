//! Stock Salt, from the virtual environments that `tests/run` makes.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use indoc::formatdoc;
use nix::unistd::{User, geteuid};
use serde_json::Value as Json;

use crate::{Daemon, Ran, Site, repository, run};

/// One release of stock Salt.
#[derive(Clone, Copy, Debug)]
pub struct Stock {
    pub series: u16,
    version: &'static str,
}

impl Stock {
    pub const V3006: Self = Self { series: 3006, version: "3006.29" };
    pub const V3008: Self = Self { series: 3008, version: "3008.4" };

    pub fn bin(self) -> PathBuf {
        let cache = std::env::var_os("SALTERN_TEST_CACHE")
            .expect("stock Salt is fetched by tests/run; run the tests through it");
        PathBuf::from(cache).join(format!("salt-{}/bin", self.version))
    }

    /// Makes a site that both this series and saltern can run on.
    pub fn site(self, settings: &str) -> Site {
        let site = Self::common_site(settings);
        site.write(
            "etc/master.d/series.conf",
            &format!("saltern: {{salt_version: {}}}", self.series),
        );
        site
    }

    /// Makes a site on which saltern finds this Salt installed. Its plug-ins go under `modules`.
    pub fn plugin_site(self, settings: &str) -> Site {
        let site = Self::common_site(settings);
        site.write("etc/master.d/modules.conf", "extension_modules: $ROOT/modules");
        site.lend(&[]);
        std::os::unix::fs::symlink(self.bin().join("salt"), site.path("bin/salt")).unwrap();
        site
    }

    fn common_site(settings: &str) -> Site {
        let site = Site::new(settings);
        site.write(
            "etc/master.d/stock.conf",
            &format!("user: {}\nenable_fqdns_grains: false\nid: master\n", user()),
        );
        site
    }

    pub fn command(self, program: &str) -> Command {
        let mut command = Command::new(self.bin().join(program));
        command
            .env("PYTHONPATH", repository().join("tests/oracle"))
            .env_remove("SUDO_USER")
            .stdin(Stdio::null());
        command
    }

    /// Runs one of the master's commands.
    pub fn run(self, site: &Site, program: &str, arguments: &[&str]) -> Ran {
        let mut command = self.command(program);
        command.arg("-c").arg(site.path("etc"));
        run(command.args(arguments.iter().map(|argument| site.expand(argument))))
    }

    /// Runs `salt`, asserts that it succeeds, and gives the minions' returns.
    #[track_caller]
    pub fn salt(self, site: &Site, arguments: &[&str]) -> Json {
        let arguments = [&["--out=json", "--static", "--timeout=60"], arguments].concat();
        self.run(site, "salt", &arguments).ok().json()
    }

    /// Runs `salt-run` with these words, and gives its result, or null if it has none.
    pub fn runner(self, site: &Site, words: &str) -> Json {
        let arguments = Vec::from_iter(words.split(' ').chain(["--out=json"]));
        // Some runners print their own events before their result.
        let out = self.run(site, "salt-run", &arguments).out;
        serde_json::Deserializer::from_str(&out).into_iter().flatten().last().unwrap_or_default()
    }

    /// Runs `salt-call` as the minion `id`, asserts that it succeeds, and gives its return.
    #[track_caller]
    pub fn call(self, site: &Site, id: &str, arguments: &[&str]) -> Json {
        let mut command = self.command("salt-call");
        command.arg("-c").arg(site.path(id)).arg("--out=json").args(arguments);
        run(&mut command).ok().json()["local"].take()
    }

    pub fn master(self, site: &Site) -> Daemon {
        Daemon::start(
            self.command("salt-master").arg("-c").arg(site.path("etc")),
            &site.path("salt-master.out"),
        )
    }

    /// Starts a master that makes its own key, which 3006 needs in order to sign anyone in, and
    /// waits until it listens.
    pub fn serving_master(self, site: &Site) -> Daemon {
        std::fs::remove_file(site.path("pki/master.pem")).unwrap();
        let master = self.master(site);
        crate::wait_until("salt-master", || {
            std::net::TcpStream::connect(site.request_address()).is_ok()
        });
        master
    }

    pub fn minion(self, site: &Site, id: &str, settings: &str) -> Daemon {
        self.configure_minion(site, id, settings);
        self.start_minion(site, id, &[])
    }

    pub fn configure_minion(self, site: &Site, id: &str, settings: &str) {
        let base = formatdoc! {"
            id: {id}
            user: {}
            root_dir: $ROOT/{id}
            pki_dir: pki
            cachedir: cache
            sock_dir: run
            master: $HOST
            master_port: {}
            enable_fqdns_grains: false
            acceptance_wait_time: 1
            random_reauth_delay: 1
            master_tries: -1
            recon_default: 100
            recon_max: 500
        ",
            user(),
            site.request_address().port(),
        };
        site.write(&format!("{id}/minion"), &(base + settings));
    }

    pub fn start_minion(self, site: &Site, id: &str, flags: &[&str]) -> Daemon {
        // A minion that was killed may linger as a zombie, which Salt takes for one that runs.
        let _ = std::fs::remove_dir_all(site.path(&format!("{id}/var/run")));
        Daemon::start(
            self.command("salt-minion").arg("-c").arg(site.path(id)).args(flags),
            &site.path(&format!("{id}.out")),
        )
    }

    /// Puts questions to `oracle/ask_salt.py`.
    pub fn ask(self, questions: &[Json]) -> Vec<Json> {
        let file = tempfile::NamedTempFile::new().unwrap();
        serde_json::to_writer(&file, questions).unwrap();
        let mut oracle = self.command("python");
        oracle
            .arg(repository().join("tests/oracle/ask_salt.py"))
            .stdin(File::open(file.path()).unwrap());
        serde_json::from_value(run(&mut oracle).ok().json()).unwrap()
    }
}

/// Returns the name of the user who runs the tests.
fn user() -> String {
    User::from_uid(geteuid()).unwrap().unwrap().name
}

/// Makes a test for each series out of a function that takes a [`Stock`].
#[macro_export]
macro_rules! on_both_series {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn salt_3006() {
                super::$test($crate::Stock::V3006);
            }

            #[test]
            fn salt_3008() {
                super::$test($crate::Stock::V3008);
            }
        }
    )+};
}
