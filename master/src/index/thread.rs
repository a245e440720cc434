//! The index's thread: it takes up notes, sweeps when there is time, and answers questions.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use saltern_common::event::Event;
use saltern_protocol::{JobFilter, JobList};
use saltern_store::JobCache;
use tokio::sync::watch;

use super::causes::Explainer;
use super::database::{self, Database};
use super::jobs::Indexer;
use super::members::Members;
use super::search::search;
use super::sweep::Sweep;
use super::{IndexState, Note};
use crate::metrics::Metrics;
use crate::shared::{EventSender, LiveConfig};
use crate::sys::dirs::private_dir;

const TICK: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) type Question = Box<dyn FnOnce(&Thread) + Send>;

pub(super) struct Thread {
    live: LiveConfig,
    metrics: Metrics,
    events: EventSender,
    has_missed_notes: Arc<AtomicBool>,
    path: PathBuf,
    database: Option<Database>,
    /// When and why the database last failed, unless it has worked since.
    failure: Option<(Instant, String)>,
    members: Members,
    sweep: Sweep,
    is_complete: bool,
}

impl Thread {
    pub(super) fn new(
        live: &LiveConfig,
        metrics: &Metrics,
        events: &EventSender,
        has_missed_notes: Arc<AtomicBool>,
    ) -> Self {
        Self {
            live: live.clone(),
            metrics: metrics.clone(),
            events: events.clone(),
            has_missed_notes,
            path: private_dir(&live.running().config().cachedir).join("index.db"),
            database: None,
            failure: None,
            members: Members::default(),
            sweep: Sweep::at(Instant::now()),
            is_complete: false,
        }
    }

    pub(super) fn run(
        mut self,
        notes: &Receiver<Note>,
        questions: &Receiver<Question>,
        state: &watch::Sender<IndexState>,
    ) {
        loop {
            let question = match questions.recv_timeout(self.pause()) {
                Err(RecvTimeoutError::Disconnected) => return,
                question => question.ok(),
            };
            if let Err(error) = self.open() {
                self.fail(&error);
            }
            let job_notes = self.take_member_notes(notes);
            let sweep_ends = Instant::now() + TICK;
            let has_time =
                || question.is_none() && questions.is_empty() && Instant::now() < sweep_ends;
            if let Err(error) = self.write(&job_notes, has_time) {
                self.fail(&error);
            }
            state.send_replace(self.state());
            if let Some(question) = question {
                question(&self);
            }
        }
    }

    fn pause(&self) -> Duration {
        if self.failure.is_none() && self.is_sweep_due() { Duration::ZERO } else { TICK }
    }

    fn is_sweep_due(&self) -> bool {
        Instant::now() >= self.sweep.due
    }

    fn open(&mut self) -> Result<()> {
        self.database.take_if(|database| database.is_removed());
        let may_try = self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY_INTERVAL);
        if self.database.is_none() && may_try {
            let database = Database::open(&self.path)?;
            self.members.load(&database.connection)?;
            self.database = Some(database);
            self.has_missed_notes.store(true, Ordering::Relaxed);
        }
        if self.has_missed_notes.swap(false, Ordering::Relaxed) {
            self.sweep = Sweep::at(Instant::now());
            self.is_complete = false;
        }
        Ok(())
    }

    /// Nothing of a failed write is kept. The sweep that follows the next opening makes up for it.
    fn fail(&mut self, error: &anyhow::Error) {
        self.database = None;
        self.is_complete = false;
        if database::is_damage(error) && database::remove(&self.path).is_ok() {
            return log::warn!("{} is damaged, and is being rebuilt", self.path.display());
        }
        if self.failure.replace((Instant::now(), format!("{error:#}"))).is_none() {
            log::error!("cannot keep the index of jobs: {error:#}; it will keep trying");
        }
    }

    /// Returns the notes that are about jobs.
    fn take_member_notes(&mut self, notes: &Receiver<Note>) -> Vec<Note> {
        let running = self.live.running();
        let mut job_notes = Vec::new();
        for note in notes.try_iter().take(notes.len()) {
            let mut news = None;
            match note {
                Note::Job(_) | Note::Return(..) => job_notes.push(note),
                Note::Event(packed) => {
                    if let Some(event) = Event::unpack(&packed) {
                        self.members.take_event(event, running.config());
                    }
                }
                Note::Pillar(id, error) => news = self.members.note_pillar(&id, error),
                Note::TooOld(id) => news = self.members.note_too_old(&id),
                Note::KeyDeleted(id) => self.members.forget(&id),
            }
            if let Some(Event { tag, data }) = news {
                self.events.fire(tag, data);
            }
        }
        job_notes
    }

    fn write(&mut self, notes: &[Note], has_time: impl Fn() -> bool) -> Result<()> {
        let is_sweeping = self.is_sweep_due();
        let has_work = is_sweeping || !notes.is_empty() || !self.members.unsaved.is_empty();
        let Some(database) = self.database.as_mut().filter(|_| has_work) else { return Ok(()) };
        let running = self.live.running();
        let config = running.config();
        let cache = JobCache::new(&config.cachedir, config.hash_type);
        let transaction = database.connection.transaction()?;

        let metrics = Some(&self.metrics);
        let mut indexer = Indexer { db: &transaction, members: &mut self.members, metrics };
        // The slices of a batch have one jid, and each look at it costs the whole batch.
        let mut added = HashSet::new();
        for note in notes {
            match note {
                Note::Job(jid) if added.insert(jid.as_str()) => {
                    indexer.add_job(&cache.stored(jid)?)?;
                }
                Note::Return(jid, minion) => indexer.add_return(&cache.stored(jid)?, minion)?,
                _ => {}
            }
        }
        // The jobs that a first sweep finds may be days old.
        indexer.metrics = metrics.filter(|_| self.is_complete);
        let mut has_ended = false;
        while is_sweeping && !has_ended {
            has_ended = self.sweep.step(&cache, &mut indexer)?;
            if !has_time() {
                break;
            }
        }
        if has_ended {
            self.members.prune(config);
        }

        self.members.save(&transaction)?;
        transaction.commit()?;
        self.is_complete |= has_ended;
        self.failure = None;
        Ok(())
    }

    pub(super) fn state(&self) -> IndexState {
        let failing = &self.members.failing_pillars;
        IndexState {
            is_complete: self.is_complete,
            error: self.failure.as_ref().map(|(_, error)| error.clone()),
            failing_pillars: failing.len(),
            a_failing_pillar: failing.first_key_value().map(|(id, why)| (id.clone(), why.clone())),
        }
    }

    pub(super) fn list_jobs(&self, filter: &JobFilter) -> Result<JobList> {
        let Some(database) = &self.database else {
            let cause = self.failure.as_ref().map_or("it is being rebuilt", |(_, error)| error);
            bail!("the index of jobs cannot be used: {cause}");
        };
        let (jobs, more) = search(&database.connection, filter).inspect_err(|error| {
            // The next step finds the file gone, and builds another.
            if database::is_damage(error) {
                let _ = database::remove(&self.path);
            }
        })?;
        Ok(JobList { jobs, more, complete: self.is_complete })
    }

    pub(super) fn explainer(&self) -> Explainer<'_> {
        Explainer { running: self.live.running(), members: &self.members }
    }
}
