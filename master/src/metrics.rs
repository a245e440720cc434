//! Prometheus metrics, and just enough HTTP to serve them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::control::protocol::{Outcome, WorkerState};
use crate::hub::{self, Load};
use crate::logging;
use crate::shared::Shared;
use crate::throttle::Throttle;

const MAX_REQUEST: u64 = 8192;
const DEADLINE: Duration = Duration::from_secs(10);

type Label = [(&'static str, String); 1];

/// What is counted as it happens. The rest is read off the master at each scrape.
pub(crate) struct Metrics {
    pub(crate) jobs: Counter,
    pub(crate) workers_lost: Counter,
    pub(crate) rotations: Counter,
    requests: Family<Label, Counter>,
    latency: Histogram,
    reloads: Family<Label, Counter>,
    dropped: Family<Label, Counter>,
    rollout_steps: Family<Label, Counter>,
    pub(crate) complaints: Throttle,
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
            complaints: Throttle::default(),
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

    /// Counts one that a limit has turned away, and says whether it is time to log that.
    pub(crate) fn count_overflow(&self, kind: &'static str) -> bool {
        self.dropped(kind).inc();
        self.complaints.allows(kind, Instant::now())
    }

    pub(crate) fn dropped(&self, kind: &str) -> Counter {
        self.dropped.get_or_create_owned(&[("kind", kind.into())])
    }
}

fn render(shared: &Shared, load: &Load) -> String {
    let (metrics, last) = (&shared.metrics, shared.last_reload.load());
    let mut registry = Registry::with_prefix("saltern");
    let serving = load.workers.iter().filter(|worker| worker.state == WorkerState::Serving).count();
    let gauges = [
        ("generation", "The generation in force", shared.running().generation() as i64),
        (
            "last_reload_successful",
            "0 if the last reload was rejected",
            (last.result != Outcome::Rejected).into(),
        ),
        ("last_reload_timestamp_seconds", "When the last reload ended", last.time.as_second()),
        ("workers", "Workers that are serving", serving as i64),
        ("minions_connected", "Connections to the publish port", load.minions_connected as i64),
        ("requests_in_flight", "Requests that workers hold", load.requests_in_flight as i64),
        ("event_readers", "Readers of the event bus", load.event_readers as i64),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
    let depth = Family::<Label, Gauge<u64, AtomicU64>>::default();
    for (lane, waiting) in &load.queued {
        depth.get_or_create(&[("lane", lane.clone())]).set(*waiting as u64);
    }
    registry.register("queue_depth", "Requests that wait for a worker", depth);
    registry.register("requests", "Requests handled", metrics.requests.clone());
    registry.register(
        "request_duration_seconds",
        "From a request's arrival to its reply",
        metrics.latency.clone(),
    );
    registry.register("rollout_steps", "Steps of rollouts", metrics.rollout_steps.clone());
    registry.register("reloads", "Reloads, by result", metrics.reloads.clone());
    registry.register("jobs_published", "Jobs published", metrics.jobs.clone());
    registry.register(
        "workers_lost",
        "Workers that died, or were killed for not answering",
        metrics.workers_lost.clone(),
    );
    registry.register("key_rotations", "Rotations of the publish key", metrics.rotations.clone());
    registry.register(
        "dropped",
        "What was refused, or could not be delivered",
        metrics.dropped.clone(),
    );
    registry.register(
        "dropped_log_lines",
        "Log lines that could not be written",
        ConstCounter::new(logging::dropped_lines()),
    );
    let mut text = String::new();
    let _ = encode(&mut text, &registry);
    text
}

pub(crate) async fn serve(shared: Arc<Shared>, mut stream: TcpStream) {
    let exchange = async {
        let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
        let request = lines.next_line().await.ok()??;
        while !lines.next_line().await.ok()??.is_empty() {}
        let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
            ["GET", "/metrics", ..] => {
                ("200 OK", render(&shared, &hub::ask(&shared, hub::Input::Describe).await?))
            }
            _ => ("404 Not Found", "The metrics are at /metrics\n".into()),
        };
        let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        stream.write_all((head + &body).as_bytes()).await.ok()
    };
    let _ = tokio::time::timeout(DEADLINE, exchange).await;
}
