//! The hub's two halves of an upgrade: packing everything, and taking it up again.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use nix::sys::signal::Signal;
use saltern_common::lock;
use saltern_protocol::UpgradeReport;
use tokio::sync::oneshot;

use super::Hub;
use crate::events::Reaction;
use crate::format::v1::{self, HandOver};
use crate::jobs::Locations;
use crate::net::{Connection, ConnectionKind, Pieces, PublishPortWatcher};
use crate::shared::CommandError;
use crate::sys::{clock, signals};
use crate::upgrade::{self, Arrived, Plan};

/// An upgrade waits this long for a moment at which no guard is held.
const WAIT_DEADLINE: Duration = Duration::from_secs(20);
const STILL_AT_WORK: &str = "a wheel function, a peer's runner, a batch, a returner, a job or \
    a change of keys is still at work, or many returns wait to be stored; try again";

pub(super) struct PendingUpgrade {
    plan: Box<Plan>,
    failure: oneshot::Sender<anyhow::Error>,
    requested: Instant,
}

/// The upgrade cannot go ahead in this turn of the hub.
struct NotYet;

impl Hub {
    pub(super) fn begin_upgrade(
        &mut self,
        plan: Box<Plan>,
        failure: oneshot::Sender<anyhow::Error>,
        now: Instant,
    ) {
        self.upgrade = Some(PendingUpgrade { plan, failure, requested: now });
        let rotator = Arc::clone(&self.parts.rotator);
        let guard = self.parts.gate.guard();
        tokio::task::spawn_blocking(move || {
            lock(&rotator).prepare_upgrade();
            drop(guard);
        });
    }

    /// In a cluster, some reply is always waiting for another master. So while an upgrade waits, no
    /// request is begun during the first half of each second.
    pub(super) fn is_pausing_for_upgrade(&self, now: Instant) -> bool {
        let is_early = |upgrade: &PendingUpgrade| (now - upgrade.requested).subsec_millis() < 500;
        self.parts.peers.is_some() && self.upgrade.as_ref().is_some_and(is_early)
    }

    /// Returns only if no upgrade is pending, or if it has to wait or has failed.
    pub(super) fn try_upgrade(&mut self, now: Instant) {
        let Some(upgrade) = self.upgrade.take() else { return };
        while let Some(input) = self.inbox.try_receive() {
            self.handle(input, now);
        }
        self.settle_copies(None);
        let error = match self.depart(&upgrade.plan) {
            Ok(NotYet) if now < upgrade.requested + WAIT_DEADLINE => {
                self.upgrade = Some(upgrade);
                return;
            }
            Ok(NotYet) => anyhow!(STILL_AT_WORK),
            Err(error) => error,
        };
        let _ = upgrade.failure.send(error);
    }

    /// Nothing else runs on this thread from here to the `exec`.
    fn depart(&self, plan: &Plan) -> Result<NotYet> {
        let parts = &self.parts;
        let _signals = signals::hold_back();
        if parts.stop_request.is_cancelled() {
            bail!(CommandError::Stopping);
        }
        // A waiting upgrade comes here at every turn, and must not copy the rollouts each time.
        if !parts.gate.can_upgrade() || !self.spool.can_hand_over() || !parts.jobs.try_flush() {
            return Ok(NotYet);
        }
        // Packing the rollouts fires events. That takes the returners' lock, so it must come
        // before Python is frozen.
        let rollouts = parts.rollouts.pack();
        let python = parts.python.freeze();
        let Ok(rotator) = parts.rotator.try_lock() else { return Ok(NotYet) };
        // Another thread may have begun something before the locks were taken.
        let is_copying = parts.peers.as_ref().is_some_and(|peers| !peers.copier.is_idle());
        if !parts.gate.can_upgrade() || !self.inbox.is_empty() || is_copying {
            return Ok(NotYet);
        }

        let old_binary = File::open("/proc/self/exe").context("cannot keep the old binary open")?;
        let paused = clock::monotonic();
        let clock = Some(clock::now());
        let (connections, pieces) = self.pack_connections();
        let hand_over = HandOver {
            settings: plan.settings.clone(),
            paused,
            clock,
            requester: plan.connection.as_ref().map(AsRawFd::as_raw_fd),
            inherited_fds: parts.fds.numbers(),
            listeners: plan.listeners.pack(),
            connections,
            pieces,
            serial: rotator.serials().latest(),
            keys: Some(rotator.pack()),
            rollouts,
            members: parts.members.pack(),
            python: python.pack(),
            reactions: self.pack_reactions(),
            reactor_edits: parts.reactor.pack_edits(),
            outdated: parts.refresher.outstanding(),
            cluster: parts.peers.as_ref().map(|peers| {
                peers.pack(parts.jobs.locations.borrow().pack(), parts.members.unshared())
            }),
        };

        if !plan.reload_signals.is_empty() {
            signals::raise(Signal::SIGHUP);
        }
        if !plan.upgrade_signals.is_empty() || !plan.upgrade_requests.is_empty() {
            signals::raise(Signal::SIGUSR2);
        }
        let error = upgrade::depart(&plan.binary, &old_binary, &hand_over);
        bail!("cannot run the new binary: {error}")
    }

    fn pack_connections(&self) -> (Vec<v1::net::Connection>, Vec<Bytes>) {
        // A connection and its pending request share one `has_left`, so its address links the two.
        let mut stamps = HashMap::new();
        for pending in self.pending.values() {
            stamps.insert(Arc::as_ptr(&pending.requester.has_left), pending.request.stamp);
        }
        let stamp_of = |has_left: &Arc<AtomicBool>| stamps.get(&Arc::as_ptr(has_left)).copied();

        let all = [self.parts.network.connections(), self.parts.event_sockets.connections()];
        let mut pieces = Pieces::default();
        let packed =
            all.iter().flatten().filter_map(|connection| connection.pack(&mut pieces, stamp_of));
        (packed.collect(), pieces.into_vec())
    }

    /// The reactions that the pool has come first, in the order in which it was given them.
    fn pack_reactions(&self) -> Vec<v1::Reaction> {
        let mut pending: Vec<_> =
            self.pending.values().filter(|pending| pending.reaction_depth.is_some()).collect();
        pending.sort_by_key(|pending| pending.request.id);
        let in_pool = pending.into_iter().filter_map(|pending| {
            Some(Reaction { body: pending.request.payload.clone(), depth: pending.reaction_depth? })
        });
        let all = in_pool.chain(self.parts.reactor.waiting());
        all.map(|Reaction { body, depth }| v1::Reaction { body, depth }).collect()
    }

    /// Returns the report, with the control connection that waits for it if there is one.
    pub(crate) fn take_over(&self, arrived: Arrived) -> (UpgradeReport, Option<OwnedFd>) {
        let Arrived { hand_over, outcome, mut descriptors } = arrived;
        let parts = &self.parts;
        let mut report = outcome.into_report();
        report.connections = hand_over.connections.len();

        if let Some(time) = hand_over.clock {
            clock::resume(time, hand_over.paused);
        }
        if let (Some(peers), Some(packed)) = (&parts.peers, hand_over.cluster) {
            peers.unpack(&packed);
            parts.members.mark_unshared(packed.unshared);
            parts.jobs.locations.replace(Locations::unpack(packed.locations));
        }
        parts.members.unpack(hand_over.members);
        parts.rollouts.unpack(hand_over.rollouts);
        parts.python.unpack(hand_over.python, &mut descriptors);
        parts.reactor.unpack_edits(hand_over.reactor_edits);
        for v1::Reaction { body, depth } in hand_over.reactions {
            parts.reactor.readmit(Reaction { body, depth });
        }
        for settings in hand_over.outdated {
            parts.refresher.add_outdated(settings);
        }
        for connection in hand_over.connections {
            let socket = descriptors.remove(&connection.descriptor);
            self.resume_connection(connection, socket, &hand_over.pieces);
        }

        let pause = clock::monotonic().saturating_sub(hand_over.paused);
        report.pause_ms = pause.as_secs_f64() * 1000.0;
        let event = upgrade::announce(&report);
        parts.bus.fire(&event.tag, event.data);
        (report, hand_over.requester.and_then(|number| descriptors.remove(&number)))
    }

    fn resume_connection(
        &self,
        packed: v1::net::Connection,
        socket: Option<OwnedFd>,
        pieces: &[Bytes],
    ) {
        let kind = ConnectionKind::from(packed.read_state.kind);
        let unwritten: Vec<_> = packed.unwritten.iter().map(|at| pieces[*at].clone()).collect();
        let unpack = |socket| Connection::unpack(socket, packed.read_state, &unwritten).ok();
        let Some(connection) = socket.and_then(unpack) else {
            log::error!("a connection could not be taken over");
            if let ConnectionKind::Jobs(Some(id)) = kind {
                self.parts.members.closed(id);
            }
            return;
        };
        match kind {
            ConnectionKind::Requests | ConnectionKind::Jobs(_) => {
                self.parts.network.serve(connection, packed.request);
            }
            ConnectionKind::EventReader(_) | ConnectionKind::EventWriter => {
                self.parts.event_sockets.serve(connection, &self.parts.bus);
            }
        }
    }
}
