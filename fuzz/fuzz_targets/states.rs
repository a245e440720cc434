//! A minion's return, as it is folded for the terminal and the console.

#![no_main]

use saltern_common::fold::Fold;
use saltern_common::msgpack;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(result) = msgpack::decode(bytes) {
        Fold::default().add("web", false, &result);
    }
});
