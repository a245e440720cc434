//! The system calls that have no safe wrapper.

#![expect(unsafe_code, reason = "this is the one module for unsafe code")]

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
use socket2::Socket;
use tokio::io::unix::AsyncFd;

/// Linux has this value on every architecture but PA-RISC, and `libc` does not name it for all.
const F_SETSIG: libc::c_int = 10;
/// The numbers by which `statfs` knows CIFS and SMB2.
const SMB_MAGICS: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];

/// The signals that end a process which has crashed, or whose alarm has run out.
const FATAL_SIGNALS: [Signal; 6] = [
    Signal::SIGABRT,
    Signal::SIGALRM,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGSEGV,
];

/// The `exec` of an [`ExecOnCrash`]. A signal handler can reach nothing but a static.
static EXEC_ON_CRASH: OnceLock<Exec> = OnceLock::new();

/// Takes the sockets that systemd passed in. Call this only once, before any file is opened.
pub(crate) fn inherited_sockets() -> io::Result<Vec<OwnedFd>> {
    // SAFETY: `listen_fds` has checked that these descriptors are open and were passed to this very
    // process, and nothing else in it takes them.
    Ok(sd_notify::listen_fds()?.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}

/// Takes the descriptors that the binary before this one left open. Call this only once, before
/// any file is opened.
pub(crate) fn handed_over(descriptors: BTreeSet<RawFd>) -> io::Result<HashMap<RawFd, OwnedFd>> {
    let mut owned = HashMap::new();
    for number in descriptors {
        if number <= libc::STDERR_FILENO || !set_inheritable(number, false) {
            return Err(io::Error::other(format!("descriptor {number} was not handed over")));
        }
        // SAFETY: the descriptor is open, since its flags could be set; it is in the set only once;
        // and this process has opened nothing that could have its number.
        owned.insert(number, unsafe { OwnedFd::from_raw_fd(number) });
    }
    Ok(owned)
}

/// Sets whether the descriptor stays open across an `exec`. Returns false if it is not open.
pub(crate) fn set_inheritable(descriptor: RawFd, is_inheritable: bool) -> bool {
    let flags = if is_inheritable { 0 } else { libc::FD_CLOEXEC };
    // SAFETY: this takes a plain integer, and fails on a descriptor that is not open.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, flags) == 0 }
}

/// Sets environment variables. Call this only while no other thread is at work, as at a start.
pub(crate) fn set_environment(variables: &[(&str, &OsStr)]) {
    for (name, value) in variables {
        // SAFETY: the standard library locks the environment, so only C code could read it
        // meanwhile. The other threads of a starting master run none: they wait on a signal, a pipe
        // or a channel.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Registers a socket of any family with the runtime, which then reports when it is ready.
pub(crate) fn register_socket(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns its descriptor, which stays the same and open until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

/// An `exec`, prepared so that carrying it out needs no memory and no lock.
pub(crate) struct Exec {
    program: CString,
    arguments: CStringArray,
    environment: CStringArray,
    /// The descriptors that the new program inherits.
    descriptors: Vec<RawFd>,
}

/// An array of pointers to strings that ends in null, as `execve` takes it.
struct CStringArray {
    /// The pointers are kept as numbers, so that the array can be in a static.
    addresses: Vec<usize>,
    _strings: Vec<CString>,
}

impl CStringArray {
    fn new(strings: Vec<CString>) -> Self {
        let addresses = strings.iter().map(|string| string.as_ptr() as usize).chain([0]).collect();
        Self { addresses, _strings: strings }
    }

    fn as_ptr(&self) -> *const *const libc::c_char {
        self.addresses.as_ptr().cast()
    }
}

impl Exec {
    pub(crate) fn new(
        program: CString,
        arguments: Vec<CString>,
        environment: Vec<CString>,
        descriptors: Vec<RawFd>,
    ) -> Self {
        Self {
            program,
            arguments: CStringArray::new(arguments),
            environment: CStringArray::new(environment),
            descriptors,
        }
    }

    /// Returns only if the `exec` has failed, and then leaves everything as it was.
    pub(crate) fn run(&self) -> io::Error {
        for descriptor in &self.descriptors {
            set_inheritable(*descriptor, true);
        }

        // SAFETY: both arrays end in null, and point to strings that `self` owns and never changes.
        unsafe {
            libc::execve(self.program.as_ptr(), self.arguments.as_ptr(), self.environment.as_ptr())
        };
        let error = io::Error::last_os_error();

        for descriptor in &self.descriptors {
            set_inheritable(*descriptor, false);
        }
        error
    }
}

/// While this guard lives, a crash or an alarm runs an `exec` instead of ending the process.
pub(crate) struct ExecOnCrash {
    earlier_actions: Vec<(Signal, SigAction)>,
}

extern "C" fn exec_on_crash(_: libc::c_int) {
    if let Some(exec) = EXEC_ON_CRASH.get() {
        exec.run();
    }
}

impl ExecOnCrash {
    pub(crate) fn new(exec: Exec) -> io::Result<Self> {
        EXEC_ON_CRASH.get_or_init(|| exec);
        let flags = SaFlags::SA_NODEFER | SaFlags::SA_ONSTACK | SaFlags::SA_RESETHAND;
        let action = SigAction::new(SigHandler::Handler(exec_on_crash), flags, SigSet::empty());

        let mut earlier_actions = Vec::new();
        for signal in FATAL_SIGNALS {
            // SAFETY: the handler calls only `fcntl` and `execve`, which are async-signal-safe.
            let earlier = unsafe { sigaction(signal, &action) }?;
            earlier_actions.push((signal, earlier));
        }
        Ok(Self { earlier_actions })
    }
}

impl Drop for ExecOnCrash {
    fn drop(&mut self) {
        for (signal, before) in &self.earlier_actions {
            // SAFETY: this puts back the action that was in force before.
            let _ = unsafe { sigaction(*signal, before) };
        }
    }
}

pub(crate) enum Lease {
    /// Nobody has the file open for writing, and nobody can until it is closed here.
    Held,
    /// Some program has the file open for writing.
    BeingWritten,
    /// The file is another user's, or its file system has no leases.
    Unavailable,
}

/// Asks for a read lease, which the kernel refuses exactly if the file is open for writing.
pub(crate) fn read_lease(file: &File) -> Lease {
    // SAFETY: the descriptor is open for the whole call, and both commands take a plain integer.
    // The kernel reports a waiting writer by a signal; SIGURG is one that is ignored by default.
    let is_taken = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    if is_taken {
        return Lease::Held;
    }
    match io::Error::last_os_error().kind() {
        // NFS gives the same answer whenever it holds no delegation for the file.
        io::ErrorKind::WouldBlock if !is_on_network_file_system(file) => Lease::BeingWritten,
        _ => Lease::Unavailable,
    }
}

fn is_on_network_file_system(file: &File) -> bool {
    fstatfs(file).is_ok_and(|found| {
        let kind = found.filesystem_type();
        kind == NFS_SUPER_MAGIC || SMB_MAGICS.contains(&(kind.0 as u32))
    })
}
