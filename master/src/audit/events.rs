//! The entries for what the master learns of only by an event.

use std::rc::Rc;
use std::time::Duration;

use saltern_common::audit::{AuditEntry, TAG_PREFIX, UNKNOWN_USER, user_of_job};
use saltern_common::event::Event;
use saltern_common::{Map, map};
use saltern_config::secrets::describe_call;
use saltern_store::key_change;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Audit;
use crate::events::{Bus, BusEvent, LocalWriter, Origin, Subscriber};

const LOOKUP_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) struct AuditEvents(pub(crate) Rc<Audit>);

impl Subscriber for AuditEvents {
    fn receive(&self, event: &BusEvent<'_>, bus: &Bus) {
        let Some(tag) = event.tag else { return };
        let data = || Event::unpack(&event.body).map(|event| event.data).unwrap_or_default();
        match (event.origin, event.writer) {
            (Origin::OtherMaster, _) if tag.starts_with(TAG_PREFIX) => {
                let mut data = data();
                let id = data.take("entry");
                data.set("id", id);
                if let Ok(entry) = serde_json::from_value(data.to_json()) {
                    self.0.keep(entry);
                }
            }
            (Origin::Master, _) => {
                if let Some(entry) = of_own_event(tag, data) {
                    self.0.record(entry, bus, Origin::Master);
                }
            }
            (_, Some(writer)) => {
                if let Some(entry) = of_local_event(tag, data) {
                    spawn_local(Rc::clone(&self.0).record_by(writer, entry, bus));
                }
            }
            _ => {}
        }
    }
}

impl Audit {
    /// A plug-in acts for the user that its event names. Any other program acts for whoever runs
    /// it.
    fn record_by(
        self: Rc<Self>,
        writer: &LocalWriter,
        mut entry: AuditEntry,
        bus: &Bus,
    ) -> impl Future<Output = ()> + use<> {
        let guard = self.gate.guard();
        let writer = writer.clone();
        let bus = bus.clone();
        async move {
            let name = async {
                let person = writer.person().await?;
                self.lookups.reserve().await.ok()?.run(move || person.name()).await.ok()
            };
            match timeout(LOOKUP_DEADLINE, name).await {
                // `salt-run` names the person behind sudo itself.
                Ok(Some(name)) if name == "root" && entry.user.starts_with("root (") => {}
                Ok(Some(name)) => entry.user = name,
                Ok(None) if entry.user == UNKNOWN_USER => entry.user = "saltern (plug-in)".into(),
                Ok(None) | Err(_) => {}
            }
            self.record(entry, &bus, Origin::Master);
            drop(guard);
        }
    }
}

/// A reload that a command has asked for has its entry from that command.
fn of_own_event(tag: &str, data: impl Fn() -> Map) -> Option<AuditEntry> {
    if tag.starts_with("saltern/upgrade/") {
        let details = data().pick(&["result", "release", "reason"]);
        return Some(AuditEntry::new("saltern", "upgrade", details));
    }
    tag.strip_prefix("saltern/reload/")?;
    let data = data();
    let trigger = data.text("trigger").filter(|trigger| ["signal", "watch"].contains(trigger))?;
    let details = data.pick(&["result", "generation", "changes", "errors"]);
    Some(AuditEntry::new(&format!("{UNKNOWN_USER} ({trigger})"), "reload", details))
}

/// `salt-key`, `salt-run` and `saltern key` act by themselves, and tell the bus.
fn of_local_event(tag: &str, data: impl Fn() -> Map) -> Option<AuditEntry> {
    if tag == key_change::EVENT_TAG {
        let data = data();
        let action = format!("key.{}", key_change::verb_of(&data));
        return Some(AuditEntry::new(UNKNOWN_USER, &action, data.pick(&["id"])));
    }
    let action = match tag.strip_suffix("/new")?.rsplit_once('/')?.0 {
        "salt/run" => "runner",
        "salt/wheel" => "wheel",
        _ => return None,
    };
    let data = data();
    let details = map! {
        "call" => describe_call(data.field("fun"), data.field("fun_args")),
        "jid" => data.field("jid"),
    };
    // Salt writes this word in capitals.
    let user = data.text("user").filter(|user| !user.eq_ignore_ascii_case(UNKNOWN_USER));
    Some(AuditEntry::new(&user_of_job(user.unwrap_or(UNKNOWN_USER)), action, details))
}
