//! What a pillar may need beyond its own files.

use std::path::{Path, PathBuf};

use saltern_common::Map;

use crate::Error;

/// The caller's side of a render. If a helper is unavailable, whatever needs it is refused.
pub trait Helpers {
    /// Has Python do one piece, and returns its answer, or `None` if Python cannot be asked. All
    /// the pieces of one pillar must go to one process.
    fn ask_python(&self, _piece: Piece, _request: &Map) -> Option<Map> {
        None
    }

    /// Decrypts one PGP message. Returns `None` if gpg cannot be run now.
    fn decrypt(&self, _ciphertext: &[u8]) -> Option<Decryption> {
        None
    }

    /// Returns the content of a file on the file server, if there is one and it can be read.
    fn served_file(&self, _environment: &str, _path: &str) -> Option<Vec<u8>> {
        None
    }

    /// Returns where an absolute path leads in the release of the files that is being rendered.
    fn in_release(&self, path: &Path) -> PathBuf {
        path.into()
    }

    /// Takes a line that a template logs.
    fn log(&self, _level: log::Level, _message: &str) {}
}

pub(crate) struct NoHelpers;

impl Helpers for NoHelpers {}

pub enum Decryption {
    Plaintext(Vec<u8>),
    /// gpg has run, and gives this reason.
    Failed(String),
    /// There is no `gpg` command.
    NoGpg,
}

/// A part of a pillar that Python does.
#[derive(Clone, Debug)]
pub struct Piece {
    pub kind: PieceKind,
    /// The name of the function, the filter or the external pillar, or the path of the file.
    pub name: String,
    /// Where it is, and why saltern does not do it.
    pub reason: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PieceKind {
    Call,
    Filter,
    File,
    ExtPillar,
}

impl PieceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Filter => "filter",
            Self::File => "file",
            Self::ExtPillar => "ext_pillar",
        }
    }
}
