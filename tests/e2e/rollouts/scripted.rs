//! Members whose every answer a test chooses.

use saltern::client::minion::Subscription;
use saltern_common::{Map, Value, map};
use saltern_tests::{FakeMinion, Master, Site, block_on, wait_for};
use serde_json::Value as Json;

pub(crate) struct Scripted {
    pub minion: FakeMinion,
    jobs: Subscription,
}

impl Scripted {
    pub(crate) fn join(master: &Master<'_>, id: &str) -> Self {
        let (minion, jobs) = master.member(id);
        Self { minion, jobs }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, function: &str) -> Map {
        let job = block_on(self.jobs.next_job()).unwrap();
        assert_eq!(job.text("fun"), Some(function), "{}", job.to_json());
        job
    }

    pub(crate) fn answer(&mut self, job: &Map, answer: impl Into<Value>) {
        let mut load = job.clone();
        load.set("return", answer);
        self.minion.ask("_return", load);
    }

    #[track_caller]
    pub(crate) fn answer_check(&mut self, outcome: &str, revision: &str) {
        let check = self.expect("saltern_service.check");
        self.answer(&check, map! { "outcome" => outcome, "revision" => revision });
    }

    #[track_caller]
    pub(crate) fn answer_turn(&mut self, outcome: &str) {
        let turn = self.expect("saltern_service.turn");
        self.answer(&turn, map! { "outcome" => outcome, "reason" => "so it says" });
    }

    /// Jobs keep their order, so a ping shows that none came before it.
    #[track_caller]
    pub(crate) fn has_no_job(&mut self, master: &Master<'_>) {
        master.ping(&self.minion.0.id);
        self.expect("test.ping");
    }
}

pub(crate) fn status(site: &Site, name: &str) -> Json {
    site.json(&["rollout", "status", name])
}

/// Waits for the first status that is not `checking`.
pub(crate) fn verdict(site: &Site, name: &str) -> Json {
    wait_for("a verdict", || {
        Some(status(site, name)).filter(|status| status["state"] != "checking")
    })
}
