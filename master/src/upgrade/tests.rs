//! Holds the wire structs, and each part's conversions, to a hand-over that the release wrote.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use saltern_common::{Value, msgpack};
use serde::Serialize;

use super::hand_over::{decode, descriptors, encode};
use crate::events::testing::recorded_bus;
use crate::format::v1::{self, HandOver};
use crate::jobs::testing::jobs;
use crate::keys::KeyRotator;
use crate::members::testing::{members, workers_of};
use crate::metrics::Metrics;
use crate::net::{Connection, Pieces};
use crate::rollouts::Rollouts;
use crate::shared::testing::{live_config, on_hub_thread};
use crate::state::Store;

const SAMPLE: &[u8] = include_bytes!("../../../tests/cases/formats/1/becaf36/hand-over");
const HEADER: &[u8] = b"saltern hand-over \x01";

fn sample() -> HandOver {
    decode(SAMPLE).unwrap()
}

fn untyped(value: &impl Serialize) -> Value {
    msgpack::decode(&rmp_serde::to_vec_named(value).unwrap()).unwrap()
}

/// Fails unless `new` has all that `old` has. It may have further fields, which a release ignores.
#[track_caller]
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Map(old), Value::Map(new)) => {
            for (key, value) in old.iter() {
                let path = format!("{path}.{key:?}");
                assert_keeps(
                    value,
                    new.get(key).unwrap_or_else(|| panic!("{path} is lost")),
                    &path,
                );
            }
        }
        (Value::List(old), Value::List(new)) if old.len() == new.len() => {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_keeps(old, new, &format!("{path}.{index}"));
            }
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}

#[test]
fn what_the_release_wrote_is_read_whole_and_written_back_under_the_same_names() {
    let body = |packed: &[u8]| msgpack::decode(packed.strip_prefix(HEADER).unwrap()).unwrap();
    assert_keeps(&body(SAMPLE), &body(&encode(&sample()).unwrap()), "");
    // There are 3 listeners, 19 connections, the requester, 6 inherited descriptors and 1 runner.
    assert_eq!(descriptors(&sample()).len(), 30);
}

#[test]
fn each_part_packs_again_all_that_it_has_unpacked() {
    on_hub_thread(async {
        let (live, _root) = live_config("");
        let store = Store::new(live.running().config());
        let (bus, _) = recorded_bus(&live);
        let jobs = jobs(&live, &bus);
        let members = members(&live, &bus, &jobs, workers_of(&[]));
        members.unpack(sample().members);
        assert_keeps(&untyped(&sample().members), &untyped(&members.pack()), "members");

        let workers = workers_of(&[]);
        let rollouts =
            Rollouts::new(live.clone(), Metrics::new(), &store, bus, jobs, workers, members);
        rollouts.unpack(sample().rollouts);
        let (packed, is_unsaved) = rollouts.pack();
        assert_keeps(&untyped(&sample().rollouts.0), &untyped(&packed), "rollouts");
        assert!(is_unsaved, "a release that keeps them in a file must write that again");

        let running = live.running();
        let rotator =
            KeyRotator::unpack(running.config(), &store, sample().keys.unwrap(), sample().serial);
        assert_keeps(&untyped(&sample().keys), &untyped(&rotator.pack()), "keys");
        assert_eq!(rotator.serials().next(), sample().serial + 1);
    });
}

#[test]
fn each_connection_goes_on_where_it_was() {
    on_hub_thread(async {
        let HandOver { connections, pieces, .. } = sample();
        assert_eq!(connections.len(), 19);
        for v1::net::Connection { read_state, unwritten, .. } in connections {
            let before = untyped(&read_state);
            let unwritten: Vec<_> = unwritten.iter().map(|index| pieces[*index].clone()).collect();
            let socket = OwnedFd::from(UnixStream::pair().unwrap().0);
            let connection = Connection::unpack(socket, read_state, &unwritten).unwrap();

            let mut pieces = Pieces::default();
            let after = connection.pack(&mut pieces, |_| None).unwrap();
            assert_eq!(untyped(&after.read_state), before);
            assert_eq!(pieces.into_vec(), unwritten);
        }
    });
}
