//! Minions that keep a ledger of their own, of all that they are sent and told.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use saltern::client::minion::{Minion, SignIn};
use saltern_common::ipc::ROLLOUT_USER;
use saltern_common::{Map, lock, map, probe};
use saltern_tests::identity;
use tokio::time::{sleep, timeout};

const MOMENT: Duration = Duration::from_millis(20);

/// What the minions have seen, and what the test asks of them.
#[derive(Default)]
pub(crate) struct Ledger {
    /// The jid and the minion's id of each job that has arrived.
    pub(crate) delivered: Mutex<BTreeSet<(String, String)>>,
    pub(crate) delivered_twice: AtomicUsize,
    /// The jid and the minion's id of each return that the master has acknowledged.
    pub(crate) acknowledged: Mutex<Vec<(String, String)>>,
    /// Each member's turns in the rollout, by their tokens.
    pub(crate) turns: Mutex<BTreeSet<(String, String)>>,
    pub(crate) pillars: AtomicUsize,
    pub(crate) connections_to_cut: AtomicUsize,
    /// The id of a minion, each time that it has connected or has lost its connection.
    pub(crate) changes: Mutex<Vec<String>>,
    is_closed: AtomicBool,
}

/// Ends the minions' threads when it is dropped, even if the test fails.
pub(crate) struct CloseOnDrop<'a>(pub(crate) &'a Ledger);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_closed.store(true, SeqCst);
    }
}

pub(crate) fn result(jid: &str, id: &str) -> String {
    format!("{jid} on {id}\n").repeat(500)
}

impl Ledger {
    /// Acts as the minion `id` until the ledger is closed.
    pub(crate) fn run_minion(&self, address: SocketAddr, id: &str) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut unsent = None;
        while !self.is_closed.load(SeqCst) {
            runtime.block_on(async {
                self.serve(address, id, &mut unsent).await;
                lock(&self.changes).push(id.into());
                sleep(MOMENT).await;
            });
        }
    }

    /// Takes one of the cuts that the test has asked for, if any is left.
    fn take_cut(&self) -> bool {
        self.connections_to_cut.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
    }

    /// Serves until a connection breaks. Like a real minion, it first sends again a return that
    /// went unanswered.
    async fn serve(&self, address: SocketAddr, id: &str, unsent: &mut Option<Map>) -> Option<()> {
        let mut minion = Minion::connect(address, id, identity(0)).await.ok()?;
        assert_eq!(minion.sign_in(Map::new()).await.ok()?, SignIn::Accepted);
        let mut jobs = minion.subscribe("").await.ok()?;
        lock(&self.changes).push(id.into());
        while !self.is_closed.load(SeqCst) && !self.take_cut() {
            if let Some(load) = unsent {
                let jid = load.text("jid")?.to_owned();
                let answer = minion.request("_return", load.clone()).await.ok()?;
                // Text in place of an acknowledgement is a refusal.
                if answer.as_str().is_some() {
                    return None;
                }
                lock(&self.acknowledged).push((jid, id.into()));
                *unsent = None;
            }
            if id == "m0" && minion.pillar(Map::new()).await.ok()?.field("from_python").is_truthy()
            {
                self.pillars.fetch_add(1, SeqCst);
            }
            let Ok(frame) = timeout(MOMENT * 10, jobs.socket.receive()).await else { continue };
            let mut job = jobs.open(&frame.ok()?).expect("a job that is new");
            if probe::is_one(&job) {
                let arguments = job.take("arg");
                job.set("fun_args", arguments);
                minion.request("_return", job).await.ok()?;
                continue;
            }
            if job.text("user") == Some(ROLLOUT_USER) {
                minion.request("_return", self.take_turn(id, job)?).await.ok()?;
                continue;
            }
            let jid = job.text("jid")?;
            if !lock(&self.delivered).insert((jid.into(), id.into())) {
                self.delivered_twice.fetch_add(1, SeqCst);
            }
            *unsent =
                Some(map! { "jid" => jid, "fun" => "test.echo", "return" => result(jid, id) });
        }
        None
    }

    /// Answers as the minion extension does.
    fn take_turn(&self, id: &str, mut job: Map) -> Option<Map> {
        let token = job.field("arg").as_list()?.first()?.field("token").as_str().map(str::to_owned);
        let mut turns = lock(&self.turns);
        let outcome = match token {
            Some(token) => {
                turns.insert((id.into(), token));
                "healthy"
            }
            None if turns.iter().any(|(member, _)| member == id) => "current",
            None => "owed",
        };
        job.set("return", map! { "outcome" => outcome, "revision" => "1", "reason" => "" });
        Some(job)
    }
}

pub(crate) fn number_from_env(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |text| text.parse().unwrap())
}
