//! What of the plug-ins outlives an upgrade: runners, and the records that wait for a returner.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, MutexGuard};
use std::thread;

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
            Task::Run(call, Origin::Client(jid)) => Some((call.clone(), Some(jid.clone()))),
            Task::Run(call, _) => Some((call.clone(), None)),
            Task::Ask { .. } => None,
        });
        let records = self.spools.iter().map(|(key, spool)| (key.clone(), spool.bodies()));
        Luggage {
            running: self.runs.running.iter().copied().collect(),
            waiting: waiting.collect(),
            records: records.collect(),
        }
    }
}

pub(crate) fn unpack(
    shared: &Arc<Shared>,
    luggage: Luggage,
    descriptors: &mut HashMap<RawFd, OwnedFd>,
) {
    for run in luggage.running.iter().filter_map(|descriptor| descriptors.remove(descriptor)) {
        let (shared, starting) = (Arc::clone(shared), Some(shared.unfinished()));
        let finish = move || {
            calls::see_through(&shared, OpenCall::carried_over(run), starting)
                .inspect_err(|error| log::error!("a runner failed: {error:#}"))
        };
        let _ = thread::Builder::new().name("plug-in call".into()).spawn(finish);
    }
    for (call, jid) in luggage.waiting {
        submit(shared, Task::Run(call, jid.map_or(Origin::Reactor, Origin::Client)));
    }
    for ((returner, content), bodies) in luggage.records {
        bodies.into_iter().for_each(|body| record(shared, &returner, content, body, None));
    }
}
