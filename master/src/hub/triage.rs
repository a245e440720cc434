//! What the master can tell about a request without doing its work.

use std::collections::HashMap;

use saltern_common::crypto::{SealingKey, Secret};
use saltern_common::ipc::Lane;
use saltern_common::{MinionId, msgpack};

const MAX_SESSIONS: usize = 100_000;

pub(super) struct Sorting {
    pub(super) lane: Lane,
    /// Requests with the same minion here are handled one after the other.
    pub(super) in_order_for: Option<MinionId>,
    pub(super) is_sealed: bool,
    pub(super) is_own: bool,
    pub(super) session_unknown: bool,
}

impl Sorting {
    pub(super) fn plain(lane: Lane) -> Self {
        Self { lane, in_order_for: None, is_sealed: true, is_own: false, session_unknown: false }
    }
}

/// Holds the session keys that workers have told us. They only choose a queue; the worker still
/// authenticates every request.
#[derive(Default)]
pub(super) struct Triage {
    sessions: HashMap<MinionId, SealingKey>,
}

impl Triage {
    pub(super) fn learn(&mut self, minion: MinionId, key: &Secret) {
        if self.sessions.len() >= MAX_SESSIONS {
            self.sessions.clear();
        }
        self.sessions.extend(SealingKey::parse(key.expose()).ok().map(|key| (minion, key)));
    }

    pub(super) fn sort(&self, payload: &[u8]) -> Sorting {
        let plain = Sorting::plain;
        if msgpack::peek(payload, &["enc"]) != Some(b"aes") {
            let is_sign_in = msgpack::peek(payload, &["load", "cmd"]) == Some(b"_auth");
            return Sorting {
                is_sealed: false,
                ..plain(if is_sign_in { Lane::SignIns } else { Lane::General })
            };
        }
        let minion = msgpack::peek(payload, &["id"])
            .and_then(|id| MinionId::parse(str::from_utf8(id).ok()?).ok());
        let session = minion.as_ref().and_then(|minion| self.sessions.get(minion));
        let Some(start) =
            session.and_then(|session| session.glimpse(msgpack::peek(payload, &["load"])?))
        else {
            // It might be a mine update.
            return Sorting { in_order_for: minion, session_unknown: true, ..plain(Lane::General) };
        };
        match msgpack::peek(&start, &["cmd"]) {
            Some(b"_return" | b"_saltern_leave") => plain(Lane::Returns),
            Some(b"_file_hash" | b"_file_hash_and_stat" | b"_file_find") => plain(Lane::Lookups),
            Some(b"_mine" | b"_mine_delete" | b"_mine_flush") => {
                Sorting { in_order_for: minion, ..plain(Lane::General) }
            }
            _ => plain(Lane::General),
        }
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::map;

    use super::*;

    #[test]
    fn a_known_session_puts_returns_in_their_lane_and_orders_the_mine() {
        let (mut triage, key, web) =
            (Triage::default(), SealingKey::generate().unwrap(), MinionId::parse("web").unwrap());
        let sort = |triage: &Triage, command| {
            let load = key
                .seal(
                    "",
                    &msgpack::encode_map(&map! { "cmd" => command, "tok" => vec![0_u8; 256] }),
                )
                .unwrap();
            let sorting = triage.sort(&msgpack::encode_map(
                &map! { "enc" => "aes", "load" => load, "id" => "web" },
            ));
            (sorting.lane, sorting.in_order_for.is_some(), sorting.session_unknown)
        };
        assert_eq!(sort(&triage, "_return"), (Lane::General, true, true));
        triage.learn(web, &key.key_string());
        assert_eq!(sort(&triage, "_return"), (Lane::Returns, false, false));
        assert_eq!(sort(&triage, "_file_hash"), (Lane::Lookups, false, false));
        assert_eq!(sort(&triage, "_mine"), (Lane::General, true, false));
        assert_eq!(sort(&triage, "_pillar"), (Lane::General, false, false));
    }
}
