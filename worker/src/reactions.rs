//! The reactor: an event's tag picks files, and those say what to run.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use saltern_common::event::Event;
use saltern_common::ipc::{Call, Effect, Errand, JOBS_PER_EVENT};
use saltern_common::{Jid, Map, Value, map, python};
use saltern_config::settings::Setting;
use saltern_config::{Config, NO_PYTHON, expand_glob, yaml};
use saltern_render::{Rendered, render_reaction, vet_reaction};

use crate::access::Rights;
use crate::context::{Context, Deferred};
use crate::files::{self, Found, Root, Tree};
use crate::{publish, wheel};

struct Reaction {
    /// The file and the id in it.
    origin: String,
    id: Value,
    client: String,
    function: String,
    options: Map,
    /// See [`saltern_render::Rendered::inserted`].
    inserted: std::rc::Rc<[(String, String)]>,
}

/// The tags are matched again here, so that one generation decides everything about an event.
pub(crate) fn react(context: &mut Context<'_>, body: &[u8]) -> Result<()> {
    let Some(event) = Event::unpack(body) else { return Ok(()) };
    let (mut reactions, mut failures) = (Vec::new(), Vec::new());
    // Nothing is done until every file is rendered, since a question to Python starts this again.
    for reference in context.config.reactor.files_for(&event.tag) {
        match read(context, reference, &event) {
            Ok(found) => reactions.extend(found),
            Err(error) if error.is::<Deferred>() => return Err(error),
            Err(error) => failures.push((reference, error)),
        }
    }
    failures.iter().for_each(|(reference, error)| report(context, &event.tag, reference, error));
    reactions.sort_by_key(|reaction| reaction.options.field("order").as_int().unwrap_or(i64::MAX));
    for (index, reaction) in reactions.iter().enumerate() {
        if let Err(error) = run(context, reaction, index) {
            report(context, &event.tag, &reaction.origin, &error);
        }
    }
    Ok(())
}

fn report(context: &mut Context<'_>, tag: &str, origin: &str, error: &anyhow::Error) {
    log::error!("the reaction {origin} to {tag:.200} did not run: {error:#}");
    context.fire(
        "saltern/reactor/error",
        map! { "event" => tag, "reaction" => origin, "error" => format!("{error:#}") },
    );
}

/// `reference` is a `salt://` path, or a glob on the master's disk.
pub(crate) fn files_of(config: &Config, reference: &str) -> Result<Vec<Found>> {
    Ok(match reference.strip_prefix("salt://") {
        Some(path) => Vec::from_iter(files::find_served(config, "base", path)?),
        None => {
            let (paths, anywhere) = (
                expand_glob(Path::new("."), reference).map_err(|cause| anyhow!(cause))?,
                Root::plain("".into(), true),
            );
            paths
                .iter()
                .filter_map(|path| anywhere.find(&path.to_string_lossy()).transpose())
                .collect::<Result<_, _>>()?
        }
    })
}

fn read(context: &Context<'_>, reference: &str, event: &Event) -> Result<Vec<Reaction>> {
    let config = context.config;
    let found = files_of(config, reference)?;
    ensure!(!found.is_empty(), "there is no such file");
    let imports =
        Tree { config, environments: vec![("base".into(), files::roots_of(config, "base")?)] };
    let mut reactions = Vec::new();
    for file in found {
        let rendered = render(context, &imports, &file, event)?;
        let inserted: std::rc::Rc<[_]> = rendered.inserted.into();
        for (id, calls) in rendered.reactions {
            let origin = format!("{}:{}", file.relative, python::str(&id));
            for (name, options) in calls.into_map().with_context(|| {
                format!("{origin} must be a map, such as `local.test.ping: [...]`")
            })? {
                let (client, function, options) =
                    split_call(&python::str(&name), &options).with_context(|| origin.clone())?;
                reactions.push(Reaction {
                    origin: origin.clone(),
                    id: id.clone(),
                    client,
                    function,
                    options,
                    inserted: inserted.clone(),
                });
            }
        }
    }
    Ok(reactions)
}

fn render(
    context: &Context<'_>,
    imports: &Tree<'_>,
    file: &Found,
    event: &Event,
) -> Result<Rendered> {
    let (Event { tag, data }, content) = (event, files::read_template(file)?);
    match render_reaction(
        context.config,
        &context.snapshot.settings,
        imports,
        (&file.relative, content.clone()),
        tag,
        data,
    ) {
        Err(error) if error.outside && context.config.saltern.python.is_some() => {
            let path = file.path.to_string_lossy();
            let arguments = map! { "path" => &*path, "tag" => tag, "data" => data.clone() };
            let answer = context.ask(Errand::Render, &path, "render_reaction", &arguments)?;
            Ok(vet_reaction((&file.relative, &content), tag, data, &answer)?)
        }
        rendered => Ok(rendered?),
    }
}

/// `local.test.ping: [options]`, or `local: [test.ping, options]`.
fn split_call(name: &str, options: &Value) -> Result<(String, String, Map)> {
    let items = options.as_list().context("the options must be a list")?;
    let named = items.iter().find_map(Value::as_str).map(|function| (name, function));
    let (client, function) = name.split_once('.').or(named).context("no function is named")?;
    Ok((
        client.into(),
        function.into(),
        items.iter().filter_map(Value::as_map).cloned().flatten().collect(),
    ))
}

fn run(context: &mut Context<'_>, reaction: &Reaction, index: usize) -> Result<()> {
    ensure!(index < JOBS_PER_EVENT as usize, "an event may have {JOBS_PER_EVENT} reactions");
    let options = &reaction.options;
    let jid = Jid::at(context.stamp + Duration::from_micros(index as u64));
    match reaction.client.as_str() {
        "local" | "cmd" => {
            let (positional, named) = arguments(options)?;
            let kind = options.text("tgt_type").or(options.text("expr_form")).unwrap_or("glob");
            check_target(reaction, kind, options.get("tgt").context("it has no `tgt`")?)?;
            let keywords = (!named.is_empty()).then(|| yaml::keywords(named));
            let mut job = options.pick(&["tgt", "ret"]);
            job.extend(map! { "fun" => &reaction.function, "arg" => positional.iter().cloned().chain(keywords).collect::<Value>() });
            job.extend(map! { "tgt_type" => kind, "user" => context.own_user() });
            job.set("kwargs", options.pick(&["delimiter", "metadata", "ret_config", "ret_kwargs"]));
            publish::launch(context, &jid, job, &Rights::Everything)?
                .map(drop)
                .map_err(|refusal| anyhow!("{refusal}"))
        }
        "wheel" if wheel::is_native(&reaction.function) => {
            let (positional, mut named) = arguments(options)?;
            named.extend(options.pick(&[
                "match",
                "include_rejected",
                "include_accepted",
                "include_denied",
            ]));
            named.extend(positional.first().map(|first| ("match".into(), first.clone())));
            check_target(reaction, "keys", named.field("match"))?;
            wheel::call(context, &reaction.function, &named)
        }
        client @ ("runner" | "wheel" | "caller") => {
            ensure!(
                context.config.saltern.python.is_some(),
                "`{client}.{}` {NO_PYTHON}",
                reaction.function
            );
            let mut low = options.clone();
            low.entry("name".into()).or_insert_with(|| reaction.id.clone());
            low.extend(
                map! { "state" => client, "fun" => &reaction.function, "__id__" => &reaction.id },
            );
            let call = Call::new("react", &map! { "low" => low, "jid" => jid.as_str() });
            context.effects.push(Effect::Run { jid, call });
            Ok(())
        }
        other => bail!("a reaction is `local`, `runner`, `wheel` or `caller`, not `{other}`"),
    }
}

/// The newer style, `args`, wins over `arg` and `kwarg`.
fn arguments(options: &Map) -> Result<(&[Value], Map)> {
    let (positional, named) = options
        .get("args")
        .map_or((options.field("arg"), options.field("kwarg")), |named| (&Value::Nil, named));
    let positional = if positional.is_nil() {
        &[]
    } else {
        positional.as_list().context("`arg` must be a list")?
    };
    Ok((
        positional,
        Map::parse(named).map_err(|_| anyhow!("`args` and `kwarg` must hold names with values"))?,
    ))
}

/// Quoting keeps `*` from being YAML, but not from being every minion.
fn check_target(reaction: &Reaction, kind: &str, target: &Value) -> Result<()> {
    let words = target.as_list().unwrap_or(std::slice::from_ref(target));
    let is_widened = |word: String| {
        let has_regex =
            kind.ends_with("pcre") || ["E@", "P@", "J@"].iter().any(|engine| word.contains(engine));
        let syntax = match (kind, target) {
            ("list", Value::List(_)) | ("keys", Value::Map(_)) => "",
            ("list", _) => ",",
            ("glob" | "grain" | "pillar", _) => "*?[",
            ("keys", _) => "*?[,",
            _ if has_regex => ".*?[]()|\\^$+{@, \t\n",
            _ => "*?[]()@, \t\n",
        };
        let is_operator = kind == "compound" && ["and", "or", "not"].contains(&word.as_str());
        reaction.inserted.iter().any(|(text, from_event)| {
            (is_operator && *text == word)
                || (from_event.contains(|c| syntax.contains(c)) && word.contains(text))
        })
    };
    ensure!(
        !words.iter().map(python::str).any(is_widened),
        "event data would be read as a pattern in its target; pass it in a list, with `tgt_type: list`"
    );
    Ok(())
}
