//! The threads that do the work of requests, and the queue that they take it from.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use saltern_common::ipc::{Request, ThreadGroup};
use saltern_common::lock;

/// The batches that wait for a thread. The queue needs no bound of its own, because the master
/// sends only what its windows allow.
///
/// A channel would spin and yield before it sleeps, which costs as much as a small request.
pub(crate) struct Queue {
    group: ThreadGroup,
    handle: Box<dyn Fn(Vec<Request>) + Send + Sync>,
    state: Mutex<State>,
    filled: Condvar,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Vec<Request>>,
    threads: usize,
    busy_threads: usize,
}

impl Queue {
    pub(crate) fn new(
        group: ThreadGroup,
        handle: impl Fn(Vec<Request>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let handle = Box::new(handle);
        Arc::new(Self { group, handle, state: Mutex::default(), filled: Condvar::new() })
    }

    /// A thread is started when it is first needed, and runs for as long as the process does.
    pub(crate) fn push(self: &Arc<Self>, batch: Vec<Request>) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.batches.push_back(batch);
        let wanted = self.group.threads().min(state.busy_threads + state.batches.len());
        if state.threads < wanted {
            let queue = Arc::clone(self);
            let builder = thread::Builder::new().stack_size(saltern_render::STACK_SIZE);
            builder.name("handler".into()).spawn(move || queue.serve())?;
            state.threads += 1;
        }
        drop(state);
        self.filled.notify_one();
        Ok(())
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            let waited = self.filled.wait_while(state, |state| state.batches.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner);
            let batch = state.batches.pop_front().unwrap_or_default();
            state.busy_threads += 1;
            drop(state);
            (self.handle)(batch);
            state = lock(&self.state);
            state.busy_threads -= 1;
        }
    }
}

/// Sends the responses in few parts, each after about `batch_time` of work.
///
/// `respond` is told whether other tasks wait. If so it may decline, and is called again when their
/// responses have been sent.
pub(crate) fn respond_in_parts<Task, Response>(
    batch: &[Task],
    batch_time: Duration,
    clock: impl Fn() -> Instant,
    respond: impl Fn(&Task, bool) -> Option<Response>,
    mut send: impl FnMut(Vec<Response>),
) {
    let mut part = Vec::new();
    let mut declined = Vec::new();
    let mut due = clock() + batch_time;
    for (done, task) in (1..).zip(batch) {
        match respond(task, batch.len() > 1) {
            Some(response) => part.push(response),
            None => declined.push(task),
        }
        let is_last = done == batch.len();
        if !part.is_empty() && (is_last || clock() >= due) {
            send(std::mem::take(&mut part));
            due = clock() + batch_time;
        }
    }
    for task in declined {
        send(Vec::from_iter(respond(task, false)));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Each task is the microseconds that it takes. One of a second or more declines if it can.
    fn parts(batch: &[u64]) -> Vec<Vec<u64>> {
        let now = Cell::new(Instant::now());
        let mut parts = Vec::new();
        let respond = |micros: &u64, others_wait: bool| {
            (*micros < 1_000_000 || !others_wait).then(|| {
                now.set(now.get() + Duration::from_micros(*micros));
                *micros
            })
        };
        let batch_time = Duration::from_millis(2);
        respond_in_parts(batch, batch_time, || now.get(), respond, |part| parts.push(part));
        parts
    }

    #[test]
    fn quick_responses_travel_together_and_slow_ones_alone() {
        assert_eq!(
            parts(&[10, 20, 5000, 3000, 1500, 600, 30]),
            [vec![10, 20, 5000], vec![3000], vec![1500, 600], vec![30]]
        );
    }

    #[test]
    fn nothing_waits_for_a_task_that_is_known_to_be_slow() {
        assert_eq!(
            parts(&[10, 2_000_000, 20, 1_000_000]),
            [vec![10, 20], vec![2_000_000], vec![1_000_000]]
        );
        assert_eq!(parts(&[1_000_000]), [[1_000_000]]);
    }
}
