//! Starts one reaction.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use saltern_common::ipc::{Call, Effect, JOBS_PER_EVENT};
use saltern_common::{Jid, Map, Value, map, python};
use saltern_config::settings::Setting;
use saltern_config::{NO_PYTHON, yaml};

use super::compile::Reaction;
use super::wheel::{self, KeyCall};
use crate::access::Rights;
use crate::context::Context;
use crate::launch::launch;

/// What a `local` reaction can say about its job, besides the target and the call.
const JOB_OPTIONS: [&str; 10] = [
    "delimiter",
    "executor_opts",
    "id",
    "master_id",
    "metadata",
    "module_executors",
    "nocache",
    "ret_config",
    "ret_kwargs",
    "start_event",
];
/// These options are for the compiler, and are not passed to the function.
const COMPILER_OPTIONS: [&str; 3] = ["key", "name", "order"];

/// `index` is the place of the reaction among the reactions to the event.
pub(super) fn run(context: &mut Context<'_>, reaction: &Reaction, index: usize) -> Result<()> {
    ensure!(index < JOBS_PER_EVENT as usize, "an event may have {JOBS_PER_EVENT} reactions");
    let jid = Jid::at(context.stamp + Duration::from_micros(index as u64));
    match reaction.client.as_str() {
        "local" | "cmd" => start_job(context, reaction, jid),
        "wheel" if wheel::is_native(&reaction.function) => change_keys(context, reaction, &jid),
        "runner" | "wheel" | "caller" => hand_to_python(context, reaction, jid),
        other => bail!("a reaction is `local`, `runner`, `wheel` or `caller`, not `{other}`"),
    }
}

fn start_job(context: &mut Context<'_>, reaction: &Reaction, jid: Jid) -> Result<()> {
    let options = &reaction.options;
    let jid = match options.get("jid").filter(|chosen| chosen.is_truthy()) {
        Some(chosen) => Jid::parse(&python::str(chosen)).context("its `jid` is not a valid one")?,
        None => jid,
    };
    let (positional, named) = arguments(options)?;
    let kind = options.text("tgt_type").or(options.text("expr_form")).unwrap_or("glob");
    check_target(reaction, kind, options.get("tgt").context("it has no `tgt`")?)?;

    let keywords = (!named.is_empty()).then(|| yaml::keywords(named));
    let mut job = options.pick(&["tgt", "ret"]);
    job.set("fun", &reaction.function);
    job.set("arg", positional.iter().cloned().chain(keywords).collect::<Value>());
    job.extend(map! { "tgt_type" => kind, "user" => context.own_user() });
    job.set("kwargs", options.pick(&JOB_OPTIONS));
    match launch(context, &jid, &mut job, &Rights::Everything)? {
        Ok(reply) => context.audit_job(super::USER, &job, &reply),
        Err(refusal) => {
            context.audit_refused_job(super::USER, &job, &refusal);
            bail!("{refusal}");
        }
    }
    Ok(())
}

fn change_keys(context: &mut Context<'_>, reaction: &Reaction, jid: &Jid) -> Result<()> {
    let Reaction { function, options, .. } = reaction;
    let has = |key: &str| options.contains_key(key);
    let call = if has("args") || (has("arg") && has("kwarg")) {
        let (positional, named) = arguments(options)?;
        KeyCall::new(function, positional, named)?
    } else {
        let mut named = options.clone();
        named.retain(|key, _| !key.as_str().is_some_and(|key| COMPILER_OPTIONS.contains(&key)));
        KeyCall::from_options(function, named)?
    };
    if let Some(globs) = call.globs() {
        check_target(reaction, "keys", globs)?;
    }
    call.run(context, jid)
}

fn hand_to_python(context: &mut Context<'_>, reaction: &Reaction, jid: Jid) -> Result<()> {
    let Reaction { client, function, id, file, .. } = reaction;
    ensure!(context.config.saltern.python.is_some(), "`{client}.{function}` {NO_PYTHON}");
    let mut low = reaction.options.clone();
    low.extend(map! { "state" => client, "fun" => function, "__id__" => id, "__sls__" => file });
    let call = Call::new("react", &map! { "low" => low, "jid" => jid.as_str() });
    context.effects.push(Effect::Run { jid, call });
    Ok(())
}

/// Returns the positional and the named arguments. The newer style, `args`, wins over `arg` and
/// `kwarg`.
fn arguments(options: &Map) -> Result<(&[Value], Map)> {
    if let Some(named) = options.get("args") {
        return Ok((&[], named_arguments(named)?));
    }
    let positional = match options.field("arg") {
        Value::Nil => &[],
        list => list.as_list().context("`arg` must be a list")?,
    };
    let named = Map::parse(options.field("kwarg"));
    Ok((positional, named.map_err(|_| anyhow!("`kwarg` must hold names with values"))?))
}

/// `args` is a map, or a list whose items each have one name. A name may stand alone, for no value.
fn named_arguments(args: &Value) -> Result<Map> {
    let items = match args {
        Value::Map(named) => return Ok(named.clone()),
        Value::List(items) if !items.is_empty() => items,
        _ => bail!("`args` must hold names with values, or be left out"),
    };
    let mut named = Map::new();
    for item in items {
        match item {
            Value::Map(one) if one.len() == 1 => named.extend(one.clone()),
            Value::Text(_) | Value::Int(_) | Value::Float(_) => named.set(item, Value::Nil),
            _ => bail!("each item of `args` must have one name; begin each with `- `"),
        }
    }
    Ok(named)
}

/// Fails if text from the event could widen the target. Quoting keeps `*` from being read as YAML,
/// but not from matching every minion.
fn check_target(reaction: &Reaction, kind: &str, target: &Value) -> Result<()> {
    let words = target.as_list().unwrap_or(std::slice::from_ref(target));
    let words: HashSet<_> = words.iter().map(python::str).collect();
    let names_regex = |word: &String| ["E@", "P@", "J@"].iter().any(|engine| word.contains(engine));
    let syntax = match (kind, target) {
        ("list", Value::List(_)) => return Ok(()),
        ("list", _) => ",",
        ("glob" | "grain" | "pillar", _) => "*?[",
        ("keys", _) => "*?[,",
        _ if kind.ends_with("pcre") || words.iter().any(names_regex) => ".*?[]()|\\^$+{@, ",
        _ => "*?[]()@, ",
    };
    // Python also splits a compound target at these.
    let is_space = |c: char| c.is_whitespace() || c.is_control();
    let is_syntax = |c: char| syntax.contains(if is_space(c) { ' ' } else { c });
    let widens = |(text, from_event): &(String, String)| {
        let is_operator = kind == "compound" && ["and", "or", "not"].contains(&text.as_str());
        (is_operator && words.contains(text))
            || (from_event.contains(is_syntax) && words.iter().any(|word| word.contains(text)))
    };
    ensure!(
        !reaction.inserted.iter().any(widens),
        "event data would be read as a pattern in its target; pass it in a list, with \
        `tgt_type: list`"
    );
    Ok(())
}
