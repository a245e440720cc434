//! The accepted minions, and a log of those whose key or data has changed.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use saltern_common::{MinionId, Series};
use saltern_config::Config;
use saltern_store::{KeyChanges, KeyStore, KeyWatch, Kind, disk};

use super::watch::DataWatch;

/// What was remembered before the oldest of these changes is worked out afresh.
const MAX_LOGGED: usize = 50_000;

/// A place in the log of changes.
#[derive(Clone, Copy, Default)]
pub(super) struct Position(usize);

#[derive(Default)]
pub(super) struct Tracker {
    key_watch: KeyWatch,
    accepted: Arc<BTreeSet<MinionId>>,
    data_watch: Option<DataWatch>,
    log: VecDeque<MinionId>,
    /// The position of the oldest change in the log.
    log_start: Position,
}

impl Tracker {
    pub(super) fn accepted(&mut self, config: &Config) -> disk::Result<Arc<BTreeSet<MinionId>>> {
        if let Err(error) = self.follow_keys(KeyStore::new(&config.pki_dir)) {
            self.key_watch = KeyWatch::default();
            return Err(error);
        }
        Ok(Arc::clone(&self.accepted))
    }

    /// Takes in the changes to the minions' data, and returns them, or `None` if anything may have
    /// changed.
    pub(super) fn follow_data(&mut self, config: &Config) -> Option<Vec<(MinionId, Kind)>> {
        let series = config.saltern.salt_version;
        let changes = self.watch_for(series).and_then(DataWatch::changes);
        let Some(changes) = changes else {
            self.data_watch = DataWatch::new(&config.cachedir, series);

            // No earlier position is in the log any more.
            self.log_start = Position(self.position().0 + 1);
            self.log.clear();
            return None;
        };
        let changes = Vec::from_iter(changes);
        for (id, _) in &changes {
            self.record(id.clone());
        }
        Some(changes)
    }

    /// Begins to watch a minion's file, and returns whether its changes will be noticed.
    pub(super) fn watch(&mut self, series: Series, id: &MinionId, kind: Kind) -> bool {
        self.watch_for(series).is_some_and(|watch| watch.add(id, kind))
    }

    pub(super) fn position(&self) -> Position {
        Position(self.log_start.0 + self.log.len())
    }

    /// Returns `None` if the log does not reach back that far.
    pub(super) fn changed_since(&self, position: Position) -> Option<BTreeSet<MinionId>> {
        let index = position.0.checked_sub(self.log_start.0)?;
        Some(self.log.range(index..).cloned().collect())
    }

    fn watch_for(&mut self, series: Series) -> Option<&mut DataWatch> {
        self.data_watch.as_mut().filter(|watch| watch.series == series)
    }

    fn follow_keys(&mut self, keys: KeyStore<'_>) -> disk::Result<()> {
        let KeyChanges::These(touched) = self.key_watch.changes(keys)? else {
            let listed = Arc::new(BTreeSet::from_iter(keys.accepted()?));
            let before = std::mem::replace(&mut self.accepted, Arc::clone(&listed));
            for id in before.symmetric_difference(&listed) {
                self.record(id.clone());
            }
            return Ok(());
        };
        for id in touched {
            if keys.is_accepted(&id)? {
                Arc::make_mut(&mut self.accepted).insert(id.clone());
            } else {
                Arc::make_mut(&mut self.accepted).remove(&id);
            }
            self.record(id);
        }
        Ok(())
    }

    fn record(&mut self, id: MinionId) {
        if self.log.len() == MAX_LOGGED {
            self.log.pop_front();
            self.log_start.0 += 1;
        }
        self.log.push_back(id);
    }
}
