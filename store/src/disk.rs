//! File operations that land whole, and whose errors name the file.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::string::FromUtf8Error;

use saltern_common::{Value, msgpack};
use tempfile::NamedTempFile;

pub const PRIVATE_FILE: u32 = 0o600;
pub const PRIVATE_DIR: u32 = 0o700;
/// The umask narrows the shared modes.
pub const SHARED_FILE: u32 = 0o644;
pub const SHARED_DIR: u32 = 0o755;

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    pub path: PathBuf,
    pub cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn other(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.into(), cause: io::Error::other(cause.to_string()) }
    }

    /// Whether the disk, or the user's quota on it, has no room.
    pub fn is_full(&self) -> bool {
        matches!(self.cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }
}

/// Turns the result of a file operation into one whose error names the file.
pub trait At<T> {
    /// Names the file that an error is about.
    fn at(self, path: &Path) -> Result<T>;

    /// Does the same, but returns `None` for a file that is not there.
    fn if_present(self, path: &Path) -> Result<Option<T>>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error { path: path.into(), cause })
    }

    fn if_present(self, path: &Path) -> Result<Option<T>> {
        match self {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            other => other.map(Some).at(path),
        }
    }
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    fs::read(path).if_present(path)
}

pub fn read_text(path: &Path) -> Result<Option<String>> {
    let lossy = |error: FromUtf8Error| String::from_utf8_lossy(error.as_bytes()).into();
    Ok(read(path)?.map(|bytes| String::from_utf8(bytes).unwrap_or_else(lossy)))
}

/// Reads a msgpack file. Returns nil if the file is missing or empty.
pub fn read_value(path: &Path) -> Result<Value> {
    unpack(path, &read(path)?.unwrap_or_default())
}

pub(crate) fn unpack(path: &Path, packed: &[u8]) -> Result<Value> {
    if packed.is_empty() {
        Ok(Value::Nil)
    } else {
        msgpack::decode(packed).map_err(|error| Error::other(path, error))
    }
}

/// Returns the names in a directory, without the hidden ones. A missing directory has none.
pub fn list(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).if_present(dir)?.into_iter().flatten() {
        if let Ok(name) = entry.at(dir)?.file_name().into_string()
            && !name.starts_with('.')
        {
            names.push(name);
        }
    }
    Ok(names)
}

pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).at(path)
}

/// Returns whether there was a file to remove.
pub fn remove(path: &Path) -> Result<bool> {
    Ok(fs::remove_file(path).if_present(path)?.is_some())
}

/// A file that is written under a hidden name, and then renamed to its path in one step.
pub struct Draft<'a> {
    file: NamedTempFile,
    path: &'a Path,
    durable: bool,
}

impl<'a> Draft<'a> {
    pub fn new(path: &'a Path, content: &[u8], mode: u32) -> Result<Self> {
        let dir = parent(path);
        let create =
            || tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(dir);
        let mut file = match create().if_present(dir)? {
            Some(file) => file,
            None => {
                create_dir(dir, SHARED_DIR)?;
                create().at(dir)?
            }
        };
        file.as_file_mut().write_all(content).at(path)?;
        Ok(Self { file, path, durable: false })
    }

    /// Makes the file survive a power loss as well as a crash.
    pub fn durable(self) -> Result<Self> {
        self.file.as_file().sync_all().at(self.path)?;
        Ok(Self { durable: true, ..self })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Puts the file at its path, in place of any that is there.
    pub fn replace(self) -> Result<()> {
        self.file.persist(self.path).map_err(|error| error.error).at(self.path)?;
        if self.durable { sync(parent(self.path)) } else { Ok(()) }
    }

    /// Puts the file at its path. Returns `false`, and does nothing, if the path is taken.
    pub fn create(self) -> Result<bool> {
        match self.file.persist_noclobber(self.path) {
            Err(error) if error.error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error.error).at(self.path),
            Ok(_) if self.durable => sync(parent(self.path)).map(|()| true),
            Ok(_) => Ok(true),
        }
    }
}

pub fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
