//! Answers the events with which Salt's `reactor` runner asks and orders.

use saltern_common::event::Event;
use saltern_common::{Map, Value, map};

use super::Reactor;
use super::edits::outcome;
use crate::events::Bus;
use crate::shared::Running;

/// These events hold root's key, so no reaction or console sees them.
pub(crate) const TAG: &str = "salt/reactors/manage/";

impl Reactor {
    /// `order` is what follows [`TAG`]. The answers have no key, and so are not answered in turn.
    pub(super) fn answer_runner(&self, running: &Running, order: &str, event: Event, bus: &Bus) {
        let snapshot = &running.snapshot;
        let offered = event.data.field("key").as_bytes().unwrap_or_default();
        let mut keys =
            snapshot.administrators.iter().filter_map(|user| snapshot.user_keys.get(user));
        if keys.any(|key| key.is(offered))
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
