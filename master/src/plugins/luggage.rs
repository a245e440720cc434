//! What of the plug-ins outlives an upgrade: runners, and the records that wait for a returner.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, MutexGuard};

use bytes::Bytes;
use saltern_common::ipc::{Call, Errand};
use saltern_common::{Jid, lock};
use saltern_host::OpenCall;
use serde::{Deserialize, Serialize};

use super::calls::{self, Line};
use super::stores::{Key, Spool};
use super::{Origin, Task, record, submit};
use crate::shared::Shared;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Luggage {
    pub(crate) running: Vec<RawFd>,
    waiting: Vec<(Call, Option<Jid>)>,
    /// Of each that is running, and then of each that waits.
    #[serde(default)]
    origins: Vec<Origin>,
    records: Vec<(Key, Vec<Bytes>)>,
}

/// While this is held, no run and no batch begins or ends.
pub(crate) struct Still<'a> {
    runs: MutexGuard<'a, Line>,
    spools: MutexGuard<'a, BTreeMap<Key, Spool>>,
}

pub(crate) fn hold_still(shared: &Shared) -> Still<'_> {
    Still {
        runs: lock(&shared.plugins.calls.0[Errand::Run as usize]),
        spools: lock(&shared.plugins.stores.0),
    }
}

impl Still<'_> {
    pub(crate) fn pack(&self) -> Luggage {
        let waiting = self.runs.waiting.iter().filter_map(|task| match task {
            Task::Run(call, origin) => Some((call, origin)),
            Task::Ask { .. } => None,
        });
        let origins = self.runs.running.values().chain(waiting.clone().map(|(_, origin)| origin));
        let with_jid = |(call, origin): (&Call, &Origin)| match origin {
            Origin::Client(jid) => (call.clone(), Some(jid.clone())),
            _ => (call.clone(), None),
        };
        let records = self.spools.iter().map(|(key, spool)| (key.clone(), spool.bodies()));
        Luggage {
            running: self.runs.running.keys().copied().collect(),
            origins: origins.cloned().collect(),
            waiting: waiting.map(with_jid).collect(),
            records: records.collect(),
        }
    }
}

pub(crate) fn unpack(
    shared: &Arc<Shared>,
    luggage: Luggage,
    descriptors: &mut HashMap<RawFd, OwnedFd>,
) {
    let mut origins = luggage.origins.into_iter();
    for descriptor in luggage.running {
        let origin = origins.next().unwrap_or_else(Origin::detached);
        if let Some(run) = descriptors.remove(&descriptor) {
            calls::adopt(shared, OpenCall::carried_over(run), origin);
        }
    }
    for (call, jid) in luggage.waiting {
        let origin = origins.next().or(jid.map(Origin::Client)).unwrap_or(Origin::Reactor);
        submit(shared, Task::Run(call, origin));
    }
    for ((returner, content), bodies) in luggage.records {
        bodies.into_iter().for_each(|body| record(shared, &returner, content, body, None));
    }
}
