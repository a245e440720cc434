//! Everything in one environment of the file server.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use saltern_config::Config;

use super::cache::Stamp;
use super::roots::{Root, is_ignored, is_inside};

const MAX_ENTRIES: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Listing {
    pub(super) files: BTreeSet<String>,
    pub(super) dirs: BTreeSet<String>,
    pub(super) empty_dirs: BTreeSet<String>,
    pub(super) links: BTreeMap<String, String>,
    /// The directories and links that this was read from. While they are unchanged, so is this.
    pub(super) sources: Vec<(PathBuf, Option<Stamp>)>,
}

pub(super) struct Entry<'a> {
    pub(super) relative: &'a str,
    pub(super) path: &'a Path,
    pub(super) is_dir: bool,
    pub(super) is_link: bool,
}

impl Listing {
    pub(super) fn read(config: &Config, roots: &[Root]) -> io::Result<Self> {
        let mut listing = Self::default();
        for root in roots.iter().filter(|root| !root.is_git || root.holds(&root.dir)) {
            listing.sources.push((root.dir.clone(), Stamp::of_path(&root.dir)));
            listing.dirs.extend(root.mountpoint.strip_suffix('/').map(String::from));
            walk(&root.dir, root.fence.is_none(), &mut |entry| {
                listing.add(config, root, entry);
                true
            })?;
        }
        Ok(listing)
    }

    fn add(&mut self, config: &Config, root: &Root, entry: &Entry<'_>) {
        let name = format!("{}{}", root.mountpoint, entry.relative);
        if !root.is_git && (entry.is_dir || entry.is_link) {
            self.sources.push((entry.path.into(), Stamp::of_path(entry.path)));
        }
        if (entry.is_link && config.fileserver_ignoresymlinks) || is_ignored(config, &name) {
            return;
        }
        if entry.is_dir && !(root.is_git && entry.is_link) {
            &mut self.dirs
        } else {
            &mut self.files
        }
        .insert(name.clone());
        if entry.is_dir
            && fs::read_dir(entry.path).is_ok_and(|mut entries| entries.next().is_none())
        {
            self.empty_dirs.insert(name.clone());
        }
        // A link that is followed out of the root is served as the file that it leads to.
        if let Some(target) = entry.is_link.then(|| fs::read_link(entry.path).ok()).flatten() {
            let dangles_inside = !entry.path.exists() && target.is_relative();
            if root.fence.is_some() || dangles_inside || is_inside(&root.dir, entry.path) {
                self.links.insert(name.clone(), target.to_string_lossy().into());
            }
        }
    }
}

/// Shows `visit` all that is under `root`. It answers whether to enter a directory.
pub(super) fn walk(
    root: &Path,
    follow_links: bool,
    visit: &mut dyn FnMut(&Entry<'_>) -> bool,
) -> io::Result<()> {
    walk_with(root, follow_links, visit, |dir, error| {
        log::warn!("{} is left out of the file list: {error}", dir.display())
    })
}

/// As [`walk`], but a directory that may not be read goes to `left_out`, and not to the log.
pub(super) fn walk_with(
    root: &Path,
    follow_links: bool,
    visit: &mut dyn FnMut(&Entry<'_>) -> bool,
    left_out: fn(&Path, &io::Error),
) -> io::Result<()> {
    let mut waiting = vec![(root.to_owned(), String::new(), Vec::new())];
    let mut seen = 0;
    while let Some((dir, prefix, mut ancestors)) = waiting.pop() {
        let (identity, entries) = match fs::metadata(&dir)
            .and_then(|found| Ok(((found.dev(), found.ino()), fs::read_dir(&dir)?)))
        {
            Ok(opened) => opened,
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                continue;
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                left_out(&dir, &error);
                continue;
            }
            Err(error) => return Err(error),
        };
        // A link back to a directory that we are inside.
        if ancestors.contains(&identity) {
            continue;
        }
        ancestors.push(identity);
        for entry in entries {
            let entry = entry?;
            seen += 1;
            if seen > MAX_ENTRIES {
                return Err(io::Error::other(format!(
                    "{} holds more than {MAX_ENTRIES} files",
                    root.display()
                )));
            }
            let (Ok(name), Ok(kind), path) =
                (entry.file_name().into_string(), entry.file_type(), entry.path())
            else {
                continue;
            };
            let (relative, is_link) = (format!("{prefix}{name}"), kind.is_symlink());
            let is_dir = kind.is_dir() || (is_link && path.is_dir());
            if visit(&Entry { relative: &relative, path: &path, is_dir, is_link })
                && is_dir
                && (follow_links || !is_link)
            {
                waiting.push((path, relative + "/", ancestors.clone()));
            }
        }
    }
    Ok(())
}
