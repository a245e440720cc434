//! The control socket: a front on the API that speaks one JSON object to a line.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
pub use saltern_protocol::{self as protocol, locator, parse, socket_path};
use saltern_protocol::{CONTROL_SOCKET, Command, UpgradeReport};
use saltern_store::disk::PRIVATE_FILE;
use serde_json::{Value as Json, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::api::{Api, Principal};
use crate::net::accept_local;
use crate::sys::inherited_fds::InheritedFds;

/// The name of the second, abstract address among the inherited descriptors.
const LOCATOR: &str = "locator";
const MAX_LINE: u64 = 64 << 10;
const IDLE_DEADLINE: Duration = Duration::from_secs(300);

/// This is done before root is given up, because a client can see who began to listen.
pub(crate) fn bind_locator(fds: &mut InheritedFds, config_dir: &Path) -> io::Result<()> {
    fds.keep(LOCATOR, net::UnixListener::bind_addr(&locator(config_dir)?)?);
    Ok(())
}

pub(crate) fn bind(fds: &mut InheritedFds, sock_dir: &Path) -> Result<()> {
    fds.listen(CONTROL_SOCKET, &socket_path(sock_dir), PRIVATE_FILE)
}

pub(crate) fn serve(fds: &InheritedFds, api: &Api) -> Result<()> {
    let mut listeners = vec![fds.listener(CONTROL_SOCKET)?];
    // The master runs without its locator if that could not be bound.
    listeners.extend(fds.listener(LOCATOR));
    for listener in listeners {
        let api = api.clone();
        spawn_local(accept_local(listener, move |stream| {
            spawn_local(converse(api.clone(), stream));
        }));
    }
    Ok(())
}

/// Answers the `upgrade` command that the binary before this one was given.
pub(crate) async fn answer_upgrade(connection: OwnedFd, report: UpgradeReport) -> io::Result<()> {
    send(&mut net::UnixStream::from(connection).try_into()?, json!(report)).await
}

async fn converse(api: Api, mut stream: UnixStream) -> io::Result<()> {
    let peer = stream.peer_cred()?;
    let principal = Principal::Local { uid: peer.uid(), pid: peer.pid() };
    if let Err(denial) = principal.authorize() {
        log::info!("refused the control socket to uid {}", peer.uid());
        return send(&mut stream, json!({ "error": denial.to_string(), "denied": true })).await;
    }

    let mut stream = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut stream).take(MAX_LINE);
        if timeout(IDLE_DEADLINE, limited.read_until(b'\n', &mut line)).await?? == 0 {
            return Ok(());
        }
        if line.len() as u64 == MAX_LINE {
            let error = format!("a line must be shorter than {MAX_LINE} bytes");
            return send(stream.get_mut(), json!({ "error": error })).await;
        }
        if line.trim_ascii().is_empty() {
            continue;
        }
        let answer = match run(&api, principal, &line, stream.get_ref()).await {
            Ok(answer) => answer,
            Err(error) => json!({ "error": format!("{error:#}") }),
        };
        send(stream.get_mut(), answer).await?;
    }
}

async fn run(api: &Api, principal: Principal, line: &[u8], stream: &UnixStream) -> Result<Json> {
    let command = parse(line)?;
    let connection = match command {
        Command::Upgrade {} => Some(stream.as_fd().try_clone_to_owned()?),
        _ => None,
    };
    Ok(serde_json::to_value(api.call(principal, command, connection).await?)?)
}

async fn send(stream: &mut UnixStream, mut answer: Json) -> io::Result<()> {
    answer["version"] = protocol::VERSION.into();
    timeout(IDLE_DEADLINE, stream.write_all(format!("{answer}\n").as_bytes())).await?
}
