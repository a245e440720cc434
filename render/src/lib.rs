//! Pillar: top files, SLS files, and a strict subset of Jinja.
//!
//! This crate gives Salt's result or none. Whatever is not known to behave exactly as in Salt is
//! *refused*: it fails with an error that has [`Error::outside`] set, and only Salt can render it.
//! If the caller can ask Python, the smallest piece around a refusal goes there: a call or a
//! filter, or else the file. Only a refusal that no piece covers ends the whole pillar.

mod documents;
mod error;
mod gpg;
mod helpers;
mod jinja;
mod parse_cache;
mod pieces;
mod pillar;
mod pipeline;
mod python_use;
mod reaction;
mod sls;
mod syntax;

use std::io;

pub use error::Error;
pub use pillar::{Compiled, Request, TopMatches, compile, compile_with_git, merge, top_matches};
pub use python_use::first_use_of_python;
pub use reaction::{Rendered, refusable_prints, render_reaction, vet_reaction};
pub use syntax::{Syntax, jinja_syntax_error};
#[doc(hidden)]
pub use {
    helpers::{Decryption, Helpers, Piece, PieceKind},
    pillar::compile_with_helpers,
    python_use::first_use_of_python_in_reaction,
};

/// The stack that [`compile`] needs at its nesting limits. Only the pages that are touched take
/// memory.
pub const STACK_SIZE: usize = 64 << 20;

/// Where templates come from. Paths are relative to an environment's root.
pub trait FileSource {
    /// Returns the environments in order, each with whether it has any directory.
    fn environments(&self) -> Vec<(&str, bool)>;

    /// Returns the content of a file, or `None` if there is no such file.
    fn read(&self, environment: &str, path: &str) -> io::Result<Option<Vec<u8>>>;

    /// Returns the path of every file in an environment.
    fn list(&self, environment: &str) -> io::Result<Vec<String>>;
}
