//! The peer's end of a ZMTP connection.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use saltern_common::zmtp::{self, Decoder, Incoming, SocketType};
use saltern_common::{Map, Value, msgpack};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// As long as a stock minion waits.
const REPLY_DEADLINE: Duration = Duration::from_secs(60);

pub struct Socket {
    stream: TcpStream,
    decoder: Decoder,
    buffer: BytesMut,
    /// What came while a ping was unanswered.
    early: VecDeque<Incoming>,
}

impl Socket {
    pub async fn connect(address: SocketAddr, own_type: SocketType) -> Result<Self> {
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let mut socket = Self {
                stream,
                decoder: Decoder::new(own_type),
                buffer: BytesMut::new(),
                early: VecDeque::new(),
            };
            socket.send(&zmtp::handshake(own_type)).await?;
            socket.next().await.map(|_ready| socket)
        };
        timeout(REPLY_DEADLINE, connect)
            .await?
            .with_context(|| format!("cannot connect to {address}"))
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(bytes).await?)
    }

    /// The last frame of the next message. Pings are answered on the way.
    pub async fn receive(&mut self) -> Result<Bytes> {
        loop {
            match self.next().await? {
                Incoming::Message(mut frames) => return frames.pop().context("an empty message"),
                Incoming::Ping(context) => self.send(&zmtp::pong(&context)).await?,
                _ => {}
            }
        }
    }

    /// Returns once the peer has read all that was sent before.
    pub async fn ping(&mut self) -> Result<()> {
        self.send(&zmtp::ping()).await?;
        let mut early = VecDeque::new();
        loop {
            match self.next().await? {
                Incoming::Alive => break,
                other => early.push_back(other),
            }
        }
        self.early = early;
        Ok(())
    }

    pub async fn request(&mut self, envelope: &Map) -> Result<Value> {
        self.send(&zmtp::message(&[Vec::new(), msgpack::encode_map(envelope)])).await?;
        Ok(msgpack::decode(
            &timeout(REPLY_DEADLINE, self.receive())
                .await
                .context("the master does not answer")??,
        )?)
    }

    async fn next(&mut self) -> Result<Incoming> {
        loop {
            if let Some(incoming) = self
                .early
                .pop_front()
                .map_or_else(|| self.decoder.decode(&mut self.buffer), |early| Ok(Some(early)))?
            {
                return Ok(incoming);
            }
            self.buffer
                .reserve(self.decoder.declared().saturating_sub(self.buffer.len()).max(2048));
            ensure!(
                self.stream.read_buf(&mut self.buffer).await? > 0,
                "the master closed the connection"
            );
        }
    }
}
