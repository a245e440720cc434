//! Passes events to readers on other threads. A reader that falls behind misses events.

use bytes::Bytes;
use tokio::sync::broadcast;

use super::{Bus, BusEvent, Subscriber};

const BACKLOG: usize = 1024;

/// Of a larger event, only the tag is passed on. That bounds the backlog's memory.
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct EventStream(broadcast::Sender<StreamedEvent>);

#[derive(Clone)]
pub(crate) enum StreamedEvent {
    Packed(Bytes),
    TagOnly(String),
}

impl Default for EventStream {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl EventStream {
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<StreamedEvent> {
        self.0.subscribe()
    }

    pub(crate) fn readers(&self) -> usize {
        self.0.receiver_count()
    }
}

impl Subscriber for EventStream {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        let Some(tag) = event.tag.filter(|tag| self.readers() > 0 && tag.len() <= MAX_BYTES) else {
            return;
        };
        let _ = self.0.send(if event.body.len() <= MAX_BYTES {
            StreamedEvent::Packed(event.body.clone())
        } else {
            StreamedEvent::TagOnly(tag.into())
        });
    }
}
