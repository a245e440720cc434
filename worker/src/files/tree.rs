//! Served directories, as the renderer reads them.

use std::{fs, io};

use saltern_config::Config;
use saltern_render::FileSource;

use super::root::{FoundFile, Root};
use super::roots::confine;
use super::walk::{Links, Walk};

const MAX_TEMPLATE: u64 = 16 << 20;

/// Environments by name, each with its roots in the order in which they are searched.
pub(crate) struct Tree<'a> {
    pub(crate) config: &'a Config,
    pub(crate) environments: Vec<(String, Vec<Root>)>,
}

impl Tree<'_> {
    fn roots(&self, environment: &str) -> impl Iterator<Item = &Root> {
        self.environments
            .iter()
            .find(|(name, _)| name == environment)
            .into_iter()
            .flat_map(|(_, roots)| roots)
    }
}

impl FileSource for Tree<'_> {
    fn environments(&self) -> Vec<(&str, bool)> {
        self.environments.iter().map(|(name, roots)| (name.as_str(), !roots.is_empty())).collect()
    }

    fn read(&self, environment: &str, path: &str) -> io::Result<Option<Vec<u8>>> {
        // A name may be built from grains or event data, which a minion chooses.
        let Some(path) = confine(path) else { return Ok(None) };
        self.roots(environment)
            .find_map(|root| root.find(&path).transpose())
            .map(|found| read_template(&found?))
            .transpose()
            // Salt may be asked next, and takes a file that it cannot look up for a missing one.
            .inspect_err(|error| log::warn!("cannot read {path:?} in {environment:?}: {error}"))
    }

    fn list(&self, environment: &str) -> io::Result<Vec<String>> {
        let mut paths = Vec::new();
        for root in self.roots(environment) {
            let summary = Walk::new(Links::Follow).run(&root.dir, &mut |entry| {
                if !entry.is_dir {
                    paths.push(format!("{}{}", root.mountpoint, entry.relative));
                }
                if entry.is_dir && entry.is_link && !root.contains(entry.path).unwrap_or(false) {
                    log::warn!("{:?} is left out: it is a link out of its tree", entry.path);
                    return false;
                }
                !self.config.ignores_file(entry.relative.rsplit('/').next().unwrap_or_default())
            })?;
            for dir in summary.unreadable {
                if root.is_git {
                    return Err(dir.error());
                }
                dir.warn();
            }
        }
        Ok(paths)
    }
}

pub(crate) fn read_template(found: &FoundFile) -> io::Result<Vec<u8>> {
    if found.metadata.len() > MAX_TEMPLATE {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_TEMPLATE >> 20)));
    }
    fs::read(&found.path)
}
