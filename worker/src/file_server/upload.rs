//! A minion uploads a file, into a directory of its own.

use std::fs::OpenOptions;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::Result;
use nix::fcntl::OFlag;
use saltern_common::{Map, Value};
use saltern_store::disk::{self, At};

use crate::context::Context;
use crate::files::confine;
use crate::session::Caller;

pub(crate) fn receive(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let config = context.config;
    let steps: Option<Vec<_>> =
        load.field("path").as_list().and_then(|steps| steps.iter().map(Value::as_str).collect());
    let relative = steps.and_then(|steps| confine(&steps.join("/")));
    let (Some(relative), Some(offset), Some(data)) =
        (relative, load.field("loc").as_int::<u64>(), load.field("data").as_bytes())
    else {
        return Ok(false.into());
    };
    let max_size = (config.file_recv_max_size.count() as u64) << 20;
    if !config.file_recv || offset.saturating_add(data.len() as u64) > max_size {
        log::warn!(
            "refused an upload from {}: file_recv is off, or the file is over file_recv_max_size",
            caller.id
        );
        return Ok(false.into());
    }

    let path =
        config.cachedir.join("minions").join(caller.id.as_str()).join("files").join(relative);
    disk::create_dir(path.parent().unwrap_or(&path), disk::SHARED_DIR)?;
    // The data is written at its offset and not appended, so that a repeat does no harm.
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(offset == 0)
        .custom_flags(OFlag::O_NOFOLLOW.bits())
        .open(&path);
    file.and_then(|file| file.write_all_at(data, offset)).at(&path)?;
    Ok(true.into())
}
