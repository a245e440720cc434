//! The runners and the returners' backlogs, in the hand-over.

use std::os::fd::RawFd;

use bytes::Bytes;
use saltern_common::Jid;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct HandOver {
    /// The connection to each runner that is at work.
    pub(crate) running: Vec<RawFd>,
    /// The runners that wait for a slot, each with its jid if a client started it.
    pub(crate) waiting: Vec<(Call, Option<Jid>)>,
    /// Who started each runner of `running`, and then each of `waiting`.
    #[serde(default, rename = "origins")]
    pub(crate) callers: Vec<Caller>,
    /// The backlog of each returner, under its name and what it stores.
    pub(crate) records: Vec<((String, Content), Vec<Bytes>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) name: String,
    /// The arguments, as msgpack.
    pub(crate) arguments: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Caller {
    Client(Jid),
    Reactor,
    Schedule {},
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Content {
    Events,
    Jobs,
}
