//! Who a simulated minion is, and which master it goes to.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use saltern_client::minion::Identity;
use saltern_client::socket::Socket;
use saltern_common::zmtp::SocketType;
use tokio::time::sleep;

use super::Profile;
use super::tally::Tally;

/// The manual gives a stock minion behind a load balancer this interval too.
const MOVE_INTERVAL: Duration = Duration::from_millis(200);
const MOVE_TRIES: u32 = 50;

pub(super) struct SimulatedMinion {
    pub(super) id: String,
    pub(super) number: u32,
    pub(super) masters: Arc<[SocketAddr]>,
    /// How often the minion has gone on to the next of `masters`.
    pub(super) moves: Cell<usize>,
    /// Whether a connection that closes is opened again, and counts as no failure.
    pub(super) roams: bool,
    pub(super) identity: Arc<Identity>,
    /// The pause between the minion's own requests. Without it, the minion only answers jobs.
    pub(super) request_pause: Option<Duration>,
    pub(super) profile: Profile,
    pub(super) tally: Arc<Tally>,
}

impl SimulatedMinion {
    pub(super) fn address(&self) -> SocketAddr {
        self.masters[(self.number as usize + self.moves.get()) % self.masters.len()]
    }

    /// Connects to the next master that answers, on `port` if that is not its request port.
    pub(super) async fn move_on(&self, port: Option<u16>, kind: SocketType) -> Result<Socket> {
        for _ in 0..MOVE_TRIES {
            sleep(MOVE_INTERVAL).await;
            self.moves.update(|moves| moves + 1);
            let mut address = self.address();
            address.set_port(port.unwrap_or(address.port()));
            if let Ok(socket) = Socket::connect(address, kind).await {
                return Ok(socket);
            }
        }
        bail!("no master answers")
    }
}
