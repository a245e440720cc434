//! Takes the connections of other masters, and passes each of their messages on once.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use saltern_common::lock;
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::frames::{self, Ack, Hello, Welcome};
use super::{BUFFER_BYTES, Delivery, HANDSHAKE_DEADLINE, Incoming, Link, Links, Peer, tls};

/// Anyone can begin a handshake, so only this many are under way.
const MAX_HANDSHAKES: usize = 64;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const ACK_INTERVAL: Duration = Duration::from_millis(500);
/// The kernel ends a connection whose acknowledgements stay undelivered for this long.
const DEAD_PEER_TIME: Duration = Duration::from_secs(30);

/// How far one stream of another master has come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Inbox {
    pub(super) stream: u64,
    pub(super) ack: Ack,
    /// The last message that was passed on. After an upgrade, what is not done is taken again.
    #[serde(skip)]
    received: u64,
}

/// This never returns.
pub(super) async fn accept(links: Links, listener: TcpListener) {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(permit) = Arc::clone(&handshakes).try_acquire_owned() else { continue };
        let links = links.clone();
        tokio::spawn(async move {
            let Err(error) = serve(&links, stream, permit).await;
            log::debug!("the link from {address} has ended: {error:#}");
        });
    }
}

async fn serve(
    links: &Links,
    stream: TcpStream,
    permit: OwnedSemaphorePermit,
) -> Result<Infallible> {
    let (connection, hello) = timeout(HANDSHAKE_DEADLINE, welcome(links, stream)).await??;
    drop(permit);
    let peer = links.add(&hello.from, &hello.address);
    peer.note_incarnation(hello.incarnation);
    let link = peer.link(hello.lane);
    let replaced = peer.removed.child_token();
    let earlier = std::mem::replace(&mut *lock(&link.reader), replaced.clone());
    earlier.cancel();
    {
        let mut inbox = lock(&link.inbox);
        if inbox.stream != hello.stream {
            *inbox = Inbox { stream: hello.stream, ..Inbox::default() };
        }
    }
    let (reader, writer) = tokio::io::split(connection);
    let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    tokio::select! {
        biased;
        ended = until_replaced(&replaced) => ended,
        ended = write_acks(link, BufWriter::new(writer)) => ended,
        ended = read_messages(links, &peer, &hello, reader) => ended,
    }
}

async fn until_replaced(replaced: &CancellationToken) -> Result<Infallible> {
    replaced.cancelled().await;
    anyhow::bail!("a newer connection has taken its place")
}

async fn welcome(links: &Links, stream: TcpStream) -> Result<(tls::Stream, Hello)> {
    let own = &links.0;
    SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_PEER_TIME))?;
    let mut connection = own.tls.accept(stream).await?;
    let hello: Hello = frames::hear(&mut connection).await?;
    let welcome =
        Welcome { version: frames::VERSION, name: own.name.clone(), incarnation: own.incarnation };
    frames::tell(&mut connection, &welcome).await?;
    frames::check_version(hello.version)?;
    ensure!(hello.to == own.name && hello.from != own.name, "it is meant for another master");
    Ok((connection, hello))
}

async fn read_messages(
    links: &Links,
    peer: &Arc<Peer>,
    hello: &Hello,
    mut reader: impl AsyncRead + Unpin,
) -> Result<Infallible> {
    let Hello { lane, stream, .. } = *hello;
    loop {
        let (number, body) = frames::read(&mut reader).await?;
        let room = links.0.consumers[lane as usize].reserve().await.context("nobody reads it")?;
        let mut inbox = lock(&peer.link(lane).inbox);
        if number > inbox.received.max(inbox.ack.done) {
            inbox.received = number;
            let delivery = Delivery { peer: Arc::clone(peer), lane, stream, number };
            room.send(Incoming { body, delivery });
        }
    }
}

async fn write_acks(link: &Link, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible> {
    loop {
        let ack = lock(&link.inbox).ack;
        frames::tell(&mut writer, &ack).await?;
        let _ = timeout(ACK_INTERVAL, link.done.notified()).await;
    }
}
