//! Keeps one lane to one master connected, and writes its outbox.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use saltern_common::lock;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::frames::{self, Hello, Welcome};
use super::outbox::SILENCE;
use super::{BUFFER_BYTES, HANDSHAKE_DEADLINE, Lane, Link, Links, Peer, tls};

const REDIAL_DELAY: Duration = Duration::from_millis(100);
const EXPIRY_INTERVAL: Duration = Duration::from_millis(200);

/// Runs until the master is removed.
pub(super) async fn run(links: Links, peer: Arc<Peer>, lane: Lane) {
    let link = peer.link(lane);
    let keep_connected = async {
        loop {
            let Err(error) = connect_and_send(&links, &peer, lane).await;
            *lock(&link.error) = Some(format!("{error:#}"));
            sleep(REDIAL_DELAY).await;
        }
    };
    let keep_expiring = async {
        loop {
            sleep(EXPIRY_INTERVAL).await;
            lock(&link.outbox).expire(Instant::now());
        }
    };
    tokio::select! {
        () = peer.removed.cancelled() => {}
        () = keep_connected => {}
        () = keep_expiring => {}
    }
}

async fn connect_and_send(links: &Links, peer: &Peer, lane: Lane) -> Result<Infallible> {
    let connected = timeout(HANDSHAKE_DEADLINE, connect(links, peer, lane)).await;
    let (connection, stream) = connected.ok().context("it does not answer")??;
    let link = peer.link(lane);
    *lock(&link.error) = None;
    let (reader, writer) = tokio::io::split(connection);
    let writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    tokio::select! {
        ended = write_messages(link, stream, writer) => ended,
        ended = read_acks(link, stream, BufReader::new(reader)) => ended,
    }
}

/// Returns the connection, and the stream that it carries.
async fn connect(links: &Links, peer: &Peer, lane: Lane) -> Result<(tls::Stream, u64)> {
    let own = &links.0;
    let address = lock(&peer.address).clone();
    let mut connection = own.tls.connect(TcpStream::connect(address).await?).await?;
    let stream = lock(&peer.link(lane).outbox).connected(Instant::now());
    let hello = Hello {
        version: frames::VERSION,
        from: own.name.clone(),
        incarnation: own.incarnation,
        address: own.address.clone(),
        to: peer.name.to_string(),
        lane,
        stream,
    };
    frames::tell(&mut connection, &hello).await?;
    let welcome: Welcome = frames::hear(&mut connection).await?;
    frames::check_version(welcome.version)?;
    ensure!(*welcome.name == *peer.name, "the master at its address is {}", welcome.name);
    peer.note_incarnation(welcome.incarnation);
    Ok((connection, stream))
}

async fn write_messages(
    link: &Link,
    stream: u64,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<Infallible> {
    let mut sent = 0;
    loop {
        let next = {
            let outbox = lock(&link.outbox);
            ensure!(outbox.stream() == stream, "the link is starting afresh");
            outbox.next(sent)
        };
        if let Some((number, message)) = next {
            frames::write(&mut writer, number, &message).await?;
            sent = number;
        } else {
            writer.flush().await?;
            link.filled.notified().await;
        }
    }
}

/// The other side acknowledges at intervals even if nothing was sent, so silence is a fault.
async fn read_acks(
    link: &Link,
    stream: u64,
    mut reader: impl AsyncRead + Unpin,
) -> Result<Infallible> {
    loop {
        let Ok(ack) = timeout(SILENCE, frames::hear(&mut reader)).await else {
            bail!("it does not answer");
        };
        let ack = ack.ok().context("the connection was closed")?;
        let mut outbox = lock(&link.outbox);
        ensure!(outbox.stream() == stream, "the link is starting afresh");
        outbox.acknowledge(ack, Instant::now());
    }
}
