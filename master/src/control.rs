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
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::api::{Api, Principal};
use crate::net::accept_local;
use crate::sys::inherited_fds::InheritedFds;
use crate::sys::turns;

/// The name of the second, abstract address among the inherited descriptors.
const LOCATOR: &str = "locator";
const MAX_LINE: u64 = 64 << 10;
const IDLE_DEADLINE: Duration = Duration::from_secs(300);
/// How often a command that is at work looks whether its client is still there.
const HANG_UP_INTERVAL: Duration = Duration::from_secs(1);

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
    if let Err(denial) = api.admit(&principal) {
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
        let answer = tokio::select! {
            answer = run(&api, principal.clone(), &line, stream.get_ref()) => answer,
            () = hung_up(stream.get_ref()) => return Ok(()),
        };
        let line = answer.unwrap_or_else(|error| line_of(json!({ "error": format!("{error:#}") })));
        write(stream.get_mut(), &line).await?;
    }
}

/// Returns the line that answers a command.
async fn run(api: &Api, principal: Principal, line: &[u8], stream: &UnixStream) -> Result<String> {
    let command = parse(line)?;
    let connection = match command {
        Command::Upgrade {} => Some(stream.as_fd().try_clone_to_owned()?),
        _ => None,
    };
    let answer = api.call(principal, command, connection).await?;
    let may_be_large = answer.may_be_large();
    let encode = move || Ok(line_of(serde_json::to_value(answer)?));
    if may_be_large { turns::aside(encode).await } else { encode() }
}

/// Returns once the client has closed both directions. One that has only stopped writing, as a
/// pipe into `socat` does, still wants its answer.
async fn hung_up(stream: &UnixStream) {
    loop {
        sleep(HANG_UP_INTERVAL).await;
        if stream.ready(Interest::WRITABLE).await.is_ok_and(|ready| ready.is_write_closed()) {
            return;
        }
    }
}

fn line_of(mut answer: Json) -> String {
    answer["version"] = protocol::VERSION.into();
    format!("{answer}\n")
}

async fn send(stream: &mut UnixStream, answer: Json) -> io::Result<()> {
    write(stream, &line_of(answer)).await
}

async fn write(stream: &mut UnixStream, line: &str) -> io::Result<()> {
    timeout(IDLE_DEADLINE, stream.write_all(line.as_bytes())).await?
}
