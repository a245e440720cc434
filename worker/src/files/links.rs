//! Which links Salt reports as links, when it follows them. The others are served as what they lead
//! to.

use std::collections::HashMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Component, Path, PathBuf};

/// More links than this inside one another count as a loop.
const MAX_NESTING: usize = 255;

/// Whether Salt reports this link. `real_root` has been through [`real_path`].
///
/// Salt means to report the links that stay inside the root, but reads a target that begins with
/// `..` as if the link were a directory. That decides what `file.recurse` makes, so it is kept.
pub(super) fn is_reported(real_root: &Path, link: &Path, target: &Path) -> bool {
    let start = if begins_with_dots(target) { link } else { link.parent().unwrap_or(link) };
    let destination = real_path(&without_dots(&start.join(target)));
    destination.strip_prefix(real_root).is_ok_and(|inside| !begins_with_dots(inside))
}

/// Does as Python's `os.path.realpath`: what is missing, or follows a loop, stays as written.
pub(super) fn real_path(path: &Path) -> PathBuf {
    let (ControlFlow::Continue(resolved) | ControlFlow::Break(resolved)) =
        resolve("/".into(), path, &mut HashMap::new(), 0);
    without_dots(&resolved)
}

/// `known` has where each link leads, or `None` while that is being worked out. The result is
/// `Break` if there is a loop.
fn resolve(
    mut resolved: PathBuf,
    path: &Path,
    known: &mut HashMap<PathBuf, Option<PathBuf>>,
    nesting: usize,
) -> ControlFlow<PathBuf, PathBuf> {
    let mut steps = path.components();
    while let Some(step) = steps.next() {
        if step == Component::ParentDir {
            resolved.pop();
            continue;
        }
        let next = resolved.join(step);
        let Ok(target) = fs::read_link(&next) else {
            resolved = next;
            continue;
        };
        resolved = match known.get(&next) {
            Some(Some(destination)) => destination.clone(),
            None if nesting < MAX_NESTING => {
                known.insert(next.clone(), None);
                let destination = resolve(resolved, &target, known, nesting + 1)
                    .map_break(|stuck| stuck.join(steps.as_path()))?;
                known.insert(next, Some(destination.clone()));
                destination
            }
            _ => return ControlFlow::Break(next.join(steps.as_path())),
        };
    }
    ControlFlow::Continue(resolved)
}

/// Does as Python's `os.path.normpath`, for an absolute path.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for step in path.components() {
        if step == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(step);
        }
    }
    plain
}

fn begins_with_dots(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(b"..")
}
