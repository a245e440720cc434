//! Waits for the returns of one job. In a batch, it also sends the job on as minions finish.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use saltern_client::bus::{EventReader, parse_return_tag};
use saltern_client::publisher::{Job, Published, Publisher};
use saltern_common::{Jid, MinionId, Value, event};
use saltern_protocol::ClientSettings;
use saltern_store::JobCache;
use tokio::time::{Instant, timeout_at};

use super::silence::Silence;

const SHORTEST_ROUND: Duration = Duration::from_millis(50);
const LONGEST_ROUND: Duration = Duration::from_millis(500);

/// Takes a minion's id and its return.
type Receiver<'a> = dyn FnMut(&str, &Value) + 'a;

pub(super) struct Connection<'a> {
    pub(super) settings: &'a ClientSettings,
    pub(super) events: EventReader,
    pub(super) publisher: Publisher,
    /// After this many seconds, a minion is asked whether it is still running the job.
    pub(super) timeout: f64,
    /// Above syndics, a job is waited for at least this long.
    pub(super) syndic_wait: Option<Duration>,
}

impl Connection<'_> {
    /// An id that this master does not know may be that of a minion below a syndic.
    pub(super) fn expect_missing(&self, job: &mut Published) {
        if self.syndic_wait.is_some() {
            job.minions.append(&mut job.missing);
        }
    }
}

#[derive(Default)]
pub(super) struct Collector {
    pub(super) jid: String,
    batch: Option<Batch>,
    /// The minions that were sent the job, and may yet answer.
    running: BTreeMap<String, Wait>,
    /// Those that no longer run it, and have not answered.
    given_up: BTreeSet<String>,
    answered: BTreeSet<String>,
}

struct Batch {
    job: Job<'static>,
    target: String,
    waiting: BTreeSet<String>,
    size: usize,
}

struct Wait {
    since: Instant,
    /// The jid of the question whether it still runs the job, if one is open.
    question: Option<String>,
}

impl Wait {
    fn from_now() -> Self {
        Self { since: Instant::now(), question: None }
    }
}

impl Collector {
    pub(super) fn of(job: &Published) -> Self {
        let mut collector = Self::default();
        collector.add_sent(job);
        collector
    }

    pub(super) fn of_batch(
        job: Job<'static>,
        target: &str,
        waiting: BTreeSet<String>,
        size: usize,
    ) -> Self {
        Self { batch: Some(Batch { job, target: target.into(), waiting, size }), ..Self::default() }
    }

    fn add_sent(&mut self, job: &Published) {
        if !job.jid.is_empty() {
            self.jid.clone_from(&job.jid);
        }
        let sent_to = job.minions.iter().filter(|id| !job.unsent.contains_key(id.as_str()));
        self.running.extend(sent_to.map(|id| (id.clone(), Wait::from_now())));
    }

    /// Returns the minions that have yet to answer.
    pub(super) fn expected(&self) -> Vec<&String> {
        let waiting = self.batch.iter().flat_map(|batch| &batch.waiting);
        self.running.keys().chain(&self.given_up).chain(waiting).collect()
    }

    pub(super) fn has_any_minion(&self) -> bool {
        !self.answered.is_empty() || !self.expected().is_empty()
    }

    /// Sends a batch's job to as many minions as it has room for.
    pub(super) async fn send_next(
        &mut self,
        connection: &mut Connection<'_>,
        silence: &mut Silence<'_>,
    ) -> Result<()> {
        while let Some(Batch { job, target, waiting, size }) = &mut self.batch
            && self.running.len() < *size
            && !waiting.is_empty()
        {
            let next: Vec<_> = waiting.iter().take(*size - self.running.len()).cloned().collect();
            let slice = Job {
                kind: "list",
                target: Value::from_iter(&next),
                function: job.function.clone(),
                arguments: job.arguments.clone(),
            };
            let mut published =
                connection.publisher.publish_slice(slice, &self.jid, target).await?;
            for id in &next {
                waiting.remove(id);
            }
            connection.expect_missing(&mut published);
            if published.minions.is_empty() {
                published.missing = next;
            }
            silence.add_unsent(&published);
            self.add_sent(&published);
        }
        Ok(())
    }

    /// Returns once every minion has answered, or has stopped running the job.
    pub(super) async fn wait(
        &mut self,
        connection: &mut Connection<'_>,
        silence: &mut Silence<'_>,
        receive: &mut Receiver<'_>,
    ) -> Result<()> {
        let patience = Duration::try_from_secs_f64(connection.timeout)?;
        let grace = Duration::try_from_secs_f64(connection.settings.gather_job_timeout)?;
        // Minions are looked at in rounds, so that one question serves many of them.
        let round = patience.min(grace).clamp(SHORTEST_ROUND, LONGEST_ROUND);
        let mut next_round = Instant::now() + round;
        let syndics_are_due = Instant::now() + connection.syndic_wait.unwrap_or_default();
        while !self.running.is_empty() || Instant::now() < syndics_are_due {
            if let Ok(event) = timeout_at(next_round, connection.events.next()).await {
                let event = event?;
                if let Some((jid, id)) = parse_return_tag(&event.tag) {
                    self.take_return(jid, id, &event.data.into(), connection.settings, receive);
                } else if connection.syndic_wait.is_some() && event.tag.starts_with("syndic/") {
                    self.add_minions_below(&event);
                }
            } else {
                self.give_up_after(grace);
                self.ask_after(patience, &mut connection.publisher).await?;
                next_round = Instant::now() + round;
            }
            self.send_next(connection, silence).await?;
        }
        Ok(())
    }

    fn take_return(
        &mut self,
        jid: &str,
        id: &str,
        load: &Value,
        settings: &ClientSettings,
        receive: &mut Receiver<'_>,
    ) {
        if jid == self.jid && self.answered.insert(id.into()) {
            self.running.remove(id);
            self.given_up.remove(id);
            // An event is trimmed to `max_event_size`, but the job cache has the whole return.
            let stored = if is_trimmed(load) { self.stored_return(settings, id) } else { None };
            receive(id, stored.as_ref().unwrap_or(load));
        } else if let Some(wait) = self.running.get_mut(id)
            && wait.question.as_deref() == Some(jid)
            // `saltutil.find_job` returns an empty map if the minion is not running the job.
            && load.field("return").field("jid").is_truthy()
        {
            *wait = Wait::from_now();
        }
    }

    fn add_minions_below(&mut self, event: &event::Event) {
        if !event.tag.split('/').any(|part| part == self.jid) {
            return;
        }
        let ids = event
            .data
            .field("minions")
            .as_list()
            .unwrap_or_default()
            .iter()
            .filter_map(Value::as_str);
        for id in ids.filter(|id| !self.answered.contains(*id)) {
            self.running.entry(id.into()).or_insert_with(Wait::from_now);
        }
    }

    fn give_up_after(&mut self, grace: Duration) {
        let is_lost =
            |_: &String, wait: &mut Wait| wait.question.is_some() && wait.since.elapsed() >= grace;
        self.given_up.extend(self.running.extract_if(.., is_lost).map(|(id, _)| id));
    }

    /// Asks the minions that have been silent for this long whether they still run the job.
    async fn ask_after(&mut self, patience: Duration, publisher: &mut Publisher) -> Result<()> {
        let is_due = |wait: &Wait| wait.question.is_none() && wait.since.elapsed() >= patience;
        let due: Vec<_> = self.running.iter_mut().filter(|(_, wait)| is_due(wait)).collect();
        if due.is_empty() {
            return Ok(());
        }
        let find_job = Job {
            kind: "list",
            target: due.iter().map(|(id, _)| *id).collect(),
            function: "saltutil.find_job".into(),
            arguments: vec![(&self.jid).into()],
        };
        let question = publisher.publish(find_job).await?.jid;
        for (_, wait) in due {
            *wait = Wait { since: Instant::now(), question: Some(question.clone()) };
        }
        Ok(())
    }

    /// Looks in the job cache for the returns whose events were missed. The rest are silent.
    pub(super) fn finish(
        &self,
        settings: &ClientSettings,
        silence: &mut Silence<'_>,
        receive: &mut Receiver<'_>,
    ) {
        for id in self.running.keys().chain(&self.given_up) {
            match self.stored_return(settings, id) {
                Some(stored) => receive(id, &stored),
                // A syndic answers no job itself, unless a minion runs beside it.
                None if settings.cachedir.join("syndics").join(id).is_file() => {}
                None => silence.add_unanswered(id),
            }
        }
        silence.add_unreached(self.batch.iter().flat_map(|batch| &batch.waiting));
    }

    fn stored_return(&self, settings: &ClientSettings, id: &str) -> Option<Value> {
        let cache = JobCache::new(&settings.cachedir, settings.hash_type);
        let jid = Jid::parse(&self.jid)?;
        let id = MinionId::parse(id).ok()?;
        cache.return_of(&jid, &id).ok().filter(|stored| !stored.is_nil())
    }
}

fn is_trimmed(load: &Value) -> bool {
    let lacks_return = load.as_map().is_some_and(|load| !load.contains_key("return"));
    lacks_return || has_trim_mark(load)
}

fn has_trim_mark(value: &Value) -> bool {
    match value {
        Value::Map(map) => map.values().any(has_trim_mark),
        value => value.as_str() == Some(event::TRIMMED),
    }
}
