//! The file server's commands.

mod hosted;
mod upload;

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

pub(crate) use upload::receive;

use crate::context::{Context, Deferred};
use crate::files::{FoundFile, Listing, Root, environment_names, find_served};
use crate::session::Caller;

/// Hashing this much takes about as long as a whole batch of other lookups.
const LARGE_FILE: u64 = 1 << 20;

pub(crate) fn environments(context: &mut Context<'_>, caller: &Caller, _: Map) -> Result<Value> {
    all_environments(context).map(Value::from_iter).or_else(|error| no_list(caller, error))
}

pub(crate) fn all_environments(context: &Context<'_>) -> Result<BTreeSet<String>> {
    let hosted = hosted::list(context, "envs", "", "")?;
    Ok(environment_names(context.config)?.into_iter().chain(hosted).collect())
}

pub(crate) fn list_files(context: &Context<'_>, caller: &Caller, load: &Map) -> Result<Vec<u8>> {
    list(context, caller, load, "file_list", |listing| &listing.files)
}

pub(crate) fn list_dirs(context: &Context<'_>, caller: &Caller, load: &Map) -> Result<Vec<u8>> {
    list(context, caller, load, "dir_list", |listing| &listing.dirs)
}

pub(crate) fn list_empty_dirs(
    context: &Context<'_>,
    caller: &Caller,
    load: &Map,
) -> Result<Vec<u8>> {
    list(context, caller, load, "file_list_emptydirs", |listing| &listing.empty_dirs)
}

pub(crate) fn list_links(context: &Context<'_>, caller: &Caller, load: &Map) -> Result<Vec<u8>> {
    let environment = environment(load);
    let links = || {
        if let Some(links) = hosted::links(context, &environment, prefix(load))? {
            return Ok(links);
        }
        let listing = listing(context, &environment, prefix(load))?;
        let links = listing.links.iter().filter(|(link, _)| link.starts_with(prefix(load)));
        Ok(links.map(|(link, target)| (link.into(), target.into())).collect())
    };
    Ok(msgpack::encode(&links().map(Value::Map).or_else(|error| no_list(caller, error))?))
}

pub(crate) fn find(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let found = match locate(context, "find", &load)? {
        Place::Native(found) => found,
        Place::Hosted(answer) => return Ok(answer),
        Place::Nowhere => return Ok(map! { "path" => "", "rel" => "" }.into()),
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
    match locate(context, "hash", &load)? {
        Place::Native(found) => digest(context, &found),
        Place::Hosted(answer) => Ok(answer),
        Place::Nowhere => Ok("".into()),
    }
}

pub(crate) fn hash_and_stat(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    match locate(context, "hash_and_stat", &load)? {
        Place::Native(found) => Ok(vec![digest(context, &found)?, stat(&found)].into()),
        Place::Hosted(answer) => Ok(answer),
        Place::Nowhere => Ok(vec!["".into(), Value::Nil].into()),
    }
}

pub(crate) fn chunk(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let nothing = || Ok(map! { "data" => "", "dest" => "" }.into());
    let Some(offset) = load.field("loc").as_int() else { return nothing() };
    let found = match locate(context, "chunk", &load)? {
        Place::Native(found) => found,
        Place::Hosted(answer) => return Ok(answer),
        Place::Nowhere => return nothing(),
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
    let hosted = hosted::list(context, "file_list", saltenv, dir)?;
    let listing = listing(context, saltenv, dir.trim_matches('/'))?;
    let native = listing.files.iter().filter(|path| path.starts_with(dir)).cloned();
    Ok(BTreeSet::from_iter(native.chain(hosted)).into_iter().collect())
}

fn environment(load: &Map) -> String {
    load.get("saltenv").map_or("base".into(), python::str)
}

/// Where a file is.
enum Place {
    Native(FoundFile),
    /// A plug-in has the file, and has given this answer.
    Hosted(Value),
    Nowhere,
}

/// `command` is what a plug-in is asked, if the file is its own.
fn locate(context: &Context<'_>, command: &str, load: &Map) -> Result<Place> {
    let path = load.text("path").unwrap_or_default();
    let native = find_served(context.config, &environment(load), path)?;
    Ok(match hosted::ask_for_file(context, command, load, native.as_ref())? {
        Some(answer) => Place::Hosted(answer),
        None => native.map_or(Place::Nowhere, Place::Native),
    })
}

/// Does as [`find_served`] for all backends. A plug-in's file is copied to the disk.
pub(crate) fn find_on_disk(
    context: &Context<'_>,
    saltenv: &str,
    path: &str,
) -> Result<Option<FoundFile>> {
    Ok(match locate(context, "copy", &map! { "path" => path, "saltenv" => saltenv })? {
        Place::Native(found) => Some(found),
        Place::Hosted(copy) => Root::plain("".into()).find(&python::str(&copy))?,
        Place::Nowhere => None,
    })
}

/// Returns the digest that a minion would be told, if there is such a file.
pub(crate) fn digest_of(
    context: &Context<'_>,
    saltenv: &str,
    path: &str,
) -> Result<Option<String>> {
    Ok(match locate(context, "hash", &map! { "path" => path, "saltenv" => saltenv })? {
        Place::Native(found) => {
            Some(context.snapshot.files.digest(&found, context.config.hash_type)?)
        }
        Place::Hosted(hash) => hash.field("hsum").as_str().map(Into::into),
        Place::Nowhere => None,
    })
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
    command: &str,
    paths_of: fn(&Listing) -> &BTreeSet<String>,
) -> Result<Vec<u8>> {
    let environment = environment(load);
    let packed = || {
        let hosted = hosted::list(context, command, &environment, prefix(load))?;
        let listing = listing(context, &environment, prefix(load))?;
        let mut paths = under_prefix(load, paths_of(&listing));
        if !hosted.is_empty() {
            paths.extend(hosted.iter().map(String::as_str));
            paths.sort_unstable();
            paths.dedup();
        }
        Ok(msgpack::encode_texts(&paths))
    };
    packed().or_else(|error| Ok(msgpack::encode(&no_list(caller, error)?)))
}

/// A minion reads the usual reply to a failure, an empty text, as an empty list, and deletes what
/// that lacks. Nil makes its sync or its state fail instead.
fn no_list(caller: &Caller, error: anyhow::Error) -> Result<Value> {
    if error.is::<Deferred>() {
        return Err(error);
    }
    log::error!("{} gets no list of files: {error:#}", caller.id);
    Ok(Value::Nil)
}

fn prefix(load: &Map) -> &str {
    load.text("prefix").unwrap_or_default().trim_matches('/')
}

fn under_prefix<'a>(load: &Map, paths: &'a BTreeSet<String>) -> Vec<&'a str> {
    let prefix = prefix(load);
    let from_prefix = paths.range::<str, _>((Included(prefix), Unbounded)).map(String::as_str);
    // On some processors, comparing with an empty text costs more than packing the path.
    from_prefix.take_while(|path| prefix.is_empty() || path.starts_with(prefix)).collect()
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
