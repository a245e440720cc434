//! Jobs that the master starts for whole targets. Each takes the way of a `salt` command, so that
//! a worker finds its minions and puts it in the job cache.

use saltern_common::ipc::Snapshot;
use saltern_common::{Value, map, msgpack};

use crate::net::{RawRequest, Requester};

pub(crate) fn ping_all(snapshot: &Snapshot) -> Option<RawRequest> {
    publish_request(snapshot, "glob", "*".into(), "test.ping")
}

pub(super) fn refresh_pillar(snapshot: &Snapshot, minions: Value) -> Option<RawRequest> {
    publish_request(snapshot, "list", minions, "saltutil.refresh_pillar")
}

/// Returns `None` if no administrator has a key to publish with.
fn publish_request(
    snapshot: &Snapshot,
    target_type: &str,
    target: Value,
    function: &str,
) -> Option<RawRequest> {
    let mut administrators = snapshot.administrators.iter();
    let (user, key) = administrators.find_map(|user| snapshot.user_keys.get_key_value(user))?;
    let load = map! {
        "cmd" => "publish",
        "tgt_type" => target_type,
        "tgt" => target,
        "fun" => function,
        "arg" => Value::List(Vec::new()),
        "user" => user,
        "saltern_person" => "saltern",
        "key" => key.expose(),
    };
    let payload = msgpack::encode_map(&map! { "enc" => "clear", "version" => 3, "load" => load });
    Some(RawRequest { payload: payload.into(), requester: Requester::nobody() })
}
