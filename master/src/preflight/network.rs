//! The addresses that the master listens on, and the remotes that it fetches.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::thread;

use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_store::git::Mirror;
use socket2::{Domain, Socket, Type};

use super::{Findings, is_installed};
use crate::bus;
use crate::remotes::missing;

pub(super) fn inspect_addresses(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    let ports = [
        ("publish_port", "interface", config.listen_address(config.publish_port)),
        ("ret_port", "interface", config.listen_address(config.ret_port)),
    ];
    let metrics =
        config.saltern.metrics.map(|address| ("saltern.metrics", "saltern.metrics", address));
    let mut foreign_address = None;
    for (port_setting, address_setting, address) in ports.into_iter().chain(metrics) {
        let Err(error) = try_address(address) else { continue };
        let message = format!("cannot listen on {address}: {error}");
        match error.kind() {
            ErrorKind::AddrInUse if has_master(config) => {}
            ErrorKind::AddrInUse => findings
                .warn(port_setting, format!("{message}; free it, unless saltern.socket holds it")),
            ErrorKind::PermissionDenied => findings.deny(port_setting, message),
            _ if foreign_address.replace(address.ip()) == Some(address.ip()) => {}
            _ => findings
                .fail(address_setting, format!("{message}; choose an address of this machine")),
        }
    }
}

/// A socket that is bound in this way, and does not listen, takes no connection and is in no master's way.
fn try_address(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}

/// Ours or Salt's.
fn has_master(config: &Config) -> bool {
    match UnixStream::connect(config.sock_dir.join(bus::READERS)) {
        Ok(_) => true,
        Err(error) => error.kind() == ErrorKind::PermissionDenied,
    }
}

pub(super) fn inspect_remotes(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    let of_files = config.git.files.iter().map(|remote| ("gitfs_remotes", remote));
    let of_pillar = config.git.pillar.iter().flatten().map(|remote| ("ext_pillar", remote));
    let remotes: Vec<_> = of_files.chain(of_pillar).collect();
    if let Some((setting, _)) = remotes.first()
        && !is_installed("git")
    {
        return findings.fail(setting, "there is no `git` on PATH; install it");
    }
    let preview = |remote: &Remote| Mirror::new(&config.cachedir, &remote.source)?.preview();
    let outcomes: Vec<_> = thread::scope(|scope| {
        let tries: Vec<_> =
            remotes.iter().map(|(_, remote)| scope.spawn(|| preview(remote))).collect();
        tries.into_iter().map(|attempt| attempt.join()).collect()
    });
    for ((setting, remote), outcome) in remotes.into_iter().zip(outcomes) {
        let error = match outcome {
            Ok(Ok(refs)) => {
                for message in missing::in_preview(findings.loaded, remote, &refs) {
                    findings.warn(setting, message);
                }
                continue;
            }
            Ok(Err(error)) => error,
            Err(_) => continue,
        };
        let message = format!("cannot reach {}: {error}", remote.name());
        let refs = Mirror::new(&config.cachedir, &remote.source).and_then(|mirror| mirror.refs());
        if refs.is_ok_and(|refs| refs.is_some()) {
            findings.warn(setting, format!("{message}; what was last fetched would be served"));
        } else {
            findings.deny(setting, message);
        }
    }
}
