//! The files that services are made from.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use saltern_common::crypto::HashType;
use saltern_common::{Map, Value, map};
use saltern_config::Config;
use saltern_config::services::Service;
use saltern_config::settings::Backend;
use saltern_store::git::Mirror;

use crate::context::{Context, Deferred};
use crate::{file_server, files};

/// Answers with `services`, which has for each service a digest of each of its files and one of all
/// pillar files, and with `roots`. `load` has, for each service, the further files that minions are
/// known to fetch for it.
pub(crate) fn fingerprints(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let config = context.config;
    let pillar_digest = pillar_digest(config)?;
    let mut services = Map::new();
    let mut roots = Map::new();
    for service in &config.saltern.services.0 {
        let named = named_files(service).concat();
        let reported = load.field("sources").field(&service.name).as_list().unwrap_or_default();
        let reported = reported.iter().filter_map(Value::as_str);
        let mut digests = Map::new();
        for source in named.iter().map(String::as_str).chain(reported) {
            digests.set(source, digest_of(context, service, source)?);
        }
        digests.set("pillar", pillar_digest);

        services.set(&service.name, digests);
        roots.set(&service.name, roots_of(config, service));
    }
    Ok(map! { "services" => services, "roots" => roots }.into())
}

/// Returns a number that changes with any pillar file, and with any commit of a git pillar.
fn pillar_digest(config: &Config) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for path in files::pillar_files(config) {
        let file = fs::metadata(&path).ok();
        let stamp = file.map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
        path.hash(&mut hasher);
        stamp.hash(&mut hasher);
    }
    for remote in config.git.pillar.iter().flatten() {
        let refs = Mirror::new(&config.cachedir, &remote.source)?.refs()?;
        refs.map(|refs| (refs.branches, refs.tags)).hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// Returns the digest of a file's content, or of the names under a directory that a state lists.
/// The minion extension makes its digests in the same way.
fn digest_of(context: &Context<'_>, service: &Service, source: &str) -> Result<Option<String>> {
    let path = source.trim_start_matches("salt://");
    let digest = match path.split_once("/?saltenv=") {
        Some((dir, saltenv)) => file_server::files_under(context, saltenv, &format!("{dir}/"))
            .map(|names| HashType::Sha256.hex(names.join("\n").as_bytes()).ok()),
        None => file_server::digest_of(context, &service.saltenv, path),
    };
    digest.or_else(|error| if error.is::<Deferred>() { Err(error) } else { Ok(None) })
}

/// Returns the directories that a service's files and pillar come from, and whether each can be
/// listed.
fn roots_of(config: &Config, service: &Service) -> Map {
    let pillar = &config.pillar_roots;
    // The directories that `__env__` stands for come and go.
    let environments = pillar.environments().filter(|name| *name != "__env__");
    let mut dirs: Vec<_> = environments.filter_map(|name| pillar.of(name)).flatten().collect();
    if config.fileserver_backend.contains(&Backend::Roots) {
        dirs.extend(config.file_roots.of(&service.saltenv).unwrap_or_default());
    }
    let describe =
        |dir: &PathBuf| ((&*dir.to_string_lossy()).into(), fs::read_dir(dir).is_ok().into());
    dirs.iter().map(describe).collect()
}

/// Returns, for each thing that the definition names, the files of which one must be there.
pub(crate) fn named_files(service: &Service) -> Vec<Vec<String>> {
    let stems = service
        .state
        .iter()
        .flat_map(|state| state.split(','))
        .map(|sls| sls.trim().replace('.', "/"));
    let states =
        stems.map(|stem| vec![format!("salt://{stem}.sls"), format!("salt://{stem}/init.sls")]);
    service.sources.iter().map(|source| vec![source.clone()]).chain(states).collect()
}
