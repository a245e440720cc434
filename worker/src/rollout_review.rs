//! For `saltern check`: settings under which a rollout would wait for ever, or end without effect.

use anyhow::Result;
use saltern_common::target::{Dialect, Target};
use saltern_config::availability::Portion;
use saltern_config::services::Service;
use saltern_config::{Config, Loaded, Report};
use saltern_store::{KeyState, KeyStore};

use crate::files;
use crate::fleet::Fleet;
use crate::services::named_files;

pub fn review_rollouts(loaded: &Loaded) -> Report {
    let config = &loaded.config;
    let fleet = Fleet::default();
    let problem = |path: &[&str], message: String| {
        let path: Vec<_> = ["saltern"].iter().chain(path).map(|key| key.to_string()).collect();
        loaded.files.problem(&path, message)
    };
    let mut warnings = Vec::new();
    for (group, min_alive) in &config.saltern.availability.0 {
        let doubt = match group_size(config, &fleet, group) {
            Ok(size) => doubt_min_alive(group, *min_alive, size),
            Err(error) => Some(format!("cannot count the members of `{group}`: {error:#}")),
        };
        warnings.extend(doubt.map(|doubt| problem(&["availability", group, "min_alive"], doubt)));
    }
    for service in &config.saltern.services.0 {
        let doubts = [doubt_sources(config, service), doubt_change_mode(service)];
        for doubt in doubts.into_iter().flatten() {
            warnings.push(problem(&["services", &service.name], doubt));
        }
    }
    if !config.saltern.probes && !config.saltern.services.0.is_empty() {
        let doubt = "without probes no connection is known to be a member's, so every accepted \
            minion can read the definitions in `saltern.services`";
        warnings.push(problem(&["probes"], doubt.into()));
    }
    Report { errors: Vec::new(), warnings }
}

fn group_size(config: &Config, fleet: &Fleet, group: &str) -> Result<usize> {
    let target = Target::parse("nodegroup", &group.into(), Dialect::new(&config.nodegroups))?;
    // Before the first start there is no directory of keys, and so no member.
    let accepted = KeyStore::new(&config.pki_dir).list(KeyState::Accepted)?;
    Ok(fleet.among(config, &target, &accepted).len())
}

fn doubt_min_alive(group: &str, min_alive: Portion, size: usize) -> Option<String> {
    let needed = min_alive.at_least(size);
    let written = match min_alive {
        Portion::Count(count) => count.to_string(),
        Portion::Percent(percent) => format!("{percent}%"),
    };
    let verdict = if needed > size {
        "is above the size of"
    } else if (needed == size && size > 0) || min_alive == Portion::Percent(100) {
        "leaves no member free to go in"
    } else {
        return None;
    };
    Some(format!(
        "`min_alive: {written}` {verdict} the nodegroup `{group}` (accepted minions: {size}), so \
        its rollouts and leaves would wait for ever; lower it, or add members"
    ))
}

/// A file that is known to be missing is an error of its own.
fn doubt_sources(config: &Config, service: &Service) -> Option<String> {
    named_files(service).concat().iter().find_map(|source| {
        let path = source.trim_start_matches("salt://");
        let error = files::find_served(config, &service.saltenv, path).err()?;
        Some(format!("cannot tell whether `{}` has its {source}: {error:#}", service.name))
    })
}

fn doubt_change_mode(service: &Service) -> Option<String> {
    let definition = &service.definition;
    let mode =
        definition.text("change_mode").filter(|mode| matches!(*mode, "signal" | "reload"))?;
    (definition.field("templates").is_truthy() && !service.has_checks()).then(|| {
        format!(
            "the service `{}` has `change_mode: {mode}` and no `check` or `check_cmd`; a program \
            that refuses a broken file stays healthy on its old one, so the rollout would go on",
            service.name
        )
    })
}
