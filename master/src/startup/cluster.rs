//! Gives the cluster the parts that it works on, and its place in a stop.

use std::io;
use std::rc::Rc;

use anyhow::Result;
use tokio::sync::mpsc;

use crate::cluster::join::Joined;
use crate::cluster::{self, Cluster};
use crate::format::v1::cluster::messages::Request;
use crate::hub::{Parts, Senders};
use crate::metrics::Metrics;
use crate::peers::{Peers, Responder};
use crate::shared::{Lead, LiveConfig};
use crate::state::Store;
use crate::sys::systemd;
use crate::tokens::Tokens;

const MAX_WAITING_REQUESTS: usize = 256;

/// What the other masters ask of the API.
pub(super) type Requests = mpsc::Receiver<(Request, Responder)>;

pub(super) fn peers(
    joined: Option<&Joined>,
    live: &LiveConfig,
    metrics: &Metrics,
    lead: Lead,
) -> io::Result<Option<Rc<Peers>>> {
    joined.map(|joined| Peers::new(joined.connections.clone(), live, metrics, lead)).transpose()
}

pub(super) fn assemble(
    parts: &Parts,
    store: &Store,
    tokens: &Tokens,
    senders: &Senders,
    joined: Option<&Joined>,
) -> Result<(Option<Rc<Cluster>>, Requests)> {
    let (requests, received) = mpsc::channel(MAX_WAITING_REQUESTS);
    let (Some(peers), Some(joined)) = (parts.peers.clone(), joined) else {
        return Ok((None, received));
    };
    let handles = cluster::Handles {
        live: parts.live.clone(),
        gate: parts.gate.clone(),
        stop_request: parts.stop_request.clone(),
        store: store.clone(),
        tokens: tokens.clone(),
        peers,
        bus: parts.bus.clone(),
        seen_returns: parts.seen_returns.clone(),
        reactor: parts.reactor.clone(),
        jobs: parts.jobs.clone(),
        members: parts.members.clone(),
        rollouts: parts.rollouts.clone(),
        rotator: parts.rotator.clone(),
        key_updates: senders.keys.clone(),
        requests,
    };
    Ok((Some(Cluster::new(handles, joined)?), received))
}

/// In a cluster, a request to stop first becomes a leave.
pub(super) async fn stop_after_leave(cluster: Rc<Cluster>, parts: Rc<Parts>) {
    parts.stop_request.cancelled().await;
    systemd::stopping();
    cluster.leave_for_stop().await;
    parts.stop.cancel();
}
