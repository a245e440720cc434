//! What goes over a connection. The caller sends a [`Hello`] and gets a [`Welcome`]. From then on
//! it sends numbered messages, and gets [`Ack`]s.

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Lane;

/// The version that this release speaks, and the oldest that it understands.
pub(super) const VERSION: u32 = 1;
const OLDEST_VERSION: u32 = 1;
pub const MAX_MESSAGE: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) version: u32,
    pub(super) from: String,
    pub(super) incarnation: u64,
    /// Where the caller can be called.
    pub(super) address: String,
    pub(super) to: String,
    pub(super) lane: Lane,
    /// The numbers of messages count within this stream, over any number of connections.
    pub(super) stream: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) version: u32,
    pub(super) name: String,
    /// This changes when the master restarts, and stays when it is upgraded.
    pub(super) incarnation: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Ack {
    /// Every message up to this one has been dealt with.
    pub(super) done: u64,
    /// The last message that could not be stored.
    pub(super) failed: u64,
}

/// A newer release goes on speaking this version, or refuses it from its own side.
pub(super) fn check_version(version: u32) -> Result<()> {
    ensure!(version >= OLDEST_VERSION, "its saltern is too old for this one; upgrade it");
    Ok(())
}

pub(super) async fn write(
    writer: &mut (impl AsyncWrite + Unpin),
    number: u64,
    body: &[u8],
) -> Result<()> {
    writer.write_u64(number).await?;
    writer.write_u32(body.len().try_into()?).await?;
    Ok(writer.write_all(body).await?)
}

pub(super) async fn read(reader: &mut (impl AsyncRead + Unpin)) -> Result<(u64, Bytes)> {
    let number = reader.read_u64().await?;
    let length = reader.read_u32().await? as usize;
    ensure!(length <= MAX_MESSAGE, "it sent a message of {length} bytes");
    let mut body = vec![0; length];
    reader.read_exact(&mut body).await?;
    Ok((number, body.into()))
}

/// Sends a frame that has no number, at once.
pub(super) async fn tell(
    writer: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> Result<()> {
    write(writer, 0, &rmp_serde::to_vec_named(value)?).await?;
    Ok(writer.flush().await?)
}

pub(super) async fn hear<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    Ok(rmp_serde::from_slice(&read(reader).await?.1)?)
}
