//! Pillar without Python: top files, SLS files, and a strict subset of Jinja.
//!
//! The rule throughout is Salt's result or none. Whatever is not known to behave exactly as in
//! Salt fails as [`Error::outside`] the subset.

mod error;
mod jinja;
mod pillar;
mod reaction;
mod sls;
mod syntax;

use std::io;

pub use error::Error;
pub use pillar::{Compiled, Request, compile, compile_with_git, merge};
pub use reaction::{Rendered, refusable_prints, render_reaction, vet_reaction};
pub use sls::first_use_of_python;
pub use syntax::{Syntax, jinja_syntax_error};

/// The stack that [`compile`] needs at its nesting limits. Only the pages it touches take memory.
pub const STACK_SIZE: usize = 64 << 20;

/// Where templates come from. Paths are relative to an environment's root.
pub trait FileSource {
    /// In order, each with whether it has any directory.
    fn environments(&self) -> Vec<(&str, bool)>;

    /// `None` if there is no such file.
    fn read(&self, environment: &str, path: &str) -> io::Result<Option<Vec<u8>>>;

    fn list(&self, environment: &str) -> io::Result<Vec<String>>;
}
