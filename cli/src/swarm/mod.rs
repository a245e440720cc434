//! Simulated minions that speak the real protocol, and count all that happens to them.

mod background;
mod channel;
mod functions;
mod highstate;
mod jobs;
mod minion;
mod profile;
mod scenery;
mod simulated;
mod tally;

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use background::Background;
pub use jobs::{JobCounts, JobTraffic};
pub use profile::Profile;
use saltern_client::minion::Identity;
use saltern_common::crypto::PrivateKey;
use saltern_protocol::ClientSettings;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};
use simulated::SimulatedMinion;
pub use tally::{Count, EDITION_GROUP, Tally};
use tokio::task::JoinSet;

/// The size and behaviour of a swarm.
pub struct Plan {
    pub minions: u32,
    /// The start of each minion's id. A number follows it, counting from 1.
    pub prefix: String,
    /// The pause between each minion's requests. Without it, the minions only answer jobs.
    pub busy: Option<Duration>,
}

/// A set of running minions, which stop when it is dropped.
pub struct Swarm {
    pub tally: Arc<Tally>,
    task: Background<()>,
}

impl Swarm {
    pub fn start(settings: &ClientSettings, plan: Plan) -> Result<Self> {
        Self::start_as(Profile::Small, settings, plan)
    }

    pub fn start_as(profile: Profile, settings: &ClientSettings, plan: Plan) -> Result<Self> {
        Self::spawn(profile, settings, vec![settings.request_address], false, plan)
    }

    /// Starts minions that are spread over the request ports of a cluster, or use its one address.
    /// Like stock minions, they keep their session and their count of serials when a connection
    /// closes, and go on at the next address.
    #[doc(hidden)]
    pub fn start_roaming(
        settings: &ClientSettings,
        masters: Vec<SocketAddr>,
        plan: Plan,
    ) -> Result<Self> {
        Self::spawn(Profile::Small, settings, masters, true, plan)
    }

    fn spawn(
        profile: Profile,
        settings: &ClientSettings,
        masters: Vec<SocketAddr>,
        roams: bool,
        plan: Plan,
    ) -> Result<Self> {
        ensure!(!masters.is_empty(), "a swarm needs a master");
        for address in &masters {
            ensure!(
                address.ip().is_loopback(),
                "a swarm runs only against a master on loopback, and this one is on {address}"
            );
        }
        let masters: Arc<[SocketAddr]> = masters.into();
        let identity = load_or_create_identity(&settings.cachedir)?;
        let tally = Arc::<Tally>::default();

        let shared_tally = Arc::clone(&tally);
        let task = Background::start(move |stop| async move {
            let mut minions = JoinSet::new();
            for number in 1..=plan.minions {
                let minion = SimulatedMinion {
                    id: format!("{}{number}", plan.prefix),
                    number,
                    masters: Arc::clone(&masters),
                    moves: Cell::new(0),
                    roams,
                    identity: Arc::clone(&identity),
                    request_pause: plan.busy,
                    profile,
                    tally: Arc::clone(&shared_tally),
                };
                minions.spawn_local(minion.run(stop.clone()));
            }
            minions.join_all().await;
            Ok(())
        });
        Ok(Self { tally, task })
    }

    /// Makes the minions count an answer as stale if its [`EDITION_GROUP`] is older than `edition`.
    pub fn expect_edition(&self, edition: u64) {
        self.tally.expected_edition.store(edition, Ordering::SeqCst);
    }

    /// Waits for the requests in flight, so that each is counted as answered or as failed.
    pub fn stop(self) -> Result<Arc<Tally>> {
        self.task.finish()?;
        Ok(self.tally)
    }
}

/// The key is kept on disk, because the master would deny the same ids with a new key.
fn load_or_create_identity(cachedir: &Path) -> Result<Arc<Identity>> {
    let path = cachedir.join("saltern-swarm.pem");
    if !path.exists() {
        let pem = PrivateKey::generate(2048)?.pem(None)?;
        Draft::new(&path, pem.expose().as_bytes(), PRIVATE_FILE)?.create()?;
    }
    let pem = disk::read(&path)?.unwrap_or_default();
    Identity::new(PrivateKey::parse(&pem, None)?)
}

// Released programs use these names.
#[doc(hidden)]
pub use {JobCounts as Balance, JobTraffic as Ledger};
