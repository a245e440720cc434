//! The receive loop.
//!
//! It never does a request's work, so it confirms a snapshot at once however busy the
//! handlers are.

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use arc_swap::ArcSwapOption;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use saltern_common::ipc::{self, Generation, Request, ThreadGroup, ToMaster, ToWorker};
use saltern_common::text::printable;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use zeromq::{DealerSocket, Socket, SocketOptions, SocketRecv, SocketSend};

use crate::context::Snapshot;
use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::parent::die_with_master;
use crate::{dispatch, heap, thread_group};

/// What the receive loop shares with the threads that handle requests.
#[derive(Default)]
struct Current {
    snapshot: ArcSwapOption<Snapshot>,
    keys: ArcSwapOption<Keys>,
    fleet: Fleet,
}

/// Serves until the master ends this process. `identity` is ours on the master's socket.
pub fn run(endpoint: &str, identity: u64, master_pid: i32) -> Result<()> {
    die_with_master(master_pid)?;
    prctl::set_name(c"saltern-worker")?;
    let _ = log::set_logger(&StderrLogger);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve(endpoint, identity))
}

async fn serve(endpoint: &str, identity: u64) -> Result<()> {
    let mut options = SocketOptions::default();
    options.peer_identity(identity.to_string().into_bytes().try_into()?);
    let mut socket = DealerSocket::with_options(options);
    socket.connect(endpoint).await?;

    // This queue needs no bound of its own: the master sends only what its windows allow.
    let (outgoing, mut to_send) = mpsc::unbounded_channel();
    let current = Arc::new(Current::default());
    let mut queues = Vec::new();
    for group in ThreadGroup::ALL {
        let current = Arc::clone(&current);
        let outgoing = outgoing.clone();
        let handle = move |batch| current.handle(group, batch, &outgoing);
        queues.push(thread_group::Queue::new(group, handle));
    }
    spawn_signal_thread(outgoing.clone())?;
    outgoing.send(ToMaster::Hello)?;

    let mut assembler = ipc::Assembler::default();
    let mut compiling = JoinSet::new();
    let mut offer_number = 0;
    let mut candidate = None;
    loop {
        let frames = tokio::select! {
            frames = socket.recv() => frames?,
            Some(message) = to_send.recv() => {
                for piece in ipc::pieces(ipc::encode(&message)) {
                    socket.send(piece.into()).await?;
                }
                continue;
            }
            Some(compiled) = compiling.join_next() => {
                let compiled = compiled.unwrap_or_else(|panic| Err(anyhow::Error::from(panic)));
                let refusal = compiled.as_ref().err().map(|error| format!("{error:#}"));
                candidate = compiled.ok();
                outgoing.send(ToMaster::Considered(offer_number, refusal))?;
                continue;
            }
        };
        let Some(packed) = frames.get(0).and_then(|piece| assembler.add(piece.clone())) else {
            continue;
        };
        let mut batch = Vec::new();
        for message in ipc::decode::<Vec<_>>(&packed)? {
            match message {
                ToWorker::Keys(keys) => current.keys.store(Some(Arc::new(Keys::new(keys)?))),
                ToWorker::Snapshot(sent) => outgoing.send(current.adopt(compile(sent)?))?,
                ToWorker::Offer(number, sent) => {
                    offer_number = number;
                    candidate = None;
                    compiling.detach_all();
                    compiling.spawn_blocking(move || compile(sent));
                }
                ToWorker::Adopt => {
                    let held = candidate.take().context("no generation was offered")?;
                    outgoing.send(current.adopt(held))?;
                }
                ToWorker::WithdrawOffer => {
                    candidate = None;
                    compiling.detach_all();
                }
                ToWorker::Request(request) => batch.push(request),
                ToWorker::Ping => outgoing.send(ToMaster::Pong)?,
            }
        }
        if let Some(first) = batch.first() {
            queues[first.lane.thread_group() as usize]
                .push(batch)
                .context("cannot start a thread")?;
        }
    }
}

fn compile(sent: ipc::Snapshot) -> Result<(Generation, Snapshot)> {
    Ok((sent.generation, Snapshot::new(sent)?))
}

impl Current {
    /// Serves this generation from here on, and returns the confirmation for the master.
    fn adopt(&self, (generation, snapshot): (Generation, Snapshot)) -> ToMaster {
        log::set_max_level(snapshot.config.max_log_level());
        self.snapshot.store(Some(Arc::new(snapshot)));
        log::debug!("serving generation {generation}");
        ToMaster::Confirmed(generation)
    }

    fn handle(
        &self,
        group: ThreadGroup,
        batch: Vec<Request>,
        outgoing: &UnboundedSender<ToMaster>,
    ) {
        let received = Instant::now();
        let respond = |request: &Request, others_wait| {
            // The snapshot is loaded once, so that one request sees one generation.
            let snapshot = self.snapshot.load_full()?;
            let keys = self.keys.load_full()?;
            let response =
                dispatch::respond(request, &snapshot, &keys, &self.fleet, received, others_wait)?;
            Some((request.id, response))
        };
        let send = |part| _ = outgoing.send(ToMaster::Responses(part));
        thread_group::respond_in_parts(&batch, group.batch_time(), Instant::now, respond, send);

        if batch.iter().any(|request| request.size >= heap::LARGE_REQUEST) {
            drop(batch);
            heap::trim();
        }
    }
}

/// The master's signals have been blocked here since before `exec`, so one that is sent to the
/// whole process group does no harm. SIGTERM is passed on, because only the master knows when a
/// worker can go.
fn spawn_signal_thread(outgoing: UnboundedSender<ToMaster>) -> Result<()> {
    let terminate = SigSet::from(Signal::SIGTERM);
    let pass_on = move || {
        while terminate.wait().is_ok() {
            if outgoing.send(ToMaster::Retiring).is_err() {
                break;
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(pass_on)?;
    Ok(())
}

/// A worker's logger. The master reads the lines, and writes them to its own log.
struct StderrLogger;

impl log::Log for StderrLogger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("saltern")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let line = format!("{} {}\n", record.level(), printable(&record.args().to_string()));
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}
