//! The settings that are served by Salt's own Python, and what the master must know of them.

use saltern_common::{Map, Value, glob, python};

use crate::acl::FunctionsByMinion;
use crate::settings::{Invalid, Setting, entries};

/// With any of these, every pillar is compiled by Salt.
const OF_EVERY_PILLAR: [&str; 10] = [
    "allow_undefined",
    "decrypt_pillar",
    "disable_matchers",
    "disable_pillars",
    "disable_renders",
    "exclude_ext_pillar",
    "ext_pillar_first",
    "pillar",
    "pillar_opts",
    "use_yamlloader_old",
];
/// Only saltern reads these, so a change of one leaves the plug-in host as it is.
const UNSEEN_BY_HOST: &str = "saltern worker_threads max_open_files pidfile zmq_backlog tcp_keepalive tcp_keepalive_idle \
    tcp_keepalive_intvl tcp_keepalive_cnt log_level log_file log_dir log_level_logfile auto_accept open_mode autosign_file \
    autoreject_file autosign_grains_dir autosign_timeout auth_events auth_events_autosign_grains \
    publish_session ping_on_rotate request_server_ttl \
    publisher_acl publisher_acl_blacklist sudo_acl peer reactor reactor_worker_hwm event_return_whitelist event_return_blacklist";
const LOCAL_CACHE: &str = "local_cache";

#[derive(Debug, Default)]
pub struct Plugins {
    /// The settings that cannot do without Python.
    pub needed_by: Vec<&'static str>,
    /// A reload is rejected if it adds one that does not load.
    pub named: Vec<Plugin>,
    /// The setting that sends every pillar to Python, if there is one.
    pub takes_every_pillar: Option<&'static str>,
    pub peer_run: FunctionsByMinion,
    pub engines: Vec<Engine>,
    pub event_returners: Vec<String>,
    /// If it is not the local one.
    pub master_job_cache: Option<String>,
    pub ext_job_cache: Option<String>,
    event_whitelist: Vec<String>,
    event_blacklist: Vec<String>,
}

#[derive(Debug)]
pub struct Plugin {
    pub setting: &'static str,
    /// Which of Salt's loaders has it.
    pub kind: &'static str,
    pub function: String,
}

#[derive(Clone, Debug)]
pub struct Engine {
    pub name: String,
    pub module: String,
    pub options: Value,
    /// In the list `engines`.
    pub position: u32,
}

pub fn concerns_host(change: &crate::diff::Change) -> bool {
    change.path == "saltern.python"
        || !UNSEEN_BY_HOST.split_whitespace().any(|name| name == change.setting)
}

impl Plugins {
    pub fn has(&self, setting: &str) -> bool {
        self.needed_by.contains(&setting)
    }

    pub fn returns_event(&self, tag: &str) -> bool {
        let is_listed =
            |patterns: &[String]| patterns.iter().any(|pattern| glob::matches(pattern, tag));
        (self.event_whitelist.is_empty() || is_listed(&self.event_whitelist))
            && !is_listed(&self.event_blacklist)
    }

    pub(crate) fn compile(settings: &Map) -> Result<Self, Invalid> {
        fn read<T: Setting>(settings: &Map, key: &str) -> Result<T, Invalid> {
            T::parse(settings.field(key)).map_err(|invalid| invalid.inside(key))
        }
        let names = |key| {
            read::<Map>(settings, key).map(|map| map.keys().map(python::str).collect::<Vec<_>>())
        };
        let cache = |key| {
            read::<Option<String>>(settings, key)
                .map(|name| name.filter(|name| name != LOCAL_CACHE))
        };
        let mut plugins = Self {
            peer_run: read(settings, "peer_run")?,
            engines: engines(settings.field("engines"))
                .map_err(|invalid| invalid.inside("engines"))?,
            event_returners: read(settings, "event_return")?,
            master_job_cache: cache("master_job_cache")?,
            ext_job_cache: cache("ext_job_cache")?,
            event_whitelist: read(settings, "event_return_whitelist")?,
            event_blacklist: read(settings, "event_return_blacklist")?,
            ..Self::default()
        };

        let excluded: Vec<String> = read(settings, "exclude_ext_pillar")?;
        let mut pillars = names("ext_pillar")?;
        pillars.retain(|name| name != "git" && !excluded.contains(name));
        let of_pillar = OF_EVERY_PILLAR.into_iter().filter(|key| settings.field(key).is_truthy());
        let aggregates = settings.text("pillar_source_merging_strategy") == Some("aggregate");
        plugins
            .needed_by
            .extend(of_pillar.chain(aggregates.then_some("pillar_source_merging_strategy")));
        plugins.name("ext_pillar", "pillar", pillars);
        plugins.takes_every_pillar = plugins.needed_by.first().copied();

        let functions = |modules: &[String], suffixes: &[&str]| -> Vec<String> {
            modules
                .iter()
                .flat_map(|module| suffixes.iter().map(move |suffix| format!("{module}.{suffix}")))
                .collect()
        };
        plugins.name("master_tops", "top", names("master_tops")?);
        plugins.name("external_auth", "auth", functions(&names("external_auth")?, &["auth"]));
        plugins.name(
            "eauth_acl_module",
            "auth",
            functions(&read::<Vec<_>>(settings, "eauth_acl_module")?, &["acl"]),
        );
        plugins.name(
            "engines",
            "engine",
            plugins.engines.iter().map(|engine| format!("{}.start", engine.module)).collect(),
        );
        plugins.name(
            "event_return",
            "returner",
            functions(&plugins.event_returners, &["event_return"]),
        );
        plugins.name(
            "master_job_cache",
            "returner",
            functions(plugins.master_job_cache.as_slice(), &["save_load", "get_load", "returner"]),
        );
        plugins.name(
            "ext_job_cache",
            "returner",
            functions(plugins.ext_job_cache.as_slice(), &["save_load"]),
        );
        let jobs = read::<Map>(settings, "schedule")?.into_iter();
        let runners = jobs.filter_map(|(_, job)| {
            ["function", "func", "fun"]
                .iter()
                .find_map(|key| Some(job.field(key).as_str()?.to_owned()))
        });
        plugins.name("schedule", "runner", runners.collect());
        plugins.needed_by.extend(settings.field("peer_run").is_truthy().then_some("peer_run"));
        Ok(plugins)
    }

    fn name(&mut self, setting: &'static str, kind: &'static str, functions: Vec<String>) {
        self.needed_by.extend((!functions.is_empty()).then_some(setting));
        self.named.extend(functions.into_iter().map(|function| Plugin { setting, kind, function }));
    }
}

/// A map of names to options, or a list whose items are each a name or such a map.
fn engines(written: &Value) -> Result<Vec<Engine>, Invalid> {
    let pairs = |map: &Value| entries(map, |name, options| Ok((name.to_owned(), options.clone())));
    let item = |item: &Value| match item.as_str() {
        Some(name) => Ok((name.to_owned(), Value::Nil)),
        None => <[_; 1]>::try_from(pairs(item)?).map(|[pair]| pair).map_err(|_| {
            Invalid::new("each item must name one engine; indent its options further")
        }),
    };
    let all = written
        .as_list()
        .map_or_else(|| pairs(written), |items| items.iter().map(item).collect())?;
    let engine = |((name, options), position): ((String, Value), u32)| {
        let module = options.field("engine_module").as_str().unwrap_or(&name).into();
        Engine { name, module, options, position }
    };
    // The reactor is saltern's own, and Salt's would run each reaction again.
    Ok(all.into_iter().zip(0..).map(engine).filter(|engine| engine.module != "reactor").collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_host_does_not_see_is_named_rightly() {
        let is_unknown = |name: &&str| crate::support(name) == crate::Support::FreeForm;
        assert_eq!(Vec::from_iter(UNSEEN_BY_HOST.split_whitespace().filter(is_unknown)), [""; 0]);
    }
}
