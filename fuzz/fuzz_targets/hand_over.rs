//! What one binary leaves to the next.

#![no_main]

libfuzzer_sys::fuzz_target!(|packed: &[u8]| {
    let _ = saltern_master::upgrade::check_hand_over(packed);
});
