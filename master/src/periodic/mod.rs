//! Small tasks that are done by the clock. Each is a step that is repeated on a thread of its own.

mod expiry;
pub(crate) mod health;
mod housekeeping;
mod root_events;

pub(crate) use expiry::JobExpiry;
pub(crate) use health::Heartbeat;
pub(crate) use housekeeping::Housekeeping;
pub(crate) use root_events::RootEvents;
