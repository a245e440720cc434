//! A request while the hub has it.

use std::time::Instant;

use saltern_common::MinionId;
use saltern_common::ipc;

use crate::net::Requester;
use crate::shared::UpgradeGuard;
use crate::workers::Ticket;

/// A request that has not been answered yet.
pub(super) struct Pending {
    pub(super) request: ipc::Request,
    pub(super) requester: Requester,
    /// The depth of the event, if the request is to react to one.
    pub(super) reaction_depth: Option<u32>,
    pub(super) arrived: Instant,
    /// Whether the request is a large return, which the spool counts.
    pub(super) is_counted: bool,
    /// Whether the request is dropped if its sender hangs up while it waits.
    pub(super) drop_if_abandoned: bool,
    /// This is set once the request has started something that must not be done twice.
    pub(super) _guard: Option<UpgradeGuard>,
}

impl Pending {
    pub(super) fn is_abandoned(&self) -> bool {
        self.drop_if_abandoned && self.requester.has_left()
    }

    pub(super) fn ticket(&self, in_order_for: Option<MinionId>) -> Ticket {
        let ipc::Request { id, lane, size, .. } = self.request;
        Ticket::new(id, lane, size, in_order_for, self.arrived)
    }
}
