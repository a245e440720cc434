//! The revisions that the settings name and a remote lacks.
//!
//! As in Salt, the rest is served without them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use saltern_common::lock;
use saltern_config::git::{NamedRevision, Remote};
use saltern_config::{Loaded, Problem};
use saltern_store::git::{Mirror, Refs, is_commit_id};

use crate::shared::LiveConfig;

/// What the mirrors lacked when they were last looked at, so that `status` reads no disk.
#[derive(Default)]
pub(super) struct Known {
    /// This is held for the length of a look, so that an older look never replaces a newer.
    looking: Mutex<()>,
    by_remote: Mutex<BTreeMap<Key, BTreeSet<String>>>,
}

type Key = (&'static str, String);

impl Known {
    pub(super) fn of(&self, remote: &Remote) -> Vec<String> {
        lock(&self.by_remote).get(&key(remote)).into_iter().flatten().cloned().collect()
    }

    /// Looks at the mirrors in use, and logs each revision that is newly missing.
    pub(super) fn refresh(&self, live: &LiveConfig) {
        let _looking = lock(&self.looking);
        let running = live.running();
        let mut by_remote: BTreeMap<Key, BTreeSet<String>> = BTreeMap::new();
        for remote in running.config().git.all() {
            let before = self.of(remote);
            let revisions = by_remote.entry(key(remote)).or_default();
            for named in in_mirror(&running.loaded, remote) {
                if !before.contains(&named.revision) {
                    log::error!("`{}`: {}", remote.setting(), describe(remote, &named));
                }
                revisions.insert(named.revision);
            }
        }
        *lock(&self.by_remote) = by_remote;
    }
}

fn key(remote: &Remote) -> Key {
    (remote.role, remote.salt_name.clone())
}

/// The warnings of a reload, which goes by the mirrors.
pub(crate) fn warnings(loaded: &Loaded) -> Vec<Problem> {
    let mut warnings = Vec::new();
    for remote in loaded.config.git.all() {
        let setting = remote.setting();
        for named in in_mirror(loaded, remote) {
            let message = format!("`{setting}`: as last fetched, {}", describe(remote, &named));
            warnings.push(loaded.files.problem(&[setting.into()], message));
        }
    }
    warnings
}

/// The warnings of `check`, which has the remote's list of branches and tags, but not its commits.
pub(crate) fn in_preview(loaded: &Loaded, remote: &Remote, refs: &Refs) -> Vec<String> {
    let may_have = |revision: &str| {
        remote.ref_types.iter().any(|kind| match kind.as_str() {
            "branch" => refs.branches.contains_key(revision),
            "tag" => refs.tags.contains_key(revision),
            _ => is_commit_id(revision),
        })
    };
    lacking(loaded, remote, refs, may_have).iter().map(|named| describe(remote, named)).collect()
}

/// A mirror that cannot be read is a fault of another kind, which requests report.
fn in_mirror(loaded: &Loaded, remote: &Remote) -> Vec<NamedRevision> {
    let Ok(mirror) = Mirror::new(&loaded.config.cachedir, &remote.source) else {
        return Vec::new();
    };
    let Ok(Some(refs)) = mirror.refs() else { return Vec::new() };
    let may_have = |revision: &str| {
        !matches!(mirror.find_commit(&refs, revision, &remote.ref_types), Ok(None))
    };
    lacking(loaded, remote, &refs, may_have)
}

fn lacking(
    loaded: &Loaded,
    remote: &Remote,
    refs: &Refs,
    may_have: impl Fn(&str) -> bool,
) -> Vec<NamedRevision> {
    if remote.fallback.as_deref().is_some_and(&may_have) {
        return Vec::new();
    }
    // A remote of other environments need not have a `master` that nobody chose.
    let is_base_chosen = loaded.files.settings.get(&*format!("{}_base", remote.role)).is_some();
    let expects_base = is_base_chosen || refs.has_lost_master;
    let mut revisions = remote.named_revisions();
    revisions.retain(|named| (expects_base || !named.is_global_base) && !may_have(&named.revision));
    revisions
}

fn describe(remote: &Remote, named: &NamedRevision) -> String {
    let content = if remote.serves_files() { "files" } else { "pillar" };
    let place = named.environment.as_ref().map(|name| format!(" in `{name}`")).unwrap_or_default();
    format!(
        "{} has no `{}`, so it serves no {content}{place}; push that branch, or name another",
        remote.name(),
        named.revision
    )
}
