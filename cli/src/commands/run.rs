use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use saltern_common::{Jid, Map, MinionId, Value, map};
use saltern_config::yaml;
use saltern_master::control::protocol::Site;
use saltern_store::JobCache;
use tokio::time::{Instant, timeout_at};

use crate::arguments::Run;
use crate::client::bus::EventReader;
use crate::client::publisher::{Job, Publisher};
use crate::client::{block_on, control};
use crate::output::{BAD, GOOD, Output, indented, paint};

pub(super) fn run(dir: &Path, options: &Run, output: &Output) -> Result<bool> {
    let site = control::site(dir)?;
    block_on(async {
        // Listening begins first, so that no return can come too early.
        let (events, mut publisher) =
            (super::listen(dir, &site).await?, Publisher::connect(&site).await?);
        let target = match options.kind.name() {
            "list" => options.target.split([',', ' ']).filter(|id| !id.is_empty()).collect(),
            _ => Value::from(&options.target),
        };
        let job = Job {
            kind: options.kind.name(),
            target,
            function: &options.function,
            arguments: arguments(&options.arguments),
        };
        let job = publisher.publish(job).await?;
        ensure!(
            !job.minions.is_empty(),
            "no accepted minion matches the target, so no job was sent"
        );

        let silent = job.minions.into_iter().collect();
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
                "{}: no answer; if one comes, `salt-run jobs.lookup_jid {}` shows it",
                paint(BAD, id),
                wait.jid
            ));
        }
        job.missing.iter().for_each(|id| {
            output.note(format!("{}: no accepted minion has this id", paint(BAD, id)))
        });
        output.document(&wait.returns.to_json());
        Ok(wait.all_succeeded && wait.silent.is_empty() && job.missing.is_empty())
    })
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
                .publish(Job { kind: "list", target, function: "saltutil.find_job", arguments })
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
        let has_succeeded =
            !load.field("retcode").is_truthy() && load.field("success") != &false.into();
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

fn is_trimmed(load: &Value) -> bool {
    fn has_mark(value: &Value) -> bool {
        value.as_str() == Some(saltern_common::event::TRIMMED)
            || value.as_map().is_some_and(|map| map.values().any(has_mark))
    }
    has_mark(load) || load.as_map().is_some_and(|load| !load.contains_key("return"))
}

fn arguments(written: &[String]) -> Vec<Value> {
    let (mut arguments, mut keywords) = (Vec::new(), Map::new());
    for argument in written {
        match argument.split_once('=').filter(|(name, value)| {
            is_keyword(name)
                && !value.starts_with('=')
                && !value.trim_end_matches('\n').contains('\n')
        }) {
            Some((name, value)) => keywords.set(name, typed(value)),
            None => arguments.push(typed(argument)),
        }
    }
    if !keywords.is_empty() {
        keywords.extend(map! { "__kwarg__" => true });
        arguments.push(keywords.into());
    }
    arguments
}

fn is_keyword(name: &str) -> bool {
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c))
}

/// An argument is YAML only where that is plainly meant. `echo a: b # c` stays as it was typed.
fn typed(text: &str) -> Value {
    let is_grouped_digits =
        text.contains('_') && text.trim().chars().all(|c| c == '_' || c.is_ascii_digit());
    if matches!(text.trim(), "" | "---" | "..." | "|" | "!")
        || is_grouped_digits
        || text.contains(['\t', '\r', '\n'])
    {
        return text.into();
    }
    match yaml::parse(text) {
        _ if text == "None" => Value::Nil,
        Ok(Value::Text(_) | Value::Nil) if text.contains('#') => text.into(),
        Ok(Value::Map(_)) if !text.starts_with('{') => text.into(),
        Ok(Value::List(_)) if !text.starts_with('[') => text.into(),
        Ok(value) => value,
        Err(_) => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::python;

    use super::*;

    #[test]
    fn arguments_are_typed_as_by_salt() {
        let written = [
            "1",
            "yes",
            "a: b",
            "echo a # b",
            "[1, x]",
            "1_0",
            "a==b",
            "test=True",
            "pillar={a: 1}",
        ]
        .map(String::from);
        let expected = "[1, True, 'a: b', 'echo a # b', [1, 'x'], '1_0', 'a==b', {'test': True, 'pillar': {'a': 1}, '__kwarg__': True}]";
        assert_eq!(python::repr(&arguments(&written).into()), expected);
    }
}
