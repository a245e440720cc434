//! All of a reload that can fail. Nothing here changes what runs, so one failure drops it whole.

use std::sync::Arc;

use nix::unistd::{AccessFlags, access};
use saltern_common::ipc::{Generation, Snapshot};
use saltern_common::msgpack;
use saltern_config::diff::Change;
use saltern_config::plugins::concerns_host;
use saltern_config::settings::LogTarget;
use saltern_config::{Loaded, Problem, Report};
use saltern_host::Host;
use tokio::sync::oneshot;

use super::{Candidate, Reloader, STOPPING, snapshot};
use crate::control::protocol::ReloadReport;
use crate::hub::Input;
use crate::logging::Outputs;
use crate::net::Listeners;
use crate::plugins;
use crate::remotes::missing;

pub(super) struct Prepared {
    pub(super) listeners: Listeners,
    pub(super) log: Outputs,
    pub(super) snapshot: Snapshot,
    pub(super) host: Option<Arc<Host>>,
}

impl Reloader {
    /// A dry run has no `generation`, and leaves no trace but the mirror of a new remote.
    pub(super) fn prepare(
        &mut self,
        candidate: &Candidate,
        generation: Option<Generation>,
        report: &mut ReloadReport,
    ) -> Result<Option<Prepared>, Report> {
        let loaded = &candidate.loaded;
        let listeners = self.listeners.for_config(loaded)?;
        let running = self.shared.running();
        self.shared.remotes.prepare(loaded, running.config())?;
        report.warnings.extend(missing::warnings(loaded));
        let keeps_host = !report.changes.iter().any(concerns_host);
        let host = if keeps_host {
            running.host.clone()
        } else {
            plugins::next_host(loaded, &running, &self.shared.config_dir, &mut report.warnings)?
        };
        let Some(generation) = generation else {
            try_log(loaded)?;
            snapshot::try_signatures(loaded)?;
            report.tried = Some(msgpack::encode_map(&loaded.resolved).into());
            return Ok(None);
        };
        if let Some(restored) = candidate.restored_from {
            let until = if loaded.config.saltern.watch {
                "the next reload or edit"
            } else {
                "the next reload"
            };
            report.warnings.push(Problem::new(format!("the settings of generation {restored} hold until {until}; the files are as they were")));
        }
        if loaded.config.saltern.watch {
            self.watch.start().map_err(|error| {
                loaded.files.problem(
                    &["saltern".into(), "watch".into()],
                    format!("cannot watch files: {error}"),
                )
            })?;
        }
        let (log, mut snapshot) = (open_log(loaded)?, snapshot::make(loaded, generation)?);
        if keeps_host {
            snapshot.host_generation = running.snapshot.host_generation;
        }
        self.offer_to_workers(&snapshot)?;
        report.generation = generation;
        let written = self.history().write(loaded, &self.shared.config_dir, report.history_entry());
        if let Err(error) = written {
            let _ = self.shared.hub.blocking_send(Input::WithdrawOffer);
            return Err(Problem::new(format!("cannot record the generation: {error}")).into());
        }
        Ok(Some(Prepared { listeners, log, snapshot, host }))
    }

    /// Returns once every worker has compiled the snapshot, and holds it.
    fn offer_to_workers(&self, snapshot: &Snapshot) -> Result<(), Problem> {
        let (reply, verdict) = oneshot::channel();
        let _ = self.shared.hub.blocking_send(Input::Offer(snapshot.clone(), reply));
        verdict.blocking_recv().map_err(|_| Problem::new(STOPPING))?.map_err(|cause| {
            Problem::new(format!("the workers cannot take this generation: {cause}"))
        })
    }
}

/// Paths that only follow from `root_dir` or `cachedir` are not named beside them.
pub(crate) fn needing_restart(loaded: &Loaded, changes: &[Change]) -> Vec<Problem> {
    let moves = |name: &str| changes.iter().any(|change| change.setting == name);
    let is_cause = |change: &&Change| match change.setting.as_str() {
        "sock_dir" if moves("cachedir") => false,
        "pki_dir" | "cachedir" | "sock_dir" => !moves("root_dir"),
        _ => change.needs_restart(),
    };
    let problem = |change: &Change| {
        let message = format!(
            "`{}` cannot change while the master runs; change it back, or restart the master",
            change.setting
        );
        loaded.files.problem(std::slice::from_ref(&change.setting), message)
    };
    changes.iter().filter(is_cause).map(problem).collect()
}

pub(super) fn open_log(loaded: &Loaded) -> Result<Outputs, Problem> {
    Outputs::open(&loaded.config).map_err(|error| {
        loaded.files.problem(&["log_file".into()], format!("`log_file`: cannot open {error}"))
    })
}

/// Whether the log could be opened, without creating it.
fn try_log(loaded: &Loaded) -> Result<(), Problem> {
    let Some(LogTarget::File(path)) = &loaded.config.log_file else {
        return open_log(loaded).map(drop);
    };
    let nearest = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
    if nearest.is_dir() != (nearest == path) && access(nearest, AccessFlags::W_OK).is_ok() {
        return Ok(());
    }
    Err(loaded.files.problem(
        &["log_file".into()],
        format!("`log_file`: cannot open {} for writing", path.display()),
    ))
}
