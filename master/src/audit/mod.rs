//! The audit log: who did what, and who was refused.
//!
//! | An entry comes from | Through |
//! |---|---|
//! | a command on the control socket | `api` |
//! | a job, a login or a key change that a worker has handled | an effect |
//! | a stock command, a signal, or another master | its event, in [`events`] |
//! | a key file that changed with no event | [`keys`] |
//!
//! Each passes [`refusals`], is given to the [`writer`]'s thread, and is fired on the bus.

mod events;
mod keys;
mod refusals;
mod writer;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub(crate) use events::AuditEvents;
use saltern_common::audit::{AuditEntry, TAG_PREFIX};
use saltern_common::{MinionId, Value, map};
use tokio::time::sleep;
pub(crate) use writer::Writer;

use crate::events::{Bus, Origin};
use crate::metrics::Metrics;
use crate::shared::{LiveConfig, UpgradeGate};
use crate::sys::disk_threads::DiskThreads;

const TICK: Duration = Duration::from_secs(1);

pub(crate) struct Audit {
    live: LiveConfig,
    gate: UpgradeGate,
    pub(crate) writer: Writer,
    refusals: RefCell<refusals::Refusals>,
    keys: RefCell<keys::KeyChanges>,
    /// These look up the names of accounts.
    lookups: DiskThreads,
}

impl Audit {
    pub(crate) fn start(
        live: &LiveConfig,
        metrics: &Metrics,
        gate: &UpgradeGate,
    ) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            live: live.clone(),
            gate: gate.clone(),
            writer: Writer::start(live.clone(), metrics.clone(), gate.clone())?,
            refusals: RefCell::default(),
            keys: RefCell::default(),
            lookups: DiskThreads::new(1),
        }))
    }

    /// `origin` is that of the act, so that a loop of reactions is seen through its entries too.
    pub(crate) fn record(&self, mut entry: AuditEntry, bus: &Bus, origin: Origin) {
        if entry.is_refusal() && !self.refusals.borrow_mut().admits(&entry) {
            return;
        }
        let running = self.live.running();
        entry.master = running.config().saltern.cluster.as_ref().map(|it| it.name.clone());
        let tag = format!("{TAG_PREFIX}{}", entry.action);
        let mut data = Value::from_json(&serde_json::json!(entry)).into_map().unwrap_or_default();
        // In an event, `id` names a minion.
        let id = data.take("id");
        data.set("entry", id);
        self.keep(entry);
        bus.relay(&crate::events::pack(running.config(), &tag, data), origin);
    }

    fn keep(&self, entry: AuditEntry) {
        self.keys.borrow_mut().explain(&entry, Instant::now());
        self.writer.append(entry);
    }

    /// The master has seen that an accepted key's file has come, changed or gone.
    pub(crate) fn notice_key(&self, id: &MinionId, verb: &'static str) {
        self.keys.borrow_mut().notice(id, verb, Instant::now());
    }

    /// Makes the entries that only the passing of time brings. This never returns.
    pub(crate) async fn run(self: Rc<Self>, bus: Bus, is_speaker: impl Fn() -> bool) {
        loop {
            sleep(TICK).await;
            let omitted = self.refusals.borrow_mut().end_period(Instant::now());
            if omitted > 0 {
                let entry = AuditEntry::new("saltern", "refusals", map! { "omitted" => omitted });
                self.record(entry, &bus, Origin::Master);
            }

            while let Some(entry) = self.next_unexplained_key() {
                // Every master of a cluster sees the same change.
                if is_speaker() {
                    self.record(entry, &bus, Origin::Master);
                }
                tokio::task::yield_now().await;
            }
        }
    }

    fn next_unexplained_key(&self) -> Option<AuditEntry> {
        self.keys.borrow_mut().next_unexplained(Instant::now())
    }
}
