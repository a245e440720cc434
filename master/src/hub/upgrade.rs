//! The hub's two halves of an upgrade: packing everything, and taking it up again.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;
use tokio::task::spawn_local;

use super::Hub;
use crate::net::{Connection, Duty};
use crate::upgrade::{self, Carried, HandOver, Order, Pieces};
use crate::{clock, control, plugins, signals};

/// For a moment at which nothing is half done that cannot be done again.
const CALM_DEADLINE: Duration = Duration::from_secs(20);

impl Hub {
    /// Returns only if the upgrade has to wait, or has failed.
    pub(super) fn try_upgrade(&mut self, now: Instant) {
        if self.upgrade.is_none() {
            return;
        }
        while let Ok(input) = self.inbox.try_recv() {
            self.take(input, now);
        }
        let Some((order, since)) = self.upgrade.take() else { return };
        match self.depart(&order) {
            Ok(()) if now < since + CALM_DEADLINE => self.upgrade = Some((order, since)),
            Ok(()) => {
                _ = order.failure.send(anyhow!(
                    "a wheel function, a peer's runner, a batch, a returner or a change of keys is still at work; try again"
                ))
            }
            Err(error) => _ = order.failure.send(error),
        }
    }

    /// Nothing else runs on this thread from here to the `exec`.
    fn depart(&self, order: &Order) -> Result<()> {
        let _signals = signals::hold_back();
        anyhow::ensure!(!self.shared.is_stopping(), "the master is stopping");
        // A waiting upgrade comes here at every turn of the hub, which must not copy the rollouts each time.
        if !self.shared.is_calm() {
            return Ok(());
        }
        // This fires events, which a returner cannot be given once the plug-ins are held still.
        let rollouts = self.rollouts.pack();
        let still_plugins = plugins::hold_still(&self.shared);
        let Some(keeper) = self
            .shared
            .keeper
            .try_lock()
            .ok()
            .filter(|_| self.shared.is_calm() && self.inbox.is_empty())
        else {
            return Ok(());
        };
        let (old_binary, mut pieces) = (
            File::open("/proc/self/exe").context("cannot keep the old binary open")?,
            Pieces::default(),
        );
        let mut hand_over = HandOver::new(order.settings.clone());
        hand_over.keys = Some(keeper.pack());
        hand_over.rollouts = rollouts;
        let stamps = self.stamps();
        let carry = |connection: &Connection| {
            let answer = connection
                .open_request
                .borrow_mut()
                .as_mut()
                .and_then(|open| open.reply.try_recv().ok());
            answer.into_iter().for_each(|reply| connection.answer(Some(reply)));
            let request = connection.open_request.borrow();
            Carried {
                descriptor: connection.descriptor().as_raw_fd(),
                talk: connection.talk.borrow().clone(),
                unwritten: connection
                    .unwritten()
                    .into_iter()
                    .map(|piece| pieces.place(piece))
                    .collect(),
                request: request.as_ref().map(|open| {
                    (open.frames.clone(), stamps.get(&Arc::as_ptr(&open.has_left)).copied())
                }),
            }
        };
        let connections = [&self.network.connections, &self.bus.readers, &self.bus.writers]
            .map(|fanout| fanout.all())
            .concat();
        hand_over.connections =
            connections.iter().map(|connection| &**connection).map(carry).collect();
        hand_over.pieces = pieces.all;
        hand_over.listeners = order
            .listeners
            .descriptors()
            .iter()
            .map(|(socket, role, is_systemds)| (socket.as_raw_fd(), *role, *is_systemds))
            .collect();
        hand_over.estate = self
            .estate
            .0
            .iter()
            .map(|(name, descriptor)| (name.clone(), descriptor.as_raw_fd()))
            .collect();
        hand_over.asker = order.asker.as_ref().map(AsRawFd::as_raw_fd);
        hand_over.serial = self.shared.serial.load(Ordering::Relaxed);
        hand_over.members = self.members.pack();
        hand_over.plugins = still_plugins.pack();
        hand_over.reactions =
            self.open_reactions().chain(self.bus.reactor.borrow().waiting()).collect();
        hand_over.outdated = self.refresher.outstanding();
        if !order.waiting_reloads.is_empty() {
            signals::raise(Signal::SIGHUP);
        }
        if !order.waiting_upgrades.is_empty() {
            signals::raise(Signal::SIGUSR2);
        }
        Err(anyhow!(
            "cannot run the new binary: {}",
            upgrade::depart(&order.binary, &old_binary, &hand_over)
        ))
    }

    pub(crate) fn take_over(
        &mut self,
        (hand_over, failure, mut descriptors): (HandOver, Option<String>, HashMap<RawFd, OwnedFd>),
    ) {
        let mut report =
            upgrade::report(if failure.is_some() { "fell_back" } else { "upgraded" }, failure);
        report.connections = hand_over.connections.len();
        if let Some(time) = hand_over.clock {
            clock::resume(time, hand_over.paused);
        }
        self.members.unpack(hand_over.members);
        self.rollouts.unpack(hand_over.rollouts);
        plugins::unpack(&self.shared, hand_over.plugins, &mut descriptors);
        hand_over
            .reactions
            .into_iter()
            .for_each(|trigger| self.bus.reactor.borrow_mut().readmit(trigger));
        hand_over.outdated.into_iter().for_each(|settings| self.refresher.outdate(settings));
        for Carried { descriptor, talk, unwritten, request } in hand_over.connections {
            let duty = talk.duty;
            let Some(Ok(connection)) =
                descriptors.remove(&descriptor).map(|socket| Connection::new(socket, talk))
            else {
                log::error!("a connection could not be taken over");
                if let Duty::Jobs(Some(id)) = duty {
                    self.members.closed(id);
                }
                continue;
            };
            connection.push(
                &unwritten.iter().map(|place| hand_over.pieces[*place].clone()).collect::<Vec<_>>(),
            );
            match duty {
                Duty::Requests | Duty::Jobs(_) => self.network.serve(connection, request),
                Duty::EventReader(_) | Duty::EventWriter => self.bus.serve(connection),
            }
        }
        report.pause_ms =
            clock::monotonic().saturating_sub(hand_over.paused).as_secs_f64() * 1000.0;
        let (tag, data) = upgrade::announce(&report);
        self.bus.fire(&tag, data);
        if let Some(asker) = hand_over.asker.and_then(|asker| descriptors.remove(&asker)) {
            spawn_local(async move {
                control::send(
                    &mut std::os::unix::net::UnixStream::from(asker).try_into()?,
                    serde_json::json!(report),
                )
                .await
            });
        }
    }
}
