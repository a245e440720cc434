//! Ties this process to its master.

use anyhow::{Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::getppid;

/// Has the kernel end this process with the master. A DEALER does not notice that its ROUTER has
/// died, and a stopped process notices nothing.
pub(crate) fn die_with_master(master_pid: i32) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid().as_raw() == master_pid, "the master has gone");
    Ok(())
}
