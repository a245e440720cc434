//! `saltern run`: publishes a job, and says what became of it on each minion.

mod collector;
mod silence;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use collector::{Collector, Connection};
use saltern_client::block_on;
use saltern_client::control::{self, Control};
use saltern_client::publisher::{Job, Published, Publisher};
use saltern_common::{Value, duration, python};
use saltern_config::availability::Portion;
use saltern_config::{Files, yaml};
use saltern_protocol::{ClientSettings, Command, MemberList};
use serde_json::json;
use silence::Silence;
pub(super) use silence::note_unknown;

use crate::arguments::RunArgs;
use crate::display::Printer;
use crate::output::{BAD, DIM, Output, paint};

const USUAL_SYNDIC_WAIT: Duration = Duration::from_secs(5);

pub(super) fn run(dir: &Path, args: &RunArgs, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    let job = build_job(dir, args)?;
    let printer = Printer::new(dir, &args.display, &args.function, output)?;
    block_on(publish_and_wait(dir, &settings, args, job, printer, output))
}

async fn publish_and_wait(
    dir: &Path,
    settings: &ClientSettings,
    args: &RunArgs,
    job: Job<'static>,
    mut printer: Printer<'_>,
    output: &Output,
) -> Result<bool> {
    let mut connection = Connection {
        // The bus is connected first, so that no return can come too early to be seen.
        events: super::connect_to_bus(dir, settings).await?,
        publisher: Publisher::connect(settings).await?,
        settings,
        timeout: args.timeout.map_or(settings.timeout, f64::from),
        syndic_wait: syndic_wait(dir),
    };
    let mut silence = Silence::new(settings);
    let mut collector = match args.batch {
        Some(size) => begin_batch(&mut connection, job, size, args, &mut silence).await?,
        None => {
            let published = publish(&mut connection, job, args, &mut silence).await?;
            Collector::of(&published)
        }
    };
    if !collector.jid.is_empty() {
        output.note(paint(DIM, format!("jid: {}", collector.jid)));
    }
    if args.is_async {
        silence.print(&collector.jid, output);
        output.line(&collector.jid);
        output.document(&json!({ "jid": collector.jid, "minions": collector.expected() }));
        return Ok(silence.is_all_queued());
    }

    printer.expect(collector.expected().len());
    printer.count_live();
    let mut print = |id: &str, load: &Value| printer.add(id, load);
    let waited = collector.wait(&mut connection, &mut silence, &mut print).await;
    collector.finish(settings, &mut silence, &mut print);
    if let Err(error) = waited {
        printer.note(format!("{} {error:#}", paint(BAD, "error:")));
    }
    printer.end_count();
    silence.print(&collector.jid, output);
    ensure!(
        collector.has_any_minion() || silence.len() > 0,
        "no minion matches the target here, and none of `saltern.syndics` has named one"
    );
    let is_success = !printer.has_failure() && silence.is_all_queued();
    output.document(&printer.finish(&collector.jid, silence.len()).to_json());
    Ok(is_success)
}

async fn publish(
    connection: &mut Connection<'_>,
    job: Job<'_>,
    args: &RunArgs,
    silence: &mut Silence<'_>,
) -> Result<Published> {
    let mut published = connection.publisher.publish_or_queue(job, args.queue).await?;
    connection.expect_missing(&mut published);
    ensure!(!published.jid.is_empty(), "no accepted minion matches the target, so no job was sent");
    silence.add_unsent(&published);
    Ok(published)
}

/// Only a minion knows for sure whether it matches the target, so the batch is for those that
/// answer a ping.
async fn begin_batch(
    connection: &mut Connection<'_>,
    job: Job<'static>,
    size: Portion,
    args: &RunArgs,
    silence: &mut Silence<'_>,
) -> Result<Collector> {
    let ping = Job {
        function: "test.ping".into(),
        arguments: Vec::new(),
        target: job.target.clone(),
        ..job
    };
    let mut pings = Collector::of(&publish(connection, ping, args, silence).await?);
    let mut answered = BTreeSet::new();
    let mut note = |id: &str, _: &Value| _ = answered.insert(id.to_owned());
    pings.wait(connection, silence, &mut note).await?;
    silence.leave_out(pings.expected());

    let size = size.at_least(answered.len()).max(1);
    let mut collector = Collector::of_batch(job, &args.target, answered, size);
    collector.send_next(connection, silence).await?;
    Ok(collector)
}

/// Returns how long syndics have to say whom a job is for, if there are any. As in Salt, the
/// command reads these settings itself.
fn syndic_wait(dir: &Path) -> Option<Duration> {
    let settings = Files::read(dir).settings;
    let wait = duration::parse(&python::str(settings.field("syndic_wait")));
    settings.field("order_masters").is_truthy().then(|| wait.unwrap_or(USUAL_SYNDIC_WAIT))
}

fn build_job(dir: &Path, args: &RunArgs) -> Result<Job<'static>> {
    let (kind, target) = match args.kind.ids(&args.target) {
        _ if !args.tags.is_empty() => ("list", tagged_members(dir, args)?),
        Some(ids) => ("list", Value::from_iter(ids)),
        None => (args.kind.name(), Value::from(&args.target)),
    };
    let functions: Vec<_> = args.function.split(',').collect();
    if let [function] = functions[..] {
        let arguments = parse_arguments(&args.arguments);
        return Ok(Job { kind, target, function: function.into(), arguments });
    }
    let arguments = parse_argument_lists(&args.arguments, functions.len())?;
    Ok(Job { kind, target, function: Value::from_iter(functions), arguments })
}

/// Minions do not know their tags, so the job names them.
fn tagged_members(dir: &Path, args: &RunArgs) -> Result<Value> {
    let command =
        Command::Members { selection: args.kind.selection(&args.target), status: Vec::new() };
    let MemberList { mut members } = Control::connect(dir)?.ask(&command)?;
    members.retain(|member| {
        args.tags.iter().all(|(name, value)| member.tags.get(name) == Some(value))
    });
    ensure!(!members.is_empty(), "no member of the target has those tags, so no job was sent");
    Ok(members.iter().map(|member| &member.id).collect())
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
