//! The counts that the minions of a swarm keep together.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

/// The name of a nodegroup that holds one made-up id, `edition-N`, where N rises with each edit of
/// the configuration. Busy minions read it to tell which edition answered them.
pub const EDITION_GROUP: &str = "edition";

#[derive(Default, Serialize)]
pub struct Tally {
    /// How many times a minion has signed in, subscribed and got its pillar.
    pub started: Count,
    pub sign_ins: Count,
    pub requests: Count,
    pub jobs: Count,
    /// The jobs that reached a minion of a cluster a second time.
    pub jobs_repeated: Count,
    pub returns: Count,
    /// The tries that went unanswered for as long as a stock minion waits.
    pub timeouts: Count,
    /// The returns that no try had an answer to. The master may have stored them all the same.
    pub returns_given_up: Count,
    /// The requests that failed and the connections that broke. Each makes its minion reconnect.
    pub failures: Count,
    /// The answers that came from an older edition than was expected when their request was sent.
    pub stale_answers: Count,
    #[serde(skip)]
    pub(super) expected_edition: AtomicU64,
    #[serde(skip)]
    pub(super) first_failure: OnceLock<String>,
}

#[derive(Default, Serialize)]
pub struct Count(AtomicU64);

impl Tally {
    pub fn first_failure(&self) -> Option<&str> {
        self.first_failure.get().map(String::as_str)
    }
}

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    pub(super) fn increment(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}
