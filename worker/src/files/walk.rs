//! Visits all that is under a directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;

const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone, Copy)]
pub(super) struct Walk {
    links: Links,
    max_entries: usize,
}

/// What a walk does with a link to a directory. The link itself is always visited.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Links {
    Skip,
    /// The link is followed, unless it leads back to a directory that the walk is inside.
    Follow,
    /// The link is followed even round a loop, until the kernel refuses.
    FollowLoops,
}

/// A directory that has yet to be read.
struct PendingDir {
    path: PathBuf,
    /// Its path from the root of the walk. That is empty, or ends in a slash.
    prefix: String,
    /// The device and inode of each directory that it is inside.
    ancestors: Vec<(u64, u64)>,
}

pub(super) struct Entry<'a> {
    pub(super) relative: &'a str,
    pub(super) path: &'a Path,
    pub(super) is_dir: bool,
    pub(super) is_link: bool,
}

#[derive(Default)]
pub(super) struct Summary {
    pub(super) entries: usize,
    pub(super) has_loop: bool,
    pub(super) unreadable: Vec<Unreadable>,
}

/// A directory, or a link that may lead to one, whose content is unknown.
pub(super) struct Unreadable {
    /// The path from the root of the walk. It is empty for the root itself.
    pub(super) relative: String,
    pub(super) path: PathBuf,
    pub(super) cause: io::Error,
}

impl Walk {
    pub(super) fn new(links: Links) -> Self {
        Self { links, max_entries: MAX_ENTRIES }
    }

    pub(super) fn through_loops(max_entries: usize) -> Self {
        Self { links: Links::FollowLoops, max_entries }
    }

    /// `visit` answers whether to enter a directory. A missing `root` has nothing in it.
    pub(super) fn run(
        self,
        root: &Path,
        visit: &mut dyn FnMut(&Entry<'_>) -> bool,
    ) -> io::Result<Summary> {
        let mut summary = Summary::default();
        let follows_links = self.links != Links::Skip;
        let mut pending =
            vec![PendingDir { path: root.into(), prefix: String::new(), ancestors: Vec::new() }];
        while let Some(PendingDir { path: dir, prefix, mut ancestors }) = pending.pop() {
            let (identity, entries) = match open(&dir) {
                Ok(opened) => opened,
                Err(error) if is_absence(&error) => continue,
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                    let relative = prefix.trim_end_matches('/').into();
                    summary.unreadable.push(Unreadable { relative, path: dir, cause });
                    continue;
                }
                Err(error) => return Err(cannot_list(&dir, &error)),
            };
            if ancestors.contains(&identity) {
                summary.has_loop = true;
                if self.links != Links::FollowLoops {
                    continue;
                }
            } else {
                ancestors.push(identity);
            }

            for entry in entries {
                let entry = entry.map_err(|error| cannot_list(&dir, &error))?;
                summary.entries += 1;
                if summary.entries > self.max_entries {
                    let cause = format!("it holds more than {} files", self.max_entries);
                    return Err(cannot_list(root, &io::Error::other(cause)));
                }
                let Ok(name) = entry.file_name().into_string() else { continue };
                let kind = match entry.file_type() {
                    Ok(kind) => kind,
                    Err(error) if is_absence(&error) => continue,
                    Err(error) => return Err(cannot_list(&dir, &error)),
                };
                let path = entry.path();
                let relative = format!("{prefix}{name}");
                let is_link = kind.is_symlink();
                let is_dir = match is_link.then(|| fs::metadata(&path)) {
                    None => kind.is_dir(),
                    Some(Ok(target)) => target.is_dir(),
                    Some(Err(cause)) if follows_links && !is_absence(&cause) => {
                        let link =
                            Unreadable { relative: relative.clone(), path: path.clone(), cause };
                        summary.unreadable.push(link);
                        false
                    }
                    Some(Err(_)) => false,
                };

                let is_wanted = visit(&Entry { relative: &relative, path: &path, is_dir, is_link });
                if is_wanted && is_dir && (follows_links || !is_link) {
                    let prefix = relative + "/";
                    pending.push(PendingDir { path, prefix, ancestors: ancestors.clone() });
                }
            }
        }
        Ok(summary)
    }
}

impl Unreadable {
    pub(super) fn error(&self) -> io::Error {
        cannot_list(&self.path, &self.cause)
    }

    pub(super) fn warn(&self) {
        log::warn!("{} is left out of the file list: {}", self.path.display(), self.cause);
    }
}

/// Whether the error says that a path leads to nothing, as opposed to that we cannot tell.
pub(super) fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory | InvalidFilename | InvalidInput)
        || error.raw_os_error() == Some(Errno::ELOOP as i32)
}

fn open(dir: &Path) -> io::Result<((u64, u64), fs::ReadDir)> {
    let metadata = fs::metadata(dir)?;
    Ok(((metadata.dev(), metadata.ino()), fs::read_dir(dir)?))
}

fn cannot_list(dir: &Path, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot list {}: {cause}", dir.display()))
}
