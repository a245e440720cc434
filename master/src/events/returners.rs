//! Passes events to the returners of `event_return`.

use super::Origin;
use super::{Bus, BusEvent, Subscriber};
use crate::python::{Content, ReturnerQueues};
use crate::shared::LiveConfig;

pub(crate) struct EventReturners {
    pub(crate) live: LiveConfig,
    pub(crate) queues: ReturnerQueues,
}

impl Subscriber for EventReturners {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        let Some(tag) = event.tag.filter(|_| event.origin != Origin::OtherMaster) else { return };
        let running = self.live.running();
        let plugins = &running.config().plugins;
        if plugins.event_returners.is_empty() || !plugins.returns_event(tag) {
            return;
        }
        for returner in &plugins.event_returners {
            self.queues.push(returner, Content::Events, event.body.clone());
        }
    }
}
