//! The git remotes of the file server and of pillar, each with the global settings filled in.

use std::time::Duration;

use saltern_common::crypto::{HashType, Secret};
use saltern_common::regex::NamePattern;
use saltern_common::{Map, Value, python};

use crate::settings::{Invalid, Seconds, Setting};
use crate::{Loaded, Report, secrets};

const FOR_BOTH: &str = "base fallback root mountpoint ssl_verify refspecs ref_types proxy update_interval all_saltenvs \
    disable_saltenv_mapping user password insecure_auth privkey pubkey name depth";
const FOR_FILES: &str = "saltenv saltenv_whitelist saltenv_blacklist";
/// Stands for the environment that a minion asks for, in place of a pillar's branch.
const ASKED_FOR: &str = "__env__";
/// Salt also takes these as one text, with commas between the items.
const LISTS: [&str; 4] = ["ref_types", "refspecs", "saltenv_blacklist", "saltenv_whitelist"];
/// What Salt makes of an `update_interval` of 0.
const USUAL_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Remotes {
    pub files: Vec<Remote>,
    /// One list for each `git` entry of `ext_pillar`.
    pub pillar: Vec<Vec<Remote>>,
}

#[derive(Debug)]
pub struct Remote {
    pub source: saltern_common::GitSource,
    pub update_interval: Duration,
    pub ref_types: Vec<String>,
    /// The revision to use if the one wanted does not exist.
    pub fallback: Option<String>,
    /// `gitfs` or `git_pillar`.
    pub role: &'static str,
    /// The directory of Salt's own copy, under that of the role.
    pub salt_name: String,
    base: String,
    has_own_base: bool,
    /// One revision for every environment.
    all_saltenvs: Option<String>,
    maps_names: bool,
    place: Mount,
    by_environment: Map,
    allowed: Vec<NamePattern>,
    barred: Vec<NamePattern>,
    /// Only a pillar's remote has these two.
    branch: String,
    environment: Option<String>,
}

/// Which directory of the repository is served, and under which path.
#[derive(Clone, Debug)]
pub struct Mount {
    pub root: String,
    pub mountpoint: String,
}

/// A revision that the settings have a remote serve.
#[derive(Debug)]
pub struct NamedRevision {
    pub revision: String,
    /// The environment that it serves, unless that is every one.
    pub environment: Option<String>,
    /// Whether only `gitfs_base` or `git_pillar_base` names it, which may be at its default.
    pub is_global_base: bool,
}

impl Remotes {
    pub fn all(&self) -> impl Iterator<Item = &Remote> {
        self.files.iter().chain(self.pillar.iter().flatten())
    }

    pub(crate) fn compile(settings: &Map, serves_files: bool) -> Result<Self, Invalid> {
        let list = |remotes: &Value, role| -> Result<Vec<_>, _> {
            Vec::<Value>::parse(remotes)?
                .iter()
                .map(|remote| Remote::parse(remote, role, settings))
                .collect()
        };
        let files =
            list(if serves_files { settings.field("gitfs_remotes") } else { &Value::Nil }, "gitfs");
        let git_of = |entry: &Value| match entry.as_map() {
            Some(sources) => sources.get("git").map(|remotes| list(remotes, "git_pillar")),
            None => Some(Err(Invalid::new("each item must be a map, such as `- git: [...]`"))),
        };
        let pillar: Result<_, _> = Vec::<Value>::parse(settings.field("ext_pillar"))
            .and_then(|entries| entries.iter().filter_map(git_of).collect());
        Ok(Self {
            files: files.map_err(|invalid| invalid.inside("gitfs_remotes"))?,
            pillar: pillar.map_err(|invalid| invalid.inside("ext_pillar"))?,
        })
    }
}

/// For `check`: the remotes that saltern serves, but with which salt-master and Salt's runners would fail.
pub fn inspect(loaded: &Loaded) -> Report {
    let remotes = loaded.config.git.pillar.iter().flatten();
    let refused = remotes.filter(|remote| remote.has_own_base && remote.branch != ASKED_FOR);
    let problem = |remote: &Remote| {
        let message = format!(
            "`ext_pillar`: Salt cannot load git_pillar, because the remote for `{}` has a `base`, which needs the branch `{ASKED_FOR}`; use `env` to name its environment",
            remote.branch
        );
        loaded.files.problem(&["ext_pillar".into()], message)
    };
    Report { errors: refused.map(problem).collect(), warnings: Vec::new() }
}

impl Remote {
    /// The URL, without any login.
    pub fn name(&self) -> String {
        python::str(&secrets::mask_url(&self.source.url.expose().into()))
    }

    /// The setting that names it.
    pub fn setting(&self) -> &'static str {
        if self.serves_files() { "gitfs_remotes" } else { "ext_pillar" }
    }

    pub fn serves_files(&self) -> bool {
        self.role == "gitfs"
    }

    /// Whether it serves pillar from the branch that a minion names.
    pub fn follows_environment(&self) -> bool {
        self.branch == ASKED_FOR && self.all_saltenvs.is_none()
    }

    /// The file server environments that these branches and tags make.
    pub fn environments<'a>(&'a self, names: impl Iterator<Item = &'a str>) -> Vec<String> {
        let pinned = self
            .by_environment
            .iter()
            .filter_map(|(name, options)| Some((python::str(name), option(options, "ref")?)));
        let pinned: Vec<_> = pinned.collect();
        let unclaimed = names.filter(|name| pinned.iter().all(|(_, revision)| revision != name));
        let named = unclaimed.filter_map(|name| {
            if name == self.base { Some("base") } else { self.maps_names.then_some(name) }
        });
        let is_commit =
            self.base.len() >= 7 && self.base.bytes().all(|byte| byte.is_ascii_hexdigit());
        let all = named
            .chain(is_commit.then_some("base"))
            .map(String::from)
            .chain(pinned.iter().map(|(name, _)| name.clone()));
        all.filter(|name| self.exposes(name)).collect()
    }

    /// The revision that serves a file server environment, and where in it.
    pub fn for_files(&self, environment: &str) -> Option<(String, Mount)> {
        let options = self.by_environment.field(environment);
        let by_name = || self.maps_names.then(|| environment.into());
        let revision = if environment == "base" {
            Some(self.base.clone())
        } else {
            option(options, "ref").or_else(by_name)
        };
        let place = Mount {
            root: option(options, "root").unwrap_or_else(|| self.place.root.clone()),
            mountpoint: option(options, "mountpoint")
                .unwrap_or_else(|| self.place.mountpoint.clone()),
        };
        self.all_saltenvs
            .clone()
            .or(revision)
            .filter(|_| self.exposes(environment))
            .map(|revision| (revision, place.tidied()))
    }

    /// The revision and the pillar environment for a minion that asks for `wanted`, and where in it.
    pub fn for_pillar(&self, wanted: &str) -> (String, String, Mount) {
        let follows = self.branch == ASKED_FOR;
        let revision = match &self.all_saltenvs {
            _ if !follows => &self.branch,
            Some(revision) => revision,
            None if wanted == "base" => &self.base,
            None => wanted,
        };
        let environment = match self.environment.as_deref() {
            _ if follows && self.all_saltenvs.is_some() => wanted,
            Some(ASKED_FOR) => wanted,
            Some(environment) => environment,
            None if *revision == *self.base => "base",
            None => revision,
        };
        (revision.into(), environment.into(), self.place.tidied())
    }

    /// The revisions that the settings name, as opposed to those that a minion may ask for.
    pub fn named_revisions(&self) -> Vec<NamedRevision> {
        let follows_names = self.serves_files() || self.branch == ASKED_FOR;
        if let Some(revision) = self.all_saltenvs.clone().filter(|_| follows_names) {
            return vec![NamedRevision { revision, environment: None, is_global_base: false }];
        }
        let named = |revision, environment: String| NamedRevision {
            revision,
            is_global_base: follows_names && environment == "base" && !self.has_own_base,
            environment: Some(environment),
        };
        if !self.serves_files() {
            let (revision, environment, _) = self.for_pillar("base");
            return vec![named(revision, environment)];
        }
        let pinned = (self.by_environment.iter())
            .filter(|(_, options)| option(options, "ref").is_some())
            .map(|(name, _)| python::str(name))
            .filter(|name| name != "base");
        let environments = ["base".to_owned()].into_iter().chain(pinned);
        environments.filter_map(|name| Some(named(self.for_files(&name)?.0, name))).collect()
    }

    fn exposes(&self, environment: &str) -> bool {
        !self.barred.iter().any(|rule| rule.may_match(environment))
            && (self.allowed.is_empty()
                || self.allowed.iter().any(|rule| rule.matches(environment)))
    }

    /// `role` is the prefix of the global settings: `gitfs` or `git_pillar`.
    fn parse(written: &Value, role: &'static str, settings: &Map) -> Result<Self, Invalid> {
        let (heading, own) = match written.as_map().and_then(|map| map.first()) {
            Some((heading, options)) => (String::parse(heading)?, Map::parse(options)?),
            None => (String::parse(written)?, Map::new()),
        };
        let known = FOR_BOTH
            .split_whitespace()
            .chain(if role == "gitfs" { FOR_FILES } else { "env" }.split(' '));
        if let Some(unknown) =
            own.keys().map(python::str).find(|key| !known.clone().any(|name| name == key))
        {
            return Err(Invalid::new(format!(
                "a remote cannot have `{unknown}`; it can have {}",
                known.collect::<Vec<_>>().join(", ")
            )));
        }
        let options = Options { own: &own, role, settings };
        let (branch, url) = match heading.split_once(' ').filter(|_| role != "gitfs") {
            Some((branch, url)) => (branch.into(), url.trim()),
            None => {
                (options.get::<Option<String>>("branch")?.unwrap_or_default(), heading.as_str())
            }
        };
        let (url, login) = options.login(url)?;
        let own_environments = nested(own.field("saltenv"))?;
        let pinned_base = option(own_environments.field("base"), "ref");
        let has_own_base = pinned_base.is_some() || own.get("base").is_some();
        let base = match pinned_base {
            Some(revision) => revision,
            None => options.get("base")?,
        };
        let mut by_environment = nested(settings.field("gitfs_saltenv"))?;
        by_environment.merge(own_environments, false);
        let mut ref_types = options
            .get::<Option<Vec<String>>>("ref_types")?
            .unwrap_or_else(|| ["branch", "tag", "sha"].map(String::from).into());
        for kind in &mut ref_types {
            kind.make_ascii_lowercase();
        }
        if !ref_types.iter().all(|kind| matches!(kind.as_str(), "branch" | "tag" | "sha")) {
            return Err(Invalid::new("`ref_types` can hold `branch`, `tag` and `sha`"));
        }
        let text = |name| options.get::<Option<String>>(name);
        let update_interval = match options.get::<Seconds>("update_interval")?.0 {
            Duration::ZERO => USUAL_INTERVAL,
            interval => interval.max(Duration::from_secs(1)),
        };
        let salt_name = match own.get("name") {
            Some(name) => python::str(name),
            None => hashed_name(&heading, settings)?,
        };
        Ok(Self {
            source: saltern_common::GitSource {
                url: Secret::new(url),
                refspecs: options.get("refspecs")?,
                login,
                private_key: text("privkey")?,
                proxy: options.get("proxy")?,
                verifies_tls: options.get("ssl_verify")?,
            },
            update_interval,
            ref_types,
            fallback: text("fallback")?,
            role,
            salt_name,
            base,
            has_own_base,
            all_saltenvs: text("all_saltenvs")?,
            maps_names: !options.get::<bool>("disable_saltenv_mapping")?,
            place: Mount {
                root: text("root")?.unwrap_or_default(),
                mountpoint: text("mountpoint")?.unwrap_or_default(),
            },
            by_environment,
            allowed: options.get("saltenv_whitelist")?,
            barred: options.get("saltenv_blacklist")?,
            branch,
            environment: text("env")?,
        })
    }
}

impl Mount {
    fn tidied(&self) -> Self {
        let tidy = |path: &str| path.trim_start_matches("salt://").trim_matches('/').into();
        Self { root: tidy(&self.root), mountpoint: tidy(&self.mountpoint) }
    }
}

struct Options<'a> {
    own: &'a Map,
    role: &'a str,
    settings: &'a Map,
}

impl Options<'_> {
    fn get<T: Setting>(&self, name: &str) -> Result<T, Invalid> {
        let global = || self.settings.field(&format!("{}_{name}", self.role));
        let value = self.own.get(name).unwrap_or_else(global);
        let parsed = match value.as_str() {
            Some(text) if LISTS.contains(&name) && text.contains(',') => {
                T::parse(&text.split(',').map(str::trim).collect())
            }
            _ => T::parse(value),
        };
        parsed.map_err(|invalid| invalid.inside(name))
    }

    /// The URL without its login, which git would pass as an argument where any user can see it, and
    /// the login to use.
    fn login(&self, url: &str) -> Result<(String, Option<(String, Secret)>), Invalid> {
        let user = self.get::<Option<String>>("user")?;
        let configured = user.zip(self.get::<Option<Secret>>("password")?);
        if configured.is_some() && url.starts_with("http://") && !self.get("insecure_auth")? {
            return Err(Invalid::new(
                "a password would cross the network in the clear; use https, or set `insecure_auth`",
            ));
        }
        let Some((url, (user, password))) = split_login(url) else {
            return Ok((url.into(), configured));
        };
        let completed =
            configured.filter(|(name, _)| *name == user && password.expose().is_empty());
        Ok((url, completed.or(Some((user, password)))))
    }
}

/// What Salt calls its copy of a remote that has no `name`.
fn hashed_name(heading: &str, settings: &Map) -> Result<String, Invalid> {
    // A wrong `hash_type` is reported as that.
    let kind = HashType::parse(settings.field("hash_type")).unwrap_or(HashType::Sha256);
    let digest =
        kind.base64(heading.as_bytes()).map_err(|error| Invalid::new(error.to_string()))?;
    Ok(digest.replace('/', "_"))
}

fn split_login(url: &str) -> Option<(String, (String, Secret))> {
    let (scheme, rest) = url.split_once("://").filter(|(scheme, _)| scheme.starts_with("http"))?;
    let (login, _) = rest.split('/').next()?.rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((
        format!("{scheme}://{}", &rest[login.len() + 1..]),
        (decode(user), Secret::new(decode(password))),
    ))
}

/// Environments with their options, both written as lists of one-key maps.
fn nested(value: &Value) -> Result<Map, Invalid> {
    Map::parse(value)?
        .into_iter()
        .map(|(name, options)| Ok((python::str(&name).into(), Map::parse(&options)?.into())))
        .collect()
}

fn option(options: &Value, name: &str) -> Option<String> {
    Some(options.field(name)).filter(|value| !value.is_nil()).map(python::str)
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use Mount as Place;
