//! The operating system: signals, systemd, the log, threads, clocks and directories.

pub mod signals;

pub(crate) mod account;
pub(crate) mod clock;
pub(crate) mod dirs;
pub(crate) mod disk_threads;
pub(crate) mod inherited_fds;
pub(crate) mod logging;
pub(crate) mod os;
pub(crate) mod setup;
pub(crate) mod systemd;
pub(crate) mod tasks;
pub(crate) mod throttle;
pub(crate) mod turns;
