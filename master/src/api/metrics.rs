//! Renders the counters, and the gauges that are read off the master at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use saltern_protocol::{Outcome, WorkerState};
use tokio::time::timeout;

use super::commands::{Handlers, Result, run_blocking};
use crate::cluster::Cluster;
use crate::hub::HubStatus;
use crate::metrics::Label;
use crate::shared::CommandError;
use crate::sys::dirs::is_full;
use crate::sys::logging;

/// A disk that hangs must not take the other metrics with it.
const DISK_PATIENCE: Duration = Duration::from_secs(1);

impl Handlers {
    pub(super) async fn render_metrics(&self) -> Result<String> {
        let hub = self.hub.status().await?;
        let mut registry = Registry::with_prefix("saltern");
        self.register_gauges(&mut registry, &hub);
        let cachedir = self.live.running().config().cachedir.clone();
        let look = run_blocking(&self.threads.cache, move || is_full(&cachedir));
        if let Ok(Ok(is_full)) = timeout(DISK_PATIENCE, look).await {
            let gauge = ConstGauge::new(i64::from(is_full));
            registry.register("cache_full", "1 if the disk of cachedir is full", gauge);
        }
        self.metrics.register(&mut registry);
        let dropped_lines = ConstCounter::new(logging::dropped_lines());
        registry.register(
            "dropped_log_lines",
            "Log lines that could not be written",
            dropped_lines,
        );

        let mut text = String::new();
        encode(&mut text, &registry).map_err(CommandError::failed)?;
        Ok(text)
    }

    fn register_gauges(&self, registry: &mut Registry, hub: &HubStatus) {
        let mut gauge = |name, help, value: i64| {
            registry.register(name, help, ConstGauge::new(value));
        };
        let last = self.last_reload.get();
        let was_successful = last.result != Outcome::Rejected;
        let serving = hub.workers.iter().filter(|worker| worker.state == WorkerState::Serving);
        gauge("generation", "The generation in force", self.live.running().generation() as i64);
        gauge("last_reload_successful", "0 if the last reload was rejected", was_successful.into());
        gauge("last_reload_timestamp_seconds", "When the last reload ended", last.time.as_second());
        gauge("workers", "Workers that are serving", serving.count() as i64);
        gauge("minions_connected", "Connections to the publish port", hub.minions_connected as i64);
        gauge("requests_in_flight", "Requests that workers hold", hub.requests_in_flight as i64);
        gauge("event_readers", "Readers of the event bus", hub.event_readers as i64);

        if let Some(Cluster { peers, .. }) = self.cluster.as_deref() {
            let has_etcd = peers.agreement.require_etcd().is_ok();
            let is_leader = peers.agreement.term().is_some();
            let linked = peers.linked.borrow().len() as i64;
            gauge("cluster_etcd_up", "0 if this master cannot reach etcd", has_etcd.into());
            gauge("cluster_leader", "1 if this master leads", is_leader.into());
            gauge("cluster_masters_linked", "Other masters with a link to this one", linked);
            let overflows = ConstCounter::new(peers.links.overflows());
            registry.register(
                "cluster_link_overflows",
                "Backlogs dropped for their size",
                overflows,
            );
        }

        let depth = Family::<Label, Gauge<u64, AtomicU64>>::default();
        for (lane, waiting) in &hub.queued {
            depth.get_or_create(&[("lane", lane.clone())]).set(*waiting as u64);
        }
        registry.register("queue_depth", "Requests that wait for a worker", depth);
    }
}
