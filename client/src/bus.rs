//! A client of the event bus.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use saltern_common::event::{self, Event};
use saltern_protocol::Site;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

pub struct EventReader {
    stream: UnixStream,
    buffer: BytesMut,
}

impl EventReader {
    pub async fn connect(site: &Site) -> std::io::Result<Self> {
        Ok(Self {
            stream: UnixStream::connect(&site.event_reader_socket).await?,
            buffer: BytesMut::new(),
        })
    }

    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            while let Some(body) = event::take_body(&mut self.buffer)? {
                if let Some(event) = Event::unpack(&body) {
                    return Ok(event);
                }
            }
            self.buffer.reserve(64 << 10);
            ensure!(
                self.stream.read_buf(&mut self.buffer).await? > 0,
                "the master closed the event bus"
            );
        }
    }
}

pub fn fire(site: &Site, events: impl IntoIterator<Item = Event>) -> std::io::Result<()> {
    let mut stream = std::os::unix::net::UnixStream::connect(&site.event_writer_socket)?;
    stream.set_write_timeout(Some(Duration::from_secs(10)))?;
    events.into_iter().try_for_each(|event| {
        stream.write_all(&event::frame(&event.pack(site.salt_version, event::MAX_FRAME)))
    })
}
