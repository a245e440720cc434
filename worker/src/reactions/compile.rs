//! From the rendered files of one event to a list of calls, by the rules of Salt's state compiler.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use saltern_common::ipc::JOBS_PER_EVENT;
use saltern_common::{Map, Value, map, python};
use saltern_render::Rendered;

use super::Failure;
use crate::files::FoundFile;

/// If an event has more reactions than this, none runs. Each reaction that `names` adds is a copy
/// of all the options.
const MAX_DECLARED: usize = 1000;

#[derive(Clone)]
pub(super) struct Reaction {
    /// The file and the id in it.
    pub(super) origin: String,
    pub(super) file: String,
    pub(super) id: String,
    pub(super) client: String,
    pub(super) function: String,
    /// The options always hold a `name`, which is the id unless another is given.
    pub(super) options: Map,
    /// Its place in `names`, from 1, or else 0.
    pub(super) name_order: usize,
    /// See [`Rendered::inserted`].
    pub(super) inserted: Rc<[(String, String)]>,
}

struct Declaration {
    origin: String,
    file: String,
    id: Value,
    calls: Map,
    inserted: Rc<[(String, String)]>,
}

/// The ids of all files of one event. An id that is declared again replaces the earlier one, and
/// takes its place.
#[derive(Default)]
pub(super) struct Declarations {
    all: Vec<Declaration>,
    places: HashMap<Value, usize>,
}

impl Declarations {
    /// Adds all of a file, or nothing.
    pub(super) fn add(&mut self, file: &FoundFile, rendered: Rendered) -> Result<()> {
        let inserted: Rc<[_]> = rendered.inserted.into();
        let declare = |(id, body): (Value, Value)| {
            let origin = format!("{}:{}", file.relative, python::str(&id));
            let calls = match body {
                Value::Map(calls) => calls,
                Value::Text(call) if call.contains('.') => map! { call => Vec::<Value>::new() },
                _ => bail!("{origin} must be a map, such as `local.test.ping: [...]`"),
            };
            let file = file.path.to_string_lossy().into();
            Ok(Declaration { origin, file, id, calls, inserted: Rc::clone(&inserted) })
        };
        let declarations = rendered.reactions.into_iter().map(declare);
        for declaration in declarations.collect::<Result<Vec<_>>>()? {
            let place = *self.places.entry(declaration.id.clone()).or_insert(self.all.len());
            match self.all.get_mut(place) {
                Some(earlier) => *earlier = declaration,
                None => self.all.push(declaration),
            }
        }
        Ok(())
    }

    /// A malformed reaction stops them all. Reactions that Salt only passes over go to `skipped`.
    pub(super) fn compile(self, skipped: &mut Vec<Failure>) -> Result<Vec<Reaction>, Failure> {
        let mut reactions = Vec::new();
        for declaration in &self.all {
            let failure = |error| Failure::new(&declaration.origin, error);
            reactions.extend(declaration.reactions(skipped).map_err(failure)?);
            if reactions.len() > MAX_DECLARED {
                return Err(failure(anyhow!("the event has more than {MAX_DECLARED} reactions")));
            }
        }
        Ok(reactions)
    }
}

impl Declaration {
    fn reactions(&self, skipped: &mut Vec<Failure>) -> Result<Vec<Reaction>> {
        let id = self.id.as_str().context("its id must be text; put it in quotes")?;
        if id.starts_with("__") {
            return Ok(Vec::new());
        }
        let mut calls: Vec<_> =
            self.calls.iter().map(|(name, items)| (python::str(name), items)).collect();
        calls.retain(|(name, _)| !name.starts_with("__"));
        calls.sort_by(|a, b| a.0.cmp(&b.0));
        let mut reactions: Vec<Reaction> = Vec::new();
        for (name, items) in calls {
            let items = items.as_list().context("the options must be a list")?;
            let (client, function) = split_call(&name, items)?;
            if reactions.iter().any(|earlier| earlier.client == client) {
                let error =
                    anyhow!("an id has one `{client}` call, as in Salt; give `{name}` its own");
                skipped.push(Failure::new(&self.origin, error));
                continue;
            }
            let mut options = map! { "name" => id };
            options.extend(items.iter().filter_map(Value::as_map).cloned().flatten());
            options.take("names");
            let reaction = Reaction {
                origin: self.origin.clone(),
                file: self.file.clone(),
                id: id.into(),
                client: client.into(),
                function: function.into(),
                options,
                name_order: 0,
                inserted: Rc::clone(&self.inserted),
            };
            reactions.extend(for_each_name(reaction, items)?);
            ensure!(reactions.len() <= MAX_DECLARED, "it has more than {MAX_DECLARED} reactions");
        }
        Ok(reactions)
    }
}

/// Returns the client and the function of `local.test.ping: [options]`, or of
/// `local: [test.ping, options]`.
fn split_call<'a>(name: &'a str, items: &'a [Value]) -> Result<(&'a str, &'a str)> {
    let (client, dotted) = match name.split_once('.') {
        Some((client, function)) => (client, Some(function)),
        None => (name, None),
    };
    let functions: Vec<_> =
        dotted.into_iter().chain(items.iter().filter_map(Value::as_str)).collect();
    match functions[..] {
        [] => bail!("no function is named"),
        [function] if !function.trim().contains(' ') => Ok((client, function)),
        _ => bail!(
            "one of its options is a bare word; write `name: value`, with a space after the colon"
        ),
    }
}

/// `names` repeats a call. An item is a name, or a name with a list of options of its own.
fn for_each_name(reaction: Reaction, items: &[Value]) -> Result<Vec<Reaction>> {
    let mut written = Vec::new();
    for names in items.iter().filter_map(|item| item.as_map()?.get("names")) {
        written.extend_from_slice(names.as_list().context("`names` must be a list")?);
    }
    if written.is_empty() {
        return Ok(vec![reaction]);
    }
    ensure!(written.len() <= JOBS_PER_EVENT as usize, "`names` may have {JOBS_PER_EVENT} items");

    let mut copies = Vec::new();
    for (index, item) in written.iter().enumerate() {
        if written[..index].contains(item) {
            continue;
        }
        let (name, own) = item.as_map().and_then(|map| map.first()).unwrap_or((item, &Value::Nil));
        let own_options = own.as_list().unwrap_or_default().iter().filter_map(Value::as_map);
        let mut copy = Reaction { name_order: copies.len() + 1, ..reaction.clone() };
        copy.options.set("name", name);
        copy.options.extend(own_options.cloned().flatten());
        copies.push(copy);
    }
    Ok(copies)
}
