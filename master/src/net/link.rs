//! The reading side of one ZMTP connection, with its deadlines and its share of memory.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use saltern_common::zmtp::{self, Incoming};
use tokio::time::{Instant, timeout, timeout_at};

use super::budget::{Budget, Share};
use super::{Connection, Talk};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// The longest silence in the middle of a message.
const STALL: Duration = Duration::from_secs(15);
/// While others wait for memory, a sender that holds some must bring this much in each period.
const PACE: (usize, Duration) = (1 << 20, Duration::from_secs(2));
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
    connection: &'a Connection,
    budget: &'a Budget,
    /// Held for the latest message, until the next is asked for.
    share: Share<'a>,
    arrival: Option<Arrival>,
}

/// The progress of an unfinished message.
struct Arrival {
    deadline: Instant,
    last_bytes: Instant,
    /// When its pace was last judged, and how much of it had come by then.
    checkpoint: (Instant, usize),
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
    /// Returns once the peer has shaken hands.
    pub(super) async fn open(
        connection: &'a Connection,
        budget: &'a Budget,
    ) -> Result<Self, Fault> {
        let mut link = Self { connection, budget, share: budget.share(), arrival: None };
        if !connection.talk.borrow().decoder.has_shaken_hands() {
            let handshake = async {
                connection.flush().await?;
                link.next().await?.ok_or(Fault::Io(io::ErrorKind::UnexpectedEof.into()))
            };
            timeout(HANDSHAKE, handshake)
                .await
                .map_err(|_| Fault::Slow("over its handshake"))??;
        }
        Ok(link)
    }

    /// Whether any of a message has arrived. `next` loses nothing if it is cancelled, so this can be
    /// asked after giving up on it.
    pub(super) fn has_more(&self) -> bool {
        self.received() > 0
            || self.declared() > 0
            || self.connection.read_now(1).is_ok_and(|count| count > 0)
    }

    /// `None` once the peer has closed the connection.
    pub(super) async fn next(&mut self) -> Result<Option<Incoming>, Fault> {
        if self.declared() == 0 {
            self.share = self.budget.share();
        }
        loop {
            let incoming = self.decode()?;
            if self.declared() == 0 && (incoming.is_some() || self.received() == 0) {
                self.arrival = None;
            }
            if incoming.is_some() {
                // A stream of commands between the frames of a message must not keep it open.
                return self.check_progress().map(|()| incoming);
            }
            if self.received() == 0 && self.declared() == 0 {
                // An idle connection holds no buffer.
                self.connection.talk.borrow_mut().unread = BytesMut::new();
                self.connection.readable().await?;
            } else {
                self.wait_for_more().await?;
            }
            let wanted = self.declared().min(self.share.allowance());
            match self.connection.read_now(wanted.saturating_sub(self.received())) {
                Ok(0) => return Ok(None),
                Ok(_) => {
                    self.arrival.iter_mut().for_each(|arrival| arrival.last_bytes = Instant::now())
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
            // A peer that always has more must not keep the thread to itself.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn decode(&self) -> Result<Option<Incoming>, zmtp::Error> {
        let Talk { decoder, unread, .. } = &mut *self.connection.talk.borrow_mut();
        decoder.decode(unread)
    }

    async fn wait_for_more(&mut self) -> Result<(), Fault> {
        let (declared, received) = (self.declared(), self.received());
        let deadline = self
            .arrival
            .get_or_insert_with(|| Arrival::new(Instant::now() + TRANSFER, received))
            .deadline;
        if received >= self.share.allowance() && declared > self.share.allowance() {
            timeout_at(deadline, self.share.grow(declared))
                .await
                .map_err(|_| Fault::Slow("to get memory for a large message"))?;
            // That wait was not the peer's doing.
            self.arrival = Some(Arrival::new(deadline, received));
        }
        self.check_progress()?;
        timeout(PACE.1 / 4, self.connection.readable()).await.unwrap_or(Ok(())).map_err(Into::into)
    }

    fn check_progress(&mut self) -> Result<(), Fault> {
        let (now, received) = (Instant::now(), self.received());
        let Some(arrival) = &mut self.arrival else { return Ok(()) };
        if now > arrival.deadline || now > arrival.last_bytes + STALL {
            return Err(Fault::Slow("over a message"));
        }
        if now >= arrival.checkpoint.0 + PACE.1 {
            if self.share.is_in_the_way() && received < arrival.checkpoint.1 + PACE.0 {
                return Err(Fault::Slow("over a large message, while others waited"));
            }
            arrival.checkpoint = (now, received);
        }
        Ok(())
    }

    fn declared(&self) -> usize {
        self.connection.talk.borrow().decoder.declared()
    }

    fn received(&self) -> usize {
        let talk = self.connection.talk.borrow();
        talk.unread.len() + talk.decoder.held()
    }
}

impl Arrival {
    fn new(deadline: Instant, received: usize) -> Self {
        let now = Instant::now();
        Self { deadline, last_bytes: now, checkpoint: (now, received) }
    }
}
