//! What is learnt of a minion's key.

pub(super) enum Sighting {
    Absent,
    /// The key is there, and has this digest. A key that cannot be read has none, and is not
    /// thereby another key.
    Present(Option<String>),
}

/// What has become of a minion's key.
#[derive(Clone)]
pub(crate) enum NoticedKey {
    /// The minion has the key with this digest, which may or may not be the key that it had.
    Accepted(String),
    Deleted,
}
