//! A message from another master of a cluster.

#![no_main]

libfuzzer_sys::fuzz_target!(|packed: &[u8]| saltern_master::read_link_message(packed));
