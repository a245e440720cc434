//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Linux has this value on every architecture but PA-RISC, and `libc` does not name it for all.
const F_SETSIG: libc::c_int = 10;

/// The sockets that systemd passed in. Must be called once, before any file is opened.
pub(crate) fn inherited_sockets() -> io::Result<Vec<OwnedFd>> {
    // SAFETY: `listen_fds` has checked that these descriptors are open and were passed to this very
    // process, and nothing else in it takes them.
    Ok(sd_notify::listen_fds()?.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}

pub(crate) enum Lease {
    /// Nobody has the file open for writing, and nobody can until it is closed here.
    Held,
    BeingWritten,
    /// The file is another user's, or its file system has no leases.
    Unavailable,
}

pub(crate) fn read_lease(file: &File) -> Lease {
    // SAFETY: the descriptor is open for the whole call, and both commands take a plain integer.
    // The kernel reports a waiting writer by a signal; SIGURG is one that is ignored by default.
    let taken = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    match io::Error::last_os_error().kind() {
        _ if taken => Lease::Held,
        // NFS gives the same answer whenever it holds no delegation for the file.
        io::ErrorKind::WouldBlock if !is_remote(file) => Lease::BeingWritten,
        _ => Lease::Unavailable,
    }
}

fn is_remote(file: &File) -> bool {
    use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
    const CIFS: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];
    fstatfs(file).is_ok_and(|found| {
        found.filesystem_type() == NFS_SUPER_MAGIC
            || CIFS.contains(&(found.filesystem_type().0 as u32))
    })
}
