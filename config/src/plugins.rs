//! The settings that are served by Salt's own Python, and what the master must know of them.

use saltern_common::{Map, Value, glob, python};

use crate::acl::FunctionsByMinion;
use crate::parsing::{Backend, Invalid, LogLevel, Setting, entries};

// Callers know this by its path here.
pub use crate::diff::concerns_host;

/// With any of these settings, every pillar is compiled by Salt.
const SEND_EVERY_PILLAR_TO_PYTHON: [&str; 8] = [
    "allow_undefined",
    "disable_matchers",
    "disable_pillars",
    "disable_renders",
    "exclude_ext_pillar",
    "pillar",
    "pillar_opts",
    "use_yamlloader_old",
];
/// The external pillars that saltern has itself.
pub(crate) const NATIVE_EXT_PILLARS: [&str; 2] = ["git", "gpg"];
const LOCAL_CACHE: &str = "local_cache";

/// What the settings ask of Salt's Python.
#[derive(Debug, Default)]
pub struct Plugins {
    /// The settings that cannot do without Python.
    pub needed_by: Vec<&'static str>,
    /// The plug-ins that the settings name. A reload is rejected if it adds one that does not load.
    pub named: Vec<Plugin>,
    /// The setting that sends every pillar to Python, if there is one.
    pub takes_every_pillar: Option<&'static str>,
    pub peer_run: FunctionsByMinion,
    pub engines: Vec<Engine>,
    pub event_returners: Vec<String>,
    /// The returner that keeps the job cache, unless that is the local one.
    pub master_job_cache: Option<String>,
    pub ext_job_cache: Option<String>,
    /// The driver of `cache`, unless that is `localfs`.
    pub cache: Option<String>,
    /// The name of each backend in `fileserver_backend` that is a plug-in, with its index there.
    pub file_backends: Vec<(usize, String)>,
    /// The classes in `ext_processes`.
    pub processes: Vec<String>,
    event_whitelist: Vec<String>,
    event_blacklist: Vec<String>,
}

/// A function that a setting needs Salt to load.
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
    /// The engine's index in the list `engines`.
    pub position: u32,
}

impl Plugins {
    /// Returns whether `setting` is in use, and needs Python.
    pub fn has(&self, setting: &str) -> bool {
        self.needed_by.contains(&setting)
    }

    /// Returns whether an event with this tag goes to the event returners.
    pub fn returns_event(&self, tag: &str) -> bool {
        let is_listed =
            |patterns: &[String]| patterns.iter().any(|pattern| glob::matches(pattern, tag));
        (self.event_whitelist.is_empty() || is_listed(&self.event_whitelist))
            && !is_listed(&self.event_blacklist)
    }

    pub(crate) fn compile(settings: &Map) -> Result<Self, Invalid> {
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
            cache: read::<Option<String>>(settings, "cache")?.filter(|name| name != "localfs"),
            file_backends: file_backends(settings)?,
            processes: read(settings, "ext_processes")?,
            event_whitelist: read(settings, "event_return_whitelist")?,
            event_blacklist: read(settings, "event_return_blacklist")?,
            ..Self::default()
        };

        plugins.require_pillar_plugins(settings)?;
        plugins.require_other_plugins(settings)?;
        let levels = settings.field("log_granular_levels");
        entries(levels, |_, level| LogLevel::parse(level))
            .map_err(|invalid| invalid.inside("log_granular_levels"))?;
        Ok(plugins)
    }

    fn require_pillar_plugins(&mut self, settings: &Map) -> Result<(), Invalid> {
        for key in SEND_EVERY_PILLAR_TO_PYTHON {
            if settings.field(key).is_truthy() {
                self.needed_by.push(key);
            }
        }
        if ["ext_pillar_first", "ext_pillar"].iter().all(|key| settings.field(key).is_truthy()) {
            self.needed_by.push("ext_pillar_first");
        }
        if settings.text("pillar_source_merging_strategy") == Some("aggregate") {
            self.needed_by.push("pillar_source_merging_strategy");
        }
        if gpg_paths(settings).is_none() {
            self.needed_by.push("decrypt_pillar");
        }
        // Salt runs all the sources of one entry, and merges only the last.
        let entries = settings.field("ext_pillar").as_list().unwrap_or_default();
        if entries.iter().filter_map(Value::as_map).any(|sources| sources.len() > 1) {
            self.needed_by.push("ext_pillar");
        }
        self.takes_every_pillar = self.needed_by.first().copied();

        let excluded: Vec<String> = read(settings, "exclude_ext_pillar")?;
        let mut pillars = keys_of(settings, "ext_pillar")?;
        pillars.retain(|name| {
            !NATIVE_EXT_PILLARS.contains(&name.as_str()) && !excluded.contains(name)
        });
        self.require("ext_pillar", "pillar", pillars);
        Ok(())
    }

    fn require_other_plugins(&mut self, settings: &Map) -> Result<(), Invalid> {
        self.require("master_tops", "top", keys_of(settings, "master_tops")?);

        let auth_modules = keys_of(settings, "external_auth")?;
        self.require("external_auth", "auth", qualify(&auth_modules, &["auth"]));
        let acl_modules: Vec<String> = read(settings, "eauth_acl_module")?;
        self.require("eauth_acl_module", "auth", qualify(&acl_modules, &["acl"]));

        let starts = self.engines.iter().map(|engine| format!("{}.start", engine.module));
        self.require("engines", "engine", starts.collect());

        let for_events = qualify(&self.event_returners, &["event_return"]);
        self.require("event_return", "returner", for_events);
        let for_master_cache =
            qualify(self.master_job_cache.as_slice(), &["save_load", "get_load", "returner"]);
        self.require("master_job_cache", "returner", for_master_cache);
        let for_external_cache = qualify(self.ext_job_cache.as_slice(), &["save_load"]);
        self.require("ext_job_cache", "returner", for_external_cache);

        self.require("cache", "cache", qualify(self.cache.as_slice(), &["fetch"]));
        let backends = self.file_backends.iter().map(|(_, name)| format!("{name}.envs"));
        self.require("fileserver_backend", "fileserver", backends.collect());
        self.require("ext_processes", "class", self.processes.clone());

        let schedule: Map = read(settings, "schedule")?;
        let runners = schedule.values().filter_map(scheduled_function);
        self.require("schedule", "runner", runners.collect());

        if settings.field("peer_run").is_truthy() {
            self.needed_by.push("peer_run");
        }
        Ok(())
    }

    /// Records that `setting` needs these functions from Salt's loader of `kind`.
    fn require(&mut self, setting: &'static str, kind: &'static str, functions: Vec<String>) {
        if !functions.is_empty() && !self.has(setting) {
            self.needed_by.push(setting);
        }
        self.named.extend(functions.into_iter().map(|function| Plugin { setting, kind, function }));
    }
}

/// Returns the paths in `decrypt_pillar`, or `None` unless they are all for the renderer `gpg`.
#[doc(hidden)]
pub fn gpg_paths(settings: &Map) -> Option<Vec<String>> {
    let default = settings.field("decrypt_pillar_default");
    let allowed: Vec<String> = read(settings, "decrypt_pillar_renderers").ok()?;
    let is_allowed = allowed.is_empty() || allowed.iter().any(|name| name == "gpg");

    let mut renderers = Map::new();
    match settings.field("decrypt_pillar") {
        Value::Map(paths) => renderers = paths.clone(),
        Value::List(items) => {
            for item in items {
                match item {
                    Value::Map(path) if path.len() == 1 => renderers.extend(path.clone()),
                    path => renderers.set(path, Value::Nil),
                }
            }
        }
        other if other.is_truthy() => return None,
        _ => {}
    }
    let gpg_path = |(path, renderer): (&Value, &Value)| {
        let renderer = if renderer.is_truthy() { renderer } else { default };
        let is_gpg = is_allowed && renderer.as_str() == Some("gpg");
        path.as_str().filter(|_| is_gpg).map(String::from)
    };
    renderers.iter().map(gpg_path).collect()
}

fn read<T: Setting>(settings: &Map, key: &str) -> Result<T, Invalid> {
    T::parse(settings.field(key)).map_err(|invalid| invalid.inside(key))
}

fn file_backends(settings: &Map) -> Result<Vec<(usize, String)>, Invalid> {
    let names: Vec<String> = read(settings, "fileserver_backend")?;
    let is_hosted = |name: &String| matches!(Backend::parse(&name.into()), Ok(Backend::Hosted));
    // Salt still takes these short names.
    let in_full = |name: String| match name.as_str() {
        "hg" | "minion" | "svn" => name + "fs",
        _ => name,
    };
    Ok(names.into_iter().map(in_full).enumerate().filter(|(_, name)| is_hosted(name)).collect())
}

fn keys_of(settings: &Map, key: &str) -> Result<Vec<String>, Invalid> {
    let map: Map = read(settings, key)?;
    Ok(map.keys().map(python::str).collect())
}

/// Returns `module.function` for each of the functions in each of the modules.
fn qualify(modules: &[String], functions: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    for module in modules {
        names.extend(functions.iter().map(|function| format!("{module}.{function}")));
    }
    names
}

fn scheduled_function(job: &Value) -> Option<String> {
    ["function", "func", "fun"].iter().find_map(|key| job.field(key).as_str()).map(String::from)
}

/// Reads a map of names to options, or a list whose items are each a name or such a map.
fn engines(written: &Value) -> Result<Vec<Engine>, Invalid> {
    let pairs = |map: &Value| entries(map, |name, options| Ok((name.to_owned(), options.clone())));
    let item = |item: &Value| match item.as_str() {
        Some(name) => Ok((name.to_owned(), Value::Nil)),
        None => <[_; 1]>::try_from(pairs(item)?).map(|[pair]| pair).map_err(|_| {
            Invalid::new("each item must name one engine; indent its options further")
        }),
    };
    let all = match written.as_list() {
        Some(items) => items.iter().map(item).collect::<Result<_, _>>()?,
        None => pairs(written)?,
    };

    let mut engines = Vec::new();
    for ((name, options), position) in all.into_iter().zip(0..) {
        let module = options.field("engine_module").as_str().unwrap_or(&name).to_owned();
        // The reactor is saltern's own, and Salt's would run each reaction again.
        if module != "reactor" {
            engines.push(Engine { name, module, options, position });
        }
    }
    Ok(engines)
}
