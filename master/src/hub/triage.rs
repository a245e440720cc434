//! Chooses a request's lane, without doing its work.

use quick_cache::unsync::Cache;
use saltern_common::crypto::{SealingKey, Secret};
use saltern_common::ipc::{self, Lane};
use saltern_common::{MinionId, msgpack};

const MAX_SESSIONS: usize = 250_000;

pub(super) struct Sorting {
    pub(super) lane: Lane,
    /// Requests that name the same minion here are handled one after the other.
    pub(super) in_order_for: Option<MinionId>,
    /// Whether the request is the master's own.
    pub(super) is_own: bool,
    /// Whether the worker should report the minion's session key.
    pub(super) session_unknown: bool,
}

impl Sorting {
    pub(super) fn in_lane(lane: Lane) -> Self {
        Self { lane, in_order_for: None, is_own: false, session_unknown: false }
    }

    /// Sorts a request of the master's own.
    pub(super) fn of_own(payload: &[u8]) -> Self {
        let is_slice = msgpack::peek(payload, &["cmd"]) == Some(b"impact");
        let lane = if is_slice { Lane::Impact } else { Lane::Operators };
        Self { is_own: true, ..Self::in_lane(lane) }
    }

    /// Whether the request is dropped if its sender hangs up while it waits. That holds for those
    /// that only ask for something, and for those of `salt`, which tries again and whose job must
    /// not run once for each try. What a minion tells the master is taken in any case.
    pub(super) fn is_only_for_sender(&self) -> bool {
        match self.lane {
            Lane::Returns | Lane::General | Lane::Reactions => false,
            _ => self.in_order_for.is_none(),
        }
    }
}

/// Holds the session keys that workers have reported. They are only used to choose a lane, and the
/// worker still authenticates every request.
pub(super) struct Triage {
    sessions: Cache<MinionId, SealingKey>,
}

impl Default for Triage {
    fn default() -> Self {
        Self { sessions: Cache::new(MAX_SESSIONS) }
    }
}

impl Triage {
    pub(super) fn learn(&mut self, minion: MinionId, key: &Secret) {
        if let Ok(key) = SealingKey::parse(key.expose()) {
            self.sessions.insert(minion, key);
        }
    }

    pub(super) fn sort(&self, payload: &[u8]) -> Sorting {
        let is_sealed = msgpack::peek(payload, &["enc"]) == Some(b"aes");
        if !is_sealed {
            let is_sign_in = msgpack::peek(payload, &["load", "cmd"]) == Some(b"_auth");
            return Sorting::in_lane(if is_sign_in { Lane::SignIns } else { Lane::Operators });
        }

        let minion = sender(payload);
        let general = Sorting::in_lane(Lane::General);
        let Some(start) = minion.as_ref().and_then(|minion| self.peek(minion, payload)) else {
            // The request might be a mine update, so it keeps its order.
            return Sorting { in_order_for: minion, session_unknown: true, ..general };
        };
        match msgpack::peek(&start, &["cmd"]) {
            Some(command) => Sorting {
                in_order_for: minion.filter(|_| ipc::updates_mine(command)),
                ..Sorting::in_lane(Lane::of_command(command))
            },
            // A stock minion names this command only after its grains.
            None if msgpack::has_key(&start, "grains") => Sorting::in_lane(Lane::Pillars),
            None => general,
        }
    }

    /// Decrypts the first few bytes of a sealed request, which name its command.
    fn peek(&self, minion: &MinionId, payload: &[u8]) -> Option<Vec<u8>> {
        self.sessions.get(minion)?.peek_unauthenticated(msgpack::peek(payload, &["load"])?)
    }
}

fn sender(payload: &[u8]) -> Option<MinionId> {
    MinionId::parse(str::from_utf8(msgpack::peek(payload, &["id"])?).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use saltern_common::map;

    use super::*;

    #[test]
    fn a_known_session_puts_returns_in_their_lane_and_orders_the_mine() {
        let mut triage = Triage::default();
        let key = SealingKey::generate().unwrap();
        let sort = |triage: &Triage, command| {
            let load = msgpack::encode_map(&map! { "cmd" => command, "tok" => vec![0_u8; 256] });
            let load = key.seal("", &load).unwrap();
            let envelope = map! { "enc" => "aes", "load" => load, "id" => "web" };
            let sorting = triage.sort(&msgpack::encode_map(&envelope));
            (sorting.lane, sorting.in_order_for.is_some(), sorting.session_unknown)
        };
        assert_eq!(sort(&triage, "_return"), (Lane::General, true, true));
        triage.learn(MinionId::parse("web").unwrap(), &key.key_string());
        assert_eq!(sort(&triage, "_return"), (Lane::Returns, false, false));
        assert_eq!(sort(&triage, "_file_hash"), (Lane::Lookups, false, false));
        assert_eq!(sort(&triage, "_mine"), (Lane::Mine, true, false));
        assert_eq!(sort(&triage, "_mine_get"), (Lane::Mine, false, false));
        assert_eq!(sort(&triage, "_pillar"), (Lane::Pillars, false, false));
        assert_eq!(sort(&triage, "_minion_event"), (Lane::General, false, false));

        let load = map! { "id" => "web", "grains" => "x".repeat(20_000), "cmd" => "_pillar" };
        let load = key.seal("", &msgpack::encode_map(&load)).unwrap();
        let envelope = map! { "enc" => "aes", "load" => load, "id" => "web" };
        assert_eq!(triage.sort(&msgpack::encode_map(&envelope)).lane, Lane::Pillars);
    }
}
