use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use saltern_common::text::printable;
use saltern_common::{Jid, Map, MinionId, Value, python};
use saltern_config::yaml;
use saltern_master::control::protocol::Site;
use saltern_store::JobCache;
use tokio::time::{Instant, timeout_at};

use crate::arguments::Run;
use crate::client::bus::EventReader;
use crate::client::publisher::{Job, Publisher};
use crate::client::{block_on, control};
use crate::output::{BAD, GOOD, NOTABLE, Output, indented, paint};

pub(super) fn run(dir: &Path, options: &Run, output: &Output) -> Result<bool> {
    let site = control::site(dir)?;
    block_on(async {
        // Listening begins first, so that no return can come too early.
        let (events, mut publisher) =
            (super::listen(dir, &site).await?, Publisher::connect(&site).await?);
        let ids = options.kind.ids(&options.target);
        let target = ids.map_or_else(|| Value::from(&options.target), Value::from_iter);
        let (function, arguments) = calls(&options.function, &options.arguments)?;
        let job = Job { kind: options.kind.name(), target, function, arguments };
        let job = publisher.publish_or_queue(job, options.queue).await?;
        ensure!(
            !job.minions.is_empty(),
            "no accepted minion matches the target, so no job was sent"
        );

        let silent =
            job.minions.into_iter().filter(|id| !job.unsent.contains_key(id.as_str())).collect();
        let mut wait = Wait {
            site: &site,
            output,
            events,
            publisher,
            jid: job.jid,
            silent,
            returns: Map::new(),
            all_succeeded: true,
        };
        let waited = wait.for_returns(options.timeout.map_or(site.timeout, f64::from)).await;
        if let Err(error) = &waited {
            output.note(format!("{} {error:#}", paint(BAD, "error:")));
        }
        wait.look_in_cache();
        for id in &wait.silent {
            output.note(format!(
                "{}: no answer, though it was sent; if one comes, `salt-run jobs.lookup_jid {}` shows it",
                paint(BAD, id),
                wait.jid
            ));
        }
        job.unsent.iter().for_each(|(id, why)| output.note(explain(id, why)));
        job.missing.iter().for_each(|id| note_unknown(id, output));
        output.document(&wait.returns.to_json());
        Ok(wait.all_succeeded
            && job.unsent.values().all(|why| why.field("queued").is_truthy())
            && wait.silent.is_empty()
            && job.missing.is_empty())
    })
}

fn explain(id: &Value, why: &Value) -> String {
    let status =
        why.field("status").as_str().filter(|status| *status != "none").unwrap_or("never seen");
    let reason =
        why.field("reason").as_str().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let (style, fate) = if why.field("queued").is_truthy() {
        (NOTABLE, "queued for its return".into())
    } else if let Some(error) = why.field("error").as_str() {
        (BAD, format!("never sent, and it cannot be queued: {error}"))
    } else {
        (BAD, "never sent".into())
    };
    format!(
        "{}: {}",
        paint(style, python::str(id)),
        printable(&format!("{status}{reason}; {fate}"))
    )
}

struct Wait<'a> {
    site: &'a Site,
    output: &'a Output,
    events: EventReader,
    publisher: Publisher,
    jid: String,
    silent: BTreeSet<String>,
    returns: Map,
    all_succeeded: bool,
}

impl Wait<'_> {
    /// Waits for as long as any silent minion says that it is still at work.
    async fn for_returns(&mut self, timeout: f64) -> Result<()> {
        loop {
            self.listen(timeout, None).await?;
            if self.silent.is_empty() {
                return Ok(());
            }
            let (target, arguments) = (self.silent.iter().collect(), vec![(&self.jid).into()]);
            let question = self
                .publisher
                .publish(Job {
                    kind: "list",
                    target,
                    function: "saltutil.find_job".into(),
                    arguments,
                })
                .await?;
            if !self.listen(self.site.gather_job_timeout, Some(&question.jid)).await? {
                return Ok(());
            }
        }
    }

    /// Takes returns for so many seconds. Ends early, with true, if `question` finds the job running.
    async fn listen(&mut self, seconds: f64, question: Option<&str>) -> Result<bool> {
        let deadline = Instant::now() + Duration::try_from_secs_f64(seconds)?;
        while !self.silent.is_empty() {
            let Ok(event) = timeout_at(deadline, self.events.next()).await else { break };
            let event = event?;
            match event.tag.strip_prefix("salt/job/").and_then(|tag| tag.split_once("/ret/")) {
                Some((jid, id)) if jid == self.jid => self.record(id, &event.data.into()),
                Some((jid, _))
                    if Some(jid) == question
                        && event.data.field("return").field("jid").is_truthy() =>
                {
                    return Ok(true);
                }
                _ => {}
            }
        }
        Ok(false)
    }

    fn look_in_cache(&mut self) {
        for id in self.silent.clone() {
            self.stored(&id).into_iter().for_each(|stored| self.record(&id, &stored));
        }
    }

    fn stored(&self, id: &str) -> Option<Value> {
        let cache = JobCache::new(&self.site.cachedir, self.site.hash_type);
        cache
            .return_of(&Jid::parse(&self.jid)?, &MinionId::parse(id).ok()?)
            .ok()
            .filter(|stored| !stored.is_nil())
    }

    fn record(&mut self, id: &str, load: &Value) {
        if self.returns.contains_key(id) {
            return;
        }
        // An event is trimmed to `max_event_size`. The job cache has all of the return.
        let stored = is_trimmed(load).then(|| self.stored(id)).flatten();
        let load = stored.as_ref().unwrap_or(load);
        let has_succeeded = !each(load.field("retcode")).any(Value::is_truthy)
            && !each(load.field("success")).any(|success| *success == false.into());
        self.output.line(format!(
            "{}:\n{}",
            paint(if has_succeeded { GOOD } else { BAD }, id),
            indented(load.field("return"))
        ));
        self.all_succeeded &= has_succeeded;
        self.silent.remove(id);
        self.returns.set(id, load.field("return"));
    }
}

/// A job of several functions has a code for each.
fn each(codes: &Value) -> Box<dyn Iterator<Item = &Value> + '_> {
    match codes {
        Value::Map(codes) => Box::new(codes.values()),
        Value::List(codes) => Box::new(codes.iter()),
        code => Box::new(std::iter::once(code)),
    }
}

fn is_trimmed(load: &Value) -> bool {
    fn has_mark(value: &Value) -> bool {
        value.as_str() == Some(saltern_common::event::TRIMMED)
            || value.as_map().is_some_and(|map| map.values().any(has_mark))
    }
    has_mark(load) || load.as_map().is_some_and(|load| !load.contains_key("return"))
}

/// `a,b` with the arguments `1 , 2` is two calls.
fn calls(function: &str, written: &[String]) -> Result<(Value, Vec<Value>)> {
    let typed = |written: &[String]| {
        yaml::job_arguments(&written.iter().map(Value::from).collect::<Vec<_>>(), &[])
    };
    if !function.contains(',') {
        return Ok((function.into(), typed(written)));
    }
    let count = function.split(',').count();
    let mut arguments: Vec<_> =
        written.split(|word| word == ",").map(|written| typed(written).into()).collect();
    ensure!(
        written.is_empty() || arguments.len() == count,
        "{count} functions need {count} lists of arguments; put a lone `,` between them"
    );
    arguments.resize(count, Value::List(Vec::new()));
    Ok((function.split(',').collect(), arguments))
}

pub(super) fn note_unknown(id: &str, output: &Output) {
    output.note(format!("{}: no accepted minion has this id", paint(BAD, id)));
}
