//! The files that services are made from.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use saltern_common::{Map, Value, map};
use saltern_config::services::Service;
use saltern_config::{Loaded, Problem};
use saltern_store::git::Mirror;

use crate::context::Context;
use crate::files;

/// By service, a digest of each of its files, and one of all pillar files. `load` has, by service,
/// the further files that minions are known to fetch for it.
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
        let digest = |source: &str| {
            let found =
                files::find_served(config, &service.saltenv, source.trim_start_matches("salt://"))
                    .ok()
                    .flatten();
            let digest = found
                .and_then(|found| context.snapshot.files.digest(&found, config.hash_type).ok());
            (source.into(), digest.into())
        };
        let named = named_files(service).concat();
        let mut digests: Map =
            named.iter().map(String::as_str).chain(reported).map(digest).collect();
        digests.set("pillar", of_pillar.finish());
        ((&service.name).into(), digests.into())
    };
    Ok(map! { "services" => config.saltern.services.0.iter().map(of_service).collect::<Map>() }
        .into())
}

/// For each thing that the definition names, the files of which one must be there.
fn named_files(service: &Service) -> Vec<Vec<String>> {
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
