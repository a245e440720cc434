//! Everything in one environment of the file server.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use saltern_config::Config;
use saltern_config::settings::Backend;

use super::history::RootHistory;
use super::links;
use super::root::Root;
use super::stamp::FileStamp;
use super::walk::{Entry, Links, Unreadable, Walk};

/// Salt lists a loop of links until the kernel refuses, 40 links deep. Two loops make that endless.
const MAX_ENTRIES_IN_LOOPS: usize = 50_000;
/// Minions sync these directories from a list of all files, and delete what it lacks.
const SYNCED: &str = "_beacons _clouds _engines _executors _grains _log_handlers _matchers \
    _modules _output _pillar _proxy _renderers _resources _returners _sdb _serializers _states \
    _thorium _tops _utils _wrapper";

#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) files: BTreeSet<String>,
    pub(crate) dirs: BTreeSet<String>,
    pub(crate) empty_dirs: BTreeSet<String>,
    pub(crate) links: BTreeMap<String, String>,
    /// The directories and links that were read. The listing holds while they are unchanged.
    pub(super) sources: Vec<(PathBuf, Option<FileStamp>)>,
    /// The directories that are left out, as Salt leaves them out.
    unreadable: Vec<Unreadable>,
}

impl Listing {
    pub(super) fn read(config: &Config, roots: &[Root]) -> io::Result<Self> {
        let mut listing = Self::default();
        for root in roots {
            listing.sources.push((root.dir.clone(), FileStamp::of_path(&root.dir)));
            if root.is_git {
                listing.read_checkout(config, root)?;
            } else {
                listing.read_directory(config, root)?;
            }
        }
        Ok(listing)
    }

    pub(super) fn is_current(&self) -> bool {
        let is_unchanged = |(path, stamp): &(PathBuf, _)| FileStamp::of_path(path) == *stamp;
        // On a network file system, access can come back with no change to the directory.
        let is_still_unreadable = |dir: &Unreadable| fs::read_dir(&dir.path).is_err();
        self.sources.iter().all(is_unchanged) && self.unreadable.iter().all(is_still_unreadable)
    }

    /// Fails if a minion that asks for this prefix might delete what is left out. A stray
    /// `lost+found` elsewhere stops nothing.
    pub(crate) fn ensure_complete(&self, prefix: &str) -> io::Result<()> {
        let matters = |dir: &&Unreadable| {
            let path = Path::new(&dir.relative);
            if dir.relative.is_empty() || path.ends_with("__pycache__") {
                false
            } else if prefix.is_empty() {
                SYNCED.split_whitespace().any(|synced| path.starts_with(synced))
            } else {
                path.starts_with(prefix) || Path::new(prefix).starts_with(path)
            }
        };
        self.unreadable.iter().find(matters).map_or(Ok(()), |dir| Err(dir.error()))
    }

    fn read_checkout(&mut self, config: &Config, root: &Root) -> io::Result<()> {
        if !root.contains(&root.dir)? {
            return Ok(());
        }
        if let Some(mountpoint) = root.mountpoint.strip_suffix('/') {
            self.dirs.insert(mountpoint.into());
        }
        let summary = Walk::new(Links::Skip).run(&root.dir, &mut |entry| {
            self.add_from_git(config, root, entry);
            true
        })?;
        summary.unreadable.first().map_or(Ok(()), |dir| Err(dir.error()))
    }

    fn read_directory(&mut self, config: &Config, root: &Root) -> io::Result<()> {
        let history = RootHistory::of(config, &root.dir);
        history.ensure_not_away()?;
        if fs::read_dir(&root.dir).is_ok() {
            history.note_listed();
        }

        let real_root = links::real_path(&root.dir);
        let summary = Walk::new(root.links()).run(&root.dir, &mut |entry| {
            if entry.is_dir || entry.is_link {
                self.sources.push((entry.path.into(), FileStamp::of_path(entry.path)));
            }
            self.add(config, &real_root, entry);
            true
        })?;
        for dir in summary.unreadable {
            if dir.relative.is_empty() && history.was_listed() {
                return Err(dir.error());
            }
            if !config.ignores_file(&dir.relative) {
                dir.warn();
            }
            self.unreadable.push(dir);
        }

        if summary.has_loop {
            let walk = Walk::through_loops(summary.entries + MAX_ENTRIES_IN_LOOPS);
            if walk.run(&root.dir, &mut |_| true).is_ok() {
                walk.run(&root.dir, &mut |entry| {
                    self.add(config, &real_root, entry);
                    true
                })?;
            } else {
                let dir = root.dir.display();
                log::warn!(
                    "{dir} has too many loops of links, so they are left out of the file list"
                );
            }
        }
        Ok(())
    }

    fn add(&mut self, config: &Config, real_root: &Path, entry: &Entry<'_>) {
        let name = entry.relative;
        if (entry.is_link && config.fileserver_ignoresymlinks) || config.ignores_file(name) {
            return;
        }
        let names = if entry.is_dir { &mut self.dirs } else { &mut self.files };
        names.insert(name.into());
        if entry.is_dir && is_empty(entry.path) {
            self.empty_dirs.insert(name.into());
        }
        if reports_links_of(config, Backend::Roots)
            && let Some(target) = target_of(entry)
            && (!config.fileserver_followsymlinks
                || links::is_reported(real_root, entry.path, &target))
        {
            self.links.insert(name.into(), target.to_string_lossy().into());
        }
    }

    /// To git, a link is a file wherever it leads, and an empty directory is only the place of a
    /// submodule.
    fn add_from_git(&mut self, config: &Config, root: &Root, entry: &Entry<'_>) {
        let name = format!("{}{}", root.mountpoint, entry.relative);
        if config.ignores_file(&name) {
            return;
        }
        if reports_links_of(config, Backend::Git)
            && let Some(target) = target_of(entry)
        {
            self.links.insert(name.clone(), target.to_string_lossy().into());
        }
        if entry.is_link || !entry.is_dir {
            self.files.insert(name);
        } else if !is_empty(entry.path) {
            self.dirs.insert(name);
        }
    }
}

/// Salt's list of links is that of its last backend alone. A plug-in may yet replace it.
fn reports_links_of(config: &Config, backend: Backend) -> bool {
    config.fileserver_backend.iter().rfind(|other| **other != Backend::Hosted) == Some(&backend)
}

fn target_of(entry: &Entry<'_>) -> Option<PathBuf> {
    if entry.is_link { fs::read_link(entry.path).ok() } else { None }
}

fn is_empty(dir: &Path) -> bool {
    fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_none())
}
