//! The threads that do the work of requests, and the queue that they take it from.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use saltern_common::ipc::{Crew, Request};
use saltern_common::lock;

/// Needs no bound of its own: the master sends only what its windows allow.
///
/// A channel would spin and yield before it sleeps, which costs as much as a small request.
#[derive(Default)]
pub(crate) struct Queue {
    batches: Mutex<VecDeque<Vec<Request>>>,
    filled: Condvar,
}

impl Queue {
    pub(crate) fn push(&self, batch: Vec<Request>) {
        lock(&self.batches).push_back(batch);
        self.filled.notify_one();
    }

    fn pop(&self) -> Vec<Request> {
        let waited = self.filled.wait_while(lock(&self.batches), |batches| batches.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).pop_front().unwrap_or_default()
    }
}

/// The threads run for as long as the process does.
pub(crate) fn spawn(
    crew: Crew,
    handle: impl Fn(Vec<Request>) + Clone + Send + 'static,
) -> io::Result<Arc<Queue>> {
    let queue = Arc::<Queue>::default();
    for _ in 0..crew.threads() {
        let (queue, handle) = (Arc::clone(&queue), handle.clone());
        let work = move || loop {
            handle(queue.pop());
        };
        thread::Builder::new()
            .name("handler".into())
            .stack_size(saltern_render::STACK_SIZE)
            .spawn(work)?;
    }
    Ok(queue)
}

/// Gathers `responses` into few messages, but keeps none waiting for a whole batch of slow ones.
pub(crate) fn in_parts<T>(
    responses: impl Iterator<Item = T>,
    patience: Duration,
    clock: impl Fn() -> Instant,
) -> impl Iterator<Item = Vec<T>> {
    let mut responses = responses.fuse();
    std::iter::from_fn(move || {
        let (end, mut part) = (clock() + patience, vec![responses.next()?]);
        while clock() < end
            && let Some(response) = responses.next()
        {
            part.push(response);
        }
        Some(part)
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn quick_responses_travel_together_and_slow_ones_alone() {
        let now = Cell::new(Instant::now());
        let work = |micros: &u64| now.set(now.get() + Duration::from_micros(*micros));
        let took = [10, 20, 5000, 3000, 1500, 600, 30].into_iter().inspect(work);
        assert_eq!(
            Vec::from_iter(in_parts(took, Duration::from_millis(2), || now.get())),
            [vec![10, 20, 5000], vec![3000], vec![1500, 600], vec![30]]
        );
    }
}
