//! Acts on the messages of other masters, each lane in its order.

use std::rc::Rc;

use bytes::Bytes;
use saltern_cluster::links::{Delivery, Incoming, Lane};
use saltern_common::ipc::Notice;
use saltern_common::msgpack;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::Cluster;
use crate::format::v1::cluster::messages::{self, Job, Message, Request};
use crate::jobs::ProbeAnswer;
use crate::peers::Responder;
use crate::shared::CommandError;

impl Cluster {
    pub(super) async fn receive(self: Rc<Self>, lane: Lane, mut inbox: mpsc::Receiver<Incoming>) {
        while let Some(Incoming { body, delivery }) = inbox.recv().await {
            if lane == Lane::Control {
                self.note_stream(delivery.sender(), delivery.stream);
            }
            match rmp_serde::from_slice(&body) {
                Ok(message) => self.act_on(message, lane, &delivery),
                Err(_) => log::debug!("{} sent a message of a newer kind", delivery.sender()),
            }
            delivery.acknowledge(true);
        }
    }

    fn act_on(self: &Rc<Self>, message: Message, lane: Lane, delivery: &Delivery) {
        let sender = delivery.sender();
        let members = &self.parts.members;
        let rollouts = &self.parts.rollouts;
        match message {
            Message::Heartbeat(beat) => self.take_heartbeat(sender, delivery.stream, beat),
            Message::Goodbye => self.take_goodbye(sender),
            Message::Keyring(keyring) => self.adopt_keyring(keyring),
            Message::Job(job) => self.take_job(sender, &job),
            Message::SignedIn(minion) => members.signed_in(&minion),
            Message::ProbeAnswered { minion, nonce, is_proxy, clock } => {
                members.probe_answered(&ProbeAnswer { minion, nonce, is_proxy }, clock);
            }
            Message::Connected(connected) => members.connected_to(Some(sender), connected),
            Message::Introduced(minions) => members.introduced_by(sender, minions),
            Message::Disconnected(minion) => members.disconnected_from(Some(sender), &minion),
            Message::Leave { minion, notice, clock } => {
                let messages::Notice { seconds, reason, permanent } = notice;
                members.leave_announced(&minion, Notice { seconds, reason, permanent }, clock);
            }
            Message::Fired { minion, digest } => members.fired_elsewhere(minion, digest),
            Message::PillarChanged(minion) => rollouts.pillar_changed(&minion),
            Message::Report { minion, load } => rollouts.handle_return(&minion, &load),
            Message::Request { id, request } => {
                self.take_request(&request, self.peers.responder(sender, lane, id));
            }
            Message::Reply { id, result } => self.peers.take_reply(id, result),
        }
    }

    fn take_job(&self, sender: &str, job: &Job) {
        if job.term.is_some_and(|term| term < self.masters.borrow().latest_term) {
            return log::debug!("dropped a rollout's job from {sender}, which no longer leads");
        }
        // The job's returns may come here, and must count towards the same loop of reactions.
        if let (Some(depth), Some(jid)) = (job.reaction_depth, msgpack::peek(&job.job, &["jid"])) {
            self.parts.reactor.started(jid, depth);
        }
        self.parts.jobs.receive(&self.peers, sender, job);
    }

    fn take_request(self: &Rc<Self>, request: &Bytes, responder: Responder) {
        let refuse = |responder: Responder, cause: &str| {
            let refusal = CommandError::Refused(format!("{} {cause}", self.peers.name));
            responder.reply(Err::<(), _>(refusal));
        };
        match rmp_serde::from_slice(request) {
            Err(_) => refuse(responder, "runs a saltern that is too old for this; upgrade it"),
            Ok(Request::LetGo(minions)) => {
                self.parts.members.let_go_by(&responder.asker, &minions);
                responder.reply(Ok(()));
            }
            Ok(Request::List { part, since }) => {
                spawn_local(Rc::clone(self).answer_listing(part, since, responder));
            }
            Ok(Request::Fetch(paths)) => self.answer_fetch(paths, responder),
            Ok(request) => {
                if let Err(error) = self.parts.requests.try_send((request, responder)) {
                    refuse(error.into_inner().1, "has too many commands waiting; try again");
                }
            }
        }
    }
}
