//! The file server's commands. Pillar, reactions and services also read their files through the
//! modules below.

mod cache;
mod git;
mod history;
mod links;
mod listing;
mod roots;
mod tree;
mod upload;
mod walk;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Bound::{Included, Unbounded};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use saltern_common::ipc::{Lane, SMALL_MESSAGE};
use saltern_common::{Map, Value, map, msgpack, python};

pub(crate) use cache::{FileCache, FileStamp};
pub(crate) use history::RootGuard;
use listing::Listing;
pub(crate) use roots::{
    FoundFile, Root, confine, environment_names, find_served, pillar_files, pillar_sls_files,
    roots_of,
};
pub(crate) use tree::{Tree, read_template};
pub(crate) use upload::receive;

use crate::context::{Context, Deferred};
use crate::session::Caller;

/// Hashing this much takes about as long as a whole batch of other lookups.
const LARGE_FILE: u64 = 1 << 20;

pub(crate) fn environments(context: &mut Context<'_>, caller: &Caller, _: Map) -> Result<Value> {
    let names = environment_names(context.config).map(Value::from_iter);
    Ok(names.unwrap_or_else(|error| no_list(caller, &error)))
}

pub(crate) fn list_files(context: &Context<'_>, caller: &Caller, load: &Map) -> Vec<u8> {
    list(context, caller, load, |listing| under_prefix(load, &listing.files))
}

pub(crate) fn list_dirs(context: &Context<'_>, caller: &Caller, load: &Map) -> Vec<u8> {
    list(context, caller, load, |listing| under_prefix(load, &listing.dirs))
}

pub(crate) fn list_empty_dirs(context: &Context<'_>, caller: &Caller, load: &Map) -> Vec<u8> {
    list(context, caller, load, |listing| under_prefix(load, &listing.empty_dirs))
}

pub(crate) fn list_links(context: &Context<'_>, caller: &Caller, load: &Map) -> Vec<u8> {
    list(context, caller, load, |listing| {
        let links = listing.links.iter().filter(|(link, _)| link.starts_with(prefix(load)));
        msgpack::encode_map(&links.map(|(link, target)| (link.into(), target.into())).collect())
    })
}

pub(crate) fn find(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let Some(found) = locate(context, &load)? else {
        return Ok(map! { "path" => "", "rel" => "" }.into());
    };
    let description = map! {
        "path" => &*found.path.to_string_lossy(),
        "rel" => &found.relative,
        "stat" => stat(&found),
        "back" => if found.is_git { "gitfs" } else { "roots" },
    };
    Ok(description.into())
}

pub(crate) fn hash(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    match locate(context, &load)? {
        Some(found) => digest(context, &found),
        None => Ok("".into()),
    }
}

pub(crate) fn hash_and_stat(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let Some(found) = locate(context, &load)? else {
        return Ok(vec!["".into(), Value::Nil].into());
    };
    Ok(vec![digest(context, &found)?, stat(&found)].into())
}

pub(crate) fn chunk(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let (Some(found), Some(offset)) = (locate(context, &load)?, load.field("loc").as_int()) else {
        return Ok(map! { "data" => "", "dest" => "" }.into());
    };
    let most = context.config.file_buffer_size.count() as u64;
    let expected = most.min(found.metadata.len().saturating_sub(offset)) as usize;
    // Small files must not wait while slow links take large ones.
    if expected > SMALL_MESSAGE && context.lane != Lane::Downloads {
        return Err(Deferred::ToLane(Lane::Downloads).into());
    }
    let mut file = File::open(&found.path)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut data = Vec::with_capacity(expected);
    file.take(most).read_to_end(&mut data)?;

    let mut reply = map! { "dest" => &found.relative };
    if load.field("gzip").is_truthy() && !data.is_empty() {
        let level = load.field("gzip").as_int().unwrap_or(1).min(9);
        let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
        encoder.write_all(&data)?;
        data = encoder.finish()?;
        reply.set("gzip", load.field("gzip"));
    }
    reply.set("data", data);
    Ok(reply.into())
}

/// Returns the files under `dir`, sorted. `dir` ends in a slash.
pub(crate) fn files_under(context: &Context<'_>, saltenv: &str, dir: &str) -> Result<Vec<String>> {
    let listing = listing(context, saltenv, dir.trim_matches('/'))?;
    Ok(listing.files.iter().filter(|path| path.starts_with(dir)).cloned().collect())
}

fn environment(load: &Map) -> String {
    load.get("saltenv").map_or("base".into(), python::str)
}

fn locate(context: &Context<'_>, load: &Map) -> Result<Option<FoundFile>> {
    find_served(context.config, &environment(load), load.text("path").unwrap_or_default())
}

fn listing(context: &Context<'_>, environment: &str, prefix: &str) -> Result<Arc<Listing>> {
    let files = &context.snapshot.files;
    let listing = files.listing_since(context.config, environment, context.received)?;
    listing.ensure_complete(prefix)?;
    Ok(listing)
}

fn list(
    context: &Context<'_>,
    caller: &Caller,
    load: &Map,
    pack: impl Fn(&Listing) -> Vec<u8>,
) -> Vec<u8> {
    match listing(context, &environment(load), prefix(load)) {
        Ok(listing) => pack(&listing),
        Err(error) => msgpack::encode(&no_list(caller, &error)),
    }
}

/// A minion reads the usual reply to a failure, an empty text, as an empty list, and deletes what
/// that lacks. Nil makes its sync or its state fail instead.
fn no_list(caller: &Caller, error: &anyhow::Error) -> Value {
    log::error!("{} gets no list of files: {error:#}", caller.id);
    Value::Nil
}

fn prefix(load: &Map) -> &str {
    load.text("prefix").unwrap_or_default().trim_matches('/')
}

fn under_prefix(load: &Map, paths: &BTreeSet<String>) -> Vec<u8> {
    let prefix = prefix(load);
    let from_prefix = paths.range::<str, _>((Included(prefix), Unbounded)).map(String::as_str);
    // On some processors, comparing with an empty text costs more than packing the path.
    let under = from_prefix.take_while(|path| prefix.is_empty() || path.starts_with(prefix));
    msgpack::encode_texts(&under.collect::<Vec<_>>())
}

fn digest(context: &Context<'_>, found: &FoundFile) -> Result<Value> {
    let files = &context.snapshot.files;
    let kind = context.config.hash_type;
    let is_slow = || found.metadata.len() > LARGE_FILE && files.known_digest(found).is_none();
    if context.others_wait && is_slow() {
        return Err(Deferred::UntilAlone.into());
    }
    Ok(map! { "hash_type" => kind.name(), "hsum" => files.digest(found, kind)? }.into())
}

/// Returns what Python's `os.stat` would, as a list.
fn stat(found: &FoundFile) -> Value {
    let file = &found.metadata;
    // git keeps only whether a file is executable; the rest of a checkout's mode is our umask.
    if found.is_git {
        let is_executable = file.mode() & 0o100 != 0;
        return Value::from_iter([if is_executable { 0o100_755 } else { 0o100_644 }]);
    }
    let identity = [
        file.mode().into(),
        file.ino(),
        file.dev(),
        file.nlink(),
        file.uid().into(),
        file.gid().into(),
        file.size(),
    ];
    let times = [file.atime(), file.mtime(), file.ctime()];
    identity.map(Value::from).into_iter().chain(times.map(Value::from)).collect()
}
