//! The control socket: who may use it, and the lines that pass over it.

mod commands;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use nix::unistd::geteuid;
use saltern_store::disk::PRIVATE_FILE;
use serde_json::{Value as Json, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::estate::Estate;
use crate::hub::Hub;
use crate::reload::{Asker, Order};
use crate::shared::Shared;
use crate::{net, upgrade};
use commands::{Commands, Threads};

pub use saltern_protocol::{self as protocol, locator, parse, socket_path};

const SOCKET: &str = protocol::CONTROL_SOCKET;
const LOCATOR: &str = "locator";
const MAX_LINE: u64 = 64 << 10;
const IDLE: Duration = Duration::from_secs(300);

/// Done before giving up root, since a client can see who began to listen.
pub(crate) fn bind_locator(estate: &mut Estate, config_dir: &Path) -> io::Result<()> {
    UnixListener::bind_addr(&locator(config_dir)?).map(|listener| estate.keep(LOCATOR, listener))
}

pub(crate) fn bind(estate: &mut Estate, sock_dir: &Path) -> Result<()> {
    estate.listen(SOCKET, &socket_path(sock_dir), PRIVATE_FILE)
}

pub(crate) fn serve(
    shared: &Arc<Shared>,
    hub: &Hub,
    orders: Sender<(Order, Asker)>,
    upgrades: Sender<upgrade::Asker>,
) -> Result<()> {
    let (members, rollouts) = (Rc::clone(&hub.members), Rc::clone(&hub.rollouts));
    let commands = Rc::new(Commands {
        shared: Arc::clone(shared),
        members,
        rollouts,
        orders,
        upgrades,
        threads: Threads::default(),
    });
    for listener in [hub.estate.listener(SOCKET)?].into_iter().chain(hub.estate.listener(LOCATOR)) {
        let commands = Rc::clone(&commands);
        spawn_local(net::accept_local(listener, move |stream| {
            _ = spawn_local(converse(Rc::clone(&commands), stream))
        }));
    }
    Ok(())
}

async fn converse(commands: Rc<Commands>, mut stream: UnixStream) -> io::Result<()> {
    let peer = stream.peer_cred()?;
    if peer.uid() != 0 && peer.uid() != geteuid().as_raw() {
        log::info!("refused the control socket to uid {}", peer.uid());
        return send(&mut stream, json!({ "error": "permission denied: only root and the master's own user may control it", "denied": true })).await;
    }
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        if timeout(IDLE, (&mut stream).take(MAX_LINE).read_until(b'\n', &mut line)).await?? == 0 {
            return Ok(());
        }
        if line.len() as u64 == MAX_LINE {
            return send(
                stream.get_mut(),
                json!({ "error": format!("a line must be shorter than {MAX_LINE} bytes") }),
            )
            .await;
        }
        if !line.trim_ascii().is_empty() {
            let answer =
                async { commands.run(parse(&line)?, peer, stream.get_ref().as_fd()).await }.await;
            send(
                stream.get_mut(),
                answer.unwrap_or_else(|error| json!({ "error": format!("{error:#}") })),
            )
            .await?;
        }
    }
}

pub(crate) async fn send(stream: &mut UnixStream, mut answer: Json) -> io::Result<()> {
    answer["version"] = protocol::VERSION.into();
    timeout(IDLE, stream.write_all(format!("{answer}\n").as_bytes())).await?
}
