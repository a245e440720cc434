//! The queues in which requests wait, and the threads of a worker that serve them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The [`ThreadGroup::batch_time`] of requests that need no RSA.
pub const BATCH_TIME: Duration = Duration::from_millis(2);

/// Which queue a request waits in, so that a flood of one kind cannot starve the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// Job returns. A minion discards a result that is not taken within about 15 s.
    Returns,
    SignIns,
    /// Whatever has no lane of its own, or has yet to be recognised.
    General,
    /// Events from the bus, for the reactor. Nobody waits for a reply.
    Reactions,
    /// Requests for a file's place and hash, which make up most of a highstate.
    Lookups,
    /// The requests of `salt` and the other commands, and those of the master itself.
    Operators,
    /// Lists of files, and the content of small files.
    Files,
    /// Chunks of large files.
    Downloads,
    Pillars,
    Mine,
    /// The slices in which the master works out whom a reload touches.
    Impact,
    /// Pillars that must run gpg, because some of their plaintexts are not known yet.
    Secrets,
    /// Pillars for whose pieces a process of the plug-in host is waiting.
    MixedPillars,
}

/// The threads of one worker that serve some lanes, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadGroup {
    Returns,
    Lookups,
    General,
    SignIns,
    /// Work that may take long, and that nothing else must wait for.
    Pillars,
    Files,
    Secrets,
    /// A thread for each pillar that is talking to Python. `saltern.python_renders` bounds those.
    MixedPillars,
}

impl Lane {
    /// Every lane in the order of declaration, so that `lane as usize` is an index into this.
    pub const ALL: [Self; 13] = [
        Self::Returns,
        Self::SignIns,
        Self::General,
        Self::Reactions,
        Self::Lookups,
        Self::Operators,
        Self::Files,
        Self::Downloads,
        Self::Pillars,
        Self::Mine,
        Self::Impact,
        Self::Secrets,
        Self::MixedPillars,
    ];

    /// Returns the lane for a minion's command.
    pub fn of_command(command: &[u8]) -> Self {
        match command {
            b"_return" | b"_syndic_return" | b"_saltern_leave" => Self::Returns,
            b"_file_hash" | b"_file_hash_and_stat" | b"_file_find" => Self::Lookups,
            b"_serve_file"
            | b"_file_envs"
            | b"_file_list"
            | b"_dir_list"
            | b"_file_list_emptydirs"
            | b"_symlink_list" => Self::Files,
            b"_pillar" => Self::Pillars,
            b"_mine" | b"_mine_get" | b"_mine_delete" | b"_mine_flush" => Self::Mine,
            _ => Self::General,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Returns => "returns",
            Self::SignIns => "sign_ins",
            Self::General => "general",
            Self::Reactions => "reactions",
            Self::Lookups => "lookups",
            Self::Operators => "operators",
            Self::Files => "files",
            Self::Downloads => "downloads",
            Self::Pillars => "pillars",
            Self::Mine => "mine",
            Self::Impact => "impact",
            Self::Secrets => "secrets",
            Self::MixedPillars => "mixed_pillars",
        }
    }

    pub fn thread_group(self) -> ThreadGroup {
        match self {
            Self::Returns => ThreadGroup::Returns,
            Self::Lookups => ThreadGroup::Lookups,
            Self::SignIns => ThreadGroup::SignIns,
            Self::Files => ThreadGroup::Files,
            Self::General | Self::Reactions | Self::Operators | Self::Downloads => {
                ThreadGroup::General
            }
            Self::Pillars | Self::Mine | Self::Impact => ThreadGroup::Pillars,
            Self::Secrets => ThreadGroup::Secrets,
            Self::MixedPillars => ThreadGroup::MixedPillars,
        }
    }

    /// Returns the lane through which a request in this one has come, or else this one.
    pub fn entrance(self) -> Self {
        match self {
            Self::Secrets | Self::MixedPillars => Self::Pillars,
            other => other,
        }
    }
}

impl ThreadGroup {
    /// Every group in the order of declaration, so that `group as usize` is an index into this.
    pub const ALL: [Self; 8] = [
        Self::Returns,
        Self::Lookups,
        Self::General,
        Self::SignIns,
        Self::Pillars,
        Self::Files,
        Self::Secrets,
        Self::MixedPillars,
    ];

    /// Returns the most threads that one worker has for this group.
    pub fn threads(self) -> usize {
        match self {
            Self::General | Self::Pillars => 2,
            Self::MixedPillars => 256,
            // gpg-agent runs out of its locked memory if it is asked for much at once.
            Self::Secrets => 1,
            Self::Returns | Self::Lookups | Self::SignIns | Self::Files => 1,
        }
    }

    /// Returns whether requests come in batches, because they are so quick that waking a thread for
    /// each would add much to their cost.
    pub fn takes_batches(self) -> bool {
        self.batch_size() > 1
    }

    pub fn batch_size(self) -> usize {
        match self {
            Self::Returns | Self::Lookups => 32,
            Self::Files => 16,
            Self::SignIns => 8,
            Self::General | Self::Pillars | Self::Secrets | Self::MixedPillars => 1,
        }
    }

    /// Returns the longest that a request waits for its batch to fill, or that a response waits for
    /// the rest of its batch.
    pub fn batch_time(self) -> Duration {
        if self == Self::SignIns { 5 * BATCH_TIME } else { BATCH_TIME }
    }
}

/// Returns whether a command reads a minion's mine and writes it back. One minion's such requests
/// must be handled one after the other.
pub fn updates_mine(command: &[u8]) -> bool {
    matches!(command, b"_mine" | b"_mine_delete" | b"_mine_flush")
}
