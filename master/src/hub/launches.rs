//! Starts a job only if whoever asked for it will get the reply.
//!
//! Stock `salt` hangs up when its timeout passes, and sends the job again. If the master went ahead
//! with the first try, the job would run twice, or run though `salt` reports a failure. A hang-up
//! that is still on its way cannot be seen. But those timeouts are whole seconds, so a sender that
//! is there in the middle of a second stays until its end, and a late job starts only then.

use std::time::{Duration, Instant};

use saltern_common::ipc::{Effect, RequestId, Response};
use saltern_common::{Jid, map, msgpack};
use tokio::time::{sleep, timeout};

use super::Hub;
use crate::net::{RawRequest, Requester};

/// The part of each second of waiting in which a job may start. In the first second, all before
/// its end is safe. A second try reaches the master up to 0.3 s into its own timeout.
const SAFE_FROM: Duration = Duration::from_millis(400);
const SAFE_UNTIL: Duration = Duration::from_millis(600);
/// Stock `salt` looks its job up in `master_job_cache` as soon as it has the reply. So the job
/// waits for its record, but no longer than this.
pub(super) const RECORD_DEADLINE: Duration = Duration::from_secs(4);

/// A response that starts a job, and has waited.
pub(super) struct Launch {
    pub(super) request: RequestId,
    pub(super) response: Response,
}

pub(super) fn starts_job(response: &Response) -> bool {
    response.effects.iter().any(|effect| matches!(effect, Effect::Publish(_) | Effect::Run { .. }))
}

impl Hub {
    /// Starts the job now, drops it, or comes back to it when it is safe to start.
    pub(super) fn launch(&mut self, Launch { request, mut response }: Launch, now: Instant) {
        let Some(pending) = self.pending.get(&request) else { return };
        if pending.requester.has_left() {
            return self.withdraw(request, now);
        }
        let arrived = pending.arrived;
        let mut stored = Vec::new();
        response.effects.retain(|effect| {
            let Effect::Record(job) = effect else { return true };
            stored.extend(self.record_job(job.clone()));
            false
        });
        if stored.is_empty() && wait_until_safe(arrived.elapsed()).is_zero() {
            return self.finish(request, response, now);
        }

        self.keep_from_upgrade(request);
        self.launches.spawn_local(async move {
            for stored in stored {
                let _ = timeout(RECORD_DEADLINE, stored).await;
            }
            sleep(wait_until_safe(arrived.elapsed())).await;
            Launch { request, response }
        });
    }

    fn withdraw(&mut self, request: RequestId, now: Instant) {
        let Some(pending) = self.remove_pending(request) else { return };
        self.parts.metrics.dropped("abandoned").inc();
        log::warn!("a job was not started, because its sender gave up before it was ready");
        // A jid that the sender chose is left alone, since its next try has the same one.
        self.remove_from_job_cache(&Jid::at(pending.request.stamp), now);
    }

    pub(super) fn remove_from_job_cache(&mut self, jid: &Jid, now: Instant) {
        let order = map! { "cmd" => "withdraw", "jid" => jid.as_str() };
        let payload = msgpack::encode_map(&order).into();
        self.enqueue_trusted(RawRequest { payload, requester: Requester::nobody() }, now);
    }
}

fn wait_until_safe(age: Duration) -> Duration {
    let into_second = Duration::new(0, age.subsec_nanos());
    if age < SAFE_UNTIL || (SAFE_FROM..SAFE_UNTIL).contains(&into_second) {
        Duration::ZERO
    } else if into_second < SAFE_FROM {
        SAFE_FROM - into_second
    } else {
        Duration::from_secs(1) - into_second + SAFE_FROM
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_job_starts_near_a_whole_second_of_waiting() {
        let wait = |millis| wait_until_safe(Duration::from_millis(millis)).as_millis();
        assert_eq!([0, 599, 600, 1000].map(wait), [0, 0, 800, 400]);
        assert_eq!([1400, 4599, 4750, 5010].map(wait), [0, 0, 650, 390]);
    }
}
