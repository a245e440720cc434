//! The git remotes of the file server and of pillar, each with the global settings filled in.

mod parse;

use std::time::Duration;

use saltern_common::regex::NamePattern;
use saltern_common::{GitSource, Map, Value, python};

use crate::url_logins::mask_url;

// Callers know this by its path here.
pub use crate::inspect::git_remotes as inspect;

/// In place of a pillar's branch, this stands for the environment that a minion asks for.
pub(crate) const ASKED_FOR: &str = "__env__";

#[derive(Debug, Default)]
pub struct Remotes {
    /// The remotes of the file server.
    pub files: Vec<Remote>,
    /// One list for each `git` entry of `ext_pillar`.
    pub pillar: Vec<Vec<Remote>>,
}

#[derive(Debug)]
pub struct Remote {
    pub source: GitSource,
    pub update_interval: Duration,
    pub ref_types: Vec<String>,
    /// The revision to use if the one wanted does not exist.
    pub fallback: Option<String>,
    /// The prefix of the remote's global settings: `gitfs` or `git_pillar`.
    pub role: &'static str,
    /// The directory of Salt's own copy, under that of the role.
    pub salt_name: String,
    /// The revision that serves the environment `base`.
    base: String,
    /// Whether the remote sets its base itself, rather than taking the global one.
    pub(crate) has_own_base: bool,
    /// One revision for every environment.
    all_saltenvs: Option<String>,
    /// Whether each branch and tag makes an environment of its name.
    maps_names: bool,
    mount: Mount,
    /// The `ref`, `root` and `mountpoint` of particular environments.
    by_environment: Map,
    whitelist: Vec<NamePattern>,
    blacklist: Vec<NamePattern>,
    /// The branch of a pillar remote.
    pub(crate) branch: String,
    /// The `env` of a pillar remote.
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
}

impl Remote {
    /// Returns the URL, without any login.
    pub fn name(&self) -> String {
        python::str(&mask_url(&self.source.url.expose().into()))
    }

    /// Returns the setting that lists this remote.
    pub fn setting(&self) -> &'static str {
        if self.serves_files() { "gitfs_remotes" } else { "ext_pillar" }
    }

    pub fn serves_files(&self) -> bool {
        self.role == "gitfs"
    }

    /// Returns whether the remote serves pillar from the branch that a minion names.
    pub fn follows_environment(&self) -> bool {
        self.branch == ASKED_FOR && self.all_saltenvs.is_none()
    }

    /// Returns the file server environments that these branches and tags make.
    pub fn environments<'a>(&'a self, names: impl Iterator<Item = &'a str>) -> Vec<String> {
        let pinned: Vec<_> = self.pinned_environments().collect();
        let mut environments = Vec::new();
        for name in names {
            // A branch that is pinned to an environment makes none of its own name.
            if pinned.iter().any(|(_, revision)| revision == name) {
                continue;
            }
            if name == self.base {
                environments.push("base".to_owned());
            } else if self.maps_names {
                environments.push(name.to_owned());
            }
        }

        let base_is_commit =
            self.base.len() >= 7 && self.base.bytes().all(|byte| byte.is_ascii_hexdigit());
        if base_is_commit {
            environments.push("base".to_owned());
        }
        environments.extend(pinned.into_iter().map(|(name, _)| name));
        environments.retain(|name| self.exposes(name));
        environments
    }

    /// Returns each environment that has a `ref` of its own, with that revision.
    fn pinned_environments(&self) -> impl Iterator<Item = (String, String)> {
        self.by_environment
            .iter()
            .filter_map(|(name, options)| Some((python::str(name), option(options, "ref")?)))
    }

    /// Returns the revision that serves a file server environment, and the part of it that is
    /// served.
    pub fn for_files(&self, environment: &str) -> Option<(String, Mount)> {
        let options = self.by_environment.field(environment);
        let by_name = || self.maps_names.then(|| environment.into());
        let revision = if environment == "base" {
            Some(self.base.clone())
        } else {
            option(options, "ref").or_else(by_name)
        };
        let mount = Mount {
            root: option(options, "root").unwrap_or_else(|| self.mount.root.clone()),
            mountpoint: option(options, "mountpoint")
                .unwrap_or_else(|| self.mount.mountpoint.clone()),
        };
        let revision = self.all_saltenvs.clone().or(revision)?;
        self.exposes(environment).then(|| (revision, mount.normalized()))
    }

    /// Returns, for a minion that asks for the environment `wanted`: the revision to read, the
    /// pillar environment that it makes, and the part of it that is served.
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
        (revision.into(), environment.into(), self.mount.normalized())
    }

    /// Returns the revisions that the settings name, as opposed to those a minion may ask for.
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
        let pinned = self.pinned_environments().map(|(name, _)| name).filter(|name| name != "base");
        let environments = ["base".to_owned()].into_iter().chain(pinned);
        environments.filter_map(|name| Some(named(self.for_files(&name)?.0, name))).collect()
    }

    /// Returns whether the whitelist and the blacklist let `environment` be served.
    fn exposes(&self, environment: &str) -> bool {
        !self.blacklist.iter().any(|rule| rule.may_match(environment))
            && (self.whitelist.is_empty()
                || self.whitelist.iter().any(|rule| rule.matches(environment)))
    }
}

impl Mount {
    fn normalized(&self) -> Self {
        let tidy = |path: &str| path.trim_start_matches("salt://").trim_matches('/').into();
        Self { root: tidy(&self.root), mountpoint: tidy(&self.mountpoint) }
    }
}

/// Returns one option of an environment, as text.
fn option(options: &Value, name: &str) -> Option<String> {
    Some(options.field(name)).filter(|value| !value.is_nil()).map(python::str)
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use Mount as Place;
