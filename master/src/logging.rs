//! The log. Lines go through a bounded queue to one thread, so a slow disk never stalls a caller.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;
use jiff::Timestamp;
use log::{Level, LevelFilter};
use saltern_common::child_log::MAX_LINE;
use saltern_common::text::printable;
use saltern_config::Config;
use saltern_config::settings::{LogFormat, LogTarget};
use saltern_store::disk::{self, At};

const QUEUED_LINES: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Sender<Message>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Message {
    Line { time: Timestamp, level: Level, text: String },
    Switch(Outputs),
    Flush(Sender<()>),
}

/// Where lines go under one generation. Opening these is the part of a change that can fail.
pub(crate) struct Outputs {
    format: LogFormat,
    console_level: LevelFilter,
    file_level: LevelFilter,
    file: Option<Output>,
}

enum Output {
    File(LogFile),
    Syslog(UnixDatagram, PathBuf, u8),
}

/// Follows its path, because Salt's logrotate rule moves the file away and sends no signal.
struct LogFile {
    path: PathBuf,
    file: File,
    /// The device and inode of `file`.
    identity: (u64, u64),
}

impl LogFile {
    fn open(path: &Path) -> disk::Result<Self> {
        disk::create_dir(path.parent().unwrap_or(path), disk::SHARED_DIR)?;
        let file = OpenOptions::new().append(true).create(true).mode(0o640).open(path).at(path)?;
        let opened = file.metadata().at(path)?;
        Ok(Self { path: path.into(), file, identity: (opened.dev(), opened.ino()) })
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        let is_in_place =
            fs::metadata(&self.path).is_ok_and(|found| (found.dev(), found.ino()) == self.identity);
        // Until a new file can be opened, the old one is better than none.
        if !is_in_place && let Ok(successor) = Self::open(&self.path) {
            *self = successor;
        }
        self.file.write_all(line.as_bytes())
    }
}

impl Outputs {
    pub(crate) fn open(config: &Config) -> disk::Result<Self> {
        let file = match &config.log_file {
            None => None,
            Some(LogTarget::File(path)) => Some(Output::File(LogFile::open(path)?)),
            Some(LogTarget::Syslog { socket, facility }) => {
                let sender = socket.metadata().and_then(|_| UnixDatagram::unbound()).at(socket)?;
                Some(Output::Syslog(sender, socket.clone(), *facility))
            }
        };
        let file_level = config.log_level_logfile.unwrap_or(config.log_level).0;
        Ok(Self {
            format: config.saltern.log_format,
            console_level: config.log_level.0,
            file_level,
            file,
        })
    }

    /// Lines that were logged before this still go where they were meant to.
    pub(crate) fn switch_to(self) {
        log::set_max_level(self.console_level.max(self.file_level));
        QUEUE.get().map(|queue| queue.send_timeout(Message::Switch(self), PATIENCE));
    }

    fn write(&mut self, time: Timestamp, level: Level, text: &str) {
        let name = if level == Level::Warn { "WARNING" } else { level.as_str() };
        let line = match self.format {
            LogFormat::Text => format!("{time:.3} [{name:<7}] {}\n", printable(text)),
            LogFormat::Json => format!(
                "{}\n",
                serde_json::json!({ "time": time, "level": name.to_lowercase(), "message": printable(text) })
            ),
        };
        if level <= self.console_level {
            let _ = io::stderr().write_all(line.as_bytes());
        }
        let written = match self.file.as_mut().filter(|_| level <= self.file_level) {
            None => Ok(()),
            Some(Output::File(file)) => file.append(&line),
            Some(Output::Syslog(sender, socket, facility)) => {
                let severity = [3, 4, 6, 7, 7][level as usize - 1];
                sender
                    .send_to(
                        format!("<{}>saltern: {line}", *facility * 8 + severity).as_bytes(),
                        socket,
                    )
                    .map(drop)
            }
        };
        DROPPED.fetch_add(written.is_err().into(), Ordering::Relaxed);
    }
}

pub(crate) fn spawn_thread() -> io::Result<()> {
    let (queue, messages) = crossbeam_channel::bounded(QUEUED_LINES);
    thread::Builder::new().name("log".into()).spawn(move || {
        let mut outputs: Option<Outputs> = None;
        for message in messages {
            match message {
                Message::Line { time, level, text } => {
                    if let Some(outputs) = &mut outputs {
                        outputs.write(time, level, &text);
                    }
                }
                Message::Switch(next) => outputs = Some(next),
                Message::Flush(done) => _ = done.send(()),
            }
        }
    })?;
    QUEUE.get_or_init(|| queue);
    log::set_logger(&Logger).map_err(|error| io::Error::other(error.to_string()))
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        // What libraries log is not ours to vouch for, and may hold a message's content.
        metadata.target().starts_with("saltern")
    }

    fn log(&self, record: &log::Record<'_>) {
        let Some(queue) = QUEUE.get().filter(|_| self.enabled(record.metadata())) else { return };
        let mut text = record.args().to_string();
        text.truncate(text.floor_char_boundary(MAX_LINE));
        let is_full = queue
            .try_send(Message::Line { time: Timestamp::now(), level: record.level(), text })
            .is_err();
        DROPPED.fetch_add(is_full.into(), Ordering::Relaxed);
    }

    fn flush(&self) {
        let (done, flushed) = crossbeam_channel::bounded(1);
        QUEUE.get().map(|queue| queue.send_timeout(Message::Flush(done), PATIENCE));
        let _ = flushed.recv_timeout(PATIENCE);
    }
}
