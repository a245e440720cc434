//! Renders the counters, and the gauges that are read off the master at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use saltern_protocol::RolloutState::{Aborted, Checking, Done, Paused, Running};
use saltern_protocol::{Outcome, Presence, RolloutState, WorkerState};
use saltern_store::KeyStore;
use tokio::time::timeout;

use super::handlers::{Handlers, Result, run_blocking};
use crate::cluster::Cluster;
use crate::hub::HubStatus;
use crate::index::key_counts;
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
        self.register_fleet(&mut registry).await;
        self.register_remotes(&mut registry);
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

    async fn register_fleet(&self, registry: &mut Registry) {
        let census = self.members.census().await;
        let members = Presence::ALL.map(|status| (status.name(), census.count(status) as f64));
        registry.register("members", "Members, by status", family("status", members));

        let pki_dir = self.live.running().config().pki_dir.clone();
        let count =
            run_blocking(&self.threads.config_files, move || key_counts(KeyStore::new(&pki_dir)));
        if let Ok(Ok(counts)) = timeout(DISK_PATIENCE, count).await {
            let keys = counts.iter().map(|(state, count)| (state.as_str(), *count as f64));
            registry.register("keys", "Keys that wait for an operator", family("state", keys));
        }

        let standings = self.standings().await;
        let count = |state: &str| standings.iter().filter(|it| it.state == state).count() as f64;
        let states = [Checking, Running, Paused, Aborted, Done].map(RolloutState::name);
        let rollouts = family("state", states.map(|state| (state, count(state))));
        registry.register("rollouts", "Rollouts, by state", rollouts);
        let failed = standings.iter().filter(|standing| standing.fault.is_some()).count();
        let help = "Rollouts that a failure has stopped, or that have left one behind";
        registry.register("rollouts_failed", help, ConstGauge::new(failed as i64));

        if let Some(cluster) = &self.cluster {
            let all: Vec<_> =
                cluster.names().iter().map(|it| cluster.describe(it).status).collect();
            let count = |status| all.iter().filter(|each| **each == status).count() as f64;
            let masters =
                family("status", Presence::ALL.map(|status| (status.name(), count(status))));
            registry.register("cluster_masters", "Masters, by status", masters);
        }
    }

    /// A remote that has not been fetched since the start has no age.
    fn register_remotes(&self, registry: &mut Registry) {
        let remotes = self.git.remotes.status(self.live.running().config());
        let now = Timestamp::now();
        let ages = remotes.iter().filter_map(|remote| {
            Some((remote.url.as_str(), now.duration_since(remote.fetched?).as_secs_f64()))
        });
        let help = "The time since a remote's last successful fetch";
        registry.register("git_fetch_age_seconds", help, family("remote", ages));
        let outcomes = remotes
            .iter()
            .map(|remote| (remote.url.as_str(), if remote.error.is_some() { 0.0 } else { 1.0 }));
        let help = "0 if a remote's last fetch failed";
        registry.register("git_fetch_successful", help, family("remote", outcomes));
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
        let is_storing = hub.storage_error.is_none();
        gauge("returns_stored", "0 if the latest return could not be stored", is_storing.into());
        let is_auditing = self.audit.writer.error().is_none();
        gauge("audit_log_written", "0 if the audit log cannot be written", is_auditing.into());
        gauge(
            "pillars_failing",
            "Minions whose latest pillar failed",
            self.index.state().failing_pillars as i64,
        );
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

fn family<'a>(
    label: &'static str,
    values: impl IntoIterator<Item = (&'a str, f64)>,
) -> Family<Label, Gauge<f64, AtomicU64>> {
    let family = Family::<Label, Gauge<f64, AtomicU64>>::default();
    for (name, value) in values {
        // The encoder writes a label's value as it is.
        let name = name.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        family.get_or_create(&[(label, name)]).set(value);
    }
    family
}
