//! The ways to talk to a master: as its operator, and as a minion.

pub mod bus;
pub mod control;
pub mod minion;
pub mod publisher;
pub mod socket;

/// Runs a client's work to its end on the calling thread. A client mostly waits, so one thread is
/// enough.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(work)
}
