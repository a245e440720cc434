//! A running saltern master, and the ways to look at it and drive it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use saltern::client::control::{self, Control};
use saltern::client::minion::Subscription;
use saltern::client::publisher::{Job, Published, Publisher};
use saltern::swarm::{Plan, Profile, Swarm};
use saltern_common::Value;
use saltern_master::control::protocol::{self, Outcome, ReloadReport, Status};

use crate::{Daemon, Events, FakeMinion, Site, block_on, wait_until};

pub struct Master<'a> {
    pub daemon: Daemon,
    site: &'a Site,
}

impl<'a> Master<'a> {
    pub fn spawn(site: &'a Site, command: &mut Command) -> Self {
        Self { daemon: Daemon::start(command, &site.path("master.out")), site }
    }

    /// Waits until the master answers and has finished its start.
    pub fn ready(mut self) -> Self {
        wait_until("the master to answer", || {
            assert!(self.daemon.is_running(), "the master ended");
            self.try_status().is_some_and(|status| status.pid as i32 == self.pid())
        });
        // The master looks at its files once more after its start, and would take a test's first
        // edit. A dry run waits behind that look.
        let mut control = Control::connect(&self.site.path("etc")).unwrap();
        control.ask::<ReloadReport>(&protocol::Command::Reload { dry_run: true }).unwrap();
        self
    }

    pub fn pid(&self) -> i32 {
        self.daemon.pid()
    }

    pub fn status(&self) -> Status {
        self.try_status().unwrap()
    }

    fn try_status(&self) -> Option<Status> {
        Control::connect(&self.site.path("etc")).ok()?.ask(&protocol::Command::Status {}).ok()
    }

    /// Returns the workers' process ids.
    pub fn workers(&self) -> Vec<i32> {
        self.status().workers.iter().map(|worker| worker.pid as i32).collect()
    }

    pub fn reload(&self) -> ReloadReport {
        let mut control = Control::connect(&self.site.path("etc")).unwrap();
        control.ask(&protocol::Command::Reload { dry_run: false }).unwrap()
    }

    #[track_caller]
    pub fn upgrade(&self) -> serde_json::Value {
        let report = self.site.json(&["upgrade"]);
        assert_eq!(report["result"], "upgraded");
        report
    }

    /// Writes `settings` to the file `master`, and asserts that a reload applies them.
    #[track_caller]
    pub fn apply(&self, settings: &str) {
        self.site.configure(settings);
        let report = self.reload();
        assert_eq!(report.result, Outcome::Applied, "{:?}", report.errors);
    }

    pub fn addresses(&self) -> protocol::Site {
        control::site(&self.site.path("etc")).unwrap()
    }

    /// Returns a reader that sees every event from this moment on.
    pub fn events(&self) -> Events {
        let events = Events::connect(&self.addresses());
        events.until_now();
        events
    }

    /// Returns a minion that is accepted and signed in.
    pub fn minion(&self, id: &str) -> FakeMinion {
        self.site.write(&format!("pki/minions/{id}"), &crate::identity(0).public_pem);
        let mut minion = FakeMinion::connect(self.addresses().request_address, id, 0);
        assert_eq!(minion.sign_in(), saltern::client::minion::SignIn::Accepted);
        minion
    }

    /// Returns a minion that has also subscribed and answered its probe, so that it is alive.
    pub fn member(&self, id: &str) -> (FakeMinion, Subscription) {
        let mut minion = self.minion(id);
        let mut jobs = minion.subscribe("");
        minion.answer_probe(&mut jobs);
        (minion, jobs)
    }

    pub fn presence(&self, id: &str) -> String {
        self.site.json(&["members", id])["members"][0]["status"].as_str().unwrap_or_default().into()
    }

    #[track_caller]
    pub fn wait_for_presence(&self, id: &str, status: &str) {
        wait_until(&format!("{id} to be {status}"), || self.presence(id) == status);
    }

    /// Starts simulated minions and waits for all of them. The master needs `auto_accept`.
    pub fn swarm(&self, minions: u32, busy: Option<Duration>) -> Swarm {
        let plan = Plan { minions, prefix: "m".into(), busy };
        let swarm = Swarm::start(&self.addresses(), plan).unwrap();
        wait_until("the swarm to start", || swarm.tally.started.get() >= minions.into());
        swarm
    }

    /// Starts minions of the real profile, and waits until all are alive.
    pub fn real_swarm(&self, minions: u32) -> Swarm {
        let events = self.events();
        let plan = Plan { minions, prefix: "m".into(), busy: None };
        let swarm = Swarm::start_as(Profile::Real, &self.addresses(), plan).unwrap();
        for _ in 0..minions {
            events.next("saltern/member/*/alive");
        }
        swarm
    }

    pub fn publisher(&self) -> Publisher {
        block_on(Publisher::connect(&self.addresses())).unwrap()
    }

    pub fn publish(
        &self,
        kind: &str,
        target: &str,
        function: &str,
        arguments: Vec<Value>,
    ) -> Published {
        let job = Job { kind, target: target.into(), function: function.into(), arguments };
        block_on(self.publisher().publish(job)).unwrap()
    }

    pub fn ping(&self, target: &str) -> Published {
        self.publish("glob", target, "test.ping", Vec::new())
    }

    /// The page that `saltern.metrics` serves on this port.
    pub fn metrics(&self, port: u16) -> String {
        let mut stream = TcpStream::connect((self.site.host, port)).unwrap();
        let mut page = String::new();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        assert!(page.starts_with("HTTP/1.1 200"), "{page}");
        page
    }

    /// Returns the value of the series that is written as `name`, with its labels, or else 0.
    pub fn metric(&self, port: u16, name: &str) -> f64 {
        let page = self.metrics(port);
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("`{text}` in the log"), || self.daemon.output().contains(text));
    }
}
