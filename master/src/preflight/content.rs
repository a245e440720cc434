//! What the first highstate needs: the roots, their top files, and GPG.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use nix::unistd::AccessFlags;
use saltern_common::python;
use saltern_config::settings::{Backend, Roots};
use saltern_store::disk;

use super::{ENTER, Findings, WRITE, is_installed, is_missing};

/// How much of each root is looked at.
const MAX_ENTRIES: usize = 100_000;
const MAX_SHEBANG: u64 = 256;

pub(super) fn inspect(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    if config.fileserver_backend.is_empty() {
        findings.warn("fileserver_backend", "it is empty, so no file is served; add `roots`");
    }
    if config.fileserver_backend.contains(&Backend::Roots) {
        let has_other_states = !config.git.files.is_empty() || config.plugins.has("master_tops");
        let found_before = findings.count();
        inspect_roots(findings, "file_roots", &config.file_roots);
        // A root that is missing or closed explains a missing top file.
        let is_explained = findings.count() > found_before;
        if !has_other_states && !is_explained {
            require_top(findings, "file_roots", &config.file_roots, "a highstate applies nothing");
        }
    }
    let pillar_files = inspect_roots(findings, "pillar_roots", &config.pillar_roots);
    // A site need have no pillar, and an external one may read these directories in its own way.
    if !pillar_files.is_empty() && config.plugins.takes_every_pillar.is_none() {
        require_top(findings, "pillar_roots", &config.pillar_roots, "no minion gets these files");
    }
    if let Some((setting, user)) = user_of_gpg(findings, &pillar_files) {
        inspect_gpg(findings, setting, &user);
    }
}

/// Gives the SLS files in them.
fn inspect_roots(findings: &mut Findings<'_>, setting: &str, roots: &Roots) -> Vec<PathBuf> {
    // Few sites have all of the default roots.
    let is_chosen = findings.loaded.files.settings.contains_key(setting);
    let mut dirs = roots.all_dirs();
    dirs.sort();
    dirs.dedup();
    let mut files = Vec::new();
    for dir in dirs {
        if is_missing(&dir) {
            if is_chosen {
                findings.warn(setting, format!("there is no directory {}", dir.display()));
            }
        } else if dir.is_file() {
            findings.warn(setting, format!("{} is not a directory", dir.display()));
        } else if findings.require(setting, &dir, ENTER) {
            files.extend(inspect_tree(findings, setting, dir));
        }
    }
    files
}

/// Names the first thing under `root` that cannot be read, and gives the SLS files.
fn inspect_tree(findings: &mut Findings<'_>, setting: &str, root: PathBuf) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut obstacles = Vec::new();
    let mut pending = vec![root];
    let mut budget = MAX_ENTRIES;
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten().take(budget) {
            budget -= 1;
            let path = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(b".") || is_missing(&path) {
                continue;
            }
            // Links are not followed, so there is no loop.
            let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
            match findings.obstacle(&path, if is_dir { ENTER } else { AccessFlags::R_OK }) {
                Some(obstacle) => obstacles.push(obstacle),
                None if is_dir => pending.push(path),
                None if path.extension().is_some_and(|suffix| suffix == "sls") => files.push(path),
                None => {}
            }
        }
    }
    if let Some(first) = obstacles.iter().min() {
        findings.warn(setting, format!("{first} (unreadable in all: {})", obstacles.len()));
    }
    files.sort();
    files
}

fn require_top(findings: &mut Findings<'_>, setting: &str, roots: &Roots, consequence: &str) {
    let top = &findings.loaded.config.state_top;
    let top = top.trim_start_matches("salt://").trim_start_matches('/');
    if roots.all_dirs().iter().all(|dir| is_missing(&dir.join(top))) {
        findings.warn(setting, format!("no root has a {top}, so {consequence}"));
    }
}

/// The setting that leads to a use of GPG, and what uses it.
fn user_of_gpg(
    findings: &Findings<'_>,
    pillar_files: &[PathBuf],
) -> Option<(&'static str, String)> {
    let settings = &findings.loaded.resolved;
    let decrypts = settings.field("decrypt_pillar");
    let decrypts_with_gpg = python::str(decrypts).contains("'gpg'")
        || settings.text("decrypt_pillar_default").is_none_or(|renderer| renderer == "gpg");
    let sources = settings.field("ext_pillar").as_list().unwrap_or_default();
    let by_setting = [
        ("decrypt_pillar", decrypts.is_truthy() && decrypts_with_gpg),
        ("renderer", has_gpg(&findings.loaded.config.renderer)),
        (
            "ext_pillar",
            sources
                .iter()
                .filter_map(|entry| entry.as_map())
                .any(|entry| entry.contains_key("gpg")),
        ),
    ];
    if let Some((setting, _)) = by_setting.into_iter().find(|(_, uses_gpg)| *uses_gpg) {
        return Some((setting, "it".into()));
    }
    let file = pillar_files.iter().find(|path| shebang(path).is_some_and(|pipe| has_gpg(&pipe)))?;
    Some(("pillar_roots", file.display().to_string()))
}

fn has_gpg(pipe: &str) -> bool {
    pipe.split('|').any(|renderer| renderer.split_whitespace().next() == Some("gpg"))
}

fn shebang(path: &Path) -> Option<String> {
    // Opening a pipe would wait for a writer.
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let line = BufReader::new(file.take(MAX_SHEBANG)).lines().next()?.ok()?;
    line.trim_start_matches('\u{feff}').strip_prefix("#!").map(Into::into)
}

fn inspect_gpg(findings: &mut Findings<'_>, setting: &str, user: &str) {
    if !is_installed("gpg") {
        findings
            .fail(setting, format!("{user} needs `gpg`, and there is none on PATH; install it"));
    }
    let settings = &findings.loaded.resolved;
    let config_dir = settings.text("config_dir").map_or(findings.config_dir, Path::new);
    let keys = settings.text("gpg_keydir").map_or_else(|| config_dir.join("gpgkeys"), Into::into);
    if is_missing(&keys) {
        let keys = keys.display();
        findings.fail("gpg_keydir", format!("there is no {keys}; put the master's GPG keys there"));
        return;
    }
    // GPG keeps its locks and its agent's socket there.
    if findings.require("gpg_keydir", &keys, WRITE) && lacks_secret_key(&keys) {
        let keys = keys.display();
        let message = format!(
            "{keys} holds no secret key, and {user} needs one; import the master's with \
            `gpg --homedir {keys} --import FILE`"
        );
        findings.warn("gpg_keydir", message);
    }
}

/// Goes by the files, because `gpg` would write there and start an agent.
fn lacks_secret_key(keys: &Path) -> bool {
    // GnuPG before 2.1 keeps all in one file, which later ones take over.
    let has_old_ring = keys.join("secring.gpg").metadata().is_ok_and(|ring| ring.len() > 0);
    let names = disk::list(&keys.join("private-keys-v1.d"));
    !has_old_ring && names.is_ok_and(|names| !names.iter().any(|name| name.ends_with(".key")))
}
