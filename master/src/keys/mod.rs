//! The master's own key, the publish key, and the minions that may know it.

mod accepted;
mod deletions;
mod holders;
pub(crate) mod identity;
mod keyring;
mod rotator;
mod serials;
mod sighting;

pub(crate) use deletions::Deletions;
pub(crate) use keyring::{has_holders, is_key_old};
pub(crate) use rotator::{KeyRotator, KeyUpdate};
pub(crate) use serials::Serials;
pub(crate) use sighting::NoticedKey;
