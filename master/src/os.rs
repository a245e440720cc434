//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use socket2::Socket;
use tokio::io::unix::AsyncFd;

/// Linux has this value on every architecture but PA-RISC, and `libc` does not name it for all.
const F_SETSIG: libc::c_int = 10;

/// The sockets that systemd passed in. Must be called once, before any file is opened.
pub(crate) fn inherited_sockets() -> io::Result<Vec<OwnedFd>> {
    // SAFETY: `listen_fds` has checked that these descriptors are open and were passed to this very
    // process, and nothing else in it takes them.
    Ok(sd_notify::listen_fds()?.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}

/// The descriptors that the binary before this one left open. Must be called once, before any file is opened.
pub(crate) fn handed_over(descriptors: BTreeSet<RawFd>) -> io::Result<HashMap<RawFd, OwnedFd>> {
    let adopt = |number| match number > 2 && set_inheritable(number, false) {
        // SAFETY: it is open, since its flags could be set; it is in the set only once; and this
        // process has opened nothing that could have its number.
        true => Ok((number, unsafe { OwnedFd::from_raw_fd(number) })),
        false => Err(io::Error::other(format!("descriptor {number} was not handed over"))),
    };
    descriptors.into_iter().map(adopt).collect()
}

pub(crate) fn set_inheritable(descriptor: RawFd, is_inheritable: bool) -> bool {
    // SAFETY: this takes a plain integer, and fails on a descriptor that is not open.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, if is_inheritable { 0 } else { libc::FD_CLOEXEC })
            == 0
    }
}

/// Must be called while no other thread is at work, as at a start.
pub(crate) fn set_environment(variables: &[(&str, &OsStr)]) {
    for (name, value) in variables {
        // SAFETY: the standard library locks the environment, so only C code could read it meanwhile. The
        // other threads of a starting master run none: they wait on a signal, a pipe or a channel.
        unsafe { std::env::set_var(name, value) };
    }
}

/// A socket of any family, which the runtime reports as ready.
pub(crate) fn watched(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, which stays the same and open until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// An `exec`, prepared so that carrying it out needs no memory and no lock.
pub(crate) struct Exec {
    program: CString,
    /// The addresses of the arguments and of the environment, each list ending in null.
    lists: [Vec<usize>; 2],
    _texts: [Vec<CString>; 2],
    descriptors: Vec<RawFd>,
}

impl Exec {
    pub(crate) fn new(
        program: CString,
        arguments: Vec<CString>,
        environment: Vec<CString>,
        descriptors: Vec<RawFd>,
    ) -> Self {
        let addresses = |texts: &[CString]| {
            texts.iter().map(|text| text.as_ptr() as usize).chain([0]).collect()
        };
        Self {
            program,
            lists: [addresses(&arguments), addresses(&environment)],
            _texts: [arguments, environment],
            descriptors,
        }
    }

    /// Returns only if it failed, with everything as it was.
    pub(crate) fn run(&self) -> io::Error {
        self.descriptors.iter().for_each(|descriptor| _ = set_inheritable(*descriptor, true));
        // SAFETY: both lists end in null, and point into strings that `self` owns and never changes.
        unsafe {
            libc::execve(
                self.program.as_ptr(),
                self.lists[0].as_ptr().cast(),
                self.lists[1].as_ptr().cast(),
            )
        };
        let error = io::Error::last_os_error();
        self.descriptors.iter().for_each(|descriptor| _ = set_inheritable(*descriptor, false));
        error
    }
}

/// Until it is dropped, a crash or an alarm runs an `exec` in place of ending the process.
pub(crate) struct Parachute(Vec<(Signal, SigAction)>);

impl Parachute {
    pub(crate) fn new(exec: Exec) -> io::Result<Self> {
        static EXEC: OnceLock<Exec> = OnceLock::new();
        extern "C" fn open(_: libc::c_int) {
            EXEC.get().map(Exec::run);
        }
        EXEC.get_or_init(|| exec);
        let flags = SaFlags::SA_NODEFER | SaFlags::SA_ONSTACK | SaFlags::SA_RESETHAND;
        let action = SigAction::new(SigHandler::Handler(open), flags, SigSet::empty());
        let fatal = [
            Signal::SIGABRT,
            Signal::SIGALRM,
            Signal::SIGBUS,
            Signal::SIGFPE,
            Signal::SIGILL,
            Signal::SIGSEGV,
        ];
        // SAFETY: the handler calls only `fcntl` and `execve`, which are safe in one.
        Ok(Self(
            fatal
                .into_iter()
                .map(|signal| Ok((signal, unsafe { sigaction(signal, &action) }?)))
                .collect::<nix::Result<_>>()?,
        ))
    }
}

impl Drop for Parachute {
    fn drop(&mut self) {
        for (signal, before) in &self.0 {
            // SAFETY: this puts back what was there.
            let _ = unsafe { sigaction(*signal, before) };
        }
    }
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
