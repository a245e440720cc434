//! What the master counts as it happens. The gauges are read off the hub at each scrape.

mod traffic;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use saltern_common::lock;
use saltern_protocol::Outcome;

pub(crate) use traffic::TrafficSample;

use crate::sys::throttle::Throttle;
use crate::sys::turns::Turn;

pub(crate) type Label = [(&'static str, String); 1];

/// The kinds of things that are counted when they are refused or cannot be delivered.
const DROPPED_KINDS: [&str; 10] = [
    "abandoned",
    "audit",
    "connection",
    "event",
    "job",
    "reaction",
    "record",
    "request",
    "return",
    "run",
];
/// The master sends these to its workers itself, so they are no traffic.
const OWN_COMMANDS: [&str; 5] = ["fingerprints", "grain", "impact", "rights", "select"];
const TURN_BUCKETS: [f64; 8] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 1.0];
/// The longest turn is remembered for at least this long, so that a scrape cannot miss it.
const TURN_MEMORY: Duration = Duration::from_secs(60);

/// Clones share their counts.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) jobs: Counter,
    pub(crate) jobs_failed: Counter,
    pub(crate) returns_failed: Counter,
    pub(crate) pillar_errors: Counter,
    pillar_time: Histogram,
    pub(crate) workers_lost: Counter,
    pub(crate) rotations: Counter,
    requests: Family<Label, Counter>,
    latency: Histogram,
    reloads: Family<Label, Counter>,
    dropped: Family<Label, Counter>,
    rollout_steps: Family<Label, Counter>,
    turn_cpu: Histogram,
    longest_turn: Arc<Mutex<RecentMaximum>>,
    log_throttle: Arc<Throttle>,
    traffic: Arc<Mutex<traffic::Traffic>>,
}

/// The greatest value of the present period and of the one before.
#[derive(Default)]
struct RecentMaximum {
    period_began: Option<Instant>,
    present: Duration,
    before: Duration,
}

impl RecentMaximum {
    fn add(&mut self, value: Duration, now: Instant) {
        if self.period_began.is_none_or(|began| now >= began + TURN_MEMORY) {
            self.period_began = Some(now);
            self.before = std::mem::take(&mut self.present);
        }
        self.present = self.present.max(value);
    }

    fn get(&self) -> Duration {
        self.present.max(self.before)
    }
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let metrics = Self {
            jobs: Counter::default(),
            jobs_failed: Counter::default(),
            returns_failed: Counter::default(),
            pillar_errors: Counter::default(),
            pillar_time: Histogram::new(exponential_buckets(0.001, 2.0, 17)),
            workers_lost: Counter::default(),
            rotations: Counter::default(),
            requests: Family::default(),
            latency: Histogram::new(exponential_buckets(0.000_25, 2.0, 18)),
            reloads: Family::default(),
            dropped: Family::default(),
            rollout_steps: Family::default(),
            turn_cpu: Histogram::new(TURN_BUCKETS),
            longest_turn: Arc::default(),
            log_throttle: Arc::default(),
            traffic: Arc::default(),
        };
        // An alert on a rise needs a series that is there from the start.
        for kind in DROPPED_KINDS {
            metrics.dropped(kind);
        }
        metrics
    }

    pub(crate) fn answered(&self, command: String, latency: Duration) {
        if !OWN_COMMANDS.contains(&command.as_str()) {
            lock(&self.traffic).add(latency, Timestamp::now());
        }
        if command == "_pillar" {
            self.pillar_time.observe(latency.as_secs_f64());
        }
        self.requests.get_or_create(&[("command", command)]).inc();
        self.latency.observe(latency.as_secs_f64());
    }

    pub(crate) fn traffic(&self) -> Vec<TrafficSample> {
        lock(&self.traffic).samples(Timestamp::now())
    }

    pub(crate) fn turn_ended(&self, turn: &Turn) {
        self.turn_cpu.observe(turn.cpu.as_secs_f64());
        lock(&self.longest_turn).add(turn.length, turn.began);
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
        registry.register(
            "io_longest_turn_seconds",
            "The longest turn of the I/O thread in the last one to two minutes",
            ConstGauge::new(lock(&self.longest_turn).get().as_secs_f64()),
        );
        registry.register(
            "io_turn_cpu_seconds",
            "The CPU time of each turn of the I/O thread",
            self.turn_cpu.clone(),
        );
        registry.register("rollout_steps", "Steps of rollouts", self.rollout_steps.clone());
        registry.register("reloads", "Reloads, by result", self.reloads.clone());
        registry.register("jobs_published", "Jobs published", self.jobs.clone());
        registry.register("jobs_failed", "Jobs that failed on a minion", self.jobs_failed.clone());
        registry.register("returns_failed", "Returns of a failure", self.returns_failed.clone());
        registry.register("pillar_errors", "Pillars that failed", self.pillar_errors.clone());
        registry.register(
            "pillar_duration_seconds",
            "From a request for a pillar to its reply",
            self.pillar_time.clone(),
        );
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_turn_is_shown_for_a_whole_period_and_then_forgotten() {
        let start = Instant::now();
        let mut longest = RecentMaximum::default();
        let shown = [(0, 1), (59, 30), (60, 2), (119, 1), (120, 1)].map(|(second, millis)| {
            longest.add(Duration::from_millis(millis), start + Duration::from_secs(second));
            longest.get().as_millis()
        });
        assert_eq!(shown, [1, 30, 30, 30, 2]);
    }
}
