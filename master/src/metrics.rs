//! What the master counts as it happens. The gauges are read off the hub at each scrape.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use saltern_protocol::Outcome;

use crate::sys::throttle::Throttle;

pub(crate) type Label = [(&'static str, String); 1];

/// Clones share their counts.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) jobs: Counter,
    pub(crate) workers_lost: Counter,
    pub(crate) rotations: Counter,
    requests: Family<Label, Counter>,
    latency: Histogram,
    reloads: Family<Label, Counter>,
    dropped: Family<Label, Counter>,
    rollout_steps: Family<Label, Counter>,
    log_throttle: Arc<Throttle>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let metrics = Self {
            jobs: Counter::default(),
            workers_lost: Counter::default(),
            rotations: Counter::default(),
            requests: Family::default(),
            latency: Histogram::new(exponential_buckets(0.000_25, 2.0, 18)),
            reloads: Family::default(),
            dropped: Family::default(),
            rollout_steps: Family::default(),
            log_throttle: Arc::default(),
        };
        // An alert on a rise needs a series that is there from the start.
        for kind in ["connection", "event", "job", "reaction", "record", "request", "run"] {
            metrics.dropped(kind);
        }
        metrics
    }

    pub(crate) fn answered(&self, command: String, latency: Duration) {
        self.requests.get_or_create(&[("command", command)]).inc();
        self.latency.observe(latency.as_secs_f64());
    }

    pub(crate) fn reloaded(&self, outcome: Outcome) {
        self.reloads.get_or_create(&[("result", outcome.name().into())]).inc();
    }

    pub(crate) fn rollout_step(&self, step: &str) {
        self.rollout_steps.get_or_create(&[("step", step.into())]).inc();
    }

    /// Counts something that a limit has turned away, and says whether it is time to log that.
    pub(crate) fn count_overflow(&self, kind: &'static str) -> bool {
        self.dropped(kind).inc();
        self.may_log(kind)
    }

    /// Whether a trouble that keeps recurring is due for another log line.
    pub(crate) fn may_log(&self, topic: &'static str) -> bool {
        self.log_throttle.allows(topic, Instant::now())
    }

    pub(crate) fn dropped(&self, kind: &str) -> Counter {
        self.dropped.get_or_create_owned(&[("kind", kind.into())])
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register("requests", "Requests handled", self.requests.clone());
        registry.register(
            "request_duration_seconds",
            "From a request's arrival to its reply",
            self.latency.clone(),
        );
        registry.register("rollout_steps", "Steps of rollouts", self.rollout_steps.clone());
        registry.register("reloads", "Reloads, by result", self.reloads.clone());
        registry.register("jobs_published", "Jobs published", self.jobs.clone());
        registry.register(
            "workers_lost",
            "Workers that died, or were killed for not answering",
            self.workers_lost.clone(),
        );
        registry.register("key_rotations", "Rotations of the publish key", self.rotations.clone());
        registry.register(
            "dropped",
            "What was refused, or could not be delivered",
            self.dropped.clone(),
        );
    }
}
