//! Version 1 of every format. `tests/cases/formats/1` has samples from the release that wrote it.

pub(crate) mod cluster;
pub(crate) mod generation;
mod hand_over;
pub(crate) mod jobs;
pub(crate) mod keyring;
pub(crate) mod members;
pub(crate) mod net;
pub(crate) mod python;
pub(crate) mod rollouts;

pub(crate) use hand_over::{HandOver, Keys, Reaction, ReactorEdits, Settings};
