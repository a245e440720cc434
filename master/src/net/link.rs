//! The reading side of one ZMTP connection, with its deadlines and its share of memory.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use saltern_common::zmtp::{self, Decoder, Incoming, SocketType};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

/// For all the large messages in memory together. When it is spent, further senders wait.
pub(super) const BUDGET: usize = 256 << 20;
/// A message up to this size needs none of the budget.
const SMALL: usize = 64 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The longest silence in the middle of a message.
const STALL: Duration = Duration::from_secs(15);
/// For one message, to be read or to be written.
pub(super) const TRANSFER: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Protocol(#[from] zmtp::Error),
    #[error("it took too long {0}")]
    Slow(&'static str),
    #[error("it does not read its jobs")]
    Backlog,
}

pub(super) struct Link<'a> {
    stream: OwnedReadHalf,
    decoder: Decoder,
    buffer: BytesMut,
    budget: &'a Semaphore,
    /// Held for the latest message, until the next is asked for.
    share: Option<SemaphorePermit<'a>>,
}

impl Fault {
    pub(super) fn level(&self) -> log::Level {
        match self {
            Self::Io(_) => log::Level::Debug,
            Self::Backlog | Self::Protocol(zmtp::Error::TooLarge { .. }) => log::Level::Warn,
            Self::Protocol(_) | Self::Slow(_) => log::Level::Info,
        }
    }
}

impl<'a> Link<'a> {
    pub(super) async fn open(
        stream: TcpStream,
        own_type: SocketType,
        budget: &'a Semaphore,
    ) -> Result<(Self, OwnedWriteHalf), Fault> {
        let (stream, mut writer) = stream.into_split();
        let mut link = Self {
            stream,
            decoder: Decoder::new(own_type),
            buffer: BytesMut::new(),
            budget,
            share: None,
        };
        let handshake = async {
            writer.write_all(&zmtp::handshake(own_type)).await?;
            link.next().await?.ok_or(Fault::Io(io::ErrorKind::UnexpectedEof.into()))
        };
        timeout(HANDSHAKE, handshake).await.map_err(|_| Fault::Slow("over its handshake"))??;
        Ok((link, writer))
    }

    pub(super) fn peer_knows_ping(&self) -> bool {
        self.decoder.peer_knows_ping()
    }

    /// Whether any of a message has arrived. `next` loses nothing if it is cancelled, so this can be
    /// asked after giving up on it.
    pub(super) fn has_more(&mut self) -> bool {
        !self.buffer.is_empty()
            || self.decoder.declared() > 0
            || self.read_now(1).is_ok_and(|count| count > 0)
    }

    /// `None` once the peer has closed the connection.
    pub(super) async fn next(&mut self) -> Result<Option<Incoming>, Fault> {
        self.share.take_if(|_| self.decoder.declared() == 0);
        let mut deadline = None;
        loop {
            if let Some(incoming) = self.decoder.decode(&mut self.buffer)? {
                return Ok(Some(incoming));
            }
            let declared = self.decoder.declared();
            if self.buffer.is_empty() && declared == 0 {
                // An idle connection holds no buffer.
                self.buffer = BytesMut::new();
                self.stream.readable().await?;
            } else {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + TRANSFER);
                timeout_at(deadline, self.pay_for(declared))
                    .await
                    .map_err(|_| Fault::Slow("to get memory for a large message"))?;
                let patience = deadline.min(Instant::now() + STALL);
                timeout_at(patience, self.stream.readable())
                    .await
                    .map_err(|_| Fault::Slow("over a message"))??;
            }
            let wanted = if self.share.is_some() { declared } else { declared.min(SMALL) };
            match self.read_now(wanted.saturating_sub(self.buffer.len())) {
                Ok(0) => return Ok(None),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                // A peer that always has more must not keep the thread to itself.
                _ => tokio::task::coop::consume_budget().await,
            }
        }
    }

    /// Declaring a size is free, so a share is taken only once the bytes really come.
    async fn pay_for(&mut self, declared: usize) {
        let is_large = declared > SMALL && self.buffer.len() + self.decoder.held() >= SMALL;
        if is_large && self.share.as_ref().is_none_or(|share| share.num_permits() < declared) {
            self.share = None;
            self.share = self.budget.acquire_many(declared as u32).await.ok();
        }
    }

    fn read_now(&mut self, wanted: usize) -> io::Result<usize> {
        self.buffer.reserve(wanted.max(4096));
        self.stream.try_read_buf(&mut self.buffer)
    }
}
