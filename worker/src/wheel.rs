//! The `wheel.key` functions that reactions can call.

use anyhow::{Context as _, Result, ensure};
use saltern_common::{Map, MinionId, Value, glob, map, python};
use saltern_store::KeyState::{self, Accepted, Denied, Pending, Rejected};
use saltern_store::KeyStore;

use crate::context::Context;

pub(crate) fn is_native(function: &str) -> bool {
    ["key.accept", "key.reject", "key.delete"]
        .contains(&function.strip_suffix("_dict").unwrap_or(function))
}

/// `match` is a glob or a list of them; for the `_dict` forms, a map from key directories to ids.
pub(crate) fn call(context: &mut Context<'_>, function: &str, arguments: &Map) -> Result<()> {
    ensure!(is_native(function), "there is no native `wheel.{function}`");
    let (act, is_by_name) =
        function.strip_suffix("_dict").map_or((function, false), |act| (act, true));
    let also = |name: &str, state| arguments.field(name).is_truthy().then_some(state);
    let (act, to, from) = match act {
        "key.accept" => (
            "accept",
            Some(Accepted),
            vec![Some(Pending), also("include_rejected", Rejected), also("include_denied", Denied)],
        ),
        "key.reject" => (
            "reject",
            Some(Rejected),
            vec![Some(Pending), also("include_accepted", Accepted), also("include_denied", Denied)],
        ),
        _ => ("delete", None, KeyState::ALL.map(Some).into()),
    };
    let (config, keys, wanted) =
        (context.config, context.key_store(), arguments.get("match").context("it has no `match`")?);
    let names = |value: &Value| -> Vec<String> {
        value.as_list().map_or_else(
            || python::str(value).split(',').map(Into::into).collect(),
            |items| items.iter().map(python::str).collect(),
        )
    };
    for state in from.into_iter().flatten() {
        let patterns = if is_by_name {
            wanted
                .as_map()
                .and_then(|dirs| dirs.get(state.dir_name()))
                .map(names)
                .unwrap_or_default()
        } else {
            names(wanted)
        };
        let is_chosen = |id: &MinionId| {
            patterns.iter().any(|pattern| {
                if is_by_name {
                    pattern == id.as_str()
                } else {
                    glob::matches(pattern, id.as_str())
                }
            })
        };
        for id in keys.list(state)?.into_iter().filter(is_chosen) {
            if state == Accepted && config.rotate_aes_key {
                KeyStore::request_rotation(&config.cachedir)?;
            }
            if state == Accepted && !config.preserve_minion_cache {
                context.minion_data().forget(&id)?;
            }
            if to.map_or_else(|| keys.remove(state, &id), |to| keys.transfer(&id, state, to))? {
                context.fire("salt/key", map! { "result" => true, "act" => act, "id" => &id });
            }
        }
    }
    Ok(())
}
