//! A request, as the master peeks at it and as a worker then decodes it.

#![no_main]

use std::sync::LazyLock;

use saltern_common::crypto::SealingKey;
use saltern_common::{Jid, MinionId, msgpack, python};

static KEY: LazyLock<SealingKey> = LazyLock::new(|| SealingKey::generate().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    msgpack::peek(input, &["load", "cmd"]);
    if let Some(sealed) = msgpack::peek(input, &["load"]) {
        KEY.glimpse(sealed);
        assert!(KEY.open("", sealed).is_err());
    }
    let Ok(envelope) = msgpack::decode(input) else { return };
    assert_eq!(msgpack::measure(input), Ok(input.len()));
    let packed = msgpack::encode(&envelope);
    assert_eq!(msgpack::encode(&msgpack::decode(&packed).unwrap()), packed);
    let _ = envelope.to_json();
    let _ = python::str(&envelope);

    let text = envelope.field("id").as_str().unwrap_or_default();
    if MinionId::parse(text).is_ok() || Jid::parse(text).is_some() {
        assert_eq!(std::path::Path::new(text).file_name(), Some(text.as_ref()));
    }
});
