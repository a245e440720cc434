//! Applies the effects of a worker's response, and sends its reply once they hold.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use saltern_common::audit::AuditEntry;
use saltern_common::ipc::{Call, Effect, Publication};
use saltern_common::ipc::{Copies, Notice};
use saltern_common::{Jid, MinionId, map, msgpack};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio::time::{Instant, timeout_at};

use super::Hub;
use super::launches::RECORD_DEADLINE;
use crate::events::Origin;
use crate::format::v1::cluster::messages::{self, Message};
use crate::index::Note;
use crate::jobs::{ProbeAnswer, Published};
use crate::keys::NoticedKey;
use crate::members::Unsent;
use crate::net::Requester;
use crate::python::{Caller, Content, Task};
use crate::sys::turns::{self, SLICE};

/// A minion has long given up on a reply that waits this long for another master.
const COPY_DEADLINE: Duration = Duration::from_secs(60);

/// A worker's reply, with what the effects have added to it.
#[derive(Default)]
pub(super) struct Reply {
    /// Without these, the request is left unanswered.
    bytes: Option<Bytes>,
    /// The minions that were not sent the request's job, and why.
    unsent: Unsent,
    /// The job, if it was queued and so must be stored before the reply says so.
    queued_job: Option<Bytes>,
    /// The records that should be in an external job cache before the reply is sent.
    records: Vec<oneshot::Receiver<()>>,
    /// The other masters that should have the request's files and events before that.
    copies: Copies,
}

impl Reply {
    fn send(self, requester: Requester) {
        let Some(mut bytes) = self.bytes else { return };
        if self.unsent.len() > 0
            && let Ok(mut fields) = msgpack::decode_map(&bytes)
        {
            fields.set("unsent", self.unsent.into_map());
            bytes = msgpack::encode_map(&fields).into();
        }
        let _ = requester.reply.send(bytes);
    }
}

impl Hub {
    /// If an effect fails, the rest are skipped, and the error takes the place of the reply.
    pub(super) fn apply_effects(
        &mut self,
        effects: Vec<Effect>,
        bytes: Option<Bytes>,
        reaction_depth: Option<u32>,
    ) -> Reply {
        let origin = reaction_depth.map_or(Origin::Request, |depth| Origin::Reaction { depth });
        let mut reply = Reply { bytes, ..Reply::default() };
        for effect in effects {
            if let Effect::Admit { minion, refusal, event } = &effect
                && !self.parts.jobs.has_room_for(minion)
            {
                if self.parts.metrics.count_overflow("sign_in") {
                    log::warn!("{minion} cannot sign in: `max_minions` is reached");
                }
                if let Some(event) = event {
                    self.parts.bus.relay(event, origin);
                }
                reply.bytes = Some(refusal.clone());
                break;
            }
            if let Err(error) = self.apply(effect, origin, &mut reply) {
                log::error!("{error:#}");
                reply.bytes = Some(msgpack::encode(&format!("{error:#}").into()).into());
                break;
            }
        }
        reply
    }

    pub(super) fn send_when_stored(&self, mut reply: Reply, requester: Requester) {
        let peers = self.parts.peers.as_ref().filter(|_| reply.copies != Copies::None);
        let copied = peers.map(|peers| peers.copier.confirm(reply.copies));
        let is_stored = reply.records.is_empty() && reply.queued_job.is_none() && copied.is_none();
        if is_stored && reply.unsent.len() <= SLICE {
            return reply.send(requester);
        }
        let members = Rc::clone(&self.parts.members);
        // The effects have been applied, so an upgrade must not carry the request over.
        let guard = self.parts.gate.guard();
        spawn_local(async move {
            let deadline = Instant::now() + RECORD_DEADLINE;
            if let Some(job) = &reply.queued_job {
                members.store_queued(job, &mut reply.unsent).await;
            }
            for stored in reply.records.drain(..) {
                let _ = timeout_at(deadline, stored).await;
            }
            // With no reply, the minion sends its request again.
            if let Some(copied) = copied
                && timeout(COPY_DEADLINE, copied).await.is_err()
            {
                return;
            }
            turns::aside_if_large(reply.unsent.len(), move || reply.send(requester)).await;
            drop(guard);
        });
    }

    fn apply(&mut self, effect: Effect, origin: Origin, reply: &mut Reply) -> Result<()> {
        let parts = &self.parts;
        match effect {
            Effect::Fire(event) => parts.bus.relay(&event, origin),
            Effect::FireReturn { jid, minion, events, record } => {
                if parts.seen_returns.borrow_mut().is_first(jid.as_str(), minion.as_str()) {
                    self.announce_return(&events, record);
                }
            }
            Effect::Audit(entry) => parts.audit.record(*entry, &parts.bus, origin),
            Effect::PillarCompiled { minion, error } => {
                if error.is_some() {
                    parts.metrics.pillar_errors.inc();
                }
                parts.index.note(Note::Pillar(minion, error));
            }
            Effect::TooOld(minion) => parts.index.note(Note::TooOld(minion)),
            Effect::Stored(failure) => self.storage_error = failure,

            Effect::Record(job) => reply.records.extend(self.record_job(job)),
            Effect::Publish(publication) => self.publish(publication, origin, reply)?,
            Effect::Run { jid, call } => self.start_runner(jid, call, origin),

            // The hub has acted on these before they came here.
            Effect::Admit { .. } | Effect::Redirect(_) | Effect::SentToEachMaster { .. } => {}
            Effect::Share { paths, copies } => {
                if let Some(peers) = &parts.peers {
                    peers.copier.send_files(paths);
                    reply.copies = reply.copies.max(copies);
                }
            }
            Effect::LearnSession { minion, key } => self.triage.learn(minion, &key),
            Effect::SignedIn(minion) => {
                parts.members.signed_in(&minion);
                self.tell_other_masters(Message::SignedIn(minion));
            }
            Effect::KeySeen { minion, digest } => {
                self.change_key(&minion, NoticedKey::Accepted(digest))?;
            }
            Effect::Identify { minion, nonce, clock } => {
                self.take_probe_answer(ProbeAnswer { minion, nonce, is_proxy: false }, clock);
            }
            Effect::IdentifyProxy { minion, nonce, clock } => {
                self.take_probe_answer(ProbeAnswer { minion, nonce, is_proxy: true }, clock);
            }
            Effect::Leave { minion, notice, clock } => self.take_leave(minion, notice, clock),
            Effect::PillarChanged(minion) => {
                parts.rollouts.pillar_changed(&minion);
                self.tell_other_masters(Message::PillarChanged(minion));
            }
            Effect::Report { minion, load } => {
                parts.rollouts.handle_return(&minion, &load);
                self.tell_other_masters(Message::Report { minion, load });
            }
        }
        Ok(())
    }

    fn take_leave(&self, minion: MinionId, notice: Notice, clock: i64) {
        let parts = &self.parts;
        parts.members.leave_announced(&minion, notice.clone(), clock);
        let Notice { seconds, reason, permanent } = notice;
        let details = map! {
            "id" => &minion,
            "seconds" => seconds,
            "reason" => reason.as_ref(),
            "permanent" => permanent,
        };
        let entry = AuditEntry::new(&format!("minion ({minion})"), "member.leave", details);
        parts.audit.record(entry, &parts.bus, Origin::Request);
        let notice = messages::Notice { seconds, reason, permanent };
        self.tell_other_masters(Message::Leave { minion, notice, clock });
    }

    fn tell_other_masters(&self, message: Message) {
        if let Some(peers) = &self.parts.peers {
            peers.broadcast(&message);
        }
    }

    /// Behind one address, a minion's two connections may lead to different masters.
    fn take_probe_answer(&self, answer: ProbeAnswer, clock: i64) {
        if !self.parts.members.probe_answered(&answer, clock) {
            let ProbeAnswer { minion, nonce, is_proxy } = answer;
            self.tell_other_masters(Message::ProbeAnswered { minion, nonce, is_proxy, clock });
        }
    }

    fn announce_return(&self, events: &[Bytes], record: Option<Bytes>) {
        for event in events {
            self.parts.bus.relay(event, Origin::Request);
        }
        if let Some(record) = record
            && let Some(cache) = &self.parts.live.running().config().plugins.master_job_cache
        {
            self.parts.python.returners.push(cache, Content::Jobs, record);
        }
    }

    /// Puts a new job in the external job caches. The receiver is told when `master_job_cache` has
    /// it.
    pub(super) fn record_job(&self, job: Bytes) -> Option<oneshot::Receiver<()>> {
        let running = self.parts.live.running();
        let plugins = &running.config().plugins;
        let returners = &self.parts.python.returners;
        if let Some(cache) = &plugins.ext_job_cache
            && plugins.ext_job_cache != plugins.master_job_cache
        {
            returners.push(cache, Content::Jobs, job.clone());
        }
        Some(returners.push_urgent(plugins.master_job_cache.as_ref()?, Content::Jobs, job))
    }

    fn publish(&self, publication: Publication, origin: Origin, reply: &mut Reply) -> Result<()> {
        let depth = if let Origin::Reaction { depth } = origin { Some(depth) } else { None };
        if let Some(depth) = depth
            && let Some(jid) = msgpack::peek(&publication.job, &["jid"])
        {
            self.parts.reactor.started(jid, depth);
        }
        let published =
            self.parts.jobs.publish(&publication, depth).context("cannot publish the job")?;
        reply.unsent = self.parts.members.unsent(&publication, published);
        reply.queued_job = (published == Published::SentAndQueued).then_some(publication.job);
        Ok(())
    }

    fn start_runner(&self, jid: Jid, call: Call, origin: Origin) {
        let caller = if let Origin::Reaction { depth } = origin {
            self.parts.reactor.started(jid.as_str().as_bytes(), depth);
            Caller::Reactor
        } else {
            Caller::Client(jid)
        };
        self.parts.python.calls.submit(Task::Run(call, caller));
    }
}
