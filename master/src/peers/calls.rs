//! Requests to other masters, and their replies.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use saltern_cluster::links::{Lane, Links};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::{Peers, encode};
use crate::format::v1::cluster::messages::{Failure, Message, Request};
use crate::shared::CommandError;
use crate::sys::turns;

/// A reply of more bytes than this is read on another thread.
const SMALL_REPLY: usize = 64 << 10;

pub(super) struct Calls {
    last_id: Cell<u64>,
    waiting: RefCell<HashMap<u64, oneshot::Sender<Result<Bytes, Failure>>>>,
}

/// The way back to a master that has asked something.
pub(crate) struct Responder {
    links: Links,
    pub(crate) asker: String,
    lane: Lane,
    id: u64,
}

impl Calls {
    /// A random start keeps a reply to an earlier process from matching a call.
    pub(super) fn after(last_id: u64) -> Self {
        Self { last_id: Cell::new(last_id), waiting: RefCell::default() }
    }
}

impl Peers {
    /// Fails as soon as the master is gone or has been upgraded, since it will not answer then.
    pub(crate) async fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        name: &str,
        request: &Request,
        limit: Duration,
    ) -> Result<T, CommandError> {
        let Some(heartbeat) = self.heartbeat_of(name) else {
            return Err(CommandError::Refused(format!("there is no link to {name}")));
        };
        let is_bulk = matches!(request, Request::List { .. } | Request::Fetch(_));
        let lane = if is_bulk { Lane::CatchUp } else { Lane::Control };
        let id = self.calls.last_id.get().wrapping_add(1);
        self.calls.last_id.set(id);
        let (sender, reply) = oneshot::channel();
        self.calls.waiting.borrow_mut().retain(|_, waiter| !waiter.is_closed());
        self.calls.waiting.borrow_mut().insert(id, sender);
        self.links.send(name, lane, encode(&Message::Request { id, request: encode(request) }));

        let is_gone = || self.is_other_process(name, heartbeat.process);
        let packed = tokio::select! {
            biased;
            Ok(reply) = reply => reply.map_err(error_of)?,
            is_gone = self.wait_until(limit, is_gone) => {
                let fate = if is_gone { "went away before it answered" } else { "does not answer" };
                return Err(CommandError::TimedOut(format!("{name} {fate}")));
            }
        };
        let is_small = packed.len() <= SMALL_REPLY;
        let decode = move || rmp_serde::from_slice(&packed).map_err(CommandError::failed);
        if is_small { decode() } else { turns::aside(decode).await }
    }

    /// Whether the master is no longer linked as `process`.
    pub(crate) fn is_other_process(&self, name: &str, process: u64) -> bool {
        self.heartbeat_of(name).is_none_or(|now| now.process != process)
    }

    pub(crate) fn take_reply(&self, id: u64, result: Result<Bytes, Failure>) {
        if let Some(waiter) = self.calls.waiting.borrow_mut().remove(&id) {
            let _ = waiter.send(result);
        }
    }

    pub(crate) fn responder(&self, asker: &str, lane: Lane, id: u64) -> Responder {
        Responder { links: self.links.clone(), asker: asker.into(), lane, id }
    }
}

fn error_of(failure: Failure) -> CommandError {
    if failure.needs_leader {
        return CommandError::NotLeader;
    }
    match failure.kind.as_deref() {
        Some("denied") => CommandError::Denied(failure.message),
        Some("invalid") => CommandError::Invalid(failure.message),
        Some("not_found") => CommandError::NotFound(failure.message),
        _ => CommandError::Refused(failure.message),
    }
}

impl Responder {
    /// Any thread may call this.
    pub(crate) fn reply(self, result: Result<impl Serialize, CommandError>) {
        let result = result.map(|answer| encode(&answer)).map_err(|error| Failure {
            needs_leader: matches!(error, CommandError::NotLeader),
            message: error.to_string(),
            kind: match error {
                CommandError::Denied(_) => Some("denied".into()),
                CommandError::Invalid(_) => Some("invalid".into()),
                CommandError::NotFound(_) => Some("not_found".into()),
                _ => None,
            },
        });
        self.links.send(&self.asker, self.lane, encode(&Message::Reply { id: self.id, result }));
    }
}
