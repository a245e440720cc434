//! What `saltern check` says about settings under which a rollout would fail, wait for ever, or end
//! without effect.

use anyhow::Result;
use saltern_common::target::{ParseOptions, Target};
use saltern_config::availability::Portion;
use saltern_config::services::Service;
use saltern_config::{Config, Loaded, Problem, Report};
use saltern_store::{KeyState, KeyStore};

use crate::files;
use crate::fleet::Fleet;
use crate::services::named_files;

/// Returns a problem for each file that a service names and that is not there.
pub fn missing_service_files(loaded: &Loaded) -> Vec<Problem> {
    let config = &loaded.config;
    let mut problems = Vec::new();
    for service in &config.saltern.services.0 {
        let Service { name, saltenv, .. } = service;
        // An error does not count, since a remote that has not been fetched may have the file.
        let is_missing = |source: &String| {
            let path = source.trim_start_matches("salt://");
            config.plugins.file_backends.is_empty()
                && matches!(files::find_served(config, saltenv, path), Ok(None))
        };
        let setting = ["saltern", "services", name].map(String::from);
        for choices in named_files(service).iter().filter(|files| files.iter().all(is_missing)) {
            let needed = choices.join(" or ");
            let message =
                format!("the service `{name}` needs {needed}, which is not in `{saltenv}`");
            problems.push(loaded.files.problem(&setting, message));
        }
    }
    problems
}

/// Returns warnings about `saltern.availability` and `saltern.services`.
pub fn review_rollouts(loaded: &Loaded) -> Report {
    let config = &loaded.config;
    let fleet = Fleet::default();
    let problem = |path: &[&str], message: String| {
        let path: Vec<_> = ["saltern"].iter().chain(path).map(|key| key.to_string()).collect();
        loaded.files.problem(&path, message)
    };
    let mut warnings = Vec::new();
    for (group, min_alive) in &config.saltern.availability.0 {
        let message = match group_size(config, &fleet, group) {
            Ok(size) => review_min_alive(group, *min_alive, size),
            Err(error) => Some(format!("cannot count the members of `{group}`: {error:#}")),
        };
        if let Some(message) = message {
            warnings.push(problem(&["availability", group, "min_alive"], message));
        }
    }
    for service in &config.saltern.services.0 {
        let messages = [review_sources(config, service), review_change_mode(service)];
        for message in messages.into_iter().flatten() {
            warnings.push(problem(&["services", &service.name], message));
        }
    }
    if !config.saltern.probes && !config.saltern.services.0.is_empty() {
        let message = "without probes no connection is known to be a member's, so every accepted \
            minion can read the definitions in `saltern.services`";
        warnings.push(problem(&["probes"], message.into()));
    }
    Report { errors: Vec::new(), warnings }
}

fn group_size(config: &Config, fleet: &Fleet, group: &str) -> Result<usize> {
    let target = Target::parse("nodegroup", &group.into(), ParseOptions::new(&config.nodegroups))?;
    // Before the first start there is no directory of keys, and so no member.
    let accepted = KeyStore::new(&config.pki_dir).list(KeyState::Accepted)?;
    Ok(fleet.select_among(config, &target, accepted.iter()).len())
}

fn review_min_alive(group: &str, min_alive: Portion, size: usize) -> Option<String> {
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
fn review_sources(config: &Config, service: &Service) -> Option<String> {
    named_files(service).concat().iter().find_map(|source| {
        let path = source.trim_start_matches("salt://");
        let error = files::find_served(config, &service.saltenv, path).err()?;
        Some(format!("cannot tell whether `{}` has its {source}: {error:#}", service.name))
    })
}

fn review_change_mode(service: &Service) -> Option<String> {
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
