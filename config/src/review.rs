//! Accounts for every key in the files, so that none of Salt's is ignored in silence.

use std::collections::HashMap;
use std::sync::LazyLock;

use log::LevelFilter;
use saltern_common::crypto::HashType;
use saltern_common::{Value, python};
use serde::Serialize;

use crate::reactor::ReactorMap;
use crate::settings::{self, Config, SalternSettings};
use crate::{Files, Report, yaml};

/// Follows the name of whatever needs it.
pub const NO_PYTHON: &str =
    "needs Salt's Python, and there is none; install Salt, or name its Python in `saltern.python`";

/// With no Python these grant and do nothing, which gives no minion anything wrong.
const CAN_BE_GONE_WITHOUT: [&str; 6] =
    ["eauth_acl_module", "engines", "event_return", "external_auth", "peer_run", "schedule"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    /// Served natively.
    Native,
    /// Served by Salt's own code, in the plug-in host.
    Python,
    /// Read only by stock commands, or by minions.
    Stock,
    Unsupported,
    /// Not one of Salt's keys. Plug-ins read keys of their own, so that is no error.
    FreeForm,
}

/// A key of Salt's that is not in our table.
struct Foreign {
    support: Support,
    is_error: bool,
    /// Values that ask for nothing beyond what saltern does anyway.
    harmless: Vec<Value>,
    consequence: String,
}

static FOREIGN: LazyLock<HashMap<String, Foreign>> = LazyLock::new(|| {
    let groups =
        yaml::parse(include_str!("foreign_keys.yaml")).expect("the list of Salt's keys is YAML");
    let mut keys = HashMap::new();
    for group in groups.as_list().unwrap_or_default() {
        let support = match group.field("support").as_str() {
            Some("python") => Support::Python,
            Some("stock") => Support::Stock,
            _ => Support::Unsupported,
        };
        let mut add = |key: String, harmless: &[Value]| {
            let (is_error, consequence) =
                (group.field("error").is_truthy(), python::str(group.field("consequence")));
            keys.insert(
                key,
                Foreign { support, is_error, harmless: harmless.to_vec(), consequence },
            );
        };
        group
            .field("keys")
            .as_str()
            .unwrap_or_default()
            .split_whitespace()
            .for_each(|key| add(key.into(), &[]));
        for (key, harmless) in group.field("unless").as_map().into_iter().flat_map(|map| map.iter())
        {
            add(python::str(key), harmless.as_list().unwrap_or_default());
        }
    }
    keys
});

pub fn support(key: &str) -> Support {
    if settings::declaration(key).is_some() || matches!(key, "include" | "default_include") {
        return Support::Native;
    }
    FOREIGN.get(key).map_or(Support::FreeForm, |foreign| foreign.support)
}

/// As [`support`], but for the key whose value decides.
pub fn support_of(files: &Files, key: &str) -> Support {
    let sources = files
        .settings
        .field("ext_pillar")
        .as_list()
        .unwrap_or_default()
        .iter()
        .filter_map(Value::as_map)
        .flat_map(|entry| entry.keys());
    if key == "ext_pillar" && sources.map(python::str).any(|source| source != "git") {
        Support::Python
    } else {
        support(key)
    }
}

/// What only the compiled settings can show.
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
    for key in config.plugins.needed_by.iter().filter(|_| config.saltern.python.is_none()) {
        let list = if CAN_BE_GONE_WITHOUT.contains(key) {
            &mut report.warnings
        } else {
            &mut report.errors
        };
        list.push(files.problem(&[(*key).into()], format!("`{key}` {NO_PYTHON}")));
    }
}

pub(crate) fn review(files: &Files, report: &mut Report) {
    for (key, value) in files.settings.iter() {
        let key = python::str(key);
        let problem = |message: String| files.problem(std::slice::from_ref(&key), message);
        match FOREIGN.get(&key) {
            _ if support(&key) == Support::Native => {}
            Some(foreign)
                if foreign.support != Support::Unsupported || foreign.is_harmless(value) => {}
            Some(foreign) => {
                let list = if foreign.is_error { &mut report.errors } else { &mut report.warnings };
                list.push(problem(format!("`{key}` is not supported: {}", foreign.consequence)));
            }
            None if key.starts_with("saltern.") => {
                report.errors.push(problem(format!(
                    "write this nested, as `saltern: {{{}: ...}}`",
                    &key["saltern.".len()..]
                )));
            }
            // YAML does not take these as indentation, so the key has slipped out of its map.
            None if key.starts_with(yaml::NO_BREAK_SPACE) => {
                report.errors.push(problem(
                    "this line is indented with no-break spaces (U+00A0); type ordinary ones"
                        .into(),
                ));
            }
            None => {
                let known = Config::TABLE
                    .iter()
                    .map(|row| row.name)
                    .chain(FOREIGN.keys().map(String::as_str))
                    .chain(["include"]);
                let hint = nearest(&key, known)
                    .map(|near| format!("`{key}` is not a Salt setting; did you mean `{near}`?"));
                report.warnings.extend(hint.map(problem));
            }
        }
    }
    // Nobody else reads this key, so a name that we do not know can only be a mistake.
    let own = || SalternSettings::TABLE.iter().map(|row| row.name);
    for key in files
        .settings
        .field("saltern")
        .as_map()
        .into_iter()
        .flat_map(|map| map.keys())
        .map(python::str)
    {
        if !own().any(|name| name == key) {
            let remedy = nearest(&key, own()).map_or_else(
                || format!("this version has {}", own().collect::<Vec<_>>().join(", ")),
                |near| format!("did you mean `{near}`?"),
            );
            report.errors.push(files.problem(
                &["saltern".into(), key.clone()],
                format!("there is no setting `saltern.{key}`; {remedy}"),
            ));
        }
    }
}

impl Foreign {
    fn is_harmless(&self, value: &Value) -> bool {
        if self.harmless.is_empty() {
            !value.is_truthy()
        } else {
            self.harmless.iter().any(|harmless| python::equal(harmless, value))
        }
    }
}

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
