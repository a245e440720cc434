//! The master's own key, the publish key, and the minions that may know it.

mod accepted;
mod holders;
pub(crate) mod identity;
mod keyring;
mod rotator;
mod serials;

pub(crate) use keyring::has_holders;
pub(crate) use rotator::{KeyRotator, KeyUpdate, NoticedKey};
pub(crate) use serials::Serials;
