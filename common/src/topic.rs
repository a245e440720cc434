//! The topics under which jobs are published with `zmq_filtering`.
//!
//! A minion that has the setting subscribes to its own topic and to [`BROADCAST`].

use openssl::sha::Sha1;

use crate::MinionId;

/// The topic to which every minion subscribes.
pub const BROADCAST: &str = "broadcast";

/// The topic to which syndics subscribe as well.
pub const SYNDIC: &str = "syndic";

/// Returns the topic to which only this minion subscribes: the SHA-1 of its id, in hex.
pub fn of_minion(id: &MinionId) -> String {
    let mut digest = Sha1::new();
    digest.update(id.as_str().as_bytes());
    hex::encode(digest.finish())
}

/// Returns the topics of a job that every minion should receive.
pub fn broadcast() -> Vec<String> {
    vec![BROADCAST.into()]
}

/// Returns the topics of a job whose target is of `target_type` and matches `minions`.
///
/// Salt filters only the targets that go by id. It broadcasts the others, since the master's copy
/// of a minion's grains or pillar may be out of date.
pub fn of_job(target_type: Option<&str>, minions: &[MinionId]) -> Vec<String> {
    match target_type {
        Some("glob" | "pcre" | "list") => minions.iter().map(of_minion).collect(),
        _ => broadcast(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_targets_that_go_by_id_are_filtered() {
        let minions = [MinionId::parse("abc").unwrap()];
        for by_id in ["glob", "pcre", "list"] {
            assert_eq!(of_job(Some(by_id), &minions), ["a9993e364706816aba3e25717850c26c9cd0d89d"]);
        }
        for other in [Some("grain"), Some("compound"), None] {
            assert_eq!(of_job(other, &minions), ["broadcast"]);
        }
        assert!(of_job(Some("glob"), &[]).is_empty());
    }
}
