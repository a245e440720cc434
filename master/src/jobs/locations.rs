//! Which minions are connected to the other masters of a cluster. This does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;

use crate::format::v1::cluster as wire;
use crate::format::v1::cluster::messages::Connected;

/// Jobs are held this long for a minion that a leaving master has let go.
pub(super) const MOVE_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Locations {
    masters: BTreeMap<String, Master>,
    /// The minions that have been let go, each with its old master and the end of the wait.
    moving: HashMap<MinionId, (String, Timestamp)>,
}

/// The minions of a master that is not linked are kept, because its link may come back with all
/// that has happened meanwhile. They count for nothing until then.
#[derive(Default)]
struct Master {
    is_linked: bool,
    minions: HashMap<MinionId, Connected>,
}

impl Locations {
    /// Returns each linked master that has the minion, with the time at which it connected.
    pub(crate) fn of(&self, minion: &MinionId) -> impl Iterator<Item = (&str, Timestamp)> {
        let linked = self.masters.iter().filter(|(_, master)| master.is_linked);
        linked
            .filter_map(|(name, master)| Some((name.as_str(), master.minions.get(minion)?.opened)))
    }

    pub(crate) fn has(&self, minion: &MinionId) -> bool {
        self.of(minion).next().is_some()
    }

    /// Counts the minions of each linked master. One that is with several counts for each.
    pub(super) fn count(&self) -> usize {
        self.linked().map(|master| master.minions.len()).sum()
    }

    pub(super) fn distinct(&self) -> usize {
        self.linked().flat_map(|master| master.minions.keys()).collect::<HashSet<_>>().len()
    }

    fn linked(&self) -> impl Iterator<Item = &Master> {
        self.masters.values().filter(|master| master.is_linked)
    }

    /// Whether a master that is not linked had the minion, and so may well have it still.
    pub(crate) fn is_out_of_sight(&self, minion: &MinionId) -> bool {
        self.masters.values().any(|master| !master.is_linked && master.minions.contains_key(minion))
    }

    /// Returns how the minion is connected to that master, if the master is linked.
    pub(crate) fn at(&self, name: &str, minion: &MinionId) -> Option<Connected> {
        self.masters.get(name).filter(|master| master.is_linked)?.minions.get(minion).cloned()
    }

    pub(crate) fn add(&mut self, name: &str, connected: Connected) {
        self.arrived(&connected.minion);
        self.master(name).minions.insert(connected.minion.clone(), connected);
    }

    pub(crate) fn remove(&mut self, name: &str, minion: &MinionId) {
        self.master(name).minions.remove(minion);
    }

    /// Returns the master's minions, whose presence has to be looked at again.
    pub(crate) fn set_linked(&mut self, name: &str, is_linked: bool) -> Vec<MinionId> {
        let master = self.master(name);
        master.is_linked = is_linked;
        master.minions.keys().cloned().collect()
    }

    /// Forgets what the master has said, and returns the minions that it had.
    pub(crate) fn clear(&mut self, name: &str) -> Vec<MinionId> {
        std::mem::take(&mut self.master(name).minions).into_keys().collect()
    }

    pub(crate) fn let_go(&mut self, name: &str, minion: &MinionId, now: Timestamp) {
        if let Some(master) = self.masters.get_mut(name) {
            master.minions.remove(minion);
        }
        self.moving.insert(minion.clone(), (name.into(), now + MOVE_TIME));
    }

    /// Returns the master that the minion is leaving, if it is moving.
    pub(super) fn moving_from(&self, minion: &MinionId) -> Option<&str> {
        self.moving.get(minion).map(|(name, _)| name.as_str())
    }

    pub(super) fn arrived(&mut self, minion: &MinionId) {
        self.moving.remove(minion);
    }

    pub(super) fn expire(&mut self, now: Timestamp) {
        self.moving.retain(|_, (_, until)| now < *until);
    }

    fn master(&mut self, name: &str) -> &mut Master {
        self.masters.entry(name.into()).or_default()
    }

    pub(crate) fn pack(&self) -> wire::Locations {
        let mut packed = wire::Locations::default();
        for (name, Master { is_linked, minions }) in &self.masters {
            packed.masters.insert(name.clone(), (*is_linked, minions.values().cloned().collect()));
        }
        for (minion, (name, until)) in &self.moving {
            packed.moving.push((minion.clone(), name.clone(), *until));
        }
        packed
    }

    pub(crate) fn unpack(packed: wire::Locations) -> Self {
        let mut locations = Self::default();
        for (name, (is_linked, minions)) in packed.masters {
            locations.set_linked(&name, is_linked);
            for connected in minions {
                locations.add(&name, connected);
            }
        }
        for (minion, name, until) in packed.moving {
            locations.moving.insert(minion, (name, until));
        }
        locations
    }
}
