//! Connections in memory, with which a benchmark can be more minions than it has descriptors.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use saltern_common::lock;
use tokio::sync::Notify;

/// One end of a connection. A write never waits, so the peer must keep reading.
pub struct MemoryStream {
    incoming: Arc<Pipe>,
    outgoing: Arc<Pipe>,
}

/// The master's end of a new connection, by the port that it is for.
pub enum Dial {
    RequestPort(MemoryStream),
    PublishPort(MemoryStream),
}

#[derive(Default)]
struct Pipe {
    state: Mutex<PipeState>,
    changed: Notify,
}

#[derive(Default)]
struct PipeState {
    bytes: VecDeque<u8>,
    is_closed: bool,
}

impl MemoryStream {
    pub fn pair() -> (Self, Self) {
        let [there, back] = [(); 2].map(|()| Arc::<Pipe>::default());
        let first = Self { incoming: Arc::clone(&back), outgoing: Arc::clone(&there) };
        (first, Self { incoming: there, outgoing: back })
    }

    /// Waits until there are bytes to read, and returns false at the end of the stream.
    pub async fn has_more(&self) -> bool {
        loop {
            {
                let state = lock(&self.incoming.state);
                if !state.bytes.is_empty() || state.is_closed {
                    return !state.bytes.is_empty();
                }
            }
            self.incoming.changed.notified().await;
        }
    }

    /// Reads as a socket that does not block would.
    pub fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = lock(&self.incoming.state);
        if state.bytes.is_empty() && !state.is_closed {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let count = io::Read::read(&mut state.bytes, buffer)?;
        if state.bytes.is_empty() {
            state.bytes = VecDeque::new();
        }
        Ok(count)
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = lock(&self.outgoing.state);
        if state.is_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        state.bytes.extend(bytes);
        self.outgoing.changed.notify_one();
        Ok(bytes.len())
    }
}

impl Drop for MemoryStream {
    fn drop(&mut self) {
        for pipe in [&self.incoming, &self.outgoing] {
            lock(&pipe.state).is_closed = true;
            pipe.changed.notify_one();
        }
    }
}
