//! `state.db`: one SQLite table that holds the records of every collection.
//!
//! It is opened at its first use, and reading it writes nothing, so a full disk stops no start. The
//! master holds it exclusively, which spares the shared memory that NFS does not have.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, ffi, params};
use saltern_common::lock;
use saltern_store::disk::{self, At, PRIVATE_DIR, PRIVATE_FILE};

use super::file::DAMAGED;
use super::{Key, PutError};
use crate::format::v2::VERSION;

const SETTINGS: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA temp_store = MEMORY;
    PRAGMA cache_size = -512;";
const SCHEMA: &str = "
    CREATE TABLE records (
        collection TEXT NOT NULL,
        family TEXT NOT NULL,
        name TEXT NOT NULL,
        value BLOB NOT NULL,
        UNIQUE (collection, family, name)
    )";

/// Leaves free pages in the database and in its log, so that a full disk still takes an abort.
const RESERVE: &str = "
    INSERT INTO records VALUES ('', '', '', zeroblob(262144));
    DELETE FROM records WHERE collection = '';
    PRAGMA wal_checkpoint(RESTART)";
/// The next write starts the log from its beginning.
const REWIND_LOG: &str = "PRAGMA wal_checkpoint(RESTART)";

pub(super) struct Database {
    path: PathBuf,
    open: Mutex<Option<Open>>,
    /// How often the file has been found removed or damaged.
    losses: AtomicU64,
}

struct Open {
    connection: Connection,
    /// The device and inode of the file.
    identity: (u64, u64),
    has_table: bool,
}

/// Changes to one collection, which are written all together or not at all.
#[derive(Default)]
pub(super) struct Batch {
    /// Whether every earlier record goes.
    pub(super) is_whole: bool,
    /// The families whose earlier records go.
    pub(super) cleared: BTreeSet<String>,
    /// A record without a value is deleted.
    pub(super) records: BTreeMap<Key, Option<Vec<u8>>>,
}

impl Database {
    pub(super) fn new(dir: &Path) -> Self {
        Self { path: dir.join("state.db"), open: Mutex::default(), losses: AtomicU64::new(0) }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn losses(&self) -> u64 {
        self.losses.load(Ordering::Relaxed)
    }

    /// A database that is damaged is set aside, and then counts as empty.
    pub(super) fn read(&self, collection: &str) -> disk::Result<Vec<Vec<u8>>> {
        let mut open = lock(&self.open);
        if open.is_none() && fs::metadata(&self.path).if_present(&self.path)?.is_none() {
            return Ok(Vec::new());
        }
        match self.with(&mut open, |open| open.read(collection)) {
            Ok(values) => Ok(values),
            Err(PutError::Disk(error)) => Err(error),
            Err(_) => Ok(Vec::new()),
        }
    }

    /// Returns once the batch would survive a power loss. Unless the batch is whole, it builds on
    /// what was there after `losses` losses. Returns their present number.
    pub(super) fn write(
        &self,
        collection: &str,
        batch: &Batch,
        losses: u64,
    ) -> Result<u64, PutError> {
        self.notice_removal();
        let mut open = lock(&self.open);
        if !batch.is_whole && losses != self.losses() {
            return Err(PutError::Lost);
        }
        self.with(&mut open, |open| open.write(collection, batch))?;
        Ok(self.losses())
    }

    /// `path` must be an empty file.
    pub(super) fn copy_to(&self, path: &Path) -> Result<(), PutError> {
        let copy =
            |open: &mut Open| open.connection.execute("VACUUM INTO ?", [path.to_string_lossy()]);
        self.with(&mut lock(&self.open), copy).map(drop)
    }

    /// An operator who empties `cachedir` must not leave the master writing to a removed file.
    pub(super) fn notice_removal(&self) {
        let mut open = lock(&self.open);
        if open.take_if(|open| identity(&self.path).ok() != Some(open.identity)).is_some() {
            log::warn!("{} has been removed, and is written again", self.path.display());
            self.losses.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn log_path(&self) -> PathBuf {
        self.path.with_extension("db-wal")
    }

    fn with<T>(
        &self,
        slot: &mut Option<Open>,
        work: impl FnOnce(&mut Open) -> rusqlite::Result<T>,
    ) -> Result<T, PutError> {
        let opened = match slot.take() {
            Some(open) => Ok(open),
            None => self.connect()?,
        };
        let error = match opened.and_then(|open| work(slot.insert(open))) {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let kind = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                self.set_aside()?;
                *slot = None;
                return Err(PutError::Lost);
            }
            Some(ErrorCode::DiskFull) => io::ErrorKind::StorageFull,
            _ => io::ErrorKind::Other,
        };
        Err(disk::Error { path: self.path.clone(), cause: io::Error::new(kind, error) }.into())
    }

    /// The outer error is about the file, and the inner one about its content.
    fn connect(&self) -> disk::Result<rusqlite::Result<Open>> {
        let path = &self.path;
        let size = |path: &Path| fs::metadata(path).map(|file| file.len()).ok();
        if size(path) == Some(0) && size(&self.log_path()) > Some(0) {
            // SQLite would take a file that was emptied for a new one, and delete its log.
            let cause = ffi::Error::new(ffi::SQLITE_CORRUPT);
            return Ok(Err(rusqlite::Error::SqliteFailure(cause, None)));
        }
        disk::create_dir(path.parent().unwrap_or(path), PRIVATE_DIR)?;
        // The records hold jobs and their results, so the file is private from its first moment.
        File::options().append(true).create(true).mode(PRIVATE_FILE).open(path).at(path)?;
        let identity = identity(path).at(path)?;

        let connect = || {
            let connection = Connection::open(path)?;
            // The log is kept, since a disk that has no inodes left could not make it again.
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            connection.execute_batch(SETTINGS)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            Ok((connection, version))
        };
        match connect() {
            Ok((_, version)) if version > VERSION => Err(disk::Error::other(
                path,
                format!(
                    "it has format version {version}, from a newer saltern; run that, or \
                    remove the file"
                ),
            )),
            Ok((connection, version)) => {
                Ok(Ok(Open { connection, identity, has_table: version > 0 }))
            }
            Err(error) => Ok(Err(error)),
        }
    }

    fn set_aside(&self) -> disk::Result<()> {
        let aside = self.path.with_extension(DAMAGED);
        fs::rename(&self.path, &aside).at(&self.path)?;
        let log = self.log_path();
        fs::rename(&log, aside.with_extension("damaged-wal")).if_present(&log)?;
        self.losses.fetch_add(1, Ordering::Relaxed);
        log::error!(
            "{} is damaged, and was set aside as {}; the leaves, tags, queued jobs and pauses of \
            rollouts that this master had not read yet are forgotten",
            self.path.display(),
            aside.display()
        );
        Ok(())
    }
}

impl Open {
    fn read(&self, collection: &str) -> rusqlite::Result<Vec<Vec<u8>>> {
        if !self.has_table {
            return Ok(Vec::new());
        }
        let mut select =
            self.connection.prepare("SELECT value FROM records WHERE collection = ?")?;
        select.query_map([collection], |row| row.get(0))?.collect()
    }

    fn write(&mut self, collection: &str, batch: &Batch) -> rusqlite::Result<()> {
        match self.commit(collection, batch) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                self.connection.execute_batch(REWIND_LOG)?;
                self.commit(collection, batch)
            }
            written => written,
        }
    }

    fn commit(&mut self, collection: &str, batch: &Batch) -> rusqlite::Result<()> {
        if !self.has_table {
            self.connection.pragma_update(None, "journal_mode", "WAL")?;
        }
        let transaction = self.connection.transaction()?;
        if !self.has_table {
            transaction.execute_batch(SCHEMA)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
        }
        apply(&transaction, collection, batch)?;
        transaction.commit()?;
        if !self.has_table {
            self.has_table = true;
            // The batch is stored, whether or not there is room for a reserve.
            let _ = self.connection.execute_batch(RESERVE);
        }
        Ok(())
    }
}

fn apply(connection: &Connection, collection: &str, batch: &Batch) -> rusqlite::Result<()> {
    if batch.is_whole {
        connection.execute("DELETE FROM records WHERE collection = ?", [collection])?;
    }
    for family in &batch.cleared {
        let delete = "DELETE FROM records WHERE collection = ? AND family = ?";
        connection.execute(delete, [collection, family])?;
    }
    let mut put = connection.prepare(
        "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
    )?;
    let mut delete = connection
        .prepare("DELETE FROM records WHERE collection = ? AND family = ? AND name = ?")?;
    for (Key { family, name }, value) in &batch.records {
        match value {
            Some(value) => put.execute(params![collection, family, name, value])?,
            None => delete.execute([collection, family, name])?,
        };
    }
    Ok(())
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}
