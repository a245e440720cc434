//! Unpacks a backup. The whole file is read and checked before anything is written.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::GzDecoder;
use nix::unistd::{User, geteuid};
use saltern_client::control;
use saltern_common::audit::AuditEntry;
use saltern_common::map;
use saltern_config::{Files, SalvagedPaths};
use saltern_store::disk::{self, At, Draft, SHARED_DIR};
use saltern_store::{AuditLog, Person};
use serde_json::json;
use tar::{Archive, Entries, Entry, Header};

use super::{MANIFEST, MASTER_KEY, Manifest, Part, VERSION};
use crate::output::{Output, a_few, counted, plain};

const MAX_MANIFEST: u64 = 64 << 20;

/// A file or a directory of the backup.
struct Item<'a> {
    part: Part,
    name: &'a Path,
    header: &'a Header,
    content: &'a mut dyn Read,
}

pub(in crate::commands) fn restore(dir: &Path, path: &Path, output: &Output) -> Result<bool> {
    let staged = tempfile::tempdir()?;
    let mut has_key = false;
    let checked = read(path, |item| {
        has_key |= item.part == Part::Pki && item.name == Path::new(MASTER_KEY);
        if item.part == Part::Config { item.unpack(staged.path(), None) } else { Ok(()) }
    });
    let manifest =
        checked.with_context(|| format!("cannot use {}; nothing was changed", path.display()))?;
    ensure!(has_key, "{} has no master key; nothing was changed", path.display());

    let keeps_settings = has_settings(dir);
    let paths =
        SalvagedPaths::guess(&Files::read(if keeps_settings { dir } else { staged.path() }));
    ensure!(!control::has_event_bus(dir), "a master is running here; stop it first");
    for taken in [paths.pki_dir.join(MASTER_KEY), paths.cachedir.join("saltern/keyring.json")] {
        ensure!(
            !fs::exists(&taken).at(&taken)?,
            "{} exists, so this machine has been a master; move {} and {} away first",
            taken.display(),
            paths.pki_dir.display(),
            paths.cachedir.display()
        );
    }
    let owner = owner(&paths)?;
    disk::create_dir(&paths.cachedir, SHARED_DIR)?;
    give(&paths.cachedir, owner.as_ref())?;

    let mut files = 0;
    let mut skipped = Vec::new();
    read(path, |item| {
        let root = match item.part {
            Part::Config
                if keeps_settings && (is_setting(item.name) || dir.join(item.name).exists()) =>
            {
                skipped.extend(item.header.entry_type().is_file().then(|| item.name.to_owned()));
                return Ok(());
            }
            Part::Config => dir,
            Part::Cache => &paths.cachedir,
            Part::Pki => &paths.pki_dir,
        };
        if item.header.entry_type().is_file() {
            files += 1;
        }
        // The settings are the master's own only if they were so before.
        let was_roots = item.header.uid().is_ok_and(|uid| uid == 0);
        let is_roots =
            item.part == Part::Config && was_roots && item.header.gid().is_ok_and(|gid| gid == 0);
        item.unpack(root, owner.as_ref().filter(|_| !is_roots))
    })?;
    let details = map! { "backup" => manifest.time.to_string() };
    let entry = AuditEntry::new(&Person::behind_this_process().name(), "restore", details);
    AuditLog::new(&paths.cachedir).append(&entry)?;

    output.line(format!("Restored {} of {:.0}.", counted(files, "file"), manifest.time));
    if keeps_settings {
        output.line(plain(format!("The settings in {} have stayed as they were.", dir.display())));
        let names: Vec<_> = skipped.iter().map(|name| name.display()).collect();
        output.line(plain(format!("Not restored: {}", a_few(&names, names.len()))));
    }
    output.line(
        "Put the state and pillar files in place, run `saltern check`, and start the master.",
    );
    for job in &manifest.unfinished {
        output.note_warning(format!("{job} will go on, even on minions that have run it since"));
    }
    output.document(&json!({
        "files": files,
        "time": manifest.time,
        "kept_settings": keeps_settings,
        "skipped": skipped,
        "unfinished": manifest.unfinished,
    }));
    Ok(true)
}

/// A package may have put a file here that has only comments.
fn has_settings(dir: &Path) -> bool {
    let files = Files::read(dir);
    !files.settings.is_empty() || (dir.join("master").exists() && !files.errors.is_empty())
}

/// Whether the master would read this file of the configuration directory as settings.
fn is_setting(name: &Path) -> bool {
    name.starts_with("master") || name.starts_with("master.d")
}

/// Returns the account that the master will run as, if it is another than this process's.
fn owner(paths: &SalvagedPaths) -> Result<Option<User>> {
    let Some(name) = paths.user.as_ref().filter(|_| geteuid().is_root()) else { return Ok(None) };
    let user = User::from_name(name)?;
    user.map(Some).with_context(|| format!("the master runs as {name}; add that account first"))
}

fn give(path: &Path, owner: Option<&User>) -> disk::Result<()> {
    let Some(owner) = owner else { return Ok(()) };
    lchown(path, Some(owner.uid.as_raw()), Some(owner.gid.as_raw())).at(path)
}

/// Passes every item to `take`, and fails unless the file's checksum is right.
fn read(path: &Path, mut take: impl FnMut(Item<'_>) -> Result<()>) -> Result<Manifest> {
    let mut archive = Archive::new(GzDecoder::new(BufReader::new(File::open(path)?)));
    let mut entries = archive.entries()?;
    let first = manifest_entry(&mut entries);
    let manifest = read_manifest(first.context("it is no backup of saltern")?)?;

    let damaged = "it is damaged or incomplete";
    for entry in entries {
        let mut entry = entry.context(damaged)?;
        let header = entry.header().clone();
        let (part, name) = split(&entry.path()?)?;
        let kind = header.entry_type();
        ensure!(kind.is_file() || kind.is_dir(), "{} is no plain file", name.display());
        take(Item { part, name: &name, header: &header, content: &mut entry })?;
    }
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(damaged)?;
    Ok(manifest)
}

/// An empty file counts, since a script may have made it to hold the name.
pub(super) fn is_backup(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let is_empty = file.metadata().is_ok_and(|metadata| metadata.len() == 0);
    let mut archive = Archive::new(GzDecoder::new(BufReader::new(file)));
    is_empty || archive.entries().is_ok_and(|mut entries| manifest_entry(&mut entries).is_some())
}

/// Takes the first entry, and returns it if it is the manifest.
fn manifest_entry<'a, R: Read>(entries: &mut Entries<'a, R>) -> Option<Entry<'a, R>> {
    entries.next()?.ok().filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes())
}

fn read_manifest(entry: impl Read) -> Result<Manifest> {
    let fields: serde_json::Value = serde_json::from_reader(entry.take(MAX_MANIFEST))?;
    ensure!(
        fields["version"] == VERSION,
        "it has format version {}, from saltern {}; use that release",
        fields["version"],
        fields["release"]
    );
    Ok(serde_json::from_value(fields)?)
}

fn split(path: &Path) -> Result<(Part, PathBuf)> {
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    let inside = |part: Part| Some((part, path.strip_prefix(part.name()).ok()?.into()));
    match Part::ALL.into_iter().find_map(inside) {
        Some(found) if is_plain => Ok(found),
        _ => {
            bail!("it has the path {}, which leads out of the master's directories", path.display())
        }
    }
}

impl Item<'_> {
    fn unpack(self, root: &Path, owner: Option<&User>) -> Result<()> {
        let path = root.join(self.name);
        let mode = self.header.mode()? & 0o777;
        if self.header.entry_type().is_dir() {
            disk::create_dir(&path, SHARED_DIR)?;
            fs::set_permissions(&path, Permissions::from_mode(mode | 0o700)).at(&path)?;
        } else {
            let mut content = Vec::new();
            self.content.read_to_end(&mut content).context("it is damaged or incomplete")?;
            let draft = Draft::new(&path, &content, mode)?;
            // Jobs expire by this time.
            let modified =
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.header.mtime()?));
            draft.file().set_modified(modified.unwrap_or_else(SystemTime::now)).at(&path)?;
            draft.replace()?;
        }
        for made in path.ancestors().take_while(|made| made.starts_with(root)) {
            give(made, owner.filter(|_| self.part != Part::Config || made == path))?;
        }
        Ok(())
    }
}
