//! Limits on what rendering one minion's pillar may cost.

use std::cell::Cell;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use saltern_common::{Map, Value};

use crate::error::{Result, unsupported};

pub(crate) const MAX_DEPTH: usize = 200;
/// This is CPU time, so that neither load nor a wait for Python can change a pillar.
const MAX_TIME: Duration = Duration::from_secs(10);
/// The limit for all the texts and collections that are made, whether or not they are kept.
const MAX_TOTAL_BYTES: usize = 256 << 20;
/// The limit for one text or one collection. The output counts as one text.
const MAX_VALUE_BYTES: usize = 16 << 20;
/// The size at which one item of a collection is counted.
pub(crate) const ITEM_BYTES: usize = 32;

pub(crate) struct Budget {
    cpu_at_start: Duration,
    /// The earliest moment at which the CPU time can be up.
    next_look: Cell<Instant>,
    bytes: Cell<usize>,
    steps: Cell<usize>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self {
            cpu_at_start: thread_cpu(),
            next_look: Cell::new(Instant::now() + MAX_TIME),
            bytes: Cell::new(0),
            steps: Cell::new(0),
        }
    }

    /// Counts one step of work, and fails if the time is up. The clock is read only now and then.
    pub(crate) fn step(&self) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        if !self.steps.get().is_multiple_of(64) || Instant::now() < self.next_look.get() {
            return Ok(());
        }
        let Some(left) = MAX_TIME.checked_sub(thread_cpu().saturating_sub(self.cpu_at_start))
        else {
            let seconds = MAX_TIME.as_secs();
            return unsupported(format!("a pillar that takes more than {seconds} seconds of CPU"));
        };
        self.next_look.set(Instant::now() + left);
        Ok(())
    }

    /// Counts `bytes` of new data, and fails if there is too much.
    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        check_size(bytes)?;
        self.bytes.set(self.bytes.get() + bytes);
        if self.bytes.get() > MAX_TOTAL_BYTES {
            unsupported(format!(
                "a pillar that takes more than {} MiB to make",
                MAX_TOTAL_BYTES >> 20
            ))
        } else {
            Ok(())
        }
    }
}

fn thread_cpu() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Refuses a value that is too large. Call this before making anything whose size a template
/// controls.
pub(super) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_VALUE_BYTES {
        unsupported(format!("a text or list of more than {} MiB", MAX_VALUE_BYTES >> 20))
    } else {
        Ok(())
    }
}

/// Refuses data that is too deep, or that brings `bytes` beyond the size of one value.
pub(super) fn check_map(map: &Map, depth: usize, bytes: &mut usize) -> Result<()> {
    check_items(map.values(), depth, bytes)
}

fn check_items<'a>(
    items: impl ExactSizeIterator<Item = &'a Value>,
    depth: usize,
    bytes: &mut usize,
) -> Result<()> {
    if depth > MAX_DEPTH {
        return too_deep();
    }
    *bytes += items.len() * ITEM_BYTES;
    for item in items {
        match item {
            Value::Text(text) => *bytes += text.len(),
            Value::List(inner) => check_items(inner.iter(), depth + 1, bytes)?,
            Value::Map(inner) => check_map(inner, depth + 1, bytes)?,
            _ => {}
        }
    }
    check_size(*bytes)
}

pub(super) fn too_deep<T>() -> Result<T> {
    unsupported(format!("a value that holds itself, or nests deeper than {MAX_DEPTH} levels"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_was_spent_waiting_does_not_count() {
        let budget = Budget::new();
        // By the clock on the wall, the time is up.
        budget.next_look.set(Instant::now());
        assert!((0..1000).all(|_| budget.step().is_ok()));
        assert!(budget.next_look.get() > Instant::now() + MAX_TIME / 2);
    }
}
