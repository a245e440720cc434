//! The reactor: an event's tag picks files, and those say what to run.
//!
//! The files are rendered here, merged by [`compile`], put in order by [`sort`], and started by
//! [`run`].

mod compile;
mod review;
mod run;
mod sort;
mod wheel;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use saltern_common::event::Event;
use saltern_common::ipc::{CallKind, REACTOR_RULES};
use saltern_common::map;
use saltern_config::reactor::ReactorMap;
use saltern_config::settings::Setting;
use saltern_config::{Config, Problem, expand_glob};
use saltern_render::{Rendered, render_reaction, vet_reaction};

use crate::context::{Context, Deferred};
use crate::file_server;
use crate::files::{self, FoundFile, Root, Tree};
use compile::Declarations;
pub use review::review_reactions;
pub(crate) use wheel::is_native as is_native_wheel;

/// The `user` of the runner and wheel functions that reactions start.
const USER: &str = "Reactor";
const ERROR_TAG: &str = "saltern/reactor/error";

/// Why a reaction did not run.
struct Failure {
    /// The file, with the id in it if the failure is that of one reaction.
    origin: String,
    error: anyhow::Error,
}

impl Failure {
    fn new(origin: impl Into<String>, error: anyhow::Error) -> Self {
        Self { origin: origin.into(), error }
    }
}

/// The tags are matched again here, so that one generation decides everything about an event.
pub(crate) fn react(context: &mut Context<'_>, body: &[u8]) -> Result<()> {
    let Some(event) = Event::unpack(body) else { return Ok(()) };
    if event.data.text("user") == Some(USER) {
        return Ok(());
    }

    let mut failures = Vec::new();
    // Nothing is done until every file is rendered, since a question to Python starts this again.
    let declarations = declare(context, &event, &mut failures)?;
    let series = context.config.saltern.salt_version;
    let compiled = declarations.compile(&mut failures);
    let reactions = match compiled.and_then(|reactions| sort::sort(reactions, series)) {
        Ok(reactions) => reactions,
        Err(Failure { origin, error }) => {
            let error = error.context("as in Salt, this stops all reactions to the event");
            failures.push(Failure { origin, error });
            Vec::new()
        }
    };

    for Failure { origin, error } in failures {
        report(context, &event.tag, &origin, &error);
    }
    for (index, reaction) in reactions.iter().enumerate() {
        if let Err(error) = run::run(context, reaction, index) {
            report(context, &event.tag, &reaction.origin, &error);
        }
    }
    Ok(())
}

fn report(context: &mut Context<'_>, tag: &str, origin: &str, error: &anyhow::Error) {
    log::error!("the reaction {origin} to {tag:.200} did not run: {error:#}");
    // Otherwise a broken reaction to these errors would set itself off.
    if tag != ERROR_TAG {
        let data = map! { "event" => tag, "reaction" => origin, "error" => format!("{error:#}") };
        context.fire(ERROR_TAG, data);
    }
}

/// Calls `inside` with the reactor's map as it is at this moment.
fn with_map<T>(config: &Config, inside: impl FnOnce(&ReactorMap) -> T) -> Result<T, Problem> {
    match config.reactor.file() {
        Some(path) => Ok(inside(&ReactorMap::read(path)?)),
        None => Ok(inside(&config.reactor)),
    }
}

/// Returns the reaction files that the map names, as far as they can be found.
pub(crate) fn all_paths(config: &Config) -> BTreeSet<PathBuf> {
    let paths = |map: &ReactorMap| {
        let found = map.all_files().flat_map(|file| files_of(config, file).unwrap_or_default());
        found.map(|file| file.path).collect()
    };
    with_map(config, paths).unwrap_or_default()
}

/// `reference` is a `salt://` path, or a glob on the master's disk.
fn files_of(config: &Config, reference: &str) -> Result<Vec<FoundFile>> {
    if let Some(path) = reference.strip_prefix("salt://") {
        return Ok(Vec::from_iter(files::find_served(config, "base", path)?));
    }
    let paths = expand_glob(Path::new("."), reference).map_err(|cause| anyhow!(cause))?;
    let anywhere = Root::plain("".into());
    let found = paths.iter().filter_map(|path| anywhere.find(&path.to_string_lossy()).transpose());
    Ok(found.collect::<Result<_, _>>()?)
}

/// Renders the files for an event. A file that fails costs only its own reactions.
fn declare(
    context: &Context<'_>,
    event: &Event,
    failures: &mut Vec<Failure>,
) -> Result<Declarations> {
    let references = |map: &ReactorMap| map.files_for(&event.tag).map(String::from).collect();
    let edited = context.earlier_answer(REACTOR_RULES).transpose()?;
    let references = match edited.and_then(|rules| ReactorMap::parse(&rules).ok()) {
        Some(map) => Ok(references(&map)),
        None => with_map(context.config, references),
    };
    let references: Vec<_> = references.unwrap_or_else(|problem| {
        failures.push(Failure::new(problem.file.clone().unwrap_or_default(), problem.into()));
        Vec::new()
    });
    let mut files = Vec::new();
    for reference in references {
        let found = match reference.strip_prefix("salt://") {
            Some(path) => file_server::find_on_disk(context, "base", path).map(Vec::from_iter),
            None => files_of(context.config, &reference),
        };
        match found {
            Err(error) if error.is::<Deferred>() => return Err(error),
            Ok(found) if found.is_empty() => {
                failures.push(Failure::new(reference, anyhow!("there is no such file")));
            }
            Ok(found) => files.extend(found.into_iter().map(|file| (reference.clone(), file))),
            Err(error) => failures.push(Failure::new(reference, error)),
        }
    }

    let mut declarations = Declarations::default();
    for (reference, file) in files {
        match render(context, &file, event).and_then(|rendered| declarations.add(&file, rendered)) {
            Ok(()) => {}
            Err(error) if error.is::<Deferred>() => return Err(error),
            Err(error) => failures.push(Failure::new(reference, error)),
        }
    }
    Ok(declarations)
}

fn render(context: &Context<'_>, file: &FoundFile, event: &Event) -> Result<Rendered> {
    let config = context.config;
    let Event { tag, data } = event;
    let content = files::read_template(file)?;
    let imports =
        Tree { config, environments: vec![("base".into(), files::roots_of(config, "base")?)] };
    let settings = &context.snapshot.settings;
    match render_reaction(config, settings, &imports, (&file.relative, content.clone()), tag, data)
    {
        Err(error) if error.outside && config.saltern.python.is_some() => {
            let path = file.path.to_string_lossy();
            let arguments = map! { "path" => &*path, "tag" => tag, "data" => data.clone() };
            let answer =
                context.ask_host(CallKind::Render, &path, "render_reaction", &arguments)?;
            Ok(vet_reaction((&file.relative, &content), tag, data, &answer)?)
        }
        rendered => Ok(rendered?),
    }
}
