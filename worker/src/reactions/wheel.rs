//! The `wheel.key` functions that reactions can call.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use saltern_common::{Jid, Map, MinionId, Value, glob, map, python};
use saltern_store::KeyState::{self, Accepted, Denied, Pending, Rejected};
use saltern_store::KeyStore;
use saltern_store::key_change::{self, Change};

use super::USER;
use crate::context::Context;
use crate::returns;

/// What a function does to each key that it matches.
#[derive(Clone, Copy)]
enum Verb {
    Accept,
    Reject,
    Delete,
}

/// One call of such a function.
pub(crate) struct KeyCall {
    function: String,
    verb: Verb,
    /// Whether this is a `_dict` form, whose `match` maps key directories to ids. Otherwise `match`
    /// is a glob, or a list of them.
    is_by_name: bool,
    arguments: Map,
    /// The arguments as they were passed, for the events.
    passed: Vec<Value>,
}

/// Whether saltern has this wheel function itself, and needs no Python for it.
pub(crate) fn is_native(function: &str) -> bool {
    Verb::parse(function).is_some()
}

impl Verb {
    fn parse(function: &str) -> Option<Self> {
        match function.strip_suffix("_dict").unwrap_or(function) {
            "key.accept" => Some(Self::Accept),
            "key.reject" => Some(Self::Reject),
            "key.delete" => Some(Self::Delete),
            _ => None,
        }
    }

    /// Returns the arguments after `match`, each with the state of the keys that it includes.
    fn switches(self) -> &'static [(&'static str, KeyState)] {
        match self {
            Self::Accept => &[("include_rejected", Rejected), ("include_denied", Denied)],
            Self::Reject => &[("include_accepted", Accepted), ("include_denied", Denied)],
            Self::Delete => &[],
        }
    }

    fn on_key_in(self, from: KeyState) -> key_change::Action<'static> {
        match self {
            Self::Accept => key_change::Action::Accept { from },
            Self::Reject => key_change::Action::Reject { from },
            Self::Delete => key_change::Action::Delete { from },
        }
    }
}

impl KeyCall {
    pub(crate) fn new(function: &str, positional: &[Value], named: Map) -> Result<Self> {
        let verb =
            Verb::parse(function).with_context(|| format!("`wheel.{function}` is not native"))?;
        let switches = verb.switches().iter().map(|(name, _)| *name);
        let parameters: Vec<_> = ["match"].into_iter().chain(switches).collect();
        ensure!(positional.len() <= parameters.len(), "`arg` has too many items");
        let mut arguments: Map =
            parameters.iter().map(|name| Value::from(*name)).zip(positional.to_vec()).collect();
        for (name, value) in named.iter() {
            let name = python::str(name);
            if !parameters.contains(&name.as_str()) || arguments.contains_key(name.as_str()) {
                bail!("`{name:.64}` is not expected; put {} under `args`", parameters.join(", "));
            }
            arguments.set(name, value);
        }
        ensure!(arguments.contains_key("match"), "it has no `match`");

        let is_by_name = function.ends_with("_dict");
        let wanted = arguments.field("match");
        let globs = wanted.as_list().unwrap_or(std::slice::from_ref(wanted));
        // As text, their brackets and commas would be read as patterns.
        let is_collection = |glob: &Value| matches!(glob, Value::List(_) | Value::Map(_));
        ensure!(
            is_by_name || !globs.iter().any(is_collection),
            "`match` must be a glob or a list of them; a map is for `wheel.{function}_dict`"
        );

        let named = (!named.is_empty()).then_some(Value::Map(named));
        Ok(Self {
            function: function.into(),
            verb,
            is_by_name,
            arguments,
            passed: positional.iter().cloned().chain(named).collect(),
        })
    }

    /// Reads the older style, in which the arguments stand among a reaction's options.
    pub(crate) fn from_options(function: &str, mut options: Map) -> Result<Self> {
        let wanted = options.shift_remove("match");
        let switches = Verb::parse(function).map_or(&[][..], Verb::switches);
        let mut named: Map =
            switches.iter().map(|(name, _)| ((*name).into(), false.into())).collect();
        named.extend(options);
        Self::new(function, wanted.as_slice(), named)
    }

    /// Returns `None` for the `_dict` forms, which read no id as a pattern.
    pub(crate) fn globs(&self) -> Option<&Value> {
        (!self.is_by_name).then(|| self.wanted())
    }

    fn wanted(&self) -> &Value {
        self.arguments.field("match")
    }

    /// Runs the call, with the events and the job cache's entry that Salt makes for a wheel
    /// function.
    pub(crate) fn run(&self, context: &mut Context<'_>, jid: &Jid) -> Result<()> {
        let function = format!("wheel.{}", self.function);
        let mut data = map! { "fun" => &function, "jid" => jid.as_str(), "user" => USER };
        data.set("fun_args", self.passed.clone());
        context.fire(format!("salt/wheel/{jid}/new"), data.clone());

        let outcome = self.change_keys(context).and_then(|()| self.listing(context.key_store()));
        data.extend(match &outcome {
            Ok(listing) => map! { "return" => listing.clone(), "success" => true },
            Err(error) => {
                map! { "return" => format!("{error:#}"), "success" => false, "retcode" => 1 }
            }
        });

        let event = context.pack(format!("salt/wheel/{jid}/ret"), data.clone());
        let master = master_id(context)?;
        let mut load = map! { "id" => &master, "tgt" => &master, "jid" => jid.as_str() };
        load.extend(map! { "return" => data, "fun" => function, "user" => USER });
        if let Err(error) =
            returns::announce_and_keep(context, jid, &master, (&load).into(), |_, _| vec![event])
        {
            log::error!("the result of the wheel job {jid} is not stored: {error:#}");
        }
        outcome.map(drop)
    }

    fn change_keys(&self, context: &mut Context<'_>) -> Result<()> {
        let mut chosen = Vec::new();
        for state in self.source_states() {
            let ids = self.matching(context.key_store(), state, &self.patterns(state))?;
            chosen.extend(ids.into_iter().map(|id| (state, id)));
        }
        let changes: Vec<_> = chosen
            .iter()
            .map(|(state, id)| Change { id, action: self.verb.on_key_in(*state) })
            .collect();

        let report = key_change::apply(context.key_settings(), &changes);
        for (state, id) in &report.invalid {
            log::error!("the {} key of {id} is not an RSA key, and is not accepted", state.name());
        }
        context.fire_key_events(&report, USER);
        Ok(report.result?)
    }

    /// Returns the states in which the call looks for keys.
    fn source_states(&self) -> Vec<KeyState> {
        if let Verb::Delete = self.verb {
            return KeyState::ALL.into();
        }
        let mut states = vec![Pending];
        for (switch, state) in self.verb.switches() {
            if self.arguments.field(switch).is_truthy() {
                states.push(*state);
            }
        }
        states
    }

    /// Returns the function's result: where the keys that it names are afterwards.
    fn listing(&self, keys: KeyStore<'_>) -> Result<Map> {
        let patterns: Vec<_> =
            KeyState::ALL.iter().flat_map(|state| self.patterns(*state)).collect();
        let mut listing = Map::new();
        for state in KeyState::ALL {
            let mut ids = self.matching(keys, state, &patterns)?;
            ids.sort_by_cached_key(|id| id.as_str().to_lowercase());
            if !ids.is_empty() {
                listing.set(state.dir_name(), ids.iter().collect::<Value>());
            }
        }
        Ok(listing)
    }

    fn patterns(&self, state: KeyState) -> Vec<String> {
        let wanted =
            if self.is_by_name { self.wanted().field(state.dir_name()) } else { self.wanted() };
        match wanted {
            Value::Nil => Vec::new(),
            Value::List(items) => items.iter().map(python::str).collect(),
            id if self.is_by_name => vec![python::str(id)],
            text => python::str(text).split(',').map(Into::into).collect(),
        }
    }

    /// A directory is listed only for a glob, so that accepting one minion does not cost the fleet.
    fn matching(
        &self,
        keys: KeyStore<'_>,
        state: KeyState,
        patterns: &[String],
    ) -> Result<Vec<MinionId>> {
        let patterns: BTreeSet<_> = patterns.iter().collect();
        if !self.is_by_name && patterns.iter().any(|pattern| glob::has_wildcards(pattern)) {
            let mut ids = keys.list(state)?;
            ids.retain(|id| patterns.iter().any(|pattern| glob::matches(pattern, id.as_str())));
            return Ok(ids);
        }
        let mut ids = Vec::new();
        for id in patterns.iter().filter_map(|name| MinionId::parse(name).ok()) {
            if keys.read(state, &id)?.is_some() {
                ids.push(id);
            }
        }
        Ok(ids)
    }
}

/// Returns the name under which the job cache has the master's own results.
fn master_id(context: &Context<'_>) -> Result<MinionId> {
    let configured = context.snapshot.settings.text("id").and_then(|id| MinionId::parse(id).ok());
    if let Some(id) = configured {
        return Ok(id);
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    Ok(MinionId::parse(&format!("{}_master", host.trim()))?)
}
