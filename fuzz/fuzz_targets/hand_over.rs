//! The state that one binary hands over to the next in an upgrade.

#![no_main]

libfuzzer_sys::fuzz_target!(|packed: &[u8]| {
    let _ = saltern_master::upgrade::check_hand_over(packed);
});
