//! Lets a thread other than the hub's fire events.

use saltern_common::Map;
use tokio::sync::mpsc;

/// An event of the master's own, on its way to the bus.
pub(crate) struct NewEvent {
    pub(crate) tag: String,
    pub(crate) data: Map,
}

#[derive(Clone)]
pub(crate) struct EventSender(mpsc::Sender<NewEvent>);

impl EventSender {
    pub(crate) fn new(sender: mpsc::Sender<NewEvent>) -> Self {
        Self(sender)
    }

    /// Blocks while the hub is behind. Once the hub has stopped, there is no bus to fire on.
    pub(crate) fn fire(&self, tag: impl Into<String>, data: Map) {
        let _ = self.0.blocking_send(NewEvent { tag: tag.into(), data });
    }
}
