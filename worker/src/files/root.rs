//! One directory that is served.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use saltern_config::git::Mount;

use super::walk::{Entry, Links, Walk, is_absence};

/// A directory that is served.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub(crate) dir: PathBuf,
    /// The prefix of the paths under which its files are served. It is empty, or ends in a slash.
    pub(crate) mountpoint: String,
    /// The directory out of which no link may lead.
    pub(super) link_boundary: Option<PathBuf>,
    pub(crate) is_git: bool,
}

/// A file in a [`Root`].
pub(crate) struct FoundFile {
    pub(crate) path: PathBuf,
    pub(crate) relative: String,
    pub(crate) metadata: Metadata,
    pub(crate) is_git: bool,
}

impl Root {
    /// Returns a root whose links may lead anywhere.
    pub(crate) fn plain(dir: PathBuf) -> Self {
        Self { dir, mountpoint: String::new(), link_boundary: None, is_git: false }
    }

    /// Returns a root whose links must stay inside it.
    pub(super) fn confined(dir: PathBuf) -> Self {
        Self { link_boundary: Some(dir.clone()), ..Self::plain(dir) }
    }

    pub(super) fn in_checkout(checkout: PathBuf, mount: &Mount) -> Self {
        let mountpoint = if mount.mountpoint.is_empty() {
            String::new()
        } else {
            format!("{}/", mount.mountpoint)
        };
        // Whoever can push must not be able to read the master's files through a link.
        Self {
            dir: checkout.join(&mount.root),
            mountpoint,
            link_boundary: Some(checkout),
            is_git: true,
        }
    }

    /// `relative` has been through [`confine`](super::confine).
    pub(crate) fn find(&self, relative: &str) -> io::Result<Option<FoundFile>> {
        let Some(path) =
            relative.strip_prefix(&self.mountpoint).map(|inside| self.dir.join(inside))
        else {
            return Ok(None);
        };
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() && self.contains(&path)? => Ok(Some(FoundFile {
                path,
                relative: relative.into(),
                metadata,
                is_git: self.is_git,
            })),
            Err(error) if !is_absence(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Returns the files that can be listed. Services look each second, so a failure is not logged.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut visit = |entry: &Entry<'_>| {
            if !entry.is_dir {
                paths.push(entry.path.into());
            }
            // A checkout's own files are no pillar.
            !entry.path.ends_with(".git")
        };
        let _ = Walk::new(self.links()).run(&self.dir, &mut visit);
        paths
    }

    /// Returns what a walk of this root does with links.
    pub(super) fn links(&self) -> Links {
        if self.link_boundary.is_none() { Links::Follow } else { Links::Skip }
    }

    /// Whether `path` is inside the link boundary, once all links are followed.
    pub(super) fn contains(&self, path: &Path) -> io::Result<bool> {
        let Some(boundary) = &self.link_boundary else { return Ok(true) };
        let boundary = fs::canonicalize(boundary)?;
        match fs::canonicalize(path) {
            Err(error) if is_absence(&error) => Ok(false),
            real => Ok(real?.starts_with(boundary)),
        }
    }
}
