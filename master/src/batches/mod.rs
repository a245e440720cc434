//! Salt 3008's batches.
//!
//! `salt --batch --async` publishes the first slice, and leaves the rest to the master. Without
//! `--async` the command drives the batch, and the master only keeps its state for the `batch`
//! runner. Every step is saved in Salt's files, so the next master goes on from there, even if it
//! is salt-master.

mod batch;
mod events;

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::event::Event;
use saltern_common::{Jid, Map, MinionId};
use saltern_store::BatchStore;
use tokio::runtime::{self, Runtime};
use tokio_util::sync::CancellationToken;

use batch::Batch;
pub(crate) use events::BatchEvents;

use crate::metrics::Metrics;
use crate::shared::{EventSender, LiveConfig, UpgradeGate};
use crate::sys::tasks::TaskGroup;
use crate::workers::WorkerClient;

const TICK: Duration = Duration::from_millis(500);
/// How often the index is read, and a batch that only waits is saved.
const INTERVAL: Duration = Duration::from_secs(5);
/// Whoever began a batch that no master has driven for so long does not expect it to run now.
const STALE: Duration = Duration::from_secs(3600);
/// A batch is halted if its next slice cannot be published for this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the thread that drives batches is given.
pub(crate) struct Batches {
    pub(crate) live: LiveConfig,
    pub(crate) metrics: Metrics,
    pub(crate) gate: UpgradeGate,
    pub(crate) incoming: BatchEvents,
    pub(crate) events: EventSender,
    pub(crate) workers: WorkerClient,
}

struct Driver {
    handles: Batches,
    stop: CancellationToken,
    /// This is only used to wait for a worker's answer.
    runtime: Runtime,
    driven: HashMap<Jid, Driven>,
}

struct Driven {
    batch: Batch,
    /// Whether the batch has progressed since its last step.
    has_progressed: bool,
    /// Since when its next slice could not be published.
    failing_since: Option<Instant>,
}

impl Batches {
    pub(crate) fn start(self, tasks: &TaskGroup) -> io::Result<()> {
        let incoming = self.incoming.clone();
        let stop = tasks.token().clone();
        tasks.spawn_local(async move {
            stop.cancelled().await;
            incoming.close();
        });
        let driver = Driver {
            handles: self,
            stop: tasks.token().clone(),
            runtime: runtime::Builder::new_current_thread().build()?,
            driven: HashMap::new(),
        };
        tasks.spawn_thread("batches", move || driver.run())?;
        Ok(())
    }
}

impl Driver {
    fn run(mut self) {
        let mut index_due = Instant::now();
        while !self.stop.is_cancelled() {
            let events = self.handles.incoming.take(TICK);
            for event in events.bodies.iter().filter_map(|body| Event::unpack(body)) {
                let result = self.handle_event(event);
                self.report(result);
            }
            if Instant::now() >= index_due {
                index_due = Instant::now() + INTERVAL;
                let result = self.read_index();
                self.report(result);
            }
            for (jid, mut driven) in std::mem::take(&mut self.driven) {
                let result = self.step(&jid, &mut driven);
                // A batch stays until its end is saved, or it would go on from an earlier state.
                if result.is_ok() && driven.batch.has_ended() {
                    self.handles.incoming.unwatch(&jid);
                } else {
                    self.driven.insert(jid, driven);
                }
                self.report(result);
            }
        }
    }

    fn handle_event(&mut self, Event { tag, mut data }: Event) -> Result<()> {
        if let Some((jid, minion)) = events::split_return_tag(&tag) {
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
            "stop" => {
                let reason = data.text("reason").filter(|text| !text.is_empty());
                self.halt(jid, reason.unwrap_or("stop"))
            }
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
    fn halt(&mut self, jid: Jid, reason: &str) -> Result<()> {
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

    /// Finds the batches that were begun, or left, while no master listened.
    fn read_index(&mut self) -> Result<()> {
        for jid in self.store().active()? {
            let was_driven = self.driven.contains_key(&jid);
            let result = self.adopt(jid.clone());
            if !was_driven && self.driven.get(&jid).is_some_and(|driven| !driven.batch.has_ended())
            {
                log::warn!(
                    "batch {jid} was left unfinished, and goes on; \
                    `salt-run batch.stop {jid}` halts it"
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
        self.handles.incoming.watch(&jid);
        let mut has_progressed = false;
        for minion in batch.active_minions() {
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
        let _guard = self.handles.gate.guard();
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

    /// Says whether a slice was sent. The batch is saved only afterwards. After a crash in between,
    /// the slice is sent again, and a minion skips a jid that it has run.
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
        let cause = match self.runtime.block_on(self.handles.workers.ask(&batch.job(slice))) {
            Ok(reply) => match reply.text("refused") {
                Some(cause) => cause.to_owned(),
                None => {
                    *failing_since = None;
                    batch.sent(count, now());
                    return true;
                }
            },
            Err(_) if self.stop.is_cancelled() => return false,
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
        self.handles.events.fire(format!("salt/batch/{jid}/{action}"), data);
    }

    fn report(&self, result: Result<()>) {
        if let Err(error) = result
            && self.handles.metrics.may_log("batches")
        {
            log::error!("cannot read or save a batch: {error:#}");
        }
    }

    fn store(&self) -> BatchStore {
        let running = self.handles.live.running();
        BatchStore::new(&running.config().cachedir, running.config().hash_type)
    }
}

/// Counts the minion's return if the job cache has one, and says whether it did.
fn count_stored_return(store: &BatchStore, jid: &Jid, batch: &mut Batch, minion: &str) -> bool {
    let stored = MinionId::parse(minion).ok().and_then(|id| store.jobs.return_of(jid, &id).ok());
    stored.is_some_and(|stored| {
        !stored.is_nil() && batch.returned(minion, stored.field("retcode"), now())
    })
}

fn now() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}
