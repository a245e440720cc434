//! Reads `gitfs_remotes` and the `git` entries of `ext_pillar`.

use std::time::Duration;

use saltern_common::crypto::{HashType, Secret};
use saltern_common::{GitSource, Map, Value, python};

use super::{Mount, Remote, Remotes, option};
use crate::parsing::{Backend, Invalid, Seconds, Setting};

/// The options that any remote can have.
const COMMON_OPTIONS: &str = "base fallback root mountpoint ssl_verify refspecs ref_types proxy \
    update_interval all_saltenvs disable_saltenv_mapping user password insecure_auth privkey \
    pubkey name depth";
const GITFS_OPTIONS: &str = "saltenv saltenv_whitelist saltenv_blacklist";
const PILLAR_OPTIONS: &str = "env";
/// Salt also takes these as one text, with commas between the items.
const LIST_OPTIONS: [&str; 4] = ["ref_types", "refspecs", "saltenv_blacklist", "saltenv_whitelist"];
/// What Salt makes of an `update_interval` of 0.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);

/// A user name and a password.
type Login = (String, Secret);

impl Remotes {
    pub(crate) fn compile(settings: &Map, backends: &[Backend]) -> Result<Self, Invalid> {
        let mut remotes = Self::default();
        if backends.contains(&Backend::Git) {
            remotes.files = parse_list(settings.field("gitfs_remotes"), "gitfs", settings)
                .map_err(|invalid| invalid.inside("gitfs_remotes"))?;
        }
        remotes.pillar =
            parse_ext_pillar(settings).map_err(|invalid| invalid.inside("ext_pillar"))?;
        Ok(remotes)
    }
}

fn parse_ext_pillar(settings: &Map) -> Result<Vec<Vec<Remote>>, Invalid> {
    let mut lists = Vec::new();
    for entry in Vec::<Value>::parse(settings.field("ext_pillar"))? {
        let Some(sources) = entry.as_map() else {
            return Err(Invalid::new("each item must be a map, such as `- git: [...]`"));
        };
        if let Some(remotes) = sources.get("git") {
            lists.push(parse_list(remotes, "git_pillar", settings)?);
        }
    }
    Ok(lists)
}

fn parse_list(written: &Value, role: &'static str, settings: &Map) -> Result<Vec<Remote>, Invalid> {
    let remotes = Vec::<Value>::parse(written)?;
    remotes.iter().map(|remote| parse_remote(remote, role, settings)).collect()
}

/// Reads one remote. `role` is the prefix of its global settings: `gitfs` or `git_pillar`.
fn parse_remote(written: &Value, role: &'static str, settings: &Map) -> Result<Remote, Invalid> {
    let (heading, own) = match written.as_map().and_then(|map| map.first()) {
        Some((heading, options)) => (String::parse(heading)?, Map::parse(options)?),
        None => (String::parse(written)?, Map::new()),
    };
    let options = Options { own: &own, role, settings };
    options.check_names()?;

    // The heading of a pillar remote may name a branch before its URL.
    let (branch, url) = match heading.split_once(' ').filter(|_| role != "gitfs") {
        Some((branch, url)) => (branch.into(), url.trim()),
        None => (options.text("branch")?.unwrap_or_default(), heading.as_str()),
    };
    let (url, login) = options.login(url)?;

    let own_environments = parse_environments(own.field("saltenv"))?;
    let pinned_base = option(own_environments.field("base"), "ref");
    let has_own_base = pinned_base.is_some() || own.get("base").is_some();
    let base = match pinned_base {
        Some(revision) => revision,
        None => options.get("base")?,
    };
    let mut by_environment = parse_environments(settings.field("gitfs_saltenv"))?;
    by_environment.merge(own_environments, false);

    let ref_types = options.ref_types()?;
    let update_interval = options.update_interval()?;
    let salt_name = match own.get("name") {
        Some(name) => python::str(name),
        None => hashed_name(&heading, settings)?,
    };

    Ok(Remote {
        source: GitSource {
            url: Secret::new(url),
            refspecs: options.get("refspecs")?,
            login,
            private_key: options.text("privkey")?,
            proxy: options.get("proxy")?,
            verifies_tls: options.get("ssl_verify")?,
        },
        update_interval,
        ref_types,
        fallback: options.text("fallback")?,
        role,
        salt_name,
        base,
        has_own_base,
        all_saltenvs: options.text("all_saltenvs")?,
        maps_names: !options.get::<bool>("disable_saltenv_mapping")?,
        mount: Mount {
            root: options.text("root")?.unwrap_or_default(),
            mountpoint: options.text("mountpoint")?.unwrap_or_default(),
        },
        by_environment,
        whitelist: options.get("saltenv_whitelist")?,
        blacklist: options.get("saltenv_blacklist")?,
        branch,
        environment: options.text("env")?,
    })
}

/// A remote's own options, with the global settings behind them.
struct Options<'a> {
    own: &'a Map,
    role: &'a str,
    settings: &'a Map,
}

impl Options<'_> {
    fn check_names(&self) -> Result<(), Invalid> {
        let of_role = if self.role == "gitfs" { GITFS_OPTIONS } else { PILLAR_OPTIONS };
        let known: Vec<_> = COMMON_OPTIONS.split(' ').chain(of_role.split(' ')).collect();
        match self.own.keys().map(python::str).find(|key| !known.contains(&key.as_str())) {
            Some(unknown) => Err(Invalid::new(format!(
                "a remote cannot have `{unknown}`; it can have {}",
                known.join(", ")
            ))),
            None => Ok(()),
        }
    }

    fn get<T: Setting>(&self, name: &str) -> Result<T, Invalid> {
        let global = || self.settings.field(&format!("{}_{name}", self.role));
        let value = self.own.get(name).unwrap_or_else(global);
        let parsed = match value.as_str() {
            Some(text) if LIST_OPTIONS.contains(&name) && text.contains(',') => {
                T::parse(&text.split(',').map(str::trim).collect())
            }
            _ => T::parse(value),
        };
        parsed.map_err(|invalid| invalid.inside(name))
    }

    fn text(&self, name: &str) -> Result<Option<String>, Invalid> {
        self.get(name)
    }

    fn ref_types(&self) -> Result<Vec<String>, Invalid> {
        const ALL: [&str; 3] = ["branch", "tag", "sha"];
        let written: Option<Vec<String>> = self.get("ref_types")?;
        let mut ref_types = written.unwrap_or_else(|| ALL.map(String::from).into());
        for kind in &mut ref_types {
            kind.make_ascii_lowercase();
            if !ALL.contains(&kind.as_str()) {
                return Err(Invalid::new("`ref_types` can hold `branch`, `tag` and `sha`"));
            }
        }
        Ok(ref_types)
    }

    fn update_interval(&self) -> Result<Duration, Invalid> {
        Ok(match self.get::<Seconds>("update_interval")?.0 {
            Duration::ZERO => DEFAULT_INTERVAL,
            interval => interval.max(Duration::from_secs(1)),
        })
    }

    /// Returns the URL without its login, and the login to use. Left in the URL, a login would be
    /// an argument of git's, where any user can see it.
    fn login(&self, url: &str) -> Result<(String, Option<Login>), Invalid> {
        let user = self.text("user")?;
        let configured = user.zip(self.get::<Option<Secret>>("password")?);
        if configured.is_some() && url.starts_with("http://") && !self.get("insecure_auth")? {
            return Err(Invalid::new(
                "a password would cross the network in the clear; \
                 use https, or set `insecure_auth`",
            ));
        }

        let Some((url, (user, password))) = split_login(url) else {
            return Ok((url.into(), configured));
        };
        // A URL that names only the user takes the password that is configured for that user.
        let completed =
            configured.filter(|(name, _)| *name == user && password.expose().is_empty());
        Ok((url, completed.or(Some((user, password)))))
    }
}

/// Returns what Salt calls its copy of a remote that has no `name`.
fn hashed_name(heading: &str, settings: &Map) -> Result<String, Invalid> {
    // A wrong `hash_type` is reported under its own name, not here.
    let kind = HashType::parse(settings.field("hash_type")).unwrap_or(HashType::Sha256);
    let digest =
        kind.base64(heading.as_bytes()).map_err(|error| Invalid::new(error.to_string()))?;
    Ok(digest.replace('/', "_"))
}

fn split_login(url: &str) -> Option<(String, Login)> {
    let (scheme, rest) = url.split_once("://").filter(|(scheme, _)| scheme.starts_with("http"))?;
    let (login, _) = rest.split('/').next()?.rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let bare_url = format!("{scheme}://{}", &rest[login.len() + 1..]);
    Some((bare_url, (decode(user), Secret::new(decode(password)))))
}

/// Reads environments with their options, both written as lists of one-key maps.
fn parse_environments(value: &Value) -> Result<Map, Invalid> {
    Map::parse(value)?
        .into_iter()
        .map(|(name, options)| Ok((python::str(&name).into(), Map::parse(&options)?.into())))
        .collect()
}
