//! The memory that large requests may take, all together.
//!
//! A sender is charged as its bytes arrive, since declaring a size costs nothing. So that senders
//! who each hold a part cannot all wait on each other, one at a time may overdraw.

use std::cell::Cell;

use saltern_common::ipc::SMALL_MESSAGE;
use tokio::sync::{Semaphore, SemaphorePermit};

const TOTAL: usize = 256 << 20;
/// Each message may take this much without asking.
const FREE: usize = SMALL_MESSAGE;
/// An allowance grows by this factor. With small steps, many senders would each hold a part of
/// what they need, and none could finish.
const GROWTH: usize = 16;

pub(super) struct Budget {
    bytes: Semaphore,
    overdraft: Semaphore,
    waiting: Cell<usize>,
}

/// One message's part of the budget, which is given back when this is dropped.
pub(super) struct Share<'a> {
    budget: &'a Budget,
    bytes: Vec<SemaphorePermit<'a>>,
    overdraft: Option<SemaphorePermit<'a>>,
}

/// Counts as one waiter until it is dropped.
struct Waiting<'a>(&'a Cell<usize>);

impl Budget {
    pub(super) fn new() -> Self {
        Self { bytes: Semaphore::new(TOTAL), overdraft: Semaphore::new(1), waiting: Cell::new(0) }
    }

    pub(super) fn share(&self) -> Share<'_> {
        Share { budget: self, bytes: Vec::new(), overdraft: None }
    }
}

impl Share<'_> {
    pub(super) fn allowance(&self) -> usize {
        if self.overdraft.is_some() {
            usize::MAX
        } else {
            FREE + self.bytes.iter().map(SemaphorePermit::num_permits).sum::<usize>()
        }
    }

    /// Whether others are waiting for memory that this holds.
    pub(super) fn is_in_the_way(&self) -> bool {
        self.allowance() > FREE && self.budget.waiting.get() > 0
    }

    /// Whether a request for more memory would have to wait behind others.
    pub(super) fn would_wait(&self) -> bool {
        self.budget.overdraft.available_permits() == 0
    }

    /// Raises the allowance by a step, up to `declared`.
    pub(super) async fn grow(&mut self, declared: usize) {
        let step = declared.min(self.allowance() * GROWTH).saturating_sub(self.allowance());
        self.budget.waiting.update(|count| count + 1);
        let _waiting = Waiting(&self.budget.waiting);
        tokio::select! {
            biased;
            bytes = self.budget.bytes.acquire_many(step as u32) => self.bytes.extend(bytes),
            overdraft = self.budget.overdraft.acquire() => self.overdraft = overdraft.ok(),
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}
