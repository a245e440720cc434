//! What outlives an upgrade: the runners, and the records that wait for a returner.

use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::MutexGuard;

use saltern_common::ipc::{Call, CallKind};
use saltern_host::OpenCall;

use super::calls::CallQueue;
use super::returners::Backlogs;
use super::{Caller, Content, Python, Task};
use crate::format::v1::python as wire;

/// While this is held, no run and no returner's batch begins or ends.
pub(crate) struct Frozen<'a> {
    runs: MutexGuard<'a, CallQueue>,
    returners: MutexGuard<'a, Backlogs>,
}

impl Python {
    pub(crate) fn freeze(&self) -> Frozen<'_> {
        Frozen { runs: self.calls.queue(CallKind::Run), returners: self.returners.lock() }
    }

    pub(crate) fn unpack(&self, packed: wire::HandOver, descriptors: &mut HashMap<RawFd, OwnedFd>) {
        // The list of callers is optional in the format.
        let mut callers = packed.callers.into_iter().map(Caller::from);
        for descriptor in packed.running {
            let caller = callers.next().unwrap_or_else(Caller::detached);
            if let Some(connection) = descriptors.remove(&descriptor) {
                self.calls.adopt(OpenCall::inherited(connection), caller);
            }
        }
        for (wire::Call { name, arguments }, jid) in packed.waiting {
            let caller = callers.next().or(jid.map(Caller::Client)).unwrap_or(Caller::Reactor);
            self.calls.submit(Task::Run(Call::from_packed(name, arguments), caller));
        }
        for ((returner, content), bodies) in packed.records {
            for body in bodies {
                self.returners.push(&returner, content.into(), body);
            }
        }
    }
}

impl Frozen<'_> {
    pub(crate) fn pack(&self) -> wire::HandOver {
        let mut packed = wire::HandOver::default();
        for (descriptor, caller) in &self.runs.running {
            packed.running.push(*descriptor);
            packed.callers.push(caller.into());
        }
        // A question is not carried, because its request is, and will ask it again.
        for task in &self.runs.waiting {
            let Task::Run(call, caller) = task else { continue };
            let call = wire::Call { name: call.name.clone(), arguments: call.packed().clone() };
            let jid = match caller {
                Caller::Client(jid) => Some(jid.clone()),
                _ => None,
            };
            packed.waiting.push((call, jid));
            packed.callers.push(caller.into());
        }
        for (destination, queue) in self.returners.iter() {
            let key = (destination.returner.clone(), destination.content.into());
            packed.records.push((key, queue.bodies()));
        }
        packed
    }
}

impl From<&Caller> for wire::Caller {
    fn from(caller: &Caller) -> Self {
        match caller {
            Caller::Client(jid) => Self::Client(jid.clone()),
            Caller::Reactor => Self::Reactor,
            Caller::Schedule { .. } => Self::Schedule {},
        }
    }
}

impl From<wire::Caller> for Caller {
    fn from(caller: wire::Caller) -> Self {
        match caller {
            wire::Caller::Client(jid) => Self::Client(jid),
            wire::Caller::Reactor => Self::Reactor,
            wire::Caller::Schedule {} => Self::detached(),
        }
    }
}

impl From<Content> for wire::Content {
    fn from(content: Content) -> Self {
        match content {
            Content::Events => Self::Events,
            Content::Jobs => Self::Jobs,
        }
    }
}

impl From<wire::Content> for Content {
    fn from(content: wire::Content) -> Self {
        match content {
            wire::Content::Events => Self::Events,
            wire::Content::Jobs => Self::Jobs,
        }
    }
}
