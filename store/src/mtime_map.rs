//! `cachedir/roots/mtime_map`: the files under `file_roots`, as they were at the last look.
//! `salt-run fileserver.update` reads and writes it too.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::disk::{self, At, Draft, Error, Result, SHARED_FILE};

const MAX_FILES: usize = 1_000_000;

type Times = BTreeMap<String, f64>;

/// The files that differ from the last look. Each list holds absolute paths, and is sorted.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Looks at the roots again, and returns what differs from the last look.
pub fn update(
    cachedir: &Path,
    roots: Vec<PathBuf>,
    is_ignored: impl Fn(&str) -> bool,
) -> Result<Changes> {
    let path = cachedir.join("roots/mtime_map");
    let before = parse(&disk::read_text(&path)?.unwrap_or_default());
    let (now, unreadable) = scan(roots, is_ignored)?;

    let mut changes = Changes::default();
    for (file, time) in &now {
        match before.get(file) {
            None => changes.added.push(file.clone()),
            Some(earlier) if earlier != time => changes.changed.push(file.clone()),
            Some(_) => {}
        }
    }

    // A file that cannot be looked at keeps its earlier time, and does not count as removed.
    let mut kept = now;
    for (file, time) in before {
        if unreadable.iter().any(|dir| Path::new(&file).starts_with(dir)) {
            kept.entry(file).or_insert(time);
        } else if !kept.contains_key(&file) {
            changes.removed.push(file);
        }
    }
    if !changes.is_empty() {
        let lines: String = kept.iter().map(|(file, time)| format!("{file}:{time}\n")).collect();
        Draft::new(&path, lines.as_bytes(), SHARED_FILE)?.replace()?;
    }
    Ok(changes)
}

fn parse(text: &str) -> Times {
    let entry = |line: &str| {
        let (file, time) = line.rsplit_once(':')?;
        Some((file.into(), time.parse().ok()?))
    };
    text.lines().filter_map(entry).collect()
}

/// Returns the files' times, and the paths that could not be looked at. As in Salt, no link to a
/// directory is followed.
fn scan(
    mut dirs: Vec<PathBuf>,
    is_ignored: impl Fn(&str) -> bool,
) -> Result<(Times, Vec<PathBuf>)> {
    let mut times = Times::new();
    let mut unreadable = Vec::new();
    while let Some(dir) = dirs.pop() {
        let listed = fs::read_dir(&dir).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let Ok(entries) = listed.if_present(&dir) else {
            unreadable.push(dir);
            continue;
        };
        for entry in entries.into_iter().flatten() {
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                dirs.push(path);
                continue;
            }
            // The map has a line for each file, so it cannot hold a name with a line break.
            let is_wanted = |name: &&str| !name.contains('\n') && !is_ignored(name);
            let Some(name) = path.to_str().filter(is_wanted) else { continue };
            match fs::metadata(&path).if_present(&path) {
                Ok(Some(file)) if !file.is_dir() => {
                    times.insert(name.into(), python_mtime(&file));
                }
                Ok(_) => {}
                Err(_) => unreadable.push(path),
            }
        }
        if times.len() > MAX_FILES {
            return Err(Error::other(&dir, format!("the roots hold more than {MAX_FILES} files")));
        }
    }
    Ok((times, unreadable))
}

/// The time is rounded as Python rounds it, so that Salt finds the same number.
fn python_mtime(file: &fs::Metadata) -> f64 {
    file.mtime() as f64 + 1e-9 * file.mtime_nsec() as f64
}
