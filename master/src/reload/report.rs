//! Tells everyone how a reload ended: the log, the metrics, the event bus and systemd.

use std::sync::Arc;

use arc_swap::ArcSwap;
use saltern_common::{Value, map};
use saltern_protocol::{Outcome, ReloadReport};
use tokio_util::sync::CancellationToken;

use crate::metrics::Metrics;
use crate::shared::{EventSender, LiveConfig};
use crate::sys::systemd;

/// The report of the latest reload that was not a dry run.
#[derive(Clone)]
pub(crate) struct LastReload(Arc<ArcSwap<ReloadReport>>);

pub(crate) struct Reporter {
    pub(crate) live: LiveConfig,
    pub(crate) stop: CancellationToken,
    pub(crate) metrics: Metrics,
    pub(crate) events: EventSender,
    pub(crate) last_reload: LastReload,
}

impl LastReload {
    pub(crate) fn new(report: ReloadReport) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(report)))
    }

    pub(crate) fn get(&self) -> Arc<ReloadReport> {
        self.0.load_full()
    }
}

impl Reporter {
    pub(super) fn announce(&self, report: &ReloadReport) {
        // Only names are told, because more people read a log or an event than the settings.
        let changed: Vec<_> = report.changes.iter().map(|change| change.path.as_str()).collect();
        log(report, &changed);
        self.last_reload.0.store(Arc::new(report.clone()));
        self.metrics.reloaded(report.result);
        let data = map! {
            "result" => report.result.name(),
            "generation" => report.generation,
            "trigger" => &report.trigger,
            "user" => report.user.as_ref(),
            "changes" => changed.into_iter().collect::<Value>(),
            "errors" => report.errors.iter().map(ToString::to_string).collect::<Value>(),
        };
        self.events.fire(format!("saltern/reload/{}", report.result.name()), data);
        self.tell_systemd();
    }

    pub(super) fn tell_systemd(&self) {
        let running = self.live.running();
        let workers = running.config().worker_threads.0;
        let mut status =
            format!("Serving generation {} with {workers} workers", running.generation());
        if let Some(generation) = running.restored_from {
            status += &format!(", on the settings of generation {generation}");
        }
        if let Some(error) = self.last_reload.get().errors.first() {
            status += &format!("; last reload rejected: {:.300}", error.to_string());
        }
        if !self.stop.is_cancelled() {
            systemd::ready(&status);
        }
    }
}

fn log(report: &ReloadReport, changed: &[&str]) {
    let ReloadReport { generation, trigger, .. } = report;
    match report.result {
        Outcome::Rejected => {
            for error in &report.errors {
                log::error!(
                    "reload ({trigger}) rejected, generation {generation} serves on: {error}"
                );
            }
        }
        Outcome::Applied => {
            for warning in &report.warnings {
                log::warn!("{warning}");
            }
            let changed = changed.join(", ");
            log::info!("reload ({trigger}) applied as generation {generation}: {changed}");
        }
        Outcome::Unchanged | Outcome::Valid => {
            log::info!("reload ({trigger}): generation {generation} is unchanged");
        }
    }
}
