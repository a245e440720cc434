//! The addresses that the master listens on, and the remotes that it fetches.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::thread;

use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_protocol::EVENT_READER_SOCKET;
use saltern_store::git::Mirror;
use socket2::{Domain, Socket, Type};

use super::{Findings, is_installed};
use crate::git::missing;
use crate::shared::tls;

/// An address to listen on, and the settings that a problem with it is reported under.
struct Endpoint {
    address: SocketAddr,
    port_setting: &'static str,
    host_setting: &'static str,
}

pub(super) fn inspect_addresses(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    if let Err(problem) = tls::load(findings.loaded) {
        findings.fail_if_certain(
            "saltern.http.tls",
            problem.message.replace("`saltern.http.tls`: ", ""),
        );
    }
    // Endpoints share `interface`, and a wrong one is reported only once.
    let mut last_bad_host = None;
    for Endpoint { address, port_setting, host_setting } in endpoints(config) {
        let Err(error) = try_address(address) else { continue };
        let message = format!("cannot listen on {address}: {error}");
        match error.kind() {
            ErrorKind::AddrInUse if has_master(config) => {}
            ErrorKind::AddrInUse => {
                let message = format!("{message}; free it, unless saltern.socket holds it");
                findings.warn(port_setting, message);
            }
            ErrorKind::PermissionDenied => findings.fail_if_certain(port_setting, message),
            _ if last_bad_host == Some(address.ip()) => {}
            _ => {
                last_bad_host = Some(address.ip());
                let message = format!("{message}; choose an address of this machine");
                findings.fail(host_setting, message);
            }
        }
    }
}

fn endpoints(config: &Config) -> Vec<Endpoint> {
    let on_interface = |port_setting, port| Endpoint {
        address: config.listen_address(port),
        port_setting,
        host_setting: "interface",
    };
    let mut endpoints = vec![
        on_interface("publish_port", config.publish_port),
        on_interface("ret_port", config.ret_port),
    ];
    if let Some(address) = config.saltern.metrics {
        let setting = "saltern.metrics";
        endpoints.push(Endpoint { address, port_setting: setting, host_setting: setting });
    }
    if let Some(http) = &config.saltern.http {
        let setting = "saltern.http.listen";
        endpoints.push(Endpoint {
            address: http.listen,
            port_setting: setting,
            host_setting: setting,
        });
    }
    endpoints
}

/// Binds the address without listening, so that no connection is taken and no master is hindered.
fn try_address(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}

/// Whether a master is running with this `sock_dir`, be it saltern or Salt's own.
fn has_master(config: &Config) -> bool {
    match UnixStream::connect(config.sock_dir.join(EVENT_READER_SOCKET)) {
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
        findings.fail(setting, "there is no `git` on PATH; install it");
        return;
    }

    // The remotes are tried side by side, because each may take until its timeout.
    let preview = |remote: &Remote| Mirror::new(&config.cachedir, &remote.source)?.preview();
    let outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            remotes.iter().map(|(_, remote)| scope.spawn(|| preview(remote))).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });

    for ((setting, remote), outcome) in remotes.into_iter().zip(outcomes) {
        let Ok(preview) = outcome else { continue };
        match preview {
            Ok(refs) => {
                for message in missing::in_preview(findings.loaded, remote, &refs) {
                    findings.warn(setting, message);
                }
            }
            Err(error) => {
                let message = format!("cannot reach {}: {error}", remote.name());
                if was_ever_fetched(config, remote) {
                    let message = format!("{message}; what was last fetched would be served");
                    findings.warn(setting, message);
                } else {
                    findings.fail_if_certain(setting, message);
                }
            }
        }
    }
}

fn was_ever_fetched(config: &Config, remote: &Remote) -> bool {
    let refs = Mirror::new(&config.cachedir, &remote.source).and_then(|mirror| mirror.refs());
    refs.is_ok_and(|refs| refs.is_some())
}
