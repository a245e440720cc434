//! The client's end of a ZMTP connection.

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

/// A stock minion waits this long too.
const REPLY_DEADLINE: Duration = Duration::from_secs(60);
const MIN_READ_SIZE: usize = 2048;

pub struct Socket {
    stream: TcpStream,
    decoder: Decoder,
    buffer: BytesMut,
    /// The messages that arrived while [`ping`](Self::ping) waited for its answer.
    backlog: VecDeque<Incoming>,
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
                backlog: VecDeque::new(),
            };
            socket.send(&zmtp::handshake(own_type)).await?;
            // The first thing to arrive is the end of the master's handshake.
            socket.next().await?;
            anyhow::Ok(socket)
        };
        timeout(REPLY_DEADLINE, connect)
            .await?
            .with_context(|| format!("cannot connect to {address}"))
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(bytes).await?)
    }

    /// Returns the last frame of the next message, and answers any ping that comes before it.
    pub async fn receive(&mut self) -> Result<Bytes> {
        loop {
            match self.next().await? {
                Incoming::Message(mut frames) => return frames.pop().context("an empty message"),
                Incoming::Ping(context) => self.send(&zmtp::pong(&context)).await?,
                _ => {}
            }
        }
    }

    /// Returns once the master has read everything that was sent before.
    pub async fn ping(&mut self) -> Result<()> {
        self.send(&zmtp::ping()).await?;
        let mut backlog = VecDeque::new();
        loop {
            match self.next().await? {
                Incoming::Alive => break,
                other => backlog.push_back(other),
            }
        }
        self.backlog = backlog;
        Ok(())
    }

    /// Sends a request as a REQ socket does, and waits for the reply.
    pub async fn request(&mut self, envelope: &Map) -> Result<Value> {
        self.send(&zmtp::message(&[Vec::new(), msgpack::encode_map(envelope)])).await?;
        let reply = timeout(REPLY_DEADLINE, self.receive()).await;
        let frame = reply.context("the master does not answer")??;
        Ok(msgpack::decode(&frame)?)
    }

    async fn next(&mut self) -> Result<Incoming> {
        if let Some(incoming) = self.backlog.pop_front() {
            return Ok(incoming);
        }
        loop {
            if let Some(incoming) = self.decoder.decode(&mut self.buffer)? {
                return Ok(incoming);
            }
            let missing = self.decoder.declared().saturating_sub(self.buffer.len());
            self.buffer.reserve(missing.max(MIN_READ_SIZE));
            let received = self.stream.read_buf(&mut self.buffer).await?;
            ensure!(received > 0, "the master closed the connection");
        }
    }
}
