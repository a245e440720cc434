//! A client of the event bus.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use saltern_common::event::{self, Event};
use saltern_protocol::ClientSettings;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

const READ_SIZE: usize = 64 << 10;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct EventReader {
    stream: UnixStream,
    buffer: BytesMut,
}

impl EventReader {
    pub async fn connect(settings: &ClientSettings) -> io::Result<Self> {
        let stream = UnixStream::connect(&settings.event_reader_socket).await?;
        Ok(Self { stream, buffer: BytesMut::new() })
    }

    /// Waits for the next event. No event is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            while let Some(body) = event::take_body(&mut self.buffer)? {
                if let Some(event) = Event::unpack(&body) {
                    return Ok(event);
                }
            }
            self.buffer.reserve(READ_SIZE);
            let received = self.stream.read_buf(&mut self.buffer).await?;
            ensure!(received > 0, "the master closed the event bus");
        }
    }
}

/// Puts events on the bus.
pub fn fire(settings: &ClientSettings, events: impl IntoIterator<Item = Event>) -> io::Result<()> {
    write(settings, events).map(drop)
}

/// Does as [`fire`], and gives the master the time to see whose process this is.
#[doc(hidden)]
pub fn fire_and_wait(
    settings: &ClientSettings,
    events: impl IntoIterator<Item = Event>,
) -> io::Result<()> {
    let mut stream = write(settings, events)?;
    stream.shutdown(Shutdown::Write)?;
    stream.set_read_timeout(Some(CLOSE_TIMEOUT))?;
    let _ = stream.read(&mut [0]);
    Ok(())
}

fn write(
    settings: &ClientSettings,
    events: impl IntoIterator<Item = Event>,
) -> io::Result<std::os::unix::net::UnixStream> {
    let mut stream = std::os::unix::net::UnixStream::connect(&settings.event_writer_socket)?;
    stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
    for event in events {
        let body = event.pack(settings.salt_version, event::MAX_FRAME);
        stream.write_all(&event::frame(&body))?;
    }
    Ok(stream)
}

/// Returns the jid and the minion's id, if `tag` is that of a job's return.
pub fn parse_return_tag(tag: &str) -> Option<(&str, &str)> {
    tag.strip_prefix("salt/job/")?.split_once("/ret/")
}
