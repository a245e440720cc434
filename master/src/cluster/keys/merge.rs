//! What becomes of a minion's keys that have changed on this master's disk, in etcd, or in both.
//! This does no I/O.

use crate::format::v1::cluster::records::{KeyFiles, MinionKeys};

/// `base` is what the two last agreed on. Where both have decided since, a refusal wins against an
/// acceptance, and otherwise etcd wins. So a master that was away brings no deleted key back.
pub(super) fn merge(base: &MinionKeys, local: &KeyFiles, agreed: Option<&MinionKeys>) -> KeyFiles {
    let Some(agreed) = agreed.filter(|agreed| !is_outdated(agreed, base)) else {
        return local.clone();
    };
    let theirs = &agreed.files;
    let before = &base.files;
    let has_decided = agreed.revocations != base.revocations
        || theirs.accepted != before.accepted
        || theirs.rejected != before.rejected;
    if has_decided {
        let has_revoked = theirs.accepted == before.accepted && local.accepted != before.accepted;
        let has_rejected = local.rejected != before.rejected && local.rejected == theirs.accepted;
        let has_refused = theirs.accepted.is_some() && (has_revoked || has_rejected);
        return if has_refused { local.clone() } else { theirs.clone() };
    }
    let mut merged = KeyFiles {
        accepted: local.accepted.clone(),
        rejected: local.rejected.clone(),
        pending: changed(&before.pending, &local.pending, &theirs.pending),
        denied: changed(&before.denied, &local.denied, &theirs.denied),
    };
    // The minion has offered its key to another master, just as this one decided on it.
    let is_decided = merged.pending == merged.accepted || merged.pending == merged.rejected;
    if is_decided && merged.pending != local.pending {
        merged.pending = None;
    }
    merged
}

/// Whether etcd has an older record than this master has seen, as after a restore.
pub(super) fn is_outdated(agreed: &MinionKeys, base: &MinionKeys) -> bool {
    agreed.version < base.version
}

/// Returns the record that follows `base`, for keys that have changed on this master.
pub(super) fn successor(base: &MinionKeys, files: KeyFiles) -> MinionKeys {
    let is_revoked = base.files.accepted.is_some() && files.accepted != base.files.accepted;
    let revocations = if is_revoked { base.revocations + 1 } else { base.revocations };
    MinionKeys { files, version: base.version + 1, revocations }
}

fn changed(
    before: &Option<String>,
    ours: &Option<String>,
    theirs: &Option<String>,
) -> Option<String> {
    if theirs == before { ours.clone() } else { theirs.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads keys such as `a1 p2`: the key 1 is accepted, and the key 2 is pending.
    fn files(text: &str) -> KeyFiles {
        let key = |state| text.split(' ').find_map(|word| word.strip_prefix(state)).map(Into::into);
        KeyFiles { accepted: key('a'), pending: key('p'), rejected: key('r'), denied: key('d') }
    }

    fn after(start: &MinionKeys, steps: &[&str]) -> MinionKeys {
        steps.iter().fold(start.clone(), |base, step| successor(&base, files(step)))
    }

    #[test]
    fn each_meeting_of_two_histories_has_its_winner() {
        let cases: [(&[&str], &str, &[&str], &str); 12] = [
            // What both had, what the disk has now, what etcd went through, and the result.
            (&["p1"], "a1", &[], "a1"),
            (&["a1"], "a1", &[""], ""),
            (&["a1"], "", &["a1 d2"], "d2"),
            (&["a1"], "", &["", "a1"], ""),
            (&["a1"], "", &["", "a2"], "a2"),
            (&["p1"], "a1", &["a1", ""], ""),
            (&["p1"], "a1", &["a1", "", "p1"], "p1"),
            (&["p1"], "a1", &["r1"], "r1"),
            (&["p1"], "r1", &["a1"], "r1"),
            (&[], "a1", &["a1", ""], ""),
            (&[], "a1", &["p1"], "a1"),
            (&[], "p2", &["p1"], "p1"),
        ];
        for (shared, local, remote, result) in cases {
            let base = after(&MinionKeys::default(), shared);
            let merged = merge(&base, &files(local), Some(&after(&base, remote)));
            assert_eq!(merged, files(result), "{shared:?}, {local}, {remote:?}");
        }
    }

    #[test]
    fn an_etcd_that_is_restored_or_emptied_brings_no_key_back_and_takes_none() {
        let backup = after(&MinionKeys::default(), &["a1"]);
        let deleted = after(&backup, &[""]);
        assert_eq!(merge(&deleted, &deleted.files, Some(&backup)), files(""));
        assert_eq!(merge(&backup, &backup.files, None), files("a1"));
    }
}
