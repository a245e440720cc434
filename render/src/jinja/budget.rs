//! Limits on what rendering one minion's pillar may cost.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::error::{Result, outside};

pub(crate) const MAX_DEPTH: usize = 200;
const MAX_TIME: Duration = Duration::from_secs(10);
/// For all the text and all the collections that are made, kept or not.
const MAX_BYTES: usize = 256 << 20;
/// For one text or one collection, the output among them.
const MAX_PIECE: usize = 16 << 20;
pub(crate) const ITEM_BYTES: usize = 32;

pub(crate) struct Budget {
    deadline: Instant,
    bytes: Cell<usize>,
    steps: Cell<usize>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self { deadline: Instant::now() + MAX_TIME, bytes: Cell::new(0), steps: Cell::new(0) }
    }

    pub(crate) fn step(&self) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        if self.steps.get().is_multiple_of(64) && Instant::now() > self.deadline {
            return outside(format!(
                "a pillar that takes more than {} seconds",
                MAX_TIME.as_secs()
            ));
        }
        Ok(())
    }

    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        check_size(bytes)?;
        self.bytes.set(self.bytes.get() + bytes);
        if self.bytes.get() > MAX_BYTES {
            outside(format!("a pillar that takes more than {} MiB to make", MAX_BYTES >> 20))
        } else {
            Ok(())
        }
    }
}

/// To be asked before making anything whose size a template controls.
pub(super) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_PIECE {
        outside(format!("a text or list of more than {} MiB", MAX_PIECE >> 20))
    } else {
        Ok(())
    }
}
