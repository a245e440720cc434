//! The receive loop, and the threads that it hands requests to.
//!
//! The loop itself never does a request's work, so it confirms a snapshot at once however busy the
//! handlers are.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Context as _, Result, ensure};
use arc_swap::ArcSwapOption;
use crossbeam_channel::{Receiver, Sender};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::getppid;
use saltern_common::ipc::{self, BATCH_TIME, Crew, Request, ToMaster, ToWorker};
use saltern_common::text::printable;
use tokio::sync::mpsc::{self, UnboundedSender};
use zeromq::{DealerSocket, Socket, SocketOptions, SocketRecv, SocketSend};

use crate::context::{Keys, Snapshot};
use crate::dispatch;
use crate::fleet::Fleet;
use crate::session::Sessions;

#[derive(Default)]
struct Current {
    snapshot: ArcSwapOption<Snapshot>,
    keys: ArcSwapOption<Keys>,
    sessions: Sessions,
    fleet: Fleet,
}

/// Serves until the master ends this process. `identity` is ours on the master's socket.
pub fn run(endpoint: &str, identity: u64, master_pid: i32) -> Result<()> {
    follow(master_pid)?;
    prctl::set_name(c"saltern-worker")?;
    let _ = log::set_logger(&ToStandardError);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve(endpoint, identity))
}

/// Ends this process with the master. A DEALER does not notice that its ROUTER has died, and a stopped
/// process notices nothing.
pub(crate) fn follow(master_pid: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid().as_raw() == master_pid, "the master has gone");
    Ok(())
}

async fn serve(endpoint: &str, identity: u64) -> Result<()> {
    let mut options = SocketOptions::default();
    options.peer_identity(identity.to_string().into_bytes().try_into()?);
    let mut socket = DealerSocket::with_options(options);
    socket.connect(endpoint).await?;

    // These queues need no bound of their own: the master sends only what its windows allow.
    let (outgoing, mut to_send) = mpsc::unbounded_channel();
    let current = Arc::new(Current::default());
    let crews = Crew::ALL.map(|crew| spawn_handlers(crew, &current, &outgoing));
    let crews = crews.into_iter().collect::<Result<Vec<_>>>()?;
    spawn_signal_thread(outgoing.clone())?;
    outgoing.send(ToMaster::Hello)?;

    loop {
        let message = tokio::select! {
            message = socket.recv() => message?,
            Some(message) = to_send.recv() => {
                socket.send(ipc::encode(&message).into()).await?;
                continue;
            }
        };
        match ipc::decode(message.get(0).context("an empty message")?)? {
            ToWorker::Keys(keys) => current.keys.store(Some(Arc::new(Keys::new(keys)?))),
            ToWorker::Snapshot(snapshot) => {
                let generation = snapshot.generation;
                let snapshot = Snapshot::new(snapshot)?;
                log::set_max_level(snapshot.config.max_log_level());
                current.snapshot.store(Some(Arc::new(snapshot)));
                log::debug!("serving generation {generation}");
                outgoing.send(ToMaster::Confirmed(generation))?;
            }
            ToWorker::Request(request) => crews[request.lane.crew() as usize].send(request)?,
            ToWorker::Ping => outgoing.send(ToMaster::Pong)?,
        }
    }
}

fn spawn_handlers(
    crew: Crew,
    current: &Arc<Current>,
    outgoing: &UnboundedSender<ToMaster>,
) -> Result<Sender<Request>> {
    let (sender, requests) = crossbeam_channel::unbounded();
    for _ in 0..crew.threads() {
        let (current, requests, outgoing) =
            (Arc::clone(current), requests.clone(), outgoing.clone());
        thread::Builder::new()
            .name("handler".into())
            .stack_size(saltern_render::STACK_SIZE)
            .spawn(move || handle(crew, &current, &requests, &outgoing))?;
    }
    Ok(sender)
}

fn handle(
    crew: Crew,
    current: &Current,
    requests: &Receiver<Request>,
    outgoing: &UnboundedSender<ToMaster>,
) {
    let respond = |request: Request| {
        // Loaded once: one request, one generation.
        let (snapshot, keys) = (current.snapshot.load_full()?, current.keys.load_full()?);
        let response =
            dispatch::respond(&request, &snapshot, &keys, &current.sessions, &current.fleet);
        Some((request.id, response))
    };
    for first in requests {
        let end = Instant::now() + BATCH_TIME;
        let is_open = || crew.takes_batches() && Instant::now() < end;
        let rest = iter::from_fn(|| is_open().then(|| requests.try_recv().ok())?);
        let responses = [first].into_iter().chain(rest).filter_map(respond).collect();
        let _ = outgoing.send(ToMaster::Responses(responses));
    }
}

/// The master's signals have been blocked here since before `exec`, so one sent to the whole process
/// group does no harm. SIGTERM is passed on: only the master knows when a worker can go.
fn spawn_signal_thread(outgoing: UnboundedSender<ToMaster>) -> Result<()> {
    let terminate = SigSet::from(Signal::SIGTERM);
    let pass_on =
        move || while terminate.wait().is_ok() && outgoing.send(ToMaster::Retiring).is_ok() {};
    thread::Builder::new().name("signals".into()).spawn(pass_on)?;
    Ok(())
}

/// The master reads these lines, and writes them wherever its log is now.
struct ToStandardError;

impl log::Log for ToStandardError {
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
