//! The reading side of one ZMTP connection, with its deadlines and its share of memory.

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use saltern_common::ipc::SMALL_MESSAGE;
use saltern_common::zmtp::{self, Incoming};
use tokio::time::{Instant, timeout, timeout_at};

use super::budget::{Budget, Share};
use super::{Connection, ReadState};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// The longest silence in the middle of a message.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// While others wait for memory, a sender that holds some must bring this much in each period.
const PACE_BYTES: usize = 1 << 20;
const PACE_PERIOD: Duration = Duration::from_secs(2);
/// The longest that one message may take to be read or written.
pub(super) const TRANSFER_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Protocol(#[from] zmtp::Error),
    #[error("it took too long {0}")]
    Slow(&'static str),
    #[error("it gave up while the master had no memory for its request, which is lost")]
    NoMemory,
    #[error("it does not read its jobs")]
    Backlog,
}

pub(super) struct Reader<'a> {
    connection: &'a Connection,
    budget: &'a Budget,
    /// The memory of the latest message, which is held until the next is asked for.
    share: Share<'a>,
    progress: Option<Progress>,
    /// Whether the unfinished message has had to wait for memory.
    was_held_up: bool,
}

/// The progress of an unfinished message.
struct Progress {
    deadline: Instant,
    last_bytes: Instant,
    /// When its pace was last judged.
    judged_at: Instant,
    /// How much of it had come by then.
    judged_bytes: usize,
}

impl Fault {
    pub(super) fn level(&self) -> log::Level {
        match self {
            Self::Io(_) => log::Level::Debug,
            Self::Backlog | Self::NoMemory | Self::Protocol(zmtp::Error::TooLarge { .. }) => {
                log::Level::Warn
            }
            Self::Protocol(_) | Self::Slow(_) => log::Level::Info,
        }
    }
}

impl<'a> Reader<'a> {
    /// Returns once the peer has shaken hands.
    pub(super) async fn open(
        connection: &'a Connection,
        budget: &'a Budget,
    ) -> Result<Self, Fault> {
        let share = budget.share();
        let mut reader = Self { connection, budget, share, progress: None, was_held_up: false };
        if !connection.read_state.borrow().decoder.has_shaken_hands() {
            let handshake = async {
                connection.flush().await?;
                reader.next().await?.ok_or(Fault::Io(io::ErrorKind::UnexpectedEof.into()))
            };
            // The task would otherwise keep room for this for as long as the connection lasts.
            Box::pin(timeout(HANDSHAKE_DEADLINE, handshake))
                .await
                .map_err(|_| Fault::Slow("over its handshake"))??;
        }
        Ok(reader)
    }

    /// Whether any part of a message has arrived. Cancelling `next` loses nothing, so this can be
    /// asked afterwards.
    pub(super) fn has_more(&self) -> bool {
        self.received() > 0
            || self.declared() > 0
            || self.connection.read_now(1).is_ok_and(|count| count > 0)
    }

    /// Gives back the memory of the latest message.
    pub(super) fn release(&mut self) {
        if self.declared() > 0 {
            return;
        }
        self.share = self.budget.share();
        self.was_held_up = false;
        // What is left of the buffer would keep all of it alive.
        let unread = &mut self.connection.read_state.borrow_mut().unread;
        if unread.is_empty() {
            *unread = BytesMut::new();
        }
    }

    /// Returns `None` once the peer has closed the connection.
    pub(super) async fn next(&mut self) -> Result<Option<Incoming>, Fault> {
        self.release();
        loop {
            let incoming = self.decode()?;
            if self.declared() == 0 && (incoming.is_some() || self.received() == 0) {
                self.progress = None;
            }
            if incoming.is_some() {
                // A stream of commands between the frames of a message must not keep it open.
                return self.check_progress().map(|()| incoming);
            }
            if self.received() == 0 && self.declared() == 0 {
                // An idle connection holds no buffer.
                self.connection.read_state.borrow_mut().unread = BytesMut::new();
                self.connection.readable().await?;
            } else {
                // This is rare, and would make the task of every idle connection larger.
                Box::pin(self.wait_for_more()).await?;
            }
            let wanted = self.declared().min(self.share.allowance());
            match self.connection.read_now(wanted.saturating_sub(self.received())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) if self.was_held_up => return Err(Fault::NoMemory),
                Ok(0) => return Ok(None),
                Ok(count) => {
                    if let Some(progress) = &mut self.progress {
                        progress.last_bytes = Instant::now();
                    }
                    if count > SMALL_MESSAGE {
                        tokio::task::yield_now().await;
                    }
                }
                Err(error) => return Err(error.into()),
            }
            // A peer that always has more must not keep the thread to itself.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn decode(&self) -> Result<Option<Incoming>, zmtp::Error> {
        let ReadState { decoder, unread, .. } = &mut *self.connection.read_state.borrow_mut();
        decoder.decode(unread)
    }

    async fn wait_for_more(&mut self) -> Result<(), Fault> {
        let declared = self.declared();
        let received = self.received();
        let deadline = self
            .progress
            .get_or_insert_with(|| Progress::new(Instant::now() + TRANSFER_DEADLINE, received))
            .deadline;
        if received >= self.share.allowance() && declared > self.share.allowance() {
            self.was_held_up |= self.share.would_wait();
            timeout_at(deadline, self.share.grow(declared)).await.map_err(|_| Fault::NoMemory)?;
            // That wait was not the peer's doing.
            self.progress = Some(Progress::new(deadline, received));
        }
        self.check_progress()?;
        // The wait is short, so that the progress of a silent peer is checked too.
        let readable = timeout(PACE_PERIOD / 4, self.connection.readable()).await;
        Ok(readable.unwrap_or(Ok(()))?)
    }

    fn check_progress(&mut self) -> Result<(), Fault> {
        let now = Instant::now();
        let received = self.received();
        let Some(progress) = &mut self.progress else { return Ok(()) };
        if now > progress.deadline || now > progress.last_bytes + MAX_SILENCE {
            return Err(Fault::Slow("over a message"));
        }
        if now >= progress.judged_at + PACE_PERIOD {
            if self.share.is_in_the_way() && received < progress.judged_bytes + PACE_BYTES {
                return Err(Fault::Slow("over a large message, while others waited"));
            }
            progress.judged_at = now;
            progress.judged_bytes = received;
        }
        Ok(())
    }

    fn declared(&self) -> usize {
        self.connection.read_state.borrow().decoder.declared()
    }

    fn received(&self) -> usize {
        let read_state = self.connection.read_state.borrow();
        read_state.unread.len() + read_state.decoder.held()
    }
}

impl Progress {
    fn new(deadline: Instant, received: usize) -> Self {
        let now = Instant::now();
        Self { deadline, last_bytes: now, judged_at: now, judged_bytes: received }
    }
}
