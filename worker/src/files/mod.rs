//! The file server's commands.

mod cache;
mod listing;
mod roots;
mod upload;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use saltern_common::{Map, Value, map, python};

pub(crate) use cache::FileCache;
use listing::Listing;
pub(crate) use listing::walk;
use roots::Found;
pub(crate) use roots::{confine, is_ignored};
pub(crate) use upload::receive;

use crate::context::Context;
use crate::session::Caller;

pub(crate) fn environment_names<'a>(context: &Context<'a>) -> Vec<&'a str> {
    let mut names: Vec<_> = context.config.file_roots.environments().collect();
    names.sort_unstable();
    names
}

pub(crate) fn environments(context: &mut Context<'_>, _: &Caller, _: Map) -> Result<Value> {
    Ok(environment_names(context).into_iter().collect())
}

pub(crate) fn list_files(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    Ok(under_prefix(&load, &listing(context, &load)?.files))
}

pub(crate) fn list_dirs(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    Ok(under_prefix(&load, &listing(context, &load)?.dirs))
}

pub(crate) fn list_empty_dirs(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    Ok(under_prefix(&load, &listing(context, &load)?.empty_dirs))
}

pub(crate) fn list_links(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let listing = listing(context, &load)?;
    let links = listing.links.iter().filter(|(link, _)| link.starts_with(prefix(&load)));
    Ok(Value::Map(links.map(|(link, target)| (link.into(), target.into())).collect()))
}

pub(crate) fn find(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let describe = |found: Found| map! { "path" => &*found.path.to_string_lossy(), "rel" => &found.relative, "stat" => stat(&found), "back" => "roots" };
    Ok(locate(context, &load).map_or_else(|| map! { "path" => "", "rel" => "" }, describe).into())
}

pub(crate) fn hash(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    locate(context, &load).map_or(Ok("".into()), |found| digest(context, &found))
}

pub(crate) fn hash_and_stat(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let Some(found) = locate(context, &load) else { return Ok(vec!["".into(), Value::Nil].into()) };
    Ok(vec![digest(context, &found)?, stat(&found)].into())
}

pub(crate) fn chunk(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let (Some(found), Some(offset)) = (locate(context, &load), load.field("loc").as_int()) else {
        return Ok(map! { "data" => "", "dest" => "" }.into());
    };
    let mut file = File::open(&found.path)?;
    file.seek(SeekFrom::Start(offset))?;
    let mut data = Vec::new();
    file.take(context.config.file_buffer_size.count() as u64).read_to_end(&mut data)?;
    let mut reply = map! { "dest" => &found.relative };
    if load.field("gzip").is_truthy() && !data.is_empty() {
        let mut encoder = GzEncoder::new(
            Vec::new(),
            Compression::new(load.field("gzip").as_int().unwrap_or(1).min(9)),
        );
        encoder.write_all(&data)?;
        data = encoder.finish()?;
        reply.set("gzip", load.field("gzip"));
    }
    reply.set("data", data);
    Ok(reply.into())
}

fn environment(load: &Map) -> String {
    load.get("saltenv").map_or("base".into(), python::str)
}

fn locate(context: &Context<'_>, load: &Map) -> Option<Found> {
    let (mut path, mut environment) = (load.text("path")?, environment(load));
    // A leading `|` says that a `?` belongs to the name.
    if let Some(literal) = path.strip_prefix('|') {
        path = literal;
    } else if let Some((name, query)) = path.split_once('?') {
        path = name;
        environment = query
            .rsplit('&')
            .find_map(|option| option.strip_prefix("saltenv="))
            .map_or(environment, Into::into);
    }
    roots::find(context.config, &environment, path)
}

fn listing(context: &Context<'_>, load: &Map) -> Result<Arc<Listing>> {
    Ok(context.snapshot.files.listing(context.config, &environment(load))?)
}

fn prefix(load: &Map) -> &str {
    load.text("prefix").unwrap_or_default().trim_matches('/')
}

fn under_prefix<'a>(load: &Map, paths: impl IntoIterator<Item = &'a String>) -> Value {
    let prefix = prefix(load);
    paths.into_iter().filter(|path| path.starts_with(prefix)).collect()
}

fn digest(context: &Context<'_>, found: &Found) -> Result<Value> {
    let kind = context.config.hash_type;
    Ok(map! { "hash_type" => kind.name(), "hsum" => context.snapshot.files.digest(found, kind)? }
        .into())
}

/// Python's `os.stat`, as a list.
fn stat(found: &Found) -> Value {
    let file = &found.metadata;
    let identity = [
        file.mode().into(),
        file.ino(),
        file.dev(),
        file.nlink(),
        file.uid().into(),
        file.gid().into(),
        file.size(),
    ];
    identity
        .map(Value::from)
        .into_iter()
        .chain([file.atime(), file.mtime(), file.ctime()].map(Value::from))
        .collect()
}
