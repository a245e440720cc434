//! Simulated minions that speak the real protocol, and count all that happens to them.

mod ledger;
mod member;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use saltern_common::crypto::PrivateKey;
use saltern_master::control::protocol::Site;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::{JoinSet, LocalSet};

pub use ledger::{Balance, Ledger};

use crate::client::block_on;
use crate::client::minion::Identity;

/// A nodegroup that holds one made-up id, `edition-N`. Busy minions read it, and so tell which
/// edition of the configuration answered them.
pub const EDITION_GROUP: &str = "edition";

pub struct Plan {
    pub minions: u32,
    pub prefix: String,
    /// The pause between each minion's requests. Without it they only answer jobs.
    pub busy: Option<Duration>,
}

#[derive(Default, Serialize)]
pub struct Tally {
    /// Signed in, subscribed, and with a pillar.
    pub started: Count,
    pub sign_ins: Count,
    pub requests: Count,
    pub jobs: Count,
    pub returns: Count,
    /// Requests that failed and connections that broke. Each makes its minion connect again.
    pub failures: Count,
    /// Answers from an edition older than [`Swarm::expect_edition`] had named when they were asked for.
    pub stale_answers: Count,
    #[serde(skip)]
    edition: AtomicU64,
    #[serde(skip)]
    first_failure: std::sync::OnceLock<String>,
}

#[derive(Default, Serialize)]
pub struct Count(AtomicU64);

pub struct Swarm {
    pub tally: Arc<Tally>,
    task: Background<()>,
}

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    fn add(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Tally {
    pub fn first_failure(&self) -> Option<&str> {
        self.first_failure.get().map(String::as_str)
    }
}

impl Swarm {
    pub fn start(site: &Site, plan: Plan) -> Result<Self> {
        let address = site.request_address;
        ensure!(
            address.ip().is_loopback(),
            "a swarm runs only against a master on loopback, and this one is on {address}"
        );
        let (identity, tally) = (identity(site)?, Arc::<Tally>::default());
        let counted = Arc::clone(&tally);
        let task = Background::start(move |stop| async move {
            let mut members = JoinSet::new();
            for number in 1..=plan.minions {
                let (identity, tally) = (Arc::clone(&identity), Arc::clone(&counted));
                let member = member::Member {
                    id: format!("{}{number}", plan.prefix),
                    number,
                    address,
                    identity,
                    busy: plan.busy,
                    tally,
                };
                members.spawn_local(member.live(stop.clone()));
            }
            members.join_all().await;
            Ok(())
        });
        Ok(Self { tally, task })
    }

    pub fn expect_edition(&self, edition: u64) {
        self.tally.edition.store(edition, Ordering::SeqCst);
    }

    /// Waits for the requests in flight, so that each is counted as answered or as failed.
    pub fn stop(self) -> Result<Arc<Tally>> {
        self.task.finish().map(|()| self.tally)
    }
}

/// The key is kept, or the master would deny the next swarm's minions.
fn identity(site: &Site) -> Result<Arc<Identity>> {
    let path = site.cachedir.join("saltern-swarm.pem");
    if !path.exists() {
        Draft::new(
            &path,
            PrivateKey::generate(2048)?.pem(None)?.expose().as_bytes(),
            PRIVATE_FILE,
        )?
        .create()?;
    }
    Identity::new(PrivateKey::parse(&disk::read(&path)?.unwrap_or_default(), None)?)
}

/// Asked to end, or dropped.
#[derive(Clone)]
struct Stop(watch::Receiver<bool>);

impl Stop {
    fn is_asked(&self) -> bool {
        *self.0.borrow() || self.0.has_changed().is_err()
    }

    async fn asked(&self) {
        let _ = self.0.clone().wait_for(|stop| *stop).await;
    }
}

/// Asynchronous work on a thread of its own.
struct Background<T> {
    stop: watch::Sender<bool>,
    thread: JoinHandle<Result<T>>,
}

impl<T: Send + 'static> Background<T> {
    fn start<Work: Future<Output = Result<T>>>(
        work: impl FnOnce(Stop) -> Work + Send + 'static,
    ) -> Self {
        let (stop, stopped) = watch::channel(false);
        Self {
            stop,
            thread: thread::spawn(move || block_on(LocalSet::new().run_until(work(Stop(stopped))))),
        }
    }

    fn finish(self) -> Result<T> {
        self.stop.send_replace(true);
        self.thread.join().map_err(|_| anyhow!("the simulation panicked"))?
    }
}
