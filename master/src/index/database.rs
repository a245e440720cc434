//! Opens `index.db`. One that is damaged, or of another version, is replaced by an empty one.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, ErrorCode};
use saltern_store::disk::{self, At, PRIVATE_DIR, PRIVATE_FILE};

use crate::format::index::{SCHEMA, VERSION};

const SETTINGS: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA temp_store = MEMORY;
    PRAGMA cache_size = -2048;";

pub(super) struct Database {
    pub(super) connection: Connection,
    path: PathBuf,
    inode: u64,
}

impl Database {
    pub(super) fn open(path: &Path) -> Result<Self> {
        disk::create_dir(path.parent().unwrap_or(path), PRIVATE_DIR)?;
        if !path.exists() {
            // A log that has outlived its database would be applied to the new one.
            remove(path)?;
        }
        let file = File::options().append(true).create(true).mode(PRIVATE_FILE).open(path);
        let inode = file.and_then(|file| file.metadata()).at(path)?.ino();
        let connection = Connection::open(path)?;
        connection.execute_batch(SETTINGS)?;
        match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            VERSION => {}
            0 => connection.execute_batch(&format!(
                "BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT"
            ))?,
            _ => {
                drop(connection);
                remove(path)?;
                return Self::open(path);
            }
        }
        Ok(Self { connection, path: path.into(), inode })
    }

    pub(super) fn is_removed(&self) -> bool {
        !fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}

pub(super) fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

pub(super) fn remove(path: &Path) -> disk::Result<()> {
    disk::remove(path)?;
    disk::remove(&path.with_extension("db-wal")).map(drop)
}
