//! The served directories, from `file_roots` and from git. The file server, pillar, reactions and
//! services all read their files here.

mod cache;
mod git;
mod history;
mod links;
mod listing;
mod root;
mod roots;
mod stamp;
mod tree;
mod walk;

pub(crate) use cache::FileCache;
pub(crate) use history::RootGuard;
pub(crate) use listing::Listing;
pub(crate) use root::{FoundFile, Root};
pub(crate) use roots::{
    confine, environment_names, find_served, pillar_files, pillar_sls_files, roots_of, split_query,
};
pub(crate) use stamp::FileStamp;
pub(crate) use tree::{Tree, read_template};
