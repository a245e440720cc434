//! Waits for the returns of one job, and prints each as it comes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use saltern_client::bus::{EventReader, parse_return_tag};
use saltern_client::publisher::{Job, Published, Publisher};
use saltern_common::{Jid, Map, MinionId, Value, event};
use saltern_protocol::ClientSettings;
use saltern_store::JobCache;
use tokio::time::{Instant, timeout_at};

use crate::output::{BAD, GOOD, Output, indented, paint};

pub(super) struct Returns {
    pub(super) by_minion: Map,
    /// The minions that were sent the job, and have not answered.
    pub(super) silent: BTreeSet<String>,
    /// Whether every return so far is a success.
    pub(super) all_succeeded: bool,
}

pub(super) struct Collector<'a> {
    settings: &'a ClientSettings,
    jid: &'a str,
    events: EventReader,
    publisher: Publisher,
    output: &'a Output,
    returns: Returns,
}

impl<'a> Collector<'a> {
    pub(super) fn new(
        settings: &'a ClientSettings,
        job: &'a Published,
        events: EventReader,
        publisher: Publisher,
        output: &'a Output,
    ) -> Self {
        let sent_to = job.minions.iter().filter(|id| !job.unsent.contains_key(id.as_str()));
        let silent = sent_to.cloned().collect();
        let returns = Returns { by_minion: Map::new(), silent, all_succeeded: true };
        Self { settings, jid: &job.jid, events, publisher, output, returns }
    }

    /// Waits until every minion has answered, or no silent minion is still running the job. As
    /// `salt` does, it asks them after each `timeout` seconds.
    pub(super) async fn wait(&mut self, timeout: f64) -> Result<()> {
        loop {
            self.read_returns(timeout, None).await?;
            if self.returns.silent.is_empty() || !self.is_still_running().await? {
                return Ok(());
            }
        }
    }

    /// Looks in the job cache for the returns whose events were missed, and gives the result.
    pub(super) fn finish(mut self) -> Returns {
        for id in self.returns.silent.clone() {
            if let Some(stored) = self.stored_return(&id) {
                self.record(&id, &stored);
            }
        }
        self.returns
    }

    /// Asks the silent minions whether any of them is still running the job.
    async fn is_still_running(&mut self) -> Result<bool> {
        let find_job = Job {
            kind: "list",
            target: self.returns.silent.iter().collect(),
            function: "saltutil.find_job".into(),
            arguments: vec![self.jid.into()],
        };
        let published = self.publisher.publish(find_job).await?;
        self.read_returns(self.settings.gather_job_timeout, Some(&published.jid)).await
    }

    /// Records returns for up to `seconds`. It returns true as soon as an answer to `find_job_jid`
    /// says that the job is still running.
    async fn read_returns(&mut self, seconds: f64, find_job_jid: Option<&str>) -> Result<bool> {
        let deadline = Instant::now() + Duration::try_from_secs_f64(seconds)?;
        while !self.returns.silent.is_empty() {
            let Ok(event) = timeout_at(deadline, self.events.next()).await else { break };
            let event = event?;
            let Some((jid, id)) = parse_return_tag(&event.tag) else { continue };
            if jid == self.jid {
                self.record(id, &event.data.into());
            } else if Some(jid) == find_job_jid && has_found_job(&event.data) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn record(&mut self, id: &str, load: &Value) {
        if self.returns.by_minion.contains_key(id) {
            return;
        }
        // An event is trimmed to `max_event_size`, but the job cache has the whole return.
        let stored = if is_trimmed(load) { self.stored_return(id) } else { None };
        let load = stored.as_ref().unwrap_or(load);

        let succeeded = has_succeeded(load);
        let heading = paint(if succeeded { GOOD } else { BAD }, id);
        self.output.line(format!("{heading}:\n{}", indented(load.field("return"))));

        self.returns.all_succeeded &= succeeded;
        self.returns.silent.remove(id);
        self.returns.by_minion.set(id, load.field("return"));
    }

    fn stored_return(&self, id: &str) -> Option<Value> {
        let cache = JobCache::new(&self.settings.cachedir, self.settings.hash_type);
        let jid = Jid::parse(self.jid)?;
        let id = MinionId::parse(id).ok()?;
        cache.return_of(&jid, &id).ok().filter(|stored| !stored.is_nil())
    }
}

/// `saltutil.find_job` returns an empty map if the minion is not running the job.
fn has_found_job(load: &Map) -> bool {
    load.field("return").field("jid").is_truthy()
}

fn has_succeeded(load: &Value) -> bool {
    let has_bad_retcode = any_function(load.field("retcode"), Value::is_truthy);
    let has_failed = any_function(load.field("success"), |success| *success == false.into());
    !has_bad_retcode && !has_failed
}

/// Tests a field of a return. In a job of several functions, the field has a value for each.
fn any_function(field: &Value, test: impl Fn(&Value) -> bool) -> bool {
    match field {
        Value::Map(values) => values.values().any(test),
        Value::List(values) => values.iter().any(test),
        value => test(value),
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
