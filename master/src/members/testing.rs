//! Builds [`Members`] for a unit test, with a stand-in for the workers.

use std::rc::Rc;

use saltern_common::{Value, map, msgpack};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::Members;
use crate::events::Bus;
use crate::jobs::Jobs;
use crate::net::RawRequest;
use crate::shared::LiveConfig;
use crate::state::Store;
use crate::workers::WorkerClient;

pub(crate) fn members(
    live: &LiveConfig,
    bus: &Bus,
    jobs: &Rc<Jobs>,
    workers: WorkerClient,
) -> Rc<Members> {
    let store = Store::new(live.running().config());
    Members::new(live.clone(), &store, bus.clone(), jobs.clone(), workers)
}

/// Answers only `select`. A list matches those of `fleet` that it names, and any other target all.
pub(crate) fn workers_of(fleet: &'static [&'static str]) -> WorkerClient {
    let (sender, mut requests) = mpsc::channel::<RawRequest>(1);
    let matches = |target: &Value| -> Value {
        let list = target.field("target").as_list();
        let is_named = |id: &&str| list.is_none_or(|list| list.contains(&Value::from(*id)));
        fleet.iter().copied().filter(is_named).collect()
    };
    spawn_local(async move {
        while let Some(RawRequest { payload, requester }) = requests.recv().await {
            let request = msgpack::decode_map(&payload).unwrap();
            let targets = request.field("targets").as_list().unwrap();
            let answer = |target| Value::from(map! { "minions" => matches(target) });
            let reply = map! { "selections" => targets.iter().map(answer).collect::<Value>() };
            let _ = requester.reply.send(msgpack::encode_map(&reply).into());
        }
    });
    WorkerClient::new(sender)
}
