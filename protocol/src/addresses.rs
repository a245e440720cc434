//! Where a client finds its master.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr as UnixAddr;
use std::path::{Path, PathBuf};

use saltern_common::Series;
use saltern_common::crypto::HashType;
use saltern_config::Config;
use serde::{Deserialize, Serialize};

/// The name of the control socket in `sock_dir`.
pub const CONTROL_SOCKET: &str = "saltern.sock";
/// Salt's name for the socket in `sock_dir` from which events are read.
pub const EVENT_READER_SOCKET: &str = "master_event_pub.ipc";
/// Salt's name for the socket in `sock_dir` to which events are written.
pub const EVENT_WRITER_SOCKET: &str = "master_event_pull.ipc";

/// Returns the path of the control socket.
pub fn socket_path(sock_dir: &Path) -> PathBuf {
    sock_dir.join(CONTROL_SOCKET)
}

/// Returns the control socket's second address, which is in the abstract namespace and depends only
/// on the configuration directory. With it, `saltern reload` finds the master even when the files
/// are too broken to say where `sock_dir` is.
pub fn locator(config_dir: &Path) -> io::Result<UnixAddr> {
    // Containers that share a network may each have an /etc/salt, so the path alone is not enough.
    let metadata = config_dir.metadata()?;
    let path: PathBuf = config_dir.components().collect();
    let identity = format!("{}:{}:{}", metadata.dev(), metadata.ino(), path.display());
    let digest = HashType::Sha256.hex(identity.as_bytes())?;
    UnixAddr::from_abstract_name(format!("saltern/{digest}"))
}

/// The settings that a client needs to work with a master.
///
/// A running master reports its own, because its files may have changed since it read them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientSettings {
    /// The address of `ret_port`. A master that listens everywhere is reached on loopback.
    pub request_address: SocketAddr,
    pub pki_dir: PathBuf,
    pub cachedir: PathBuf,
    pub event_reader_socket: PathBuf,
    pub event_writer_socket: PathBuf,
    pub user: Option<String>,
    pub salt_version: Series,
    pub hash_type: HashType,
    /// Salt's `timeout`, in seconds.
    pub timeout: f64,
    /// Salt's `gather_job_timeout`, in seconds.
    pub gather_job_timeout: f64,
    pub rotate_aes_key: bool,
    pub preserve_minion_cache: bool,
}

impl ClientSettings {
    pub fn of(config: &Config) -> Self {
        let host = match config.interface.0 {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            host => host,
        };
        Self {
            request_address: SocketAddr::new(host, config.ret_port.number()),
            pki_dir: config.pki_dir.clone(),
            cachedir: config.cachedir.clone(),
            event_reader_socket: config.sock_dir.join(EVENT_READER_SOCKET),
            event_writer_socket: config.sock_dir.join(EVENT_WRITER_SOCKET),
            user: config.user.clone(),
            salt_version: config.saltern.salt_version,
            hash_type: config.hash_type,
            timeout: config.timeout.0.as_secs_f64(),
            gather_job_timeout: config.gather_job_timeout.0.as_secs_f64(),
            rotate_aes_key: config.rotate_aes_key,
            preserve_minion_cache: config.preserve_minion_cache,
        }
    }
}
