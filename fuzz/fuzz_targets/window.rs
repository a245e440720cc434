//! The `window` of a rollout.

#![no_main]

use saltern_config::settings::Setting;
use saltern_config::strategy::Window;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(window) = Window::parse(&text.into()) {
        window.closed_until(Default::default());
    }
});
