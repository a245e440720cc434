//! Writes a backup. Every file of the master lands by a rename, so each is whole as it is read.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use saltern_client::control::{self, Control, NoMaster};
use saltern_protocol::{Command, QueuedJobs, RolloutList, RolloutState};
use saltern_store::disk::{self, At, PRIVATE_FILE};
use serde::Deserialize;
use serde_json::json;
use tar::{Builder, Header};
use tempfile::TempPath;
use walkdir::{DirEntry, WalkDir};

use super::restore::is_backup;
use super::{MANIFEST, MASTER_KEY, Manifest, Part, VERSION};
use crate::output::{Output, counted, plain};

/// The publish key is left out. A restored master makes a new one, and so needs no serial that is
/// above all which minions have seen since.
const KEPT_CACHE: [&str; 11] = [
    "extmods",
    "grains",
    "mine",
    "minions",
    "pillar",
    "queues",
    "saltern/audit",
    "saltern/environments",
    "saltern/generations",
    "saltern/pillarenvs",
    "saltern/tokens.json",
];
const RECORDS: &str = "saltern/state.db";
/// A stopped master may have its records in these too.
const OTHER_RECORDS: [&str; 3] =
    ["saltern/state.db-wal", "saltern/members.json", "saltern/rollouts.json"];
/// These belong to a minion on the same machine.
const MINIONS_OWN: [&str; 8] =
    ["grains", "minion", "minion.d", "minion_id", "pki/minion", "pki/proxy", "proxy", "proxy.d"];

const NOT_ASKED: &str = "any job that was queued or rolling out when the master stopped";

struct Archive<'a> {
    builder: Builder<GzEncoder<BufWriter<&'a File>>>,
    files: usize,
}

pub(in crate::commands) fn create(
    dir: &Path,
    path: &Path,
    with_jobs: bool,
    output: &Output,
) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    let master_key = settings.pki_dir.join(MASTER_KEY);
    let has_key = fs::exists(&master_key).at(&master_key)?;
    ensure!(has_key, "there is no {}, and so no master to back up", master_key.display());
    ensure!(
        !path.is_file() || is_backup(path),
        "{} exists, and is no backup; name another file",
        path.display()
    );
    let (records, unfinished) = match Control::connect(dir) {
        Err(error) if error.is::<NoMaster>() => (None, vec![NOT_ASKED.into()]),
        control => ask_master(control?)?,
    };

    let path = std::path::absolute(path)?;
    let parent = path.parent().unwrap_or(&path);
    let draft = tempfile::NamedTempFile::new_in(parent).at(parent)?;
    let encoder = GzEncoder::new(BufWriter::new(draft.as_file()), Compression::fast());
    let mut archive = Archive { builder: Builder::new(encoder), files: 0 };
    let release = env!("CARGO_PKG_VERSION").into();
    archive.add_manifest(&Manifest {
        version: VERSION,
        release,
        time: Timestamp::now(),
        unfinished,
    })?;

    let mut left_out = Vec::from(MINIONS_OWN.map(|name| dir.join(name)));
    left_out.extend([&settings.pki_dir, &settings.cachedir, &path].map(PathBuf::clone));
    left_out.push(draft.path().into());
    archive.add_tree(Part::Config, dir, "", &left_out, output)?;
    for name in KEPT_CACHE.into_iter().chain(with_jobs.then_some("jobs")) {
        archive.add_tree(Part::Cache, &settings.cachedir, name, &[], output)?;
    }
    if let Some(copy) = &records {
        archive.add(Part::Cache, Path::new(RECORDS), copy)?;
    } else {
        for name in OTHER_RECORDS.into_iter().chain([RECORDS]) {
            archive.add(Part::Cache, Path::new(name), &settings.cachedir.join(name))?;
        }
    }
    archive.add_tree(
        Part::Pki,
        &settings.pki_dir,
        "",
        std::slice::from_ref(&master_key),
        output,
    )?;
    archive.add(Part::Pki, Path::new(MASTER_KEY), &master_key)?;

    let files = archive.finish().at(&path)?;
    draft.persist(&path).map_err(|error| error.error).at(&path)?;
    disk::sync(parent)?;
    let bytes = path.metadata().at(&path)?.len();
    let size = indicatif::HumanBytes(bytes);
    output.line(plain(format!("{}: {}, {size}", path.display(), counted(files, "file"))));
    output.line("It holds the master's private key, so keep it as safe as the master.");
    output.document(&json!({ "file": path, "files": files, "bytes": bytes }));
    Ok(true)
}

/// Returns a copy of the master's records, and the jobs that are unfinished in it.
fn ask_master(mut control: Control) -> Result<(Option<TempPath>, Vec<String>)> {
    #[derive(Deserialize)]
    struct Copy {
        path: PathBuf,
    }

    let copy = TempPath::try_from_path(control.ask::<Copy>(&Command::Backup {})?.path)?;
    ensure!(copy.exists(), "the master's copy of its records, {}, is not there", copy.display());
    let queued: QueuedJobs = control.ask(&Command::JobsQueued {})?;
    let mut unfinished: Vec<_> = queued
        .jobs
        .iter()
        .map(|job| format!("the queued job {} ({})", job.jid, job.call))
        .collect();
    // A cluster that has lost etcd cannot list its rollouts, and needs a backup all the more.
    let rollouts = control.ask(&Command::RolloutList {}).map(|list: RolloutList| list.rollouts);
    for status in rollouts.unwrap_or_default() {
        let state = RolloutState::parse(&status.state);
        if !matches!(state, Some(RolloutState::Done | RolloutState::Aborted)) {
            unfinished
                .extend(status.job.map(|job| format!("the rollout {} ({job})", status.service)));
        }
    }
    Ok((Some(copy), unfinished))
}

impl Archive<'_> {
    fn add_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        let text = serde_json::to_vec(manifest)?;
        let mut header = Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(PRIVATE_FILE);
        Ok(self.builder.append_data(&mut header, MANIFEST, text.as_slice())?)
    }

    /// Adds `root/name` with all that is in it. A link is stored as what it leads to.
    fn add_tree(
        &mut self,
        part: Part,
        root: &Path,
        name: &str,
        left_out: &[PathBuf],
        output: &Output,
    ) -> Result<()> {
        let is_wanted =
            |entry: &DirEntry| entry.depth() == 0 || !left_out.iter().any(|it| it == entry.path());
        for entry in
            WalkDir::new(root.join(name)).follow_links(true).into_iter().filter_entry(is_wanted)
        {
            match entry {
                Ok(entry) if entry.file_type().is_file() || entry.file_type().is_dir() => {
                    self.add(part, entry.path().strip_prefix(root)?, entry.path())?;
                }
                // These are sockets, such as gpg-agent's.
                Ok(_) => {}
                Err(error) if error.loop_ancestor().is_some() => output.note_warning(error),
                Err(error)
                    if error.io_error().is_some_and(|it| it.kind() == ErrorKind::NotFound) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// A file that has gone meanwhile is left out.
    fn add(&mut self, part: Part, name: &Path, source: &Path) -> Result<()> {
        let Some(file) = File::open(source).if_present(source)? else { return Ok(()) };
        let metadata = file.metadata().at(source)?;
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        let mut content = Vec::new();
        if metadata.is_file() {
            self.files += 1;
            // A file may grow or shrink while it is read, and its header must have the true size.
            file.take(metadata.len()).read_to_end(&mut content).at(source)?;
        }
        header.set_size(content.len() as u64);
        let added =
            self.builder.append_data(&mut header, Path::new(part.name()).join(name), &*content);
        added.with_context(|| format!("cannot add {} to the backup", source.display()))
    }

    /// Returns the number of files, once all are on the disk.
    fn finish(self) -> std::io::Result<usize> {
        let file = self.builder.into_inner()?.finish()?.into_inner()?;
        file.sync_all()?;
        Ok(self.files)
    }
}
