//! A generation is stored as YAML, so all that can be read must survive being written.

#![no_main]

use saltern_common::msgpack;
use saltern_config::yaml;

libfuzzer_sys::fuzz_target!(|text: &str| {
    yaml::job_arguments(&[text.into()], &[]);
    if let Ok(value) = yaml::parse(text) {
        let written = yaml::emit(&value);
        let read = yaml::parse(&written).unwrap_or_else(|error| panic!("{error} in {written:?}"));
        assert!(msgpack::encode(&read) == msgpack::encode(&value), "{value:?} became {read:?}");
    }
});
