//! `saltern run`: publishes a job, and says what became of it on each minion.

mod returns;

use std::path::Path;

use anyhow::{Result, ensure};
use saltern_client::publisher::{Job, Publisher};
use saltern_client::{block_on, control};
use saltern_common::{Value, python};
use saltern_config::yaml;
use saltern_protocol::ClientSettings;

use crate::arguments::RunArgs;
use crate::output::{BAD, NOTABLE, Output, paint, plain};
use returns::Collector;

pub(super) fn run(dir: &Path, args: &RunArgs, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    block_on(publish_and_wait(dir, &settings, args, output))
}

async fn publish_and_wait(
    dir: &Path,
    settings: &ClientSettings,
    args: &RunArgs,
    output: &Output,
) -> Result<bool> {
    // The bus is connected first, so that no return can come too early to be seen.
    let events = super::connect_to_bus(dir, settings).await?;
    let mut publisher = Publisher::connect(settings).await?;
    let job = publisher.publish_or_queue(build_job(args)?, args.queue).await?;
    ensure!(!job.minions.is_empty(), "no accepted minion matches the target, so no job was sent");

    let mut collector = Collector::new(settings, &job, events, publisher, output);
    let timeout = args.timeout.map_or(settings.timeout, f64::from);
    if let Err(error) = collector.wait(timeout).await {
        output.note(format!("{} {error:#}", paint(BAD, "error:")));
    }
    let returns = collector.finish();

    for id in &returns.silent {
        output.note(format!(
            "{}: no answer, though it was sent; if one comes, `salt-run jobs.lookup_jid {}` \
             shows it",
            paint(BAD, id),
            job.jid
        ));
    }
    for (id, absence) in job.unsent.iter() {
        output.note(describe_unsent(id, absence));
    }
    for id in &job.missing {
        note_unknown(id, output);
    }
    output.document(&returns.by_minion.to_json());

    let all_answered = returns.silent.is_empty() && job.missing.is_empty();
    let all_unsent_are_queued = job.unsent.values().all(is_queued);
    Ok(returns.all_succeeded && all_answered && all_unsent_are_queued)
}

fn build_job(args: &RunArgs) -> Result<Job<'static>> {
    let kind = args.kind.name();
    let target = match args.kind.ids(&args.target) {
        Some(ids) => Value::from_iter(ids),
        None => Value::from(&args.target),
    };
    let functions: Vec<_> = args.function.split(',').collect();
    if let [function] = functions[..] {
        let arguments = parse_arguments(&args.arguments);
        return Ok(Job { kind, target, function: function.into(), arguments });
    }
    let arguments = parse_argument_lists(&args.arguments, functions.len())?;
    Ok(Job { kind, target, function: Value::from_iter(functions), arguments })
}

/// Reads a function's arguments as `salt` does.
pub(super) fn parse_arguments(words: &[String]) -> Vec<Value> {
    let words: Vec<_> = words.iter().map(Value::from).collect();
    yaml::job_arguments(&words, &[])
}

/// Reads one list of arguments for each of `count` functions. A lone comma separates the lists.
fn parse_argument_lists(words: &[String], count: usize) -> Result<Vec<Value>> {
    if words.is_empty() {
        return Ok(vec![Value::List(Vec::new()); count]);
    }
    let lists = words.split(|word| word == ",");
    let lists: Vec<_> = lists.map(|words| Value::List(parse_arguments(words))).collect();
    ensure!(
        lists.len() == count,
        "{count} functions need {count} lists of arguments; put a lone `,` between them"
    );
    Ok(lists)
}

/// Says why a minion that is away was not sent the job, and whether it will get the job later.
fn describe_unsent(id: &Value, absence: &Value) -> String {
    let status = match absence.field("status").as_str() {
        None | Some("none") => "never seen",
        Some(status) => status,
    };
    let reason = match absence.field("reason").as_str() {
        Some(reason) => format!(" ({reason})"),
        None => String::new(),
    };
    let outcome = if is_queued(absence) {
        "queued for its return".into()
    } else if let Some(error) = absence.field("error").as_str() {
        format!("never sent, and it cannot be queued: {error}")
    } else {
        "never sent".into()
    };
    let id = paint(if is_queued(absence) { NOTABLE } else { BAD }, python::str(id));
    format!("{id}: {}", plain(format!("{status}{reason}; {outcome}")))
}

fn is_queued(absence: &Value) -> bool {
    absence.field("queued").is_truthy()
}

pub(super) fn note_unknown(id: &str, output: &Output) {
    output.note(format!("{}: no accepted minion has this id", paint(BAD, id)));
}
