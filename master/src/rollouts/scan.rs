//! Notices that a service's members, definition or files have changed.
//!
//! A worker scans the files each second. Unlike inotify, that also sees changes in git remotes and
//! on network file systems.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use saltern_common::ipc::Generation;
use saltern_common::{Map, Value, map, python};
use saltern_config::services::{Service, Services};

use super::Rollouts;
use super::machine::Rollout;
use crate::shared::{CommandError, Running};

pub(super) const SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// One scan of all sources and targets.
pub(super) struct Scan {
    began: Instant,
    generation: Generation,
    /// Why the scan could not find the members or the nodegroups, if it could not.
    error: Option<String>,
}

impl Rollouts {
    pub(super) fn is_scan_due(&self) -> bool {
        self.last_scan.borrow().as_ref().is_none_or(|last| {
            last.generation != self.live.running().generation()
                || last.began.elapsed() >= SCAN_INTERVAL
        })
    }

    /// Says why the last scan failed for this rollout, which begins no check or turn meanwhile.
    pub(super) fn scan_error(&self, name: &str) -> Option<String> {
        let general = self.last_scan.borrow().as_ref().and_then(|last| last.error.clone());
        general.or_else(|| self.sources.borrow().get(name)?.error.clone())
    }

    /// Returns once a scan that began after this call has ended. Callers that wait share one scan.
    pub(super) async fn scan(&self) {
        let called = Instant::now();
        let _lock = self.scan_lock.lock().await;
        if self.last_scan.borrow().as_ref().is_some_and(|last| last.began > called) {
            return;
        }

        let began = Instant::now();
        let running = self.live.running();
        let error = self.scan_services(&running, began).await.err();
        let is_stopping = matches!(error, Some(CommandError::Stopping));
        let error = error.map(|error| format!("cannot tell who the members are: {error:#}"));

        let was_failing = self.last_scan.borrow().as_ref().is_some_and(|last| last.error.is_some());
        if let Some(error) = &error
            && !was_failing
            && !is_stopping
        {
            log::error!("rollouts wait: {error}");
        }
        self.last_scan.replace(Some(Scan { began, generation: running.generation(), error }));
    }

    async fn scan_services(&self, running: &Running, began: Instant) -> Result<(), CommandError> {
        let services = &running.config().saltern.services;
        let known =
            |name| self.state.borrow().rollouts.get(name).map(Rollout::matches).unwrap_or_default();
        let targets = services
            .0
            .iter()
            .map(|service| ("compound", (&service.target).into(), known(&service.name)));
        let updates = self.workers.follow(targets).await?;
        let has_open_job = self.state.borrow().jobs.values().any(|job| !job.is_over);
        if !services.0.is_empty() || has_open_job {
            self.members.update_groups().await?;
        }
        let fingerprints = self.fingerprints(services).await;

        let state = &mut *self.state.borrow_mut();
        let mut all_sources = self.sources.borrow_mut();
        for (service, update) in services.0.iter().zip(updates) {
            let name = &service.name;
            let rollout = state.rollouts.entry(name.clone()).or_default();
            let sources = all_sources.entry(name.clone()).or_default();

            let target = running.config().nodegroups.expand("compound", &(&service.target).into());
            let target = target.map_err(CommandError::failed)?;
            if sources.target.as_ref().is_some_and(|before| *before != target) {
                rollout.retarget(update);
            } else {
                rollout.refresh_matches(update);
            }
            sources.target = Some(target);

            let error = match &fingerprints {
                Ok(fingerprints) => {
                    let digests = digests_of(service, fingerprints, running);
                    let has_changed = sources.update(digests, running.generation(), began);
                    // A report from just before a root was missed may have been made without it.
                    if has_changed || sources.error.is_some() {
                        rollout.recheck_all();
                    }
                    update_roots(rollout, fingerprints.field("roots").field(name))
                }
                Err(error) => Some(format!("cannot look at its sources: {error:#}")),
            };
            if let Some(error) = &error
                && sources.error.is_none()
                && !matches!(fingerprints, Err(CommandError::Stopping))
            {
                log::error!("rollout of {name} waits: {error}");
            }
            sources.error = error;
        }

        all_sources.retain(|name, _| services.named(name).is_some());
        for (name, rollout) in &mut state.rollouts {
            if !state.jobs.contains_key(name) && !self.is_service(name) {
                rollout.retarget(rollout.matches().replaced_by([]));
            }
        }
        self.forget_old_syncs();
        Ok(())
    }

    /// Asks a worker for the digests of each service's files, and whether its roots can be listed.
    async fn fingerprints(&self, services: &Services) -> Result<Map, CommandError> {
        if services.0.is_empty() {
            return Ok(Map::new());
        }
        let mut reported = Map::new();
        for (name, sources) in self.sources.borrow().iter() {
            reported.set(name, Value::from_iter(sources.reported_files()));
        }
        self.workers.ask(&map! { "cmd" => "fingerprints", "sources" => reported }).await
    }

    /// Drops the rollout of each service that has left the settings, once its turns are over.
    pub(super) fn drop_removed_services(&self) {
        let mut state = self.state.borrow_mut();
        for name in state.open_names() {
            let is_empty = state.rollouts[&name].members.is_empty();
            if is_empty && !state.jobs.contains_key(&name) && !self.is_service(&name) {
                state.remove(&name);
            }
        }
    }

    /// The latest settings count here, because a reload may have added a service since a scan
    /// began, and a command may have paused that service.
    pub(super) fn is_service(&self, name: &str) -> bool {
        self.live.running().config().saltern.services.named(name).is_some()
    }
}

/// Remembers the roots that have been seen, and returns an error if one of them has gone.
/// Minions would take such a root for an empty one, and render their files without it.
///
/// `found` maps each root to whether it can be listed.
fn update_roots(rollout: &mut Rollout, found: &Value) -> Option<String> {
    let mut roots = BTreeSet::new();
    let mut first_lost = None;
    for (root, is_listable) in found.as_map().into_iter().flat_map(|found| found.iter()) {
        let root = python::str(root);
        if is_listable.is_truthy() {
            roots.insert(root);
        } else if rollout.roots.contains(&root) {
            first_lost.get_or_insert_with(|| root.clone());
            roots.insert(root);
        }
    }

    rollout.roots = roots;
    first_lost.map(|root| format!("cannot list {root}; mend that, or `resume` to go on without it"))
}

/// Returns, by name, a digest of each thing whose change calls for a check of the service.
fn digests_of(service: &Service, fingerprints: &Map, running: &Running) -> Map {
    let files = fingerprints.field("services").field(&service.name);
    let mut digests = files.as_map().cloned().unwrap_or_default();
    // Any setting that calls for a new plug-in host may also give a minion a new pillar.
    digests.set("settings", running.snapshot.host_generation);
    digests.set("definition", service.definition.clone());
    digests
}
