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
/// How long a switch or a flush waits for the log's thread.
const THREAD_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Sender<Message>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Message {
    Line {
        time: Timestamp,
        level: Level,
        text: String,
    },
    Switch(Outputs),
    /// The log's thread answers on this channel once it has written every earlier line.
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
    Syslog { sender: UnixDatagram, path: PathBuf, facility: u8 },
}

/// A file that is opened again whenever its path leads elsewhere, because Salt's logrotate rule
/// moves the file away and sends no signal.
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

impl Output {
    fn write(&mut self, level: Level, line: &str) -> io::Result<()> {
        match self {
            Self::File(file) => file.append(line),
            Self::Syslog { sender, path, facility } => {
                let priority = *facility * 8 + syslog_severity(level);
                sender.send_to(format!("<{priority}>saltern: {line}").as_bytes(), path)?;
                Ok(())
            }
        }
    }
}

fn syslog_severity(level: Level) -> u8 {
    match level {
        Level::Error => 3,
        Level::Warn => 4,
        Level::Info => 6,
        Level::Debug | Level::Trace => 7,
    }
}

impl Outputs {
    pub(crate) fn open(config: &Config) -> disk::Result<Self> {
        let file = match &config.log_file {
            None => None,
            Some(LogTarget::File(path)) => Some(Output::File(LogFile::open(path)?)),
            Some(LogTarget::Syslog { socket, facility }) => {
                // A missing socket must fail here, and not silently at each line.
                socket.metadata().at(socket)?;
                let sender = UnixDatagram::unbound().at(socket)?;
                Some(Output::Syslog { sender, path: socket.clone(), facility: *facility })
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

    /// Sends further lines to these outputs. Lines that are queued still go to the earlier ones.
    pub(crate) fn switch_to(self) {
        log::set_max_level(self.console_level.max(self.file_level));
        if let Some(queue) = QUEUE.get() {
            let _ = queue.send_timeout(Message::Switch(self), THREAD_TIMEOUT);
        }
    }

    fn write(&mut self, time: Timestamp, level: Level, text: &str) {
        let name = if level == Level::Warn { "WARNING" } else { level.as_str() };
        let line = match self.format {
            LogFormat::Text => format!("{time:.3} [{name:<7}] {}\n", printable(text)),
            LogFormat::Json => {
                let record = serde_json::json!({
                    "time": time,
                    "level": name.to_lowercase(),
                    "message": printable(text),
                });
                format!("{record}\n")
            }
        };

        if level <= self.console_level {
            let _ = io::stderr().write_all(line.as_bytes());
        }
        if level <= self.file_level
            && let Some(file) = &mut self.file
            && file.write(level, &line).is_err()
        {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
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
        // The lines of libraries are left out, because they may hold a message's content.
        metadata.target().starts_with("saltern")
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let Some(queue) = QUEUE.get() else { return };

        let mut text = record.args().to_string();
        text.truncate(text.floor_char_boundary(MAX_LINE));
        let line = Message::Line { time: Timestamp::now(), level: record.level(), text };
        if queue.try_send(line).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn flush(&self) {
        let Some(queue) = QUEUE.get() else { return };
        let (done, flushed) = crossbeam_channel::bounded(1);
        if queue.send_timeout(Message::Flush(done), THREAD_TIMEOUT).is_ok() {
            let _ = flushed.recv_timeout(THREAD_TIMEOUT);
        }
    }
}
