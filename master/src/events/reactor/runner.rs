//! Answers the events with which Salt's `reactor` runner asks and orders.

use bytes::Bytes;
use saltern_common::crypto::Secret;
use saltern_common::event::Event;
use saltern_common::{Map, Value, map};

use super::Reactor;
use super::edits::outcome;
use crate::events::{Bus, BusEvent, pack};
use crate::shared::{LiveConfig, Running};

pub(super) const TAG: &str = "salt/reactors/manage/";

/// The runner proves itself with the key by which root publishes jobs, and users other than root
/// may read the bus. Returns that key and the event without it, if this is one of the runner's.
pub(crate) fn take_key(
    live: &LiveConfig,
    tag: Option<&str>,
    body: &[u8],
) -> Option<(Secret, Bytes)> {
    let tag = tag.filter(|tag| tag.contains(TAG))?;
    let mut data = Event::unpack(body)?.data;
    let key = Secret::new(data.take("key").as_str()?);
    Some((key, pack(live.running().config(), tag, data)))
}

impl Reactor {
    /// `order` is what follows [`TAG`]. The answers have no key, and so are not answered in turn.
    pub(super) fn answer_runner(
        &self,
        running: &Running,
        order: &str,
        event: &BusEvent<'_>,
        bus: &Bus,
    ) {
        let snapshot = &running.snapshot;
        let Some(offered) = &event.runner_key else { return };
        let mut keys =
            snapshot.administrators.iter().filter_map(|user| snapshot.user_keys.get(user));
        if keys.any(|key| key.is(offered.expose().as_bytes()))
            && let Some(event) = Event::unpack(&event.body)
            && let Some((tag, data)) = self.obey(running, order, &event.data)
        {
            bus.fire(&format!("{TAG}{tag}"), data);
        }
    }

    fn obey(&self, running: &Running, order: &str, data: &Map) -> Option<(String, Map)> {
        let config = running.config();
        let configured = running.loaded.resolved.field("reactor");
        let edits = &mut *self.edits.borrow_mut();
        if order == "set_leader" && config.saltern.cluster.is_none() {
            edits.is_paused = !data.field("value").is_truthy();
            log::warn!(
                "`reactor.set_leader` has turned reactions {}",
                if edits.is_paused { "off" } else { "on" }
            );
        }
        let result = match order {
            "is_leader" | "set_leader" => {
                return Some(("leader/value".into(), map! { "result" => !edits.is_paused }));
            }
            "list" => None,
            "add" | "delete" if config.saltern.cluster.is_some() => {
                Some(outcome(false, "In a cluster, edit `reactor` and reload every master."))
            }
            "add" | "delete" if config.reactor.file().is_some() => {
                Some(outcome(false, "The rules are in a file; edit that."))
            }
            "add" => Some(edits.add(configured, data.text("event")?, data.field("reactors"))),
            "delete" => Some(edits.delete(configured, data.text("event")?)),
            _ => return None,
        };

        let rules = match config.reactor.file() {
            Some(_) => self.map_file.rules(),
            None => Value::List(edits.list(configured)),
        };
        let mut answer = map! { "reactors" => rules };
        let Some(result) = result else { return Some(("list-results".into(), answer)) };
        answer.set("result", result);
        Some((format!("{order}-complete"), answer))
    }
}
