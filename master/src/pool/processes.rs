//! The workers as processes, and the zmq.rs socket that reaches them.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use saltern_common::child_log::{ChildLog, MAX_LINE};
use saltern_common::ipc::{self, ToWorker};
use saltern_store::disk;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use zeromq::{
    RouterRecvHalf, RouterSendHalf, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage,
};

use super::{Death, WorkerId};
use crate::hub::Input;

pub(crate) struct Processes {
    endpoint: String,
    socket: RouterSendHalf,
    hub: mpsc::Sender<Input>,
    children: HashMap<WorkerId, Child>,
}

struct Child {
    pid: u32,
    /// Dropping this kills the process.
    leash: Option<oneshot::Sender<()>>,
}

impl Processes {
    /// The socket carries the master's keys, so `dir` must be private.
    pub(crate) async fn listen(dir: &Path, hub: mpsc::Sender<Input>) -> Result<Self> {
        let path = dir.join("workers");
        disk::remove(&path)?;
        let (endpoint, mut socket) = (format!("ipc://{}", path.display()), RouterSocket::new());
        socket.bind(&endpoint).await.with_context(|| {
            format!(
                "cannot listen on {}; if the path is too long, shorten `sock_dir`",
                path.display()
            )
        })?;
        let (socket, incoming) = socket.split();
        spawn_local(receive(incoming, hub.clone()));
        Ok(Self { endpoint, socket, hub, children: HashMap::new() })
    }

    /// Must run on the main thread: a worker dies with the thread that spawned it.
    pub(crate) fn spawn(&mut self, id: WorkerId) -> Result<()> {
        // This is still our own binary after a new one has been installed over it.
        let mut child = Command::new("/proc/self/exe")
            .arg0("saltern")
            .args(["worker", &self.endpoint, &id.to_string(), &std::process::id().to_string()])
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let (pid, hub, (leash, released)) =
            (child.id().unwrap_or_default(), self.hub.clone(), oneshot::channel::<()>());
        self.children.insert(id, Child { pid, leash: Some(leash) });
        child.stderr.take().map(|lines| spawn_local(relay_log(pid, lines)));
        spawn_local(async move {
            let status = tokio::select! {
                status = child.wait() => status,
                _ = released => {
                    let _ = child.start_kill();
                    child.wait().await
                }
            };
            let was_killed =
                status.as_ref().is_ok_and(|status| status.signal() == Some(libc::SIGKILL));
            let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            hub.send(Input::WorkerEnded {
                id,
                death: if was_killed { Death::Killed } else { Death::Crashed },
                how,
            })
            .await
            .ok()
        });
        Ok(())
    }

    /// Never waits in practice: the windows keep far below the socket's own queue.
    pub(crate) async fn send(&mut self, id: WorkerId, parts: &[ToWorker]) {
        let mut frames = ZmqMessage::from(id.to_string());
        parts.iter().for_each(|part| frames.push_back(ipc::encode(part)));
        // If the worker is gone, the pool hears of that and takes its requests back.
        let _ = self.socket.send(frames).await;
    }

    pub(crate) fn pid(&self, id: WorkerId) -> u32 {
        self.children.get(&id).map_or(0, |child| child.pid)
    }

    pub(crate) fn kill(&mut self, id: WorkerId) {
        self.children.get_mut(&id).map(|child| child.leash.take());
    }

    pub(crate) fn kill_all(&mut self) {
        self.children.values_mut().for_each(|child| child.leash = None);
    }

    pub(crate) fn forget(&mut self, id: WorkerId) {
        self.children.remove(&id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.children.is_empty()
    }
}

async fn receive(mut socket: RouterRecvHalf, hub: mpsc::Sender<Input>) {
    while let Ok(frames) = socket.recv().await {
        let id = frames.get(0).and_then(|identity| str::from_utf8(identity).ok()?.parse().ok());
        if let Some((id, message)) =
            id.zip(frames.get(1).and_then(|message| ipc::decode(message).ok()))
        {
            let _ = hub.send(Input::Worker(id, message)).await;
        }
    }
}

/// A line without a level in front is a panic, or worse.
async fn relay_log(pid: u32, stream: ChildStderr) {
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    let mut child = ChildLog::default();
    while let Ok(1..) = (&mut stream).take(MAX_LINE as u64).read_until(b'\n', &mut line).await {
        if let Some((level, message)) = child.read(&line, log::Level::Error) {
            log::log!(level, "worker {pid}: {message}");
        }
        line.clear();
    }
}
