//! Notices that a service's members, definition or files have changed.
//!
//! A worker looks each second. That sees git remotes and network file systems, which inotify does not.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_common::ipc::Generation;
use saltern_common::{Map, MinionId, Value, map, python};
use saltern_config::services::Services;

use super::Rollouts;
use crate::shared::Running;
use crate::{clock, hub};

/// Between two looks at the sources and the targets. Files must also be still for this long.
pub(super) const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REPORTED: usize = 1000;
const MAX_PATH: usize = 1024;

/// One look at all sources and targets.
pub(super) struct Survey {
    began: Instant,
    generation: Generation,
    /// Why the members and the nodegroups are not known.
    error: Option<String>,
}

#[derive(Default)]
pub(super) struct Sources {
    /// The files that minions have fetched for it.
    reported: BTreeSet<String>,
    /// Those of them that no survey has looked at yet.
    unseen: BTreeSet<String>,
    digests: Map,
    generation: Generation,
    /// The target, with its nodegroups written out.
    target: Option<Vec<String>>,
    /// When a survey last found a change. Edits come in runs, so it waits for the files to be still.
    changed: Option<Instant>,
    /// Why its files are not known.
    error: Option<String>,
    /// Those that saw other files than we did, since the last change.
    doubted: BTreeSet<MinionId>,
}

impl Sources {
    pub(super) fn is_settled(&self, running: &Running) -> bool {
        self.changed.is_none() && self.generation == running.generation()
    }

    /// One of those may have been edited since the minion fetched it.
    pub(super) fn has_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    /// Each comes with the digest that the minion saw, since it may have been edited since. Says
    /// whether the minion should look again: once only, because it may never come to agree.
    pub(super) fn add_reported(&mut self, minion: &MinionId, files: &Map) -> bool {
        let mut disagrees = false;
        for (name, digest) in files.iter() {
            let Some(path) =
                name.as_str().filter(|path| path.starts_with("salt://") && path.len() <= MAX_PATH)
            else {
                continue;
            };
            let digest = Value::from(digest.as_str().filter(|digest| digest.len() <= MAX_PATH));
            let is_new = self.reported.len() < MAX_REPORTED && self.reported.insert(path.into());
            match self.digests.get(path) {
                Some(known) => disagrees |= *known != digest,
                None if is_new => {
                    self.digests.set(path, digest);
                    self.unseen.insert(path.into());
                }
                None => {}
            }
        }
        disagrees && self.doubted.insert(minion.clone())
    }

    /// Whether anything has changed. A file that is seen for the first time has not.
    fn compare(&mut self, digests: Map, generation: Generation, began: Instant) -> bool {
        let has_changed = digests
            .iter()
            .any(|(name, digest)| self.digests.get(name).is_some_and(|known| known != digest));
        if has_changed {
            self.changed = Some(began);
            self.doubted.clear();
        }
        self.changed.take_if(|changed| began >= *changed + SURVEY_INTERVAL);
        // One that was reported during this look is not among them.
        self.unseen.retain(|path| !digests.contains_key(path.as_str()));
        self.digests
            .retain(|name, _| name.as_str().is_some_and(|path| self.reported.contains(path)));
        self.digests.extend(digests);
        self.generation = generation;
        has_changed
    }
}

impl Rollouts {
    pub(super) fn is_survey_due(&self) -> bool {
        self.last_survey.borrow().as_ref().is_none_or(|last| {
            last.generation != self.shared.running().generation()
                || last.began.elapsed() >= SURVEY_INTERVAL
        })
    }

    /// Why the last survey left this rollout in the dark. It begins no check and no turn meanwhile.
    pub(super) fn survey_error(&self, name: &str) -> Option<String> {
        let of_all = self.last_survey.borrow().as_ref().and_then(|last| last.error.clone());
        of_all.or_else(|| self.sources.borrow().get(name)?.error.clone())
    }

    /// Returns once a survey that began after this call has ended. Those who wait together share one.
    pub(super) async fn survey(&self) {
        let asked = Instant::now();
        let _surveying = self.surveying.lock().await;
        if self.last_survey.borrow().as_ref().is_some_and(|last| last.began > asked) {
            return;
        }
        let began = Instant::now();
        let running = self.shared.running();
        let error = self.survey_under(&running, began).await.err();
        let error = error.map(|error| format!("cannot tell who the members are: {error:#}"));
        let survey = Survey { began, generation: running.generation(), error: error.clone() };
        let before = self.last_survey.replace(Some(survey)).and_then(|before| before.error);
        if let Some(error) = error.filter(|_| before.is_none() && !self.shared.is_stopping()) {
            log::error!("rollouts wait: {error}");
        }
    }

    async fn survey_under(&self, running: &Running, began: Instant) -> Result<()> {
        let services = &running.config().saltern.services;
        let targets = services.0.iter().map(|service| ("compound", (&service.target).into()));
        let selections = self.members.select(targets).await?;
        if !services.0.is_empty() || self.state.borrow().jobs.values().any(|job| !job.is_over) {
            let groups = self.members.groups().await?;
            self.groups.replace(groups);
        }
        let found = self.fingerprints(services).await;

        let state = &mut *self.state.borrow_mut();
        let mut all_sources = self.sources.borrow_mut();
        for (service, ids) in services.0.iter().zip(selections) {
            let name = &service.name;
            let rollout = state.rollouts.entry(name.clone()).or_default();
            let sources = all_sources.entry(name.clone()).or_default();
            let target =
                running.config().nodegroups.expand("compound", &(&service.target).into())?;
            if sources.target.as_ref().is_some_and(|before| *before != target) {
                rollout.retarget(&ids);
            } else {
                rollout.reselect(&ids, clock::now());
            }
            sources.target = Some(target);

            let error = match &found {
                Err(error) => Some(format!("cannot look at its sources: {error:#}")),
                Ok(found) => {
                    let mut digests =
                        found.field("services").field(name).as_map().cloned().unwrap_or_default();
                    // Whatever gives Salt a new host may give a minion a new pillar.
                    digests.set("settings", running.snapshot.host_generation);
                    digests.set("definition", service.definition.clone());
                    // What a member said just before a root was missed may have been said without it.
                    let has_changed = sources.compare(digests, running.generation(), began);
                    if has_changed || sources.error.is_some() {
                        rollout.recheck_all();
                    }
                    let (roots, lost) =
                        compare_roots(&rollout.roots, found.field("roots").field(name));
                    if roots != rollout.roots {
                        rollout.roots = roots;
                        self.is_unsaved.set(true);
                    }
                    lost.map(|root| {
                        format!("cannot list {root}; mend that, or `resume` to go on without it")
                    })
                }
            };
            if let Some(error) = &error
                && sources.error.is_none()
                && !self.shared.is_stopping()
            {
                log::error!("rollout of {name} waits: {error}");
            }
            sources.error = error;
        }
        all_sources.retain(|name, _| services.named(name).is_some());
        // A reload may have added a service since this survey began, and a command may have paused it.
        let latest = self.shared.running();
        state.rollouts.retain(|name, rollout| {
            let is_wanted = latest.config().saltern.services.named(name).is_some()
                || state.jobs.contains_key(name);
            if !is_wanted {
                rollout.retarget(&[]);
            }
            is_wanted || !rollout.members.is_empty()
        });
        Ok(())
    }

    async fn fingerprints(&self, services: &Services) -> Result<Map> {
        if services.0.is_empty() {
            return Ok(Map::new());
        }
        let reported =
            |(name, sources): (&String, &Sources)| (name.into(), sources.reported.iter().collect());
        let reported: Map = self.sources.borrow().iter().map(reported).collect();
        hub::ask_worker(&self.shared, &map! { "cmd" => "fingerprints", "sources" => reported })
            .await
    }
}

/// The roots to remember, and the first that was there before and cannot be listed. Minions would take
/// it for an empty one, and render their files without it. `found` says of each root whether it can be.
fn compare_roots(known: &BTreeSet<String>, found: &Value) -> (BTreeSet<String>, Option<String>) {
    let mut roots = BTreeSet::new();
    let mut lost = None;
    for (root, is_listable) in found.as_map().into_iter().flat_map(|found| found.iter()) {
        let root = python::str(root);
        if is_listable.is_truthy() {
            roots.insert(root);
        } else if known.contains(&root) {
            lost.get_or_insert_with(|| root.clone());
            roots.insert(root);
        }
    }
    (roots, lost)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_between_a_minions_fetch_and_our_first_look_is_a_change() {
        let mut sources = Sources::default();
        let now = Instant::now();
        sources.add_reported(&MinionId::parse("a").unwrap(), &map! { "salt://a" => "old" });
        assert!(!sources.compare(Map::new(), 1, now));
        assert!(sources.has_unseen());
        assert!(sources.compare(map! { "salt://a" => "new" }, 1, now));
        assert!(!sources.compare(map! { "salt://a" => "new" }, 1, now));
        assert!(!sources.has_unseen());
    }

    #[test]
    fn looking_often_does_not_shorten_the_wait_for_still_files() {
        let mut sources = Sources::default();
        let start = Instant::now();
        let looks = [(0, "old"), (100, "new"), (200, "new"), (1099, "new"), (1100, "new")];
        let waits = looks.map(|(millis, digest)| {
            sources.compare(map! { "a" => digest }, 1, start + Duration::from_millis(millis));
            sources.changed.is_some()
        });
        assert_eq!(waits, [false, true, true, true, false]);
    }

    #[test]
    fn a_minion_that_saw_an_older_file_than_the_first_to_report_looks_again_once() {
        let mut sources = Sources::default();
        let mut report = |id, digest| {
            sources.add_reported(&MinionId::parse(id).unwrap(), &map! { "salt://a" => digest })
        };
        assert!(!report("quick", "new"));
        assert!(report("slow", "old"));
        assert!(!report("slow", "old"));
    }
}
