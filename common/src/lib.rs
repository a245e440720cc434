//! Formats and pure logic that every other crate shares. Nothing here opens a file or a socket.

pub mod audit;
pub mod child_log;
pub mod crypto;
pub mod duration;
pub mod event;
#[doc(hidden)]
pub mod fold;
#[doc(hidden)]
pub mod framed;
pub mod glob;
pub mod impact;
pub mod ipc;
pub mod msgpack;
pub mod probe;
pub mod python;
pub mod regex;
#[doc(hidden)]
pub mod returns;
pub mod target;
pub mod text;
pub mod topic;
pub mod zmtp;

mod git_source;
mod jid;
mod json;
mod lock;
mod merge;
mod minion_id;
mod series;
mod value;

pub use git_source::GitSource;
pub use jid::{Jid, JidSequence};
pub use lock::lock;
pub use minion_id::{InvalidId, MinionId};
pub use series::Series;
pub use value::{Map, Value};
