//! The arguments and the target of a job, as they are masked for the audit log.

#![no_main]

use saltern_common::msgpack;
use saltern_config::secrets::{describe_call, describe_target};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    describe_target(&String::from_utf8_lossy(bytes));
    if let Ok(job) = msgpack::decode(bytes) {
        describe_call(job.field("fun"), job.field("arg"));
    }
});
