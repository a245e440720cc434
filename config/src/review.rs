//! Accounts for every key in the files, so that none of Salt's is ignored in silence.

use log::LevelFilter;
use saltern_common::crypto::HashType;
use saltern_common::python;

use crate::reactor::ReactorMap;
use crate::settings::{Config, SalternSettings};
use crate::support::{FOREIGN, Support, support};
use crate::{Files, Report, yaml};

/// The end of a message that begins with the name of whatever needs Python.
pub const NO_PYTHON: &str =
    "needs Salt's Python, and there is none; install Salt, or name its Python in `saltern.python`";

/// Without Python these settings grant nothing and do nothing. No minion is given anything wrong by
/// that, so it is only a warning.
const SAFE_WITHOUT_PYTHON: [&str; 7] = [
    "eauth_acl_module",
    "engines",
    "event_return",
    "ext_processes",
    "external_auth",
    "peer_run",
    "schedule",
];

/// Reports the problems that only the compiled settings can show.
pub(crate) fn review_compiled(files: &Files, config: &Config, report: &mut Report) {
    report.warnings.extend(crate::acl::warnings(files, &config.nodegroups));

    let of_reactor = |message: String| files.problem(&["reactor".into()], message);
    report.warnings.extend(config.reactor.warnings().map(of_reactor));
    if let Some(Err(problem)) = config.reactor.file().map(ReactorMap::read) {
        report.warnings.push(of_reactor(format!("no event will have a reaction: {problem}")));
    }

    if !config.gitfs_remotes.is_empty() && config.git.files.is_empty() {
        report.warnings.push(files.problem(
            &["gitfs_remotes".into()],
            "`gitfs_remotes` has no effect until `fileserver_backend` has `gitfs`",
        ));
    }

    if config.order_masters && config.saltern.syndics.is_empty() {
        let message = "`order_masters` is on, but no return from below is taken until the ids of \
            the syndics are in `saltern.syndics`";
        report.warnings.push(files.problem(&["order_masters".into()], message));
    }
    if !config.order_masters && !config.saltern.syndics.is_empty() {
        let message = "`saltern.syndics` has no effect until `order_masters` is on";
        report.warnings.push(files.problem(&["saltern".into(), "syndics".into()], message));
    }

    if config.saltern.cluster.is_some() && files.settings.field("pillar_cache").is_truthy() {
        let message = "`pillar_cache` is kept on each master of a cluster, and a refresh clears \
            it on only one; minions may get an old pillar for up to `pillar_cache_ttl`";
        report.warnings.push(files.problem(&["pillar_cache".into()], message));
    }
    if matches!(config.hash_type, HashType::Md5 | HashType::Sha1) {
        let message = "`hash_type` is one whose collisions can be forged; use sha256";
        report.warnings.push(files.problem(&["hash_type".into()], message));
    }

    if config.max_log_level() >= LevelFilter::Debug && config.saltern.python.is_some() {
        let is_on_console = config.log_level.0 >= LevelFilter::Debug;
        let key = if is_on_console { "log_level" } else { "log_level_logfile" };
        let message =
            format!("`{key}` lets Salt's debug lines into the log, and they can hold secrets");
        report.warnings.push(files.problem(&[key.into()], message));
    }

    if config.saltern.python.is_none() {
        for key in &config.plugins.needed_by {
            let is_safe = SAFE_WITHOUT_PYTHON.contains(key);
            let list = if is_safe { &mut report.warnings } else { &mut report.errors };
            list.push(files.problem(&[(*key).into()], format!("`{key}` {NO_PYTHON}")));
        }
    }
}

/// Reports the keys that are unsupported, misplaced or misspelt.
pub(crate) fn review(files: &Files, report: &mut Report) {
    for (key, value) in files.settings.iter() {
        let key = python::str(key);
        if support(&key) == Support::Native {
            continue;
        }
        match FOREIGN.get(&key) {
            Some(foreign) if foreign.is_unsupported(value) => {
                let message = format!("`{key}` is not supported: {}", foreign.consequence);
                let list = if foreign.is_error { &mut report.errors } else { &mut report.warnings };
                list.push(files.problem(&[key], message));
            }
            Some(_) => {}
            None => review_unknown_key(files, &key, report),
        }
    }
    review_saltern_keys(files, report);
}

/// A key that Salt lacks may be a plug-in's, so it is reported only if it looks like a mistake.
fn review_unknown_key(files: &Files, key: &str, report: &mut Report) {
    let problem = |message: &str| files.problem(&[key.into()], message);
    if let Some(name) = key.strip_prefix("saltern.") {
        report.errors.push(problem(&format!("write this nested, as `saltern: {{{name}: ...}}`")));
        return;
    }

    // YAML does not take these as indentation, so the key has slipped out of its map.
    if key.starts_with(yaml::NO_BREAK_SPACE) {
        let message = "this line is indented with no-break spaces (U+00A0); type ordinary ones";
        report.errors.push(problem(message));
        return;
    }

    let native = Config::TABLE.iter().map(|row| row.name);
    let known = native.chain(FOREIGN.keys().map(String::as_str)).chain(["include"]);
    if let Some(near) = nearest(key, known) {
        let message = format!("`{key}` is not a Salt setting; did you mean `{near}`?");
        report.warnings.push(problem(&message));
    }
}

/// Nobody else reads the key `saltern`, so an unknown name under it can only be a mistake.
fn review_saltern_keys(files: &Files, report: &mut Report) {
    let Some(written) = files.settings.field("saltern").as_map() else { return };
    let known: Vec<_> = SalternSettings::TABLE.iter().map(|row| row.name).collect();
    for key in written.keys().map(python::str) {
        if known.contains(&key.as_str()) {
            continue;
        }
        let remedy = match nearest(&key, known.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("this version has {}", known.join(", ")),
        };
        let message = format!("there is no setting `saltern.{key}`; {remedy}");
        report.errors.push(files.problem(&["saltern".into(), key], message));
    }
}

/// Returns the known name that `key` is most likely a misspelling of.
fn nearest<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let key = key.trim().to_lowercase().replace(['-', ' '], "_");
    let tolerance = match key.len() {
        0..4 => 0,
        4..12 => 1,
        _ => 2,
    };
    let similar = known.filter(|name| name.len().abs_diff(key.len()) <= tolerance);
    similar
        .map(|name| (strsim::osa_distance(&key, name), name))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, name)| name)
}
