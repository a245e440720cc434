//! What a connection's bytes travel over.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;

use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::MemoryStream;

pub(super) enum Transport {
    Socket(AsyncFd<Socket>),
    Memory(MemoryStream),
}

impl Transport {
    pub(super) fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket.get_ref()),
            Self::Memory(_) => None,
        }
    }

    pub(super) async fn readable(&self) -> io::Result<()> {
        match self {
            Self::Socket(socket) => drop(socket.readable().await?),
            Self::Memory(stream) => _ = stream.has_more().await,
        }
        Ok(())
    }

    /// Calls `read` with a function that fills a buffer, unless there is known to be nothing.
    pub(super) fn read_now(
        &self,
        read: impl FnOnce(&mut dyn FnMut(&mut [u8]) -> io::Result<usize>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        match self {
            Self::Socket(socket) => socket
                .try_io(Interest::READABLE, |mut socket| read(&mut |buffer| socket.read(buffer))),
            Self::Memory(stream) => read(&mut |buffer| stream.read_now(buffer)),
        }
    }

    /// Waits until there are bytes to read, and returns false at the end of the stream.
    pub(super) async fn has_more(&self) -> bool {
        let peek = |socket: &Socket| socket.peek(&mut [MaybeUninit::uninit()]);
        match self {
            Self::Socket(socket) => {
                matches!(socket.async_io(Interest::READABLE, peek).await, Ok(1..))
            }
            Self::Memory(stream) => stream.has_more().await,
        }
    }

    /// Calls `write` with a function that takes what it can of some bytes, as soon as that is any.
    pub(super) async fn write(
        &self,
        write: impl Fn(&dyn Fn(&[IoSlice<'_>]) -> io::Result<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        match self {
            Self::Socket(socket) => {
                let send = |socket: &Socket| {
                    write(&|slices| socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL))
                };
                socket.async_io(Interest::WRITABLE, send).await
            }
            Self::Memory(stream) => {
                write(&|slices| slices.iter().map(|slice| stream.write(slice)).sum())
            }
        }
    }
}
