//! A real database, for the tests of returners.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};

use crate::{Daemon, Ran, Site, run, wait_until};

/// Debian's PostgreSQL, on a site's folder and reachable only by a socket there.
pub struct Postgres<'a> {
    site: &'a Site,
    server: Option<Daemon>,
}

impl<'a> Postgres<'a> {
    pub fn new(site: &'a Site) -> Self {
        let mut postgres = Self { site, server: None };
        std::fs::create_dir(site.path("pg")).unwrap();
        std::os::unix::fs::chown(site.path("pg"), Some(owner()), None).unwrap();
        let flags = ["--username=salt", "--auth=trust", "--no-sync", "--encoding=UTF8"];
        run(postgres.command("initdb").args(flags)).ok();
        postgres.start();
        postgres
    }

    pub fn start(&mut self) {
        let mut server = self.command("postgres");
        server.args(["-F", "-h", "", "-k"]).arg(self.site.path("pg"));
        self.server = Some(Daemon::start(&mut server, &self.site.path("postgres.out")));
        wait_until("PostgreSQL to answer", || self.query("select 1").code == 0);
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.end(Signal::SIGINT);
        }
    }

    pub fn query(&self, sql: &str) -> Ran {
        run(self.command("psql").args(["-At", "-U", "salt", "-c", sql, "postgres"]))
    }

    fn command(&self, program: &str) -> Command {
        let installed = saltern_config::expand_glob(
            Path::new("/usr/lib/postgresql"),
            &format!("*/bin/{program}"),
        );
        let mut command = Command::new(installed.unwrap().pop().unwrap());
        command
            .uid(owner())
            .current_dir("/")
            .env("PGDATA", self.site.path("pg/data"))
            .env("PGHOST", self.site.path("pg"));
        command
    }
}

impl Drop for Postgres<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Returns the server's user id. PostgreSQL refuses to run as root.
fn owner() -> u32 {
    if geteuid().is_root() {
        User::from_name("nobody").unwrap().unwrap().uid.as_raw()
    } else {
        geteuid().as_raw()
    }
}
