//! Notices the runners that change an external `cache`, so that its keeper follows them at once.

use saltern_common::event::Event;
use saltern_common::msgpack;
use saltern_store::cache_marks;

use super::{Bus, BusEvent, Subscriber};
use crate::shared::LiveConfig;

const CHANGING: [&str; 5] = [
    "runner.cache.clear",
    "runner.cache.flush",
    "runner.cache.migrate",
    "runner.cache.store",
    "runner.pillar.clear",
];

pub(crate) struct CacheRunners(pub(crate) LiveConfig);

impl Subscriber for CacheRunners {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        if !event.tag.is_some_and(|tag| tag.starts_with("salt/run/") && tag.ends_with("/ret")) {
            return;
        }
        let running = self.0.running();
        let data = Event::data_of(&event.body).unwrap_or_default();
        let function = msgpack::peek(data, &["fun"]).unwrap_or_default();
        let is_changing = CHANGING.iter().any(|start| function.starts_with(start.as_bytes()));
        if is_changing && running.config().plugins.cache.is_some() {
            tokio::task::spawn_blocking(move || {
                if let Err(error) = cache_marks::ask_for_check(&running.config().cachedir) {
                    log::error!("{error}");
                }
            });
        }
    }
}
