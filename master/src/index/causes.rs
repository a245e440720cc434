//! Says why a minion is silent or unwell, and what to do about it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::text::shell_word;
use saltern_protocol::{MemberReport, MemberReports, MemberStatus, Presence};
use saltern_store::{KeyState, KeyStore, Kind, MinionData};

use super::members::{Members, cached_version};
use crate::format::index::Facts;
use crate::shared::Running;

const MAX_UNACCEPTED: usize = 1000;
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub(super) struct Explainer<'a> {
    pub(super) running: Arc<Running>,
    pub(super) members: &'a Members,
}

/// Returns a report that says no more than the member's status does.
pub(crate) fn unexplained(member: MemberStatus) -> MemberReport {
    MemberReport {
        member,
        key: KeyState::Accepted.name().into(),
        cause: None,
        remedy: None,
        address: None,
        salt_version: None,
        master: None,
        pillar_error: None,
        last_highstate: None,
        history: Vec::new(),
    }
}

/// Counts the keys that wait for an operator, by the name of their state.
pub(crate) fn key_counts(keys: KeyStore<'_>) -> BTreeMap<String, usize> {
    let count = |state: KeyState| Some((state.name().into(), keys.list(state).ok()?.len()));
    [KeyState::Pending, KeyState::Denied].into_iter().filter_map(count).collect()
}

impl Explainer<'_> {
    pub(super) fn all(
        &self,
        members: Vec<MemberStatus>,
        is_wanted: impl Fn(&MinionId) -> bool,
    ) -> MemberReports {
        let keys = self.keys();
        let denied = BTreeSet::from_iter(keys.list(KeyState::Denied).unwrap_or_default());
        let explain = |member: MemberStatus| {
            let may_be_denied = denied.contains(&member.id);
            self.report(member, Some(KeyState::Accepted), may_be_denied)
        };
        let mut others = BTreeSet::from_iter(keys.list(KeyState::Pending).unwrap_or_default());
        others.extend(denied.iter().chain(&self.members.too_old).cloned());
        let is_listed = |id: &MinionId| is_wanted(id) && !keys.is_accepted(id).unwrap_or(true);
        let others = others.into_iter().filter(is_listed).take(MAX_UNACCEPTED);
        MemberReports {
            members: members.into_iter().map(explain).collect(),
            unaccepted: others.map(|id| self.one(never_connected(id))).collect(),
            totals: key_counts(keys),
        }
    }

    pub(super) fn one(&self, member: MemberStatus) -> MemberReport {
        let id = member.id.clone();
        let has_key = |state: &KeyState| matches!(self.keys().read(*state, &id), Ok(Some(_)));
        let mut report = self.report(member, KeyState::ALL.into_iter().find(has_key), true);
        report.history = self.members.get(&id).map(|it| it.history.clone()).unwrap_or_default();
        report.salt_version = cached_version(self.running.config(), &id).or(report.salt_version);
        report
    }

    fn report(
        &self,
        member: MemberStatus,
        key: Option<KeyState>,
        may_be_denied: bool,
    ) -> MemberReport {
        let unknown = Facts::default();
        let facts = self.members.get(&member.id).unwrap_or(&unknown);
        let is_denied = may_be_denied && self.is_denied_lately(&member, facts);
        let (cause, remedy) = self.diagnose(&member, key, is_denied, facts).unzip();
        MemberReport {
            key: key.map_or("none", KeyState::name).into(),
            cause,
            remedy,
            address: facts.address.clone(),
            salt_version: facts.salt_version.clone(),
            master: facts.master.clone(),
            pillar_error: facts.pillar_error.clone(),
            last_highstate: facts.last_highstate.clone(),
            ..unexplained(member)
        }
    }

    /// A denied key stays on the disk for good, so it counts only if the minion has not connected
    /// since.
    fn is_denied_lately(&self, member: &MemberStatus, facts: &Facts) -> bool {
        let offered = self.time_of_key(KeyState::Denied, &member.id);
        offered.is_some_and(|offered| facts.connected.is_none_or(|connected| connected < offered))
    }

    /// A minion that has offered a key since it was last too old has been upgraded.
    fn is_too_old(&self, member: &MemberStatus, facts: &Facts) -> bool {
        let offered = |state| self.time_of_key(state, &member.id);
        let last_offer = || offered(KeyState::Pending).max(offered(KeyState::Denied));
        facts.too_old.is_some() && !member.connected && last_offer() < facts.too_old
    }

    fn time_of_key(&self, state: KeyState, id: &MinionId) -> Option<Timestamp> {
        let written = self.keys().dir(state).join(id.as_str()).metadata().ok()?.modified().ok()?;
        // A file's time is a little behind the clock.
        Timestamp::try_from(written + CLOCK_TICK).ok()
    }

    /// Returns the cause and the remedy.
    fn diagnose(
        &self,
        member: &MemberStatus,
        key: Option<KeyState>,
        is_denied: bool,
        facts: &Facts,
    ) -> Option<(String, String)> {
        let id = shell_word(member.id.as_str());
        let compare = format!(
            "compare `saltern key list --finger {id}` with `salt-call --local key.finger` on the \
             minion"
        );
        let (cause, remedy) = match key {
            _ if self.is_too_old(member, facts) => (
                "it speaks a protocol that is too old",
                "upgrade it to Salt 3006.12, 3007.4 or later".into(),
            ),
            Some(KeyState::Pending) => {
                ("its key is pending", format!("{compare}, then `saltern key accept {id}`"))
            }
            Some(KeyState::Rejected) => (
                "its key is rejected",
                format!("`saltern key accept --include-rejected {id}` takes that back"),
            ),
            Some(KeyState::Accepted) if is_denied && member.connected => (
                "another machine has offered a key under this id, and was denied",
                "give that machine an id of its own".into(),
            ),
            Some(_) if is_denied || key == Some(KeyState::Denied) => (
                "it offers a new key, which is denied, as after a reinstall",
                format!("{compare}, then `saltern key accept --include-denied {id}`"),
            ),
            None => return None,
            Some(_) => return self.diagnose_accepted(member, facts),
        };
        Some((cause.into(), remedy))
    }

    fn diagnose_accepted(&self, member: &MemberStatus, facts: &Facts) -> Option<(String, String)> {
        let id = shell_word(member.id.as_str());
        let look = match self.running.config().max_minions.count() {
            0 => "see whether salt-minion runs there, and can reach both of the master's ports",
            _ => "see whether `max_minions` is reached, and whether salt-minion runs there",
        };
        let (cause, remedy) = match (member.status, &facts.pillar_error) {
            (Presence::Offline, _) => {
                ("it is away on a leave", "wait; the leave ends when it is back")
            }
            (Presence::Left, _) => {
                return Some(("it has left for good".into(), format!("`saltern key delete {id}`")));
            }
            (Presence::Failed, _) if member.expected_back.is_some() => {
                ("it has not come back from its leave", look)
            }
            (Presence::Failed, _) => ("it went away without announcing a leave", look),
            (_, Some(error)) => {
                let remedy = format!("`saltern pillar show {id}` shows the file and the line");
                return Some((format!("its pillar fails: {error}"), remedy));
            }
            (Presence::None, _) if self.running.config().is_syndic(&member.id) => (
                "it is a syndic, which answers no probe",
                "run salt-minion beside it to see it here",
            ),
            (Presence::None, _) if self.was_served_before(&member.id) => (
                "it has yet to connect since saltern took over",
                "minions reconnect by themselves; after a few minutes, restart its salt-minion",
            ),
            (Presence::None, _) => ("it has never connected", look),
            (Presence::Alive | Presence::Leaving, None) => return None,
        };
        Some((cause.into(), remedy.into()))
    }

    fn was_served_before(&self, id: &MinionId) -> bool {
        let config = self.running.config();
        MinionData::new(&config.cachedir, config.saltern.salt_version)
            .path(Kind::Grains, id)
            .exists()
    }

    fn keys(&self) -> KeyStore<'_> {
        KeyStore::new(&self.running.config().pki_dir)
    }
}

fn never_connected(id: MinionId) -> MemberStatus {
    MemberStatus {
        id,
        status: Presence::None,
        since: None,
        reason: None,
        expected_back: None,
        connected: false,
        tags: BTreeMap::new(),
    }
}
