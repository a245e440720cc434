//! Why a command was not carried out.

/// A front chooses its status by the variant, and shows the text as it is.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    /// The principal may not do this.
    #[error("{0}")]
    Denied(String),
    /// The command itself is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The command names a minion or a rollout that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The command cannot be carried out as things stand.
    #[error("{0}")]
    Refused(String),
    /// A queue is full, and the same command may succeed later.
    #[error("{0}")]
    Busy(String),
    /// The wait has ended, though the work may go on.
    #[error("{0}")]
    TimedOut(String),
    /// The disk did not take the change. The text says whether the change holds anyway.
    #[error("{0:#}")]
    NotStored(anyhow::Error),
    /// Only the leader of a cluster could have done this, and nothing was done.
    #[error("this master does not lead its cluster just now; try again")]
    NotLeader,
    #[error("the master is stopping")]
    Stopping,
    /// The master or its machine is at fault.
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl CommandError {
    /// For a change that has taken effect in memory.
    pub(crate) fn not_stored(cause: anyhow::Error) -> Self {
        Self::NotStored(cause.context("it holds, but is not stored, so a restart would undo it"))
    }

    pub(crate) fn no_etcd(cause: impl std::fmt::Display) -> Self {
        Self::Refused(format!("this needs agreement, and etcd is away ({cause})"))
    }

    pub(crate) fn failed(cause: impl Into<anyhow::Error>) -> Self {
        Self::Failed(cause.into())
    }
}
