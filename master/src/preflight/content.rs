//! What the first highstate needs: the roots, their top files, and GPG.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use nix::unistd::AccessFlags;
use saltern_common::python;
use saltern_config::settings::{Backend, Roots};
use saltern_store::disk;

use super::{Findings, READ_DIR, WRITE_DIR, is_installed, is_missing};

/// The greatest number of files and directories that are looked at in each root.
const MAX_ENTRIES: usize = 100_000;
const MAX_SHEBANG_BYTES: u64 = 256;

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
    let plugins = &config.plugins;
    let may_have_other_use = plugins.has("ext_pillar") || plugins.takes_every_pillar.is_some();
    if !pillar_files.is_empty() && !may_have_other_use {
        require_top(findings, "pillar_roots", &config.pillar_roots, "no minion gets these files");
    }

    if let Some(gpg_use) = find_gpg_use(findings, &pillar_files) {
        inspect_gpg(findings, &gpg_use);
    }
}

/// Checks that the roots can be read, and returns the SLS files in them.
fn inspect_roots(findings: &mut Findings<'_>, setting: &str, roots: &Roots) -> Vec<PathBuf> {
    // Few sites have all of the default roots, so only a root that was set is missed.
    let is_set = findings.loaded.files.settings.contains_key(setting);
    let mut dirs = roots.all_dirs();
    dirs.sort();
    dirs.dedup();

    let mut files = Vec::new();
    for dir in dirs {
        if is_missing(&dir) {
            if is_set {
                findings.warn(setting, format!("there is no directory {}", dir.display()));
            }
        } else if dir.is_file() {
            findings.warn(setting, format!("{} is not a directory", dir.display()));
        } else if findings.require_access(setting, &dir, READ_DIR) {
            files.extend(inspect_tree(findings, setting, dir));
        }
    }
    files
}

/// Warns of the first path under `root` that cannot be read, and returns the SLS files.
fn inspect_tree(findings: &mut Findings<'_>, setting: &str, root: PathBuf) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut errors = Vec::new();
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
            let rights = if is_dir { READ_DIR } else { AccessFlags::R_OK };
            match findings.access_error(&path, rights) {
                Some(error) => errors.push(error),
                None if is_dir => pending.push(path),
                None if path.extension().is_some_and(|suffix| suffix == "sls") => files.push(path),
                None => {}
            }
        }
    }

    if let Some(first) = errors.iter().min() {
        findings.warn(setting, format!("{first} (unreadable in all: {})", errors.len()));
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

/// A reason why the master needs GPG.
struct GpgUse {
    /// The setting that leads to the use.
    setting: &'static str,
    /// What needs GPG, as the subject of a message about the setting.
    subject: String,
}

fn find_gpg_use(findings: &Findings<'_>, pillar_files: &[PathBuf]) -> Option<GpgUse> {
    let of_setting = |setting| Some(GpgUse { setting, subject: "it".into() });
    let settings = &findings.loaded.resolved;

    let decrypt_pillar = settings.field("decrypt_pillar");
    let decrypts_with_gpg = python::str(decrypt_pillar).contains("'gpg'")
        || settings.text("decrypt_pillar_default").is_none_or(|renderer| renderer == "gpg");
    if decrypt_pillar.is_truthy() && decrypts_with_gpg {
        return of_setting("decrypt_pillar");
    }
    if has_gpg(&findings.loaded.config.renderer) {
        return of_setting("renderer");
    }
    let sources = settings.field("ext_pillar").as_list().unwrap_or_default();
    if sources.iter().filter_map(|entry| entry.as_map()).any(|entry| entry.contains_key("gpg")) {
        return of_setting("ext_pillar");
    }

    let file = pillar_files.iter().find(|path| shebang(path).is_some_and(|pipe| has_gpg(&pipe)))?;
    Some(GpgUse { setting: "pillar_roots", subject: file.display().to_string() })
}

/// Whether a pipe of renderers, such as `jinja|yaml|gpg`, has GPG in it.
fn has_gpg(pipe: &str) -> bool {
    pipe.split('|').any(|renderer| renderer.split_whitespace().next() == Some("gpg"))
}

/// Returns the renderers that a file's first line names after `#!`.
fn shebang(path: &Path) -> Option<String> {
    // Opening a named pipe would wait for a writer.
    if !path.is_file() {
        return None;
    }
    let file = File::open(path).ok()?;
    let line = BufReader::new(file.take(MAX_SHEBANG_BYTES)).lines().next()?.ok()?;
    line.trim_start_matches('\u{feff}').strip_prefix("#!").map(Into::into)
}

fn inspect_gpg(findings: &mut Findings<'_>, GpgUse { setting, subject }: &GpgUse) {
    if !is_installed("gpg") {
        let message = format!("{subject} needs `gpg`, and there is none on PATH; install it");
        findings.fail(setting, message);
    }

    let settings = &findings.loaded.resolved;
    let config_dir = settings.text("config_dir").map_or(findings.config_dir, Path::new);
    let keys = settings.text("gpg_keydir").map_or_else(|| config_dir.join("gpgkeys"), Into::into);
    if is_missing(&keys) {
        let keys = keys.display();
        findings.fail("gpg_keydir", format!("there is no {keys}; put the master's GPG keys there"));
        return;
    }

    // The directory must be writable, because GPG keeps its locks and its agent's socket there.
    if findings.require_access("gpg_keydir", &keys, WRITE_DIR) && lacks_secret_key(&keys) {
        let keys = keys.display();
        let message = format!(
            "{keys} holds no secret key, and {subject} needs one; import the master's with \
            `gpg --homedir {keys} --import FILE`"
        );
        findings.warn("gpg_keydir", message);
    }
}

/// Looks at the files instead of asking `gpg`, which would write there and start an agent.
fn lacks_secret_key(keys: &Path) -> bool {
    // GnuPG before 2.1 keeps all secret keys in one file, which later versions import.
    let has_old_ring = keys.join("secring.gpg").metadata().is_ok_and(|ring| ring.len() > 0);
    let names = disk::list(&keys.join("private-keys-v1.d"));
    !has_old_ring && names.is_ok_and(|names| !names.iter().any(|name| name.ends_with(".key")))
}
