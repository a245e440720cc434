//! Samples of version 1, which every later release must read.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::messages::{Message, Request};
use super::{Membership, records};

const SAMPLES: &str = include_str!("../../../../../tests/cases/formats/cluster/1.json");

/// Reads each sample of a kind as msgpack. Those with `later` have a field that this release lacks.
fn read<T: DeserializeOwned>(kind: &str) {
    let all: Value = serde_json::from_str(SAMPLES).unwrap();
    let samples = all[kind].as_array().unwrap();
    assert!(!samples.is_empty());
    for sample in samples {
        let packed = rmp_serde::to_vec_named(sample).unwrap();
        if let Err(error) = rmp_serde::from_slice::<T>(&packed) {
            panic!("{kind}: {sample}: {error}");
        }
    }
}

#[test]
fn the_samples_are_read_and_fields_from_a_later_release_are_skipped() {
    read::<Message>("message");
    read::<Request>("request");
    read::<Membership>("membership");
    read::<records::Identity>("identity");
    read::<records::Keyring>("keyring");
    read::<records::MinionKeys>("keys");
    read::<records::Master>("master");
    read::<records::Member>("member");
    read::<records::QueuedJob>("queued");
}
