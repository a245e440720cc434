//! Salt 3008's batches. `salt --batch --async` publishes the first slice and leaves the rest to the master.
//! Without `--async` the command drives the batch, and the master only keeps its state for the `batch` runner.
//!
//! Every step is saved in Salt's files, so the next master goes on from there, whichever it is.

mod batch;
mod inbox;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::event::Event;
use saltern_common::{Jid, Map, MinionId};
use saltern_store::BatchStore;
use tokio::runtime::{self, Runtime};

use crate::hub::{self, Input};
use crate::shared::Shared;
use batch::Batch;
pub(crate) use inbox::Inbox;

const TICK: Duration = Duration::from_millis(500);
/// How often the index is read, and a batch that only waits is saved.
const INTERVAL: Duration = Duration::from_secs(5);
/// Whoever began a batch that no master has driven for so long does not expect it to run now.
const STALE: Duration = Duration::from_secs(3600);
/// For a fault to pass that keeps a slice from being published.
const PATIENCE: Duration = Duration::from_secs(60);

struct Manager {
    shared: Arc<Shared>,
    /// Only to wait for the hub's answers.
    runtime: Runtime,
    driven: HashMap<Jid, Driven>,
}

struct Driven {
    batch: Batch,
    /// Since its last step.
    has_progressed: bool,
    /// Since when its next slice could not be published.
    failing_since: Option<Instant>,
}

pub(crate) fn spawn_thread(shared: &Arc<Shared>) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().build()?;
    let manager = Manager { shared: Arc::clone(shared), runtime, driven: HashMap::new() };
    thread::Builder::new().name("batches".into()).spawn(move || manager.run()).map(drop)
}

impl Manager {
    fn run(mut self) {
        let mut index_due = Instant::now();
        while !self.shared.is_stopping() {
            let events = self.shared.batches.take(TICK);
            for event in events.bodies.iter().filter_map(|body| Event::unpack(body)) {
                let result = self.hear(event);
                self.report(result);
            }
            if Instant::now() >= index_due {
                index_due = Instant::now() + INTERVAL;
                let result = self.read_index();
                self.report(result);
            }
            for (jid, mut driven) in std::mem::take(&mut self.driven) {
                let result = self.step(&jid, &mut driven);
                // One whose end is not saved stays, or it would be taken up again from an earlier state.
                if result.is_ok() && driven.batch.has_ended() {
                    self.shared.batches.unwatch(&jid);
                } else {
                    self.driven.insert(jid, driven);
                }
                self.report(result);
            }
        }
    }

    fn hear(&mut self, Event { tag, mut data }: Event) -> Result<()> {
        if let Some((jid, minion)) = inbox::split_return_tag(&tag) {
            if let Some(driven) = Jid::parse(jid).and_then(|jid| self.driven.get_mut(&jid)) {
                driven.has_progressed |=
                    driven.batch.returned(minion, data.field("retcode"), now());
            }
            return Ok(());
        }
        let named = tag.strip_prefix("salt/batch/").and_then(|rest| rest.split_once('/'));
        let Some((Some(jid), action)) = named.map(|(jid, action)| (Jid::parse(jid), action)) else {
            return Ok(());
        };
        match action {
            "stop" => self
                .stop(jid, data.text("reason").filter(|text| !text.is_empty()).unwrap_or("stop")),
            "new" | "progress" | "complete" | "halted" if data.text("driver") == Some("cli") => {
                let store = self.store();
                let state = data.take("state").into_map();
                if let Some(state) = state.filter(|state| state.text("driver") == Some("cli")) {
                    store.save_state(&jid, &state)?;
                }
                if action != "progress" {
                    store.set_active(&jid, action == "new")?;
                }
                Ok(())
            }
            "new" | "recover" => self.adopt(jid),
            _ => Ok(()),
        }
    }

    /// A command that drives its own batch stops when it hears that it is halted.
    fn stop(&mut self, jid: Jid, reason: &str) -> Result<()> {
        if let Some(driven) = self.driven.get_mut(&jid) {
            driven.batch.halt(reason);
        } else if let Some(mut batch) = self.store().state(&jid)?.map(Batch::new)
            && !batch.is_halted()
        {
            batch.halt(reason);
            self.driven.insert(jid, Driven { batch, has_progressed: false, failing_since: None });
        }
        Ok(())
    }

    /// Finds those that were begun, or left, while no master listened.
    fn read_index(&mut self) -> Result<()> {
        for jid in self.store().active()? {
            let was_driven = self.driven.contains_key(&jid);
            let result = self.adopt(jid.clone());
            if !was_driven && self.driven.get(&jid).is_some_and(|driven| !driven.batch.has_ended())
            {
                log::warn!(
                    "batch {jid} was left unfinished, and goes on; `salt-run batch.stop {jid}` halts it"
                );
            }
            self.report(result);
        }
        Ok(())
    }

    fn adopt(&mut self, jid: Jid) -> Result<()> {
        if self.driven.contains_key(&jid) {
            return Ok(());
        }
        let store = self.store();
        let batch = store.state(&jid)?.map(Batch::new).filter(|batch| !batch.is_halted());
        let Some(mut batch) = batch else { return Ok(store.set_active(&jid, false)?) };
        if !batch.is_ours_to_drive() {
            return Ok(());
        }
        store.set_active(&jid, true)?;
        // A return is stored before it is announced, so each is either heard or found.
        self.shared.batches.watch(&jid);
        let mut has_progressed = false;
        for minion in batch.at_work() {
            has_progressed |= count_stored_return(&store, &jid, &mut batch, &minion);
        }
        if !batch.has_ended() && batch.idle_time(now()) > STALE.as_secs_f64() {
            log::warn!("batch {jid} is halted, because no master has driven it for over an hour");
            batch.halt("stale");
        }
        self.driven.insert(jid, Driven { batch, has_progressed, failing_since: None });
        Ok(())
    }

    fn step(&self, jid: &Jid, driven: &mut Driven) -> Result<()> {
        let Driven { batch, has_progressed, failing_since } = driven;
        let _unfinished = self.shared.unfinished();
        let store = self.store();
        let overdue = if batch.is_halted() { Vec::new() } else { batch.overdue(now()) };
        for minion in overdue {
            if !count_stored_return(&store, jid, batch, &minion) {
                batch.timed_out(&minion, now());
            }
            *has_progressed = true;
        }
        *has_progressed |= self.publish_next_slice(jid, batch, failing_since);

        let now = now();
        if !*has_progressed && !batch.has_ended() && batch.idle_time(now) < INTERVAL.as_secs_f64() {
            return Ok(());
        }
        batch.touch(now);
        store.save_state(jid, &batch.state())?;
        if std::mem::take(has_progressed) {
            self.fire(jid, "progress", batch.progress_event());
        }
        if batch.has_ended() {
            store.set_active(jid, false)?;
            let (action, data) = batch.final_event(now);
            self.fire(jid, action, data);
        }
        Ok(())
    }

    /// Whether one was sent. That comes before it is saved: after a crash in between it is sent again,
    /// and a minion skips a jid that it has run.
    fn publish_next_slice(
        &self,
        jid: &Jid,
        batch: &mut Batch,
        failing_since: &mut Option<Instant>,
    ) -> bool {
        let slice = batch.next_slice(now());
        let count = slice.len();
        if count == 0 {
            return false;
        }
        let cause = match self.runtime.block_on(hub::ask_worker(&self.shared, &batch.job(slice))) {
            Ok(reply) => match reply.text("refused") {
                Some(cause) => cause.to_owned(),
                None => {
                    *failing_since = None;
                    batch.sent(count, now());
                    return true;
                }
            },
            Err(_) if self.shared.is_stopping() => return false,
            Err(error) => {
                let since = failing_since.get_or_insert_with(|| {
                    log::warn!("batch {jid} waits, because it cannot be published: {error:#}");
                    Instant::now()
                });
                if since.elapsed() < PATIENCE {
                    return false;
                }
                format!("{error:#}")
            }
        };
        log::error!("batch {jid} is halted, because it cannot be published: {cause}");
        batch.halt("not published");
        false
    }

    fn fire(&self, jid: &Jid, action: &str, data: Map) {
        let _ =
            self.shared.hub.blocking_send(Input::Fire(format!("salt/batch/{jid}/{action}"), data));
    }

    fn report(&self, result: Result<()>) {
        if let Err(error) = result
            && self.shared.metrics.complaints.allows("batches", Instant::now())
        {
            log::error!("cannot read or save a batch: {error:#}");
        }
    }

    fn store(&self) -> BatchStore {
        let running = self.shared.running();
        BatchStore::new(&running.config().cachedir, running.config().hash_type)
    }
}

/// Whether the job cache has one.
fn count_stored_return(store: &BatchStore, jid: &Jid, batch: &mut Batch, minion: &str) -> bool {
    let stored = MinionId::parse(minion).ok().and_then(|id| store.jobs.return_of(jid, &id).ok());
    stored.is_some_and(|stored| {
        !stored.is_nil() && batch.returned(minion, stored.field("retcode"), now())
    })
}

fn now() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}
