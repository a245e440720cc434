//! The index: how each job in the job cache went, and what has been seen of each minion.
//!
//! The hub only passes on [`Note`]s, which most events become. One [`thread`] reads the files that
//! they name, keeps the [`database`], and answers questions. So every master of a cluster has the
//! same index, and a question sees every event that was fired before it.
//!
//! | File | Job |
//! |---|---|
//! | [`jobs`], [`sweep`] | take in new jobs and returns; find those that no event told of |
//! | [`search`] | lists jobs |
//! | [`members`], [`causes`] | keep the facts of each minion; say why one is silent |

mod causes;
mod database;
mod jobs;
mod members;
mod search;
mod sweep;
mod thread;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
pub(crate) use causes::{key_counts, unexplained};
use crossbeam_channel::Sender;
use saltern_common::{Jid, MinionId};
use saltern_protocol::{JobFilter, JobList, MemberReport, MemberReports, MemberStatus};
use thread::{Question, Thread};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::events::{Bus, BusEvent, Origin, Subscriber};
use crate::metrics::Metrics;
use crate::shared::{CommandError, EventSender, LiveConfig};

const MAX_NOTES: usize = 200_000;
const MAX_QUESTIONS: usize = 64;
const DEADLINE: Duration = Duration::from_secs(10);
/// A list of jobs waits this long for an index that is being rebuilt.
const REBUILD_PATIENCE: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, CommandError>;

#[derive(Clone)]
pub(crate) struct Index {
    notes: Sender<Note>,
    questions: Sender<Question>,
    has_missed_notes: Arc<AtomicBool>,
    state: watch::Receiver<IndexState>,
}

pub(crate) enum Note {
    Job(Jid),
    Return(Jid, MinionId),
    /// A packed event about a member or a minion.
    Event(Bytes),
    Pillar(MinionId, Option<String>),
    TooOld(MinionId),
    KeyDeleted(MinionId),
}

#[derive(Clone, Default)]
pub(crate) struct IndexState {
    /// Whether the whole job cache has been looked at.
    is_complete: bool,
    pub(crate) error: Option<String>,
    pub(crate) failing_pillars: usize,
    /// One of those minions, and its error.
    pub(crate) a_failing_pillar: Option<(MinionId, String)>,
}

impl Index {
    pub(crate) fn start(
        live: &LiveConfig,
        metrics: &Metrics,
        events: &EventSender,
    ) -> io::Result<Self> {
        let (notes, note_receiver) = crossbeam_channel::unbounded();
        let (questions, question_receiver) = crossbeam_channel::bounded(MAX_QUESTIONS);
        let (state_sender, state) = watch::channel(IndexState::default());
        let has_missed_notes = Arc::default();
        let thread = Thread::new(live, metrics, events, Arc::clone(&has_missed_notes));
        let run = move || thread.run(&note_receiver, &question_receiver, &state_sender);
        std::thread::Builder::new().name("index".into()).spawn(run)?;
        Ok(Self { notes, questions, has_missed_notes, state })
    }

    /// This wakes no thread. Notes are taken up in batches.
    pub(crate) fn note(&self, note: Note) {
        if self.notes.len() >= MAX_NOTES || self.notes.send(note).is_err() {
            self.has_missed_notes.store(true, Ordering::Relaxed);
        }
    }

    pub(crate) fn state(&self) -> IndexState {
        self.state.borrow().clone()
    }

    /// Returns the state once every earlier note has been taken up.
    pub(crate) async fn fresh_state(&self) -> Result<IndexState> {
        self.ask(|thread| thread.state()).await
    }

    pub(crate) async fn list_jobs(&self, filter: JobFilter) -> Result<JobList> {
        if !self.fresh_state().await?.is_complete {
            let mut state = self.state.clone();
            let is_settled = |state: &IndexState| state.is_complete || state.error.is_some();
            let _ = timeout(REBUILD_PATIENCE, state.wait_for(is_settled)).await;
        }
        self.ask(move |thread| thread.list_jobs(&filter)).await?.map_err(CommandError::Failed)
    }

    /// `is_wanted` chooses among the minions that are no members.
    pub(crate) async fn explain(
        &self,
        members: Vec<MemberStatus>,
        is_wanted: impl Fn(&MinionId) -> bool + Send + 'static,
    ) -> Result<MemberReports> {
        self.ask(move |thread| thread.explainer().all(members, is_wanted)).await
    }

    pub(crate) async fn explain_one(&self, member: MemberStatus) -> Result<MemberReport> {
        self.ask(move |thread| thread.explainer().one(member)).await
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Thread) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let question = Box::new(move |thread: &Thread| {
            if !sender.is_closed() {
                let _ = sender.send(question(thread));
            }
        });
        let busy = "the index has too many questions waiting; try again";
        self.questions.try_send(question).map_err(|_| CommandError::Busy(busy.into()))?;
        match timeout(DEADLINE, answer).await {
            Ok(answer) => answer.map_err(|_| CommandError::Stopping),
            Err(_) => Err(CommandError::TimedOut("the disk of the index does not answer".into())),
        }
    }
}

impl Subscriber for Index {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        // The thread has fired these itself, and may know better by now.
        let is_echo =
            |tag: &str| tag.starts_with("saltern/minion/") && !tag.ends_with("/connected");
        if event.origin != Origin::OtherMaster && event.tag.is_some_and(is_echo) {
            return;
        }
        if let Some(note) = event.tag.and_then(|tag| note_of(tag, &event.body)) {
            self.note(note);
        }
    }
}

fn note_of(tag: &str, body: &Bytes) -> Option<Note> {
    if tag.starts_with("saltern/member/") || tag.starts_with("saltern/minion/") {
        return Some(Note::Event(body.clone()));
    }
    let (kind, rest) = tag.strip_prefix("salt/")?.split_once('/')?;
    let (jid, step) = rest.split_once('/')?;
    match (kind, step) {
        ("job", "new") | ("run" | "wheel", "ret") => Jid::parse(jid).map(Note::Job),
        ("job", _) => {
            let minion = MinionId::parse(step.strip_prefix("ret/")?).ok()?;
            Some(Note::Return(Jid::parse(jid)?, minion))
        }
        _ => None,
    }
}
