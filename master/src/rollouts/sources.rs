//! Notices that a service's members, definition or files have changed.
//!
//! A worker looks each second. That sees git remotes and network file systems, which inotify does not.

use std::collections::BTreeSet;

use anyhow::Result;
use saltern_common::ipc::Generation;
use saltern_common::{Map, MinionId, Value, map};

use super::Rollouts;
use crate::hub;
use crate::shared::Running;

const MAX_REPORTED: usize = 1000;
const MAX_PATH: usize = 1024;

#[derive(Default)]
pub(super) struct Sources {
    /// The files that minions have fetched for it.
    reported: BTreeSet<String>,
    digests: Map,
    generation: Generation,
    /// The last look found a change. Edits come in runs, so it waits for one that finds none.
    is_changing: bool,
    /// Those that saw other files than we did, since the last change.
    doubted: BTreeSet<MinionId>,
}

impl Sources {
    pub(super) fn is_settled(&self, running: &Running) -> bool {
        !self.is_changing && self.is_from(running)
    }

    pub(super) fn is_from(&self, running: &Running) -> bool {
        self.generation == running.generation()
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
                None if is_new => self.digests.set(path, digest),
                None => {}
            }
        }
        disagrees && self.doubted.insert(minion.clone())
    }

    /// Whether anything has changed. A file that is seen for the first time has not.
    fn compare(&mut self, digests: Map, generation: Generation) -> bool {
        self.is_changing = digests
            .iter()
            .any(|(name, digest)| self.digests.get(name).is_some_and(|known| known != digest));
        if self.is_changing {
            self.doubted.clear();
        }
        // One that was reported during this look is not among them.
        self.digests
            .retain(|name, _| name.as_str().is_some_and(|path| self.reported.contains(path)));
        self.digests.extend(digests);
        self.generation = generation;
        self.is_changing
    }
}

impl Rollouts {
    pub(super) async fn survey(&self) -> Result<()> {
        let running = self.shared.running();
        let services = &running.config().saltern.services;
        let targets = self
            .members
            .select(services.0.iter().map(|service| ("compound", (&service.target).into())))
            .await?;
        let mut found = Map::new();
        if !services.0.is_empty() {
            let reported = |(name, sources): (&String, &Sources)| {
                (name.into(), sources.reported.iter().collect())
            };
            let reported: Map = self.sources.borrow().iter().map(reported).collect();
            found = hub::ask_worker(
                &self.shared,
                &map! { "cmd" => "fingerprints", "sources" => reported },
            )
            .await?;
        }
        if !services.0.is_empty() || self.state.borrow().jobs.values().any(|job| !job.is_over) {
            let groups = self.members.groups().await?;
            self.groups.replace(groups);
        }

        let (state, mut sources) = (&mut *self.state.borrow_mut(), self.sources.borrow_mut());
        for (service, ids) in services.0.iter().zip(targets) {
            let rollout = state.rollouts.entry(service.name.clone()).or_default();
            rollout.retarget(&ids);
            let mut digests =
                found.field("services").field(&service.name).as_map().cloned().unwrap_or_default();
            // Whatever gives Salt a new host may give a minion a new pillar.
            digests.extend(map! { "definition" => service.definition.clone(), "settings" => running.snapshot.host_generation });
            if sources
                .entry(service.name.clone())
                .or_default()
                .compare(digests, running.generation())
            {
                rollout.recheck_all();
            }
        }
        sources.retain(|name, _| services.named(name).is_some());
        state.rollouts.retain(|name, rollout| {
            let is_wanted = services.named(name).is_some() || state.jobs.contains_key(name);
            if !is_wanted {
                rollout.retarget(&[]);
            }
            is_wanted || !rollout.members.is_empty()
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_between_a_minions_fetch_and_our_first_look_is_a_change() {
        let mut sources = Sources::default();
        sources.add_reported(&MinionId::parse("a").unwrap(), &map! { "salt://a" => "old" });
        assert!(!sources.compare(Map::new(), 1));
        assert!(sources.compare(map! { "salt://a" => "new" }, 1));
        assert!(!sources.compare(map! { "salt://a" => "new" }, 1));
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
