//! The workers as processes, and the zmq.rs socket that reaches them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;

use anyhow::{Context, Result};
use saltern_common::child_log::{ChildLog, MAX_LINE};
use saltern_common::ipc::{self, ToMaster, ToWorker};
use saltern_store::disk;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;
use zeromq::{
    RouterRecvHalf, RouterSendHalf, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage,
};

use super::{Death, WorkerId};

pub(crate) enum WorkerEvent {
    Message(WorkerId, ToMaster),
    /// The process has ended. `status` says how, for the log.
    Ended {
        id: WorkerId,
        death: Death,
        status: String,
    },
}

pub(crate) struct Processes {
    endpoint: String,
    socket: RouterSendHalf,
    events: mpsc::Sender<WorkerEvent>,
    children: HashMap<WorkerId, Process>,
    assemblers: Assemblers,
}

/// For each worker that lives, the part of a message that has come so far.
type Assemblers = Rc<RefCell<HashMap<WorkerId, ipc::Assembler>>>;

struct Process {
    pid: u32,
    kill: CancellationToken,
}

impl Processes {
    /// The socket carries the master's keys, so `dir` must be private.
    pub(crate) async fn listen(dir: &Path, events: mpsc::Sender<WorkerEvent>) -> Result<Self> {
        let path = dir.join("workers");
        disk::remove(&path)?;
        let endpoint = format!("ipc://{}", path.display());
        let mut socket = RouterSocket::new();
        socket.bind(&endpoint).await.with_context(|| {
            let path = path.display();
            format!("cannot listen on {path}; if the path is too long, shorten `sock_dir`")
        })?;
        let (socket, incoming) = socket.split();
        let assemblers = Assemblers::default();
        spawn_local(receive(incoming, Rc::clone(&assemblers), events.clone()));
        Ok(Self { endpoint, socket, events, children: HashMap::new(), assemblers })
    }

    /// This must run on the main thread, because a worker dies with the thread that spawned it.
    pub(crate) fn spawn(&mut self, id: WorkerId) -> Result<()> {
        let mut child = own_binary()
            .args(["worker", &self.endpoint, &id.to_string(), &std::process::id().to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let pid = child.id().unwrap_or_default();
        if let Some(stderr) = child.stderr.take() {
            spawn_local(relay_log(pid, stderr));
        }
        let kill = CancellationToken::new();
        spawn_local(await_end(id, child, kill.clone(), self.events.clone()));
        self.children.insert(id, Process { pid, kill });
        self.assemblers.borrow_mut().insert(id, ipc::Assembler::default());
        Ok(())
    }

    /// This never waits in practice, because the pool keeps far below the socket's own queue.
    pub(crate) async fn send(&mut self, id: WorkerId, messages: &[ToWorker]) {
        for piece in ipc::pieces(ipc::encode(&messages)) {
            let mut frames = ZmqMessage::from(id.to_string());
            frames.push_back(piece);
            // If the worker is gone, the pool hears of that and takes its requests back.
            let _ = self.socket.send(frames).await;
        }
    }

    pub(crate) fn pid(&self, id: WorkerId) -> u32 {
        self.children.get(&id).map_or(0, |child| child.pid)
    }

    pub(crate) fn kill(&self, id: WorkerId) {
        if let Some(child) = self.children.get(&id) {
            child.kill.cancel();
        }
    }

    pub(crate) fn kill_all(&self) {
        for child in self.children.values() {
            child.kill.cancel();
        }
    }

    pub(crate) fn forget(&mut self, id: WorkerId) {
        self.children.remove(&id);
        self.assemblers.borrow_mut().remove(&id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.children.is_empty()
    }
}

/// A command that runs the master's own binary, even after a new one was installed over it.
fn own_binary() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("saltern").env_remove("NOTIFY_SOCKET");
    command
}

async fn await_end(
    id: WorkerId,
    mut child: Child,
    kill: CancellationToken,
    events: mpsc::Sender<WorkerEvent>,
) {
    if kill.run_until_cancelled(child.wait()).await.is_none() {
        let _ = child.start_kill();
    }
    let (death, status) = match child.wait().await {
        Ok(status) if status.signal() == Some(libc::SIGKILL) => (Death::Killed, status.to_string()),
        Ok(status) => (Death::Crashed, status.to_string()),
        Err(error) => (Death::Crashed, error.to_string()),
    };
    let _ = events.send(WorkerEvent::Ended { id, death, status }).await;
}

async fn receive(
    mut socket: RouterRecvHalf,
    assemblers: Assemblers,
    events: mpsc::Sender<WorkerEvent>,
) {
    while let Ok(frames) = socket.recv().await {
        if let Some(event) = decode(&frames, &assemblers) {
            let _ = events.send(event).await;
        }
    }
}

/// The first frame is the identity that zmq.rs knows the worker by.
fn decode(frames: &ZmqMessage, assemblers: &Assemblers) -> Option<WorkerEvent> {
    let id = str::from_utf8(frames.get(0)?).ok()?.parse().ok()?;
    let message = assemblers.borrow_mut().get_mut(&id)?.add(frames.get(1)?.clone())?;
    Some(WorkerEvent::Message(id, ipc::decode(&message).ok()?))
}

/// A line without a level in front is a panic, or worse.
async fn relay_log(pid: u32, stream: ChildStderr) {
    let mut stream = BufReader::new(stream);
    let mut line = Vec::new();
    let mut child = ChildLog::default();
    while let Ok(1..) = (&mut stream).take(MAX_LINE as u64).read_until(b'\n', &mut line).await {
        if let Some((level, message)) = child.read(&line, log::Level::Error) {
            log::log!(level, "worker {pid}: {message}");
        }
        line.clear();
    }
}
