//! Runs `gpg`, and remembers each plaintext by its ciphertext until the keyring changes.
//!
//! A plaintext is only ever in memory: gpg reads and writes files that have no place on a disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rustix::fs::{MemfdFlags, memfd_create};
use saltern_common::crypto::sha256;
use saltern_common::{Map, lock};
use saltern_config::Config;
use saltern_render::Decryption;

use crate::files::FileStamp;

const DEADLINE: Duration = Duration::from_secs(15);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const MAX_PLAINTEXT: u64 = 16 << 20;
const MAX_CAUSE_LINES: usize = 4;
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// What a kept plaintext takes beyond its own bytes.
const ENTRY_BYTES: u64 = 128;
/// Salt looks here too, if `PATH` has no gpg.
const USUAL_PATH: &str = "/bin:/sbin:/usr/bin:/usr/sbin:/usr/local/bin";
const SECRET_KEYS: &str = "private-keys-v1.d";
/// The other files in which the versions of gpg keep keys and options.
const KEY_FILES: [&str; 5] =
    ["gpg.conf", "pubring.gpg", "pubring.kbx", "public-keys.d/pubring.db", "secring.gpg"];

/// The plaintexts of the keyring as it was last seen. They outlast a reload.
static LATEST: Mutex<Option<(Version, Arc<Plaintexts>)>> = Mutex::new(None);

type Plaintexts = Cache<[u8; 32], Arc<[u8]>, BySize>;
/// The files of a keyring, with their stamps.
type Version = Vec<(PathBuf, FileStamp)>;

#[derive(Clone)]
struct BySize;

impl Weighter<[u8; 32], Arc<[u8]>> for BySize {
    fn weight(&self, _: &[u8; 32], plaintext: &Arc<[u8]>) -> u64 {
        ENTRY_BYTES + plaintext.len() as u64
    }
}

/// The master's GPG keys, as they are while one pillar is rendered.
pub(super) struct Keyring {
    dir: PathBuf,
    plaintexts: Arc<Plaintexts>,
}

impl Keyring {
    pub(super) fn open(config: &Config, settings: &Map) -> Self {
        let config_dir = Path::new(settings.text("config_dir").unwrap_or("/etc/salt"));
        let dir = config.gpg_keydir.as_ref().map_or_else(|| config_dir.join("gpgkeys"), Into::into);
        let now = Timestamp::now();
        let version = version_of(&dir);

        let mut latest = lock(&LATEST);
        latest.take_if(|(known, _)| *known != version);
        if let Some((_, plaintexts)) = &*latest {
            return Self { dir, plaintexts: Arc::clone(plaintexts) };
        }
        let plaintexts = Arc::new(Cache::with_weighter(1024, MAX_KEPT_BYTES, BySize));
        if version.iter().all(|(_, stamp)| stamp.had_settled_by(now)) {
            *latest = Some((version, Arc::clone(&plaintexts)));
        }
        Self { dir, plaintexts }
    }

    pub(super) fn known(&self, ciphertext: &[u8]) -> Option<Decryption> {
        self.plaintexts.get(&sha256(ciphertext)).map(|known| Decryption::Plaintext(known.to_vec()))
    }

    /// Fails if gpg does not get to an answer. That must not pass for a value without a key.
    pub(super) fn decrypt(&self, ciphertext: &[u8]) -> Result<Decryption> {
        let input = in_memory(ciphertext)?;
        let output = in_memory(b"")?;
        let errors = in_memory(b"")?;
        let mut gpg = Command::new("gpg");
        gpg.arg("--homedir").arg(&self.dir).args(["--no-tty", "--decrypt"]);
        let path = std::env::var("PATH").unwrap_or_default();
        gpg.env("PATH", format!("{path}:{USUAL_PATH}").trim_start_matches(':'));
        // The plug-in host runs in the root directory, as salt-master does.
        gpg.current_dir("/").env("LC_ALL", "C").process_group(0);
        gpg.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let child = match gpg.spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Decryption::NoGpg),
            spawned => spawned.context("cannot run gpg")?,
        };

        let status = wait(child, &output)?;
        ensure!(status.code().is_some(), "gpg has died ({status})");
        // As in Salt, any output counts. gpg also fails for a signature that it cannot check.
        let plaintext = content(output)?;
        if plaintext.is_empty() {
            return Ok(Decryption::Failed(self.cause(&content(errors)?)));
        }
        self.plaintexts.insert(sha256(ciphertext), plaintext.as_slice().into());
        Ok(Decryption::Plaintext(plaintext))
    }

    /// gpg's last line says "No secret key" for most faults. Those before it name the key and why.
    fn cause(&self, errors: &[u8]) -> String {
        let dir = self.dir.display();
        if !self.dir.is_dir() {
            return format!("there is no {dir}; put the master's GPG keys there");
        }
        let errors = String::from_utf8_lossy(errors);
        let lines: Vec<_> = errors.lines().filter_map(|line| line.strip_prefix("gpg: ")).collect();
        match &lines[lines.len().saturating_sub(MAX_CAUSE_LINES)..] {
            [] => "it is empty".into(),
            last => format!("{} (in {dir})", last.join("; ")),
        }
    }
}

/// The directory's own stamp is no use, because gpg makes its locks there.
fn version_of(dir: &Path) -> Version {
    let secret_keys = fs::read_dir(dir.join(SECRET_KEYS)).into_iter().flatten().flatten();
    let paths = secret_keys.map(|key| key.path()).chain(KEY_FILES.map(|name| dir.join(name)));
    paths.filter_map(|path| FileStamp::of_path(&path).map(|stamp| (path, stamp))).collect()
}

fn wait(mut gpg: Child, output: &File) -> Result<ExitStatus> {
    let began = Instant::now();
    loop {
        let status = gpg.try_wait()?;
        let fault = if output.metadata()?.len() > MAX_PLAINTEXT {
            format!("a plaintext is larger than {} MiB", MAX_PLAINTEXT >> 20)
        } else if let Some(status) = status {
            return Ok(status);
        } else if began.elapsed() > DEADLINE {
            format!("gpg took more than {} s; does its key need a passphrase?", DEADLINE.as_secs())
        } else {
            thread::sleep(SHORTEST_POLL.max(began.elapsed() / 10));
            continue;
        };
        gpg.kill()?;
        gpg.wait()?;
        bail!(fault);
    }
}

fn in_memory(content: &[u8]) -> Result<File> {
    let mut file = File::from(memfd_create("gpg", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

fn content(mut file: File) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    file.rewind()?;
    file.take(MAX_PLAINTEXT).read_to_end(&mut content)?;
    Ok(content)
}
