//! Every change to a minion's key, with its consequences. Sign-ins, reactions, a minion's own
//! request and `saltern key` all go through [`apply`].

use std::path::Path;

use saltern_common::crypto::PublicKey;
use saltern_common::{Map, MinionId, Series, map};

use crate::disk::Result;
use crate::keys::{KeyState, KeyStore};
use crate::minion_data::MinionData;

/// The tag under which [`Applied::event`] is fired.
pub const EVENT_TAG: &str = "salt/key";

/// The master's settings of the same names.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub pki_dir: &'a Path,
    pub cachedir: &'a Path,
    pub salt_version: Series,
    pub rotate_aes_key: bool,
    pub preserve_minion_cache: bool,
}

/// What should happen to one key of one minion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    pub id: &'a MinionId,
    pub action: Action<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action<'a> {
    /// Accepts a stored key, unless it is not an RSA key. It takes the place of an accepted one.
    Accept { from: KeyState },
    /// Rejects a stored key.
    Reject { from: KeyState },
    /// Deletes a stored key. The minion's keys in other states stay.
    Delete { from: KeyState },
    /// Stores an offered key, unless the minion has a key in that state already.
    Add { state: KeyState, pem: &'a str },
    /// Stores an offered key as denied, in place of the last one that was denied.
    Deny { pem: &'a str },
    /// Accepts an offered key in place of the minion's accepted, pending and rejected keys, as
    /// `open_mode` does.
    Replace { pem: &'a str },
}

/// What [`apply`] did. A change that is in neither list was not reached, or was overtaken by
/// another process: the key had gone, or its place was taken.
#[must_use]
#[derive(Debug)]
pub struct Report<'a> {
    pub applied: Vec<Applied<'a>>,
    /// The keys that were not accepted because they are not RSA keys, each with its state.
    pub invalid: Vec<(KeyState, &'a MinionId)>,
    /// The first failure. The changes in `applied` were made all the same.
    pub result: Result<()>,
}

/// A change that was made.
#[derive(Debug)]
pub struct Applied<'a> {
    pub change: Change<'a>,
    /// The key that was accepted or rejected.
    moved_pem: Option<String>,
}

/// Makes the changes in order, up to the first that fails. It is safe to repeat.
///
/// A minion whose accepted key is rejected or deleted loses its cached data, and a new publish key
/// is requested, as far as the settings allow. Pass many changes in one call, because finding the
/// cached data lists a directory.
pub fn apply<'a>(settings: Settings<'_>, changes: &[Change<'a>]) -> Report<'a> {
    let revoked: Vec<_> = changes
        .iter()
        .filter(|change| change.action.revokes())
        .map(|change| change.id.clone())
        .collect();

    // If this process dies once a key has gone, a second attempt finds nothing to revoke. So the
    // clean-up comes first. A failure must not leave the key valid, and is reported below.
    let _ = clean_up_after(settings, &revoked);

    let mut report = Report { applied: Vec::new(), invalid: Vec::new(), result: Ok(()) };
    let keys = KeyStore::new(settings.pki_dir);
    for change in changes {
        report.result = apply_one(keys, *change, &mut report);
        if report.result.is_err() {
            break;
        }
    }

    // Until its key went, a minion could still have its data cached again.
    report.result = report.result.and(clean_up_after(settings, &revoked));
    report
}

fn apply_one<'a>(keys: KeyStore<'_>, change: Change<'a>, report: &mut Report<'a>) -> Result<()> {
    let id = change.id;
    let mut moved_pem = None;
    let is_applied = match change.action {
        Action::Accept { from } => {
            let Some(pem) = keys.read(from, id)? else { return Ok(()) };
            if PublicKey::parse(&pem).is_err() {
                report.invalid.push((from, id));
                return Ok(());
            }
            moved_pem = Some(pem);
            keys.transfer(id, from, KeyState::Accepted)?
        }
        Action::Reject { from } => {
            // Only the event needs the key, so one that cannot be read is rejected too.
            moved_pem = keys.read(from, id).unwrap_or_default();
            keys.transfer(id, from, KeyState::Rejected)?
        }
        Action::Delete { from } => keys.remove(from, id)?,
        Action::Add { state, pem } => keys.add(state, id, pem)?,
        Action::Deny { pem } => {
            keys.replace(KeyState::Denied, id, pem)?;
            true
        }
        Action::Replace { pem } => {
            keys.replace(KeyState::Accepted, id, pem)?;
            keys.remove(KeyState::Pending, id)?;
            keys.remove(KeyState::Rejected, id)?;
            true
        }
    };
    if is_applied {
        report.applied.push(Applied { change, moved_pem });
    }
    Ok(())
}

/// Makes sure that the revoked minions read no later job, and that no namesake inherits their data.
fn clean_up_after(settings: Settings<'_>, revoked: &[MinionId]) -> Result<()> {
    if revoked.is_empty() {
        return Ok(());
    }
    // Each step is taken even if the other fails.
    let forgotten = if settings.preserve_minion_cache {
        Ok(())
    } else {
        MinionData::new(settings.cachedir, settings.salt_version).forget_all(revoked)
    };
    if settings.rotate_aes_key {
        KeyStore::request_rotation(settings.cachedir)?;
    }
    forgotten
}

impl Action<'_> {
    /// Whether the minion is left without an accepted key. A replaced key does not count: the
    /// master notices that, and decides on a rotation itself.
    fn revokes(self) -> bool {
        matches!(
            self,
            Self::Reject { from: KeyState::Accepted } | Self::Delete { from: KeyState::Accepted }
        )
    }
}

/// Returns `accept`, `reject` or `delete`, for the data of an event of either series.
#[doc(hidden)]
pub fn verb_of(event: &Map) -> &'static str {
    let act = event.text("act").unwrap_or_default();
    ["accept", "reject", "delete"]
        .into_iter()
        .find(|verb| act.starts_with(verb))
        .unwrap_or("change")
}

impl Applied<'_> {
    /// Returns the data of the event, as `salt-key` of that series words it. An offered key has
    /// none, since its sign-in fires `salt/auth`.
    pub fn event(&self, series: Series) -> Option<Map> {
        let act = match (self.change.action, series) {
            (Action::Accept { .. }, Series::V3006) => "accept",
            (Action::Accept { .. }, Series::V3008) => "accepted",
            (Action::Reject { .. }, Series::V3006) => "reject",
            (Action::Reject { .. }, Series::V3008) => "rejected",
            (Action::Delete { .. }, _) => "delete",
            (Action::Add { .. } | Action::Deny { .. } | Action::Replace { .. }, _) => return None,
        };
        let mut data = map! { "result" => true, "act" => act, "id" => self.change.id };
        if let (Some(pem), Series::V3008) = (&self.moved_pem, series) {
            data.set("pub", pem);
        }
        Some(data)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use saltern_common::crypto::{PrivateKey, clean_pem};
    use tempfile::TempDir;

    use super::*;
    use crate::KeyState::{Accepted, Denied, Pending, Rejected};
    use crate::ROTATION_REQUEST;

    /// A master's directories, in which the minion `web` has cached grains.
    struct Master {
        pki_dir: TempDir,
        cachedir: TempDir,
        web: MinionId,
    }

    impl Master {
        fn with_keys(keys: &[(KeyState, &str)]) -> Self {
            let master = Self {
                pki_dir: tempfile::tempdir().unwrap(),
                cachedir: tempfile::tempdir().unwrap(),
                web: MinionId::parse("web").unwrap(),
            };
            for (state, pem) in keys {
                master.store().add(*state, &master.web, pem).unwrap();
            }
            master.data().save_grains(&master.web, &map! { "os" => "Debian" }).unwrap();
            master
        }

        fn settings(&self) -> Settings<'_> {
            Settings {
                pki_dir: self.pki_dir.path(),
                cachedir: self.cachedir.path(),
                salt_version: Series::V3008,
                rotate_aes_key: true,
                preserve_minion_cache: false,
            }
        }

        fn store(&self) -> KeyStore<'_> {
            KeyStore::new(self.pki_dir.path())
        }

        fn data(&self) -> MinionData<'_> {
            MinionData::new(self.cachedir.path(), Series::V3008)
        }

        fn apply<'a>(&'a self, action: Action<'a>) -> Report<'a> {
            apply(self.settings(), &[Change { id: &self.web, action }])
        }

        fn keys(&self) -> Vec<(KeyState, String)> {
            let key = |state| Some((state, self.store().read(state, &self.web).unwrap()?));
            KeyState::ALL.into_iter().filter_map(key).collect()
        }

        fn has_cached_data(&self) -> bool {
            !self.data().grains(&self.web).unwrap().is_nil()
        }

        fn is_rotation_requested(&self) -> bool {
            self.cachedir.path().join(ROTATION_REQUEST).is_file()
        }
    }

    fn rsa_key() -> String {
        clean_pem(&PrivateKey::generate(2048).unwrap().public_pem().unwrap())
    }

    #[test]
    fn only_the_loss_of_an_accepted_key_costs_the_cached_data_and_a_rotation() {
        for from in [Accepted, Pending, Denied] {
            for action in [Action::Reject { from }, Action::Delete { from }] {
                let master = Master::with_keys(&[(Accepted, "a"), (Pending, "p"), (Denied, "d")]);
                assert_eq!(master.apply(action).applied.len(), 1);
                assert!(master.keys().iter().all(|(state, _)| *state != from), "{action:?}");
                assert_eq!(master.has_cached_data(), from != Accepted, "{action:?}");
                assert_eq!(master.is_rotation_requested(), from == Accepted, "{action:?}");
            }
        }
    }

    #[test]
    fn the_settings_can_keep_the_cached_data_and_the_publish_key() {
        let master = Master::with_keys(&[(Accepted, "a")]);
        let settings =
            Settings { rotate_aes_key: false, preserve_minion_cache: true, ..master.settings() };
        let change = Change { id: &master.web, action: Action::Delete { from: Accepted } };
        apply(settings, &[change]).result.unwrap();
        assert_eq!(master.keys(), []);
        assert!(master.has_cached_data());
        assert!(!master.is_rotation_requested());
    }

    #[test]
    fn a_failed_clean_up_is_reported_and_does_not_keep_the_key() {
        let master = Master::with_keys(&[(Accepted, "a")]);
        fs::create_dir(master.cachedir.path().join(ROTATION_REQUEST)).unwrap();
        let report = master.apply(Action::Delete { from: Accepted });
        assert_eq!(report.applied.len(), 1);
        assert!(report.result.unwrap_err().path.ends_with(ROTATION_REQUEST));
        assert_eq!(master.keys(), []);
        assert!(!master.has_cached_data());
    }

    #[test]
    fn a_key_that_cannot_be_read_can_be_rejected() {
        let master = Master::with_keys(&[]);
        fs::create_dir_all(master.store().dir(Pending)).unwrap();
        std::os::unix::fs::symlink("web", master.store().dir(Pending).join("web")).unwrap();
        assert!(master.store().read(Pending, &master.web).is_err());
        assert_eq!(master.apply(Action::Reject { from: Pending }).applied.len(), 1);
    }

    #[test]
    fn a_failure_stops_the_changes_and_keeps_the_earlier_ones_in_the_report() {
        let master = Master::with_keys(&[(Accepted, "a"), (Pending, "p"), (Denied, "d")]);
        fs::write(master.store().dir(Rejected), "not a directory").unwrap();
        let changes = [
            Action::Delete { from: Denied },
            Action::Reject { from: Pending },
            Action::Delete { from: Pending },
        ]
        .map(|action| Change { id: &master.web, action });
        let report = apply(master.settings(), &changes);
        assert!(report.result.is_err());
        assert_eq!(report.applied.len(), 1);
        assert_eq!(master.keys(), [(Accepted, "a".into()), (Pending, "p".into())]);
    }

    #[test]
    fn only_an_rsa_key_is_accepted_and_the_event_follows_the_series() {
        let pem = rsa_key();
        let master = Master::with_keys(&[(Pending, "junk"), (Rejected, &pem)]);
        assert_eq!(
            master.apply(Action::Accept { from: Pending }).invalid,
            [(Pending, &master.web)]
        );

        let report = master.apply(Action::Accept { from: Rejected });
        assert_eq!(master.keys(), [(Accepted, pem.clone()), (Pending, "junk".into())]);
        assert_eq!(
            report.applied[0].event(Series::V3006),
            Some(map! { "result" => true, "act" => "accept", "id" => "web" })
        );
        assert_eq!(
            report.applied[0].event(Series::V3008),
            Some(map! { "result" => true, "act" => "accepted", "id" => "web", "pub" => pem })
        );
    }

    #[test]
    fn a_change_that_another_process_overtook_is_not_reported_as_made() {
        let master = Master::with_keys(&[(Pending, "first")]);
        for action in [
            Action::Add { state: Pending, pem: "second" },
            Action::Accept { from: Denied },
            Action::Reject { from: Denied },
            Action::Delete { from: Denied },
        ] {
            let report = master.apply(action);
            assert!(report.result.is_ok() && report.applied.is_empty(), "{action:?}");
        }
        assert_eq!(master.keys(), [(Pending, "first".into())]);
    }

    #[test]
    fn an_offered_key_replaces_the_copies_that_would_contradict_it() {
        let master = Master::with_keys(&KeyState::ALL.map(|state| (state, "old")));
        for action in [Action::Replace { pem: "new" }, Action::Deny { pem: "other" }] {
            assert_eq!(master.apply(action).applied[0].event(Series::V3008), None);
        }
        assert_eq!(master.keys(), [(Accepted, "new".into()), (Denied, "other".into())]);
        assert!(master.has_cached_data());
        assert!(!master.is_rotation_requested());
    }
}
