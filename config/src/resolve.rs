//! Settles everything that depends on this machine, so that compiling a `Config` needs no disk.

use std::path::{Path, PathBuf};

use saltern_common::glob::has_wildcards;
use saltern_common::{Map, Series, Value, python};

use crate::parsing::Invalid;
use crate::paths::{absolute, expand_glob, text, under_root};
use crate::{installed, settings};

/// Salt puts `root_dir` in front of these, even when they are absolute.
const UNDER_ROOT_DIR: [&str; 9] = [
    "pki_dir",
    "cachedir",
    "pidfile",
    "sock_dir",
    "autosign_file",
    "autoreject_file",
    "autosign_grains_dir",
    "log_file",
    "sqlite_queue_dir",
];

/// Returns the settings without includes, and with nothing that depends on the working directory or
/// on a glob.
pub(crate) fn pin(written: &Map) -> Result<Map, Invalid> {
    let mut settings = written.clone();
    settings.take("include");
    settings.take("default_include");
    if let Some(Value::Text(root_dir)) = settings.get_mut("root_dir") {
        *root_dir = absolute(root_dir);
    }
    for key in ["file_roots", "pillar_roots"] {
        let Some(Value::Map(environments)) = settings.get_mut(key) else { continue };
        for (name, roots) in environments.iter_mut() {
            if let Value::List(roots) = roots {
                *roots = expand_roots(roots)
                    .map_err(|cause| Invalid::new(cause).inside(python::str(name)).inside(key))?;
            }
        }
    }
    Ok(settings)
}

/// Adds the defaults, and derives paths from each other as Salt does.
pub(crate) fn complete(pinned: &Map) -> Map {
    let mut settings = settings::defaults();
    let own_defaults = settings.take("saltern").into_map().unwrap_or_default();
    settings.extend(pinned.clone());
    // A `saltern` of any other type stays as it is, for the parser to report.
    if matches!(settings.field("saltern"), Value::Nil | Value::Map(_)) {
        let mut own = own_defaults;
        own.extend(settings.take("saltern").into_map().unwrap_or_default());
        detect_salt(&mut own);
        settings.set("saltern", own);
    }

    if settings.field("saltenv").is_nil() {
        settings.set("saltenv", settings.field("environment").clone());
    }

    let log_file = pinned.get("log_file").map_or(Some("master"), Value::as_str);
    if let Some((dir, file)) = pinned.text("log_dir").zip(log_file.filter(|file| is_path(file))) {
        settings.set("log_file", text(&Path::new(dir).join(file)));
    }

    // Stock commands look for the sockets here when their path might grow too long.
    if let (Some(sock_dir), Some(cachedir)) = (settings.text("sock_dir"), settings.text("cachedir"))
        && sock_dir.chars().count() > cachedir.chars().count() + 10
    {
        settings.set("sock_dir", format!("{cachedir}/.salt-unix"));
    }

    let root_dir = PathBuf::from(settings.text("root_dir").unwrap_or("/"));
    for key in UNDER_ROOT_DIR {
        let Some(Value::Text(path)) = settings.get_mut(key) else { continue };
        if is_path(path) {
            *path = under_root(&root_dir, path);
        }
    }
    settings
}

/// Fills in `python` and `salt_version` from the installed Salt, where they are unset.
fn detect_salt(own: &mut Map) {
    if own.field("python").is_nil() {
        own.set("python", installed::python().map(|python| text(&python)));
    }
    if own.field("salt_version").is_nil() {
        let series = installed::series(own.text("python")).unwrap_or(Series::V3008);
        own.set("salt_version", series.number());
    }
}

/// Returns false for an empty setting, and for a URL such as `file:///dev/log`.
fn is_path(setting: &str) -> bool {
    !setting.is_empty() && !setting.contains("://")
}

fn expand_roots(roots: &[Value]) -> Result<Vec<Value>, String> {
    let mut expanded = Vec::new();
    for root in roots {
        match root.as_str() {
            Some(pattern) if has_wildcards(pattern) => {
                let found = expand_glob(Path::new("/"), &absolute(pattern))?;
                expanded.extend(found.iter().map(|path| Value::from(text(path))));
            }
            Some(path) if !path.is_empty() => expanded.push(absolute(path).into()),
            _ => expanded.push(root.clone()),
        }
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_dir_moves_only_a_log_that_is_a_file() {
        let log_file = |line: &str| {
            let written = crate::yaml::parse(&format!("log_dir: /logs\n{line}")).unwrap();
            complete(&written.into_map().unwrap()).take("log_file")
        };
        assert_eq!(
            ["", "log_file: a", "log_file: file:///dev/log", "log_file: false"].map(log_file),
            ["/logs/master".into(), "/logs/a".into(), "file:///dev/log".into(), false.into()]
        );
    }
}
