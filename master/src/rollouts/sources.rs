//! What is known of the files that a service is made from, and whether they are being edited.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use saltern_common::ipc::Generation;
use saltern_common::{Map, MinionId, Value};

/// Edits come in runs, so a rollout waits until its files have been unchanged for this long.
const SETTLE_TIME: Duration = Duration::from_secs(1);
const MAX_REPORTED_FILES: usize = 1000;
/// The greatest length of a path or a digest that a minion reports.
const MAX_REPORTED_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Sources {
    /// The files that minions have fetched for the service.
    reported: BTreeSet<String>,
    /// The reported files that no scan has read yet.
    unscanned: BTreeSet<String>,
    digests: Map,
    /// The generation of the settings that the last scan used.
    generation: Generation,
    /// The target, with its nodegroups written out.
    pub(super) target: Option<Vec<String>>,
    /// When a scan last found a change, unless the files have settled since.
    changed_at: Option<Instant>,
    /// Why the last scan could not read the files, if it could not.
    pub(super) error: Option<String>,
    /// The minions that have reported other digests than the master's since the last change.
    outdated: BTreeSet<MinionId>,
}

impl Sources {
    /// Whether the files have been scanned under this generation, and are not being edited.
    pub(super) fn is_settled(&self, generation: Generation) -> bool {
        self.changed_at.is_none() && self.generation == generation
    }

    /// Whether a file may have been edited, unnoticed, since a minion fetched it.
    pub(super) fn has_unscanned_files(&self) -> bool {
        !self.unscanned.is_empty()
    }

    pub(super) fn reported_files(&self) -> &BTreeSet<String> {
        &self.reported
    }

    /// Adds the files that a minion has fetched. Each comes with the digest that the minion saw,
    /// so that the next scan notices an edit in between.
    ///
    /// Returns whether the minion saw other files than the master, and should be checked again.
    /// That is true only once for each change, because the two may never come to agree.
    pub(super) fn add_reported(&mut self, minion: &MinionId, files: &Map) -> bool {
        let is_short = |text: &&str| text.len() <= MAX_REPORTED_BYTES;

        let mut disagrees = false;
        for (path, digest) in files.iter() {
            let path = path.as_str().filter(is_short).filter(|path| path.starts_with("salt://"));
            let Some(path) = path else { continue };
            let digest = Value::from(digest.as_str().filter(is_short));

            let has_room = self.reported.len() < MAX_REPORTED_FILES;
            let is_new = has_room && self.reported.insert(path.into());
            match self.digests.get(path) {
                Some(known) if *known != digest => disagrees = true,
                None if is_new => {
                    self.digests.set(path, digest);
                    self.unscanned.insert(path.into());
                }
                _ => {}
            }
        }
        disagrees && self.outdated.insert(minion.clone())
    }

    /// Takes the digests of a scan, and returns whether any has changed. A file that is seen for
    /// the first time does not count as a change.
    pub(super) fn update(&mut self, digests: Map, generation: Generation, began: Instant) -> bool {
        let has_changed = digests
            .iter()
            .any(|(name, digest)| self.digests.get(name).is_some_and(|known| known != digest));
        if has_changed {
            self.changed_at = Some(began);
            self.outdated.clear();
        } else if self.changed_at.is_some_and(|changed_at| began >= changed_at + SETTLE_TIME) {
            self.changed_at = None;
        }

        // A file that was reported during the scan is not in `digests`, and keeps what it had.
        self.unscanned.retain(|path| !digests.contains_key(path.as_str()));
        self.digests
            .retain(|name, _| name.as_str().is_some_and(|path| self.reported.contains(path)));
        self.digests.extend(digests);
        self.generation = generation;
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::map;

    use super::*;

    #[test]
    fn an_edit_between_a_minions_fetch_and_the_first_scan_is_a_change() {
        let mut sources = Sources::default();
        let now = Instant::now();
        sources.add_reported(&MinionId::parse("a").unwrap(), &map! { "salt://a" => "old" });
        assert!(!sources.update(Map::new(), 1, now));
        assert!(sources.has_unscanned_files());
        assert!(sources.update(map! { "salt://a" => "new" }, 1, now));
        assert!(!sources.update(map! { "salt://a" => "new" }, 1, now));
        assert!(!sources.has_unscanned_files());
    }

    #[test]
    fn scanning_often_does_not_shorten_the_wait_for_still_files() {
        let mut sources = Sources::default();
        let start = Instant::now();
        let scans = [(0, "old"), (100, "new"), (200, "new"), (1099, "new"), (1100, "new")];
        let waits = scans.map(|(millis, digest)| {
            sources.update(map! { "a" => digest }, 1, start + Duration::from_millis(millis));
            sources.changed_at.is_some()
        });
        assert_eq!(waits, [false, true, true, true, false]);
    }

    #[test]
    fn a_minion_that_saw_an_older_file_than_the_first_to_report_is_checked_again_once() {
        let mut sources = Sources::default();
        let mut report = |id, digest| {
            sources.add_reported(&MinionId::parse(id).unwrap(), &map! { "salt://a" => digest })
        };
        assert!(!report("quick", "new"));
        assert!(report("slow", "old"));
        assert!(!report("slow", "old"));
    }
}
