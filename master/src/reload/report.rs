//! Tells everyone how a reload ended: the log, the metrics, the event bus and systemd.

use std::sync::Arc;

use saltern_common::{Value, map};

use crate::control::protocol::{Outcome, ReloadReport};
use crate::hub::Input;
use crate::shared::Shared;
use crate::systemd;

pub(super) fn announce(shared: &Shared, report: &Arc<ReloadReport>) {
    // Names only: a log or an event is read by more people than the settings are.
    let changed: Vec<_> = report.changes.iter().map(|change| change.path.as_str()).collect();
    let ReloadReport { generation, trigger, .. } = &**report;
    match report.result {
        Outcome::Rejected => report.errors.iter().for_each(|error| {
            log::error!("reload ({trigger}) rejected, generation {generation} serves on: {error}")
        }),
        Outcome::Applied => {
            report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
            log::info!(
                "reload ({trigger}) applied as generation {generation}: {}",
                changed.join(", ")
            );
        }
        _ => log::info!("reload ({trigger}): generation {generation} is unchanged"),
    }
    shared.last_reload.store(Arc::clone(report));
    shared.metrics.reloaded(report.result);
    let data = map! {
        "result" => report.result.name(),
        "generation" => *generation,
        "trigger" => trigger,
        "user" => report.user.as_ref(),
        "changes" => changed.into_iter().collect::<Value>(),
        "errors" => report.errors.iter().map(ToString::to_string).collect::<Value>(),
    };
    let _ = shared
        .hub
        .blocking_send(Input::Fire(format!("saltern/reload/{}", report.result.name()), data));
    tell_systemd(shared);
}

pub(super) fn tell_systemd(shared: &Shared) {
    let (running, last) = (shared.running(), shared.last_reload.load());
    let mut status = format!(
        "Serving generation {} with {} workers",
        running.generation(),
        running.config().worker_threads.0
    );
    status.extend(
        running
            .restored_from
            .map(|generation| format!(", on the settings of generation {generation}")),
    );
    status.extend(
        last.errors
            .first()
            .map(|error| format!("; last reload rejected: {:.300}", error.to_string())),
    );
    if !shared.is_stopping() {
        systemd::ready(&status);
    }
}
