//! Salt fires two more events for each state that failed in a return, and reactors rely on them.

use bytes::Bytes;
use saltern_common::MinionId;
use saltern_common::msgpack::PackedMap;
use saltern_common::{Map, Value, map};

use crate::context::Context;
use crate::event_rules::{MAX_BATCH, is_open_to_minions};

/// Each event about a failed state repeats parts of the return, which the minion can make large.
const MAX_BYTES: usize = 16 << 20;
/// The results of this many functions of one job are searched for failed states.
const MAX_FUNCTIONS: usize = 100;

/// What one function of a job gave.
struct Outcome<'a> {
    function: &'a str,
    result: &'a Value,
    retcode: &'a Value,
}

/// Returns the events for the failed states in the return `load`.
pub(crate) fn events(context: &Context<'_>, minion: &MinionId, load: &PackedMap) -> Vec<Bytes> {
    let load = &unpack_for_failures(load);
    let outcomes = outcomes(load);
    let failures = outcomes
        .iter()
        .flat_map(|outcome| outcome.failed_states().map(move |state| (outcome, state)));
    let jid = load.text("jid").unwrap_or_default();
    let mut events: Vec<Bytes> = Vec::new();
    let mut bytes = 0;
    for (outcome, (name, state)) in failures.take(MAX_BATCH) {
        let (Some(name), Some(mut data)) = (name.as_str(), state.as_map().cloned()) else {
            continue;
        };
        // The name has the form `module_|-id_|-name_|-function`.
        let module = name.split("_|-").next().unwrap_or(name);
        let function = name.rsplit("_|-").next().unwrap_or(name);
        let kind = format!("{module}.{function}");

        data.set("retcode", outcome.retcode);
        if is_open_to_minions(&kind) && !kind.contains('/') {
            events.push(context.pack(&kind, data.clone()));
        }

        data.extend(load.pick(&["jid", "id", "user"]));
        data.set("fun", outcome.function);
        data.extend(map! { "success" => false, "return" => format!("Error: {kind}") });
        let tag = format!("salt/job/{jid}/sub/{}/error/{}", minion, outcome.function);
        events.push(context.pack(tag, data));

        bytes += events.iter().rev().take(2).map(Bytes::len).sum::<usize>();
        if bytes > MAX_BYTES {
            break;
        }
    }
    events
}

/// Leaves out the results that cannot be failed states, which are nearly all of a large return.
fn unpack_for_failures(load: &PackedMap) -> Map {
    let mut job = load.pick(&["jid", "id", "user", "fun", "retcode"]).unpack();
    match job.field("fun") {
        Value::List(_) => job.set("return", load.field("return")),
        Value::Text(function) if is_failed_run(function, job.field("retcode")) => {
            let states = load.inner("return").unwrap_or_default();
            job.set("return", states.iter().filter_map(unpack_if_failed).collect::<Map>());
        }
        _ => {}
    }
    job
}

fn unpack_if_failed((name, state): (&Value, &Bytes)) -> Option<(Value, Value)> {
    let state = PackedMap::read(state).ok()?;
    (state.field("result") == false.into()).then(|| (name.clone(), state.unpack().into()))
}

fn is_failed_run(function: &str, retcode: &Value) -> bool {
    matches!(function, "state.highstate" | "state.sls") && retcode.is_truthy()
}

/// A job of several functions has its results by name, or with `multifunc_ordered` in a list.
fn outcomes(load: &Map) -> Vec<Outcome<'_>> {
    let result = load.field("return");
    let retcode = load.field("retcode");
    let Some(functions) = load.field("fun").as_list() else {
        let Some(function) = load.text("fun") else { return Vec::new() };
        return vec![Outcome { function, result, retcode }];
    };
    let functions = functions.iter().enumerate().take(MAX_FUNCTIONS);
    let outcomes = functions.filter_map(|(index, function)| {
        let (result, retcode) = match retcode.as_list() {
            Some(retcodes) => (result.as_list()?.get(index)?, retcodes.get(index)?),
            None => (result.as_map()?.get(function)?, retcode.as_map()?.get(function)?),
        };
        Some(Outcome { function: function.as_str()?, result, retcode })
    });
    outcomes.collect()
}

impl Outcome<'_> {
    /// Returns the name and the result of each state that failed.
    fn failed_states(&self) -> impl Iterator<Item = (&Value, &Value)> {
        let states = self.result.as_map().filter(|_| is_failed_run(self.function, self.retcode));
        let states = states.into_iter().flat_map(|states| states.iter());
        states.filter(|(_, state)| state.field("result") == &false.into())
    }
}
