//! The requests of a highstate, in the number and order that a stock 3006 minion was recorded to
//! make them for ten SLS files that each manage one file.

use std::collections::HashMap;

use anyhow::Result;
use saltern_common::{Map, Value, map, python};

use super::channel::Channel;
use super::profile::fill;

/// A minion looks for each kind of custom module before it reads its states.
const FILE_LISTS: usize = 18;
/// A highstate reads this many SLS files, and manages this many other files.
const FILES_OF_A_KIND: usize = 10;
/// A minion sends its whole configuration, to learn of states that no top file names.
const CONFIGURATION_BYTES: usize = 11_000;
const USUAL_RETURN_BYTES: usize = 200_000;
/// One minion in this many has a large return.
const LARGE_RETURN_EVERY: u32 = 100;
const LARGE_RETURN_BYTES: usize = 5_000_000;

/// The hash of each file that the minion has fetched.
#[derive(Default)]
pub(super) struct FileCache(HashMap<String, Value>);

/// Makes the requests that follow the pillar, and returns the result of the states.
pub(super) async fn run(
    channel: &mut Channel<'_>,
    cache: &mut FileCache,
    number: u32,
) -> Result<Value> {
    channel.request("_master_opts", Map::new()).await?;
    channel.request("_file_envs", Map::new()).await?;
    let mut paths = list(channel).await?;
    if paths.iter().any(|path| path == "top.sls") {
        cache.fetch(channel, "top.sls").await?;
    }
    let options = map! { "saltenv" => Value::Nil, "padding" => "x".repeat(CONFIGURATION_BYTES) };
    channel.request("_master_tops", map! { "opts" => options }).await?;
    for _ in 1..FILE_LISTS {
        list(channel).await?;
    }

    paths.retain(|path| !path.starts_with('_') && path != "top.sls");
    let (states, managed): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.ends_with(".sls"));
    for path in states.into_iter().take(FILES_OF_A_KIND) {
        cache.fetch(channel, path).await?;
    }
    for path in managed.into_iter().take(FILES_OF_A_KIND) {
        // `file.managed` asks for the hash once for itself, and once more to fetch the file.
        channel.request("_file_hash", about(path)).await?;
        cache.fetch(channel, path).await?;
    }

    let is_large = number.is_multiple_of(LARGE_RETURN_EVERY);
    Ok(fill(if is_large { LARGE_RETURN_BYTES } else { USUAL_RETURN_BYTES }, state_result).into())
}

impl FileCache {
    async fn fetch(&mut self, channel: &mut Channel<'_>, path: &str) -> Result<()> {
        let hash = channel.request("_file_hash", about(path)).await?;
        channel.request("_file_find", about(path)).await?;
        if self.0.get(path) == Some(&hash) {
            return Ok(());
        }
        // A minion knows the end of a file by an empty chunk.
        let mut offset = 0;
        loop {
            let mut fields = about(path);
            fields.set("loc", offset);
            let chunk = channel.request("_serve_file", fields).await?;
            match chunk.field("data").as_bytes() {
                Some(data) if !data.is_empty() => offset += data.len() as u64,
                _ => break,
            }
        }
        self.0.insert(path.into(), hash);
        Ok(())
    }
}

async fn list(channel: &mut Channel<'_>) -> Result<Vec<String>> {
    let paths = channel.request("_file_list", map! { "saltenv" => "base", "prefix" => "" }).await?;
    Ok(paths.as_list().unwrap_or_default().iter().map(python::str).collect())
}

fn about(path: &str) -> Map {
    map! { "path" => path, "saltenv" => "base" }
}

fn state_result(index: usize) -> (String, Map) {
    let path = format!("/etc/app/conf.d/part{index}.conf");
    let result = map! {
        "changes" => Map::new(),
        "comment" => format!("File {path} is in the correct state"),
        "name" => &path,
        "result" => true,
        "__sls__" => "app.files",
        "__run_num__" => index as u64,
        "start_time" => "02:00:00.123456",
        "duration" => 12.345,
        "__id__" => &path,
    };
    (format!("file_|-{path}_|-{path}_|-managed"), result)
}
