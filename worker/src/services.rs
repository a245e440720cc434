//! The files that services are made from.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use saltern_common::crypto::HashType;
use saltern_common::{Map, Value, map};
use saltern_config::services::Service;
use saltern_config::settings::Backend;
use saltern_config::{Config, Loaded, Problem};
use saltern_store::git::Mirror;

use crate::context::Context;
use crate::files;

/// By service, a digest of each of its files, one of all pillar files, and its roots. `load` has, by
/// service, the further files that minions are known to fetch for it.
pub(crate) fn fingerprints(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let (config, mut of_pillar) = (context.config, DefaultHasher::new());
    for path in files::of_pillar(config) {
        (
            &path,
            fs::metadata(&path)
                .ok()
                .map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())),
        )
            .hash(&mut of_pillar);
    }
    for remote in config.git.pillar.iter().flatten() {
        Mirror::new(&config.cachedir, &remote.source)?
            .refs()?
            .map(|refs| (refs.branches, refs.tags))
            .hash(&mut of_pillar);
    }
    let of_service = |service: &Service| {
        let reported = load
            .field("sources")
            .field(&service.name)
            .as_list()
            .unwrap_or_default()
            .iter()
            .filter_map(Value::as_str);
        let digest = |source: &str| (source.into(), digest_of(context, service, source).into());
        let named = named_files(service).concat();
        let mut digests: Map =
            named.iter().map(String::as_str).chain(reported).map(digest).collect();
        digests.set("pillar", of_pillar.finish());
        ((&service.name).into(), digests.into())
    };
    let services = &config.saltern.services.0;
    let digests: Map = services.iter().map(of_service).collect();
    let roots = |service: &Service| ((&service.name).into(), roots_of(config, service).into());
    Ok(map! { "services" => digests, "roots" => services.iter().map(roots).collect::<Map>() }
        .into())
}

/// Of a file's content, or of the names under a directory that a state lists, as the extension makes them.
fn digest_of(context: &Context<'_>, service: &Service, source: &str) -> Option<String> {
    let path = source.trim_start_matches("salt://");
    if let Some((dir, saltenv)) = path.split_once("/?saltenv=") {
        let names = files::files_under(context, saltenv, &format!("{dir}/")).ok()?;
        return HashType::Sha256.hex(names.join("\n").as_bytes()).ok();
    }
    let found = files::find_served(context.config, &service.saltenv, path).ok()??;
    context.snapshot.files.digest(&found, context.config.hash_type).ok()
}

/// Whether each of the directories that a service's files and pillar come from can be listed.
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

/// For each thing that the definition names, the files of which one must be there.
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

pub fn missing_service_files(loaded: &Loaded) -> Vec<Problem> {
    let config = &loaded.config;
    let of_service = |service: &Service| {
        // A remote that has not been fetched may have it.
        let is_missing = |source: &String| {
            matches!(
                files::find_served(config, &service.saltenv, source.trim_start_matches("salt://")),
                Ok(None)
            )
        };
        let path = ["saltern", "services", &service.name].map(String::from);
        let problem = |files: Vec<String>| {
            loaded.files.problem(
                &path,
                format!(
                    "the service `{}` needs {}, which is not in `{}`",
                    service.name,
                    files.join(" or "),
                    service.saltenv
                ),
            )
        };
        named_files(service)
            .into_iter()
            .filter(|files| files.iter().all(is_missing))
            .map(problem)
            .collect::<Vec<_>>()
    };
    config.saltern.services.0.iter().flat_map(of_service).collect()
}
