//! Makes an upgrade wait for work that it could neither carry over nor do again.

use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

#[derive(Clone, Default)]
pub(crate) struct UpgradeGate(TaskTracker);

/// No upgrade goes ahead while a guard exists.
pub(crate) struct UpgradeGuard {
    _token: TaskTrackerToken,
}

impl UpgradeGate {
    pub(crate) fn guard(&self) -> UpgradeGuard {
        UpgradeGuard { _token: self.0.token() }
    }

    pub(crate) fn can_upgrade(&self) -> bool {
        self.0.is_empty()
    }
}
