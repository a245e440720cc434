//! The audit log: a file for each day, with one JSON entry to a line. A file only ever grows.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use nix::fcntl::OFlag;
use nix::unistd::geteuid;
use saltern_common::audit::{AuditEntry, AuditFilter};

use crate::disk::{self, At, PRIVATE_DIR, PRIVATE_FILE, Result};

/// This holds the version of the format.
const SUFFIX: &str = ".v1.jsonl";

pub struct AuditLog {
    cachedir: PathBuf,
    dir: PathBuf,
}

fn date_of(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}

impl AuditLog {
    pub fn new(cachedir: &Path) -> Self {
        Self { cachedir: cachedir.into(), dir: cachedir.join("saltern/audit") }
    }

    /// Adds the entry to the file of its day, and returns that file's path.
    pub fn append(&self, entry: &AuditEntry) -> Result<PathBuf> {
        let path = self.path(date_of(entry.time));
        let is_new = !path.exists();
        if is_new {
            disk::create_dir(&self.dir, PRIVATE_DIR)?;
        }
        append_line(&path, entry).at(&path)?;
        if is_new && geteuid().is_root() {
            self.give_to_master(&path)?;
        }
        Ok(path)
    }

    /// A command that runs as root must not make files that a master with a `user` cannot write.
    fn give_to_master(&self, file: &Path) -> Result<()> {
        let owner = fs::metadata(&self.cachedir).at(&self.cachedir)?.uid();
        for path in file.ancestors().take(3) {
            if fs::symlink_metadata(path).at(path)?.uid() != owner {
                lchown(path, Some(owner), None).at(path)?;
            }
        }
        Ok(())
    }

    /// Returns the newest entries that match, the oldest first. If more match than the filter's
    /// limit, there is one more than that.
    pub fn read(&self, filter: &AuditFilter) -> Result<Vec<AuditEntry>> {
        let wanted = filter.limit() + 1;
        let is_in_range = |date: &Date| {
            filter.since.is_none_or(|since| *date >= date_of(since))
                && filter.until.is_none_or(|until| *date <= date_of(until))
        };
        let mut entries = Vec::new();
        for date in self.dates()?.into_iter().rev().filter(is_in_range) {
            if entries.len() >= wanted {
                break;
            }
            entries.extend(read_last(&self.path(date), filter, wanted - entries.len())?);
        }
        entries.sort_by_key(|entry| entry.time);
        Ok(entries)
    }

    /// Removes the files whose entries are all more than `days` old.
    pub fn expire(&self, days: i64, now: Timestamp) -> Result<()> {
        let oldest_kept = date_of(now).saturating_sub(days.days());
        for date in self.dates()?.into_iter().filter(|date| *date < oldest_kept) {
            disk::remove(&self.path(date))?;
        }
        Ok(())
    }

    fn dates(&self) -> Result<Vec<Date>> {
        let names = disk::list(&self.dir)?;
        let mut dates: Vec<Date> =
            names.iter().filter_map(|name| name.strip_suffix(SUFFIX)?.parse().ok()).collect();
        dates.sort();
        Ok(dates)
    }

    fn path(&self, date: Date) -> PathBuf {
        self.dir.join(format!("{date}{SUFFIX}"))
    }
}

fn append_line(path: &Path, entry: &AuditEntry) -> io::Result<()> {
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(PRIVATE_FILE);
    let mut file = options.custom_flags(OFlag::O_NOFOLLOW.bits()).open(path)?;
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    // A full disk or a power loss may have left half a line, which must not spoil this one.
    let start = if last == [b'\n'] { "" } else { "\n" };
    file.write_all(format!("{start}{}\n", serde_json::to_string(entry)?).as_bytes())
}

fn read_last(path: &Path, filter: &AuditFilter, count: usize) -> Result<VecDeque<AuditEntry>> {
    let mut last = VecDeque::new();
    let Some(file) = File::open(path).if_present(path)? else { return Ok(last) };
    for line in BufReader::new(file).split(b'\n') {
        let entry = serde_json::from_slice(&line.at(path)?).ok();
        last.extend(entry.filter(|entry| filter.matches(entry)));
        if last.len() > count {
            last.pop_front();
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use saltern_common::Map;

    use super::*;

    fn entry(time: &str, user: &str) -> AuditEntry {
        AuditEntry { time: time.parse().unwrap(), ..AuditEntry::new(user, "job", Map::new()) }
    }

    fn users(log: &AuditLog, filter: AuditFilter) -> Vec<String> {
        log.read(&filter).unwrap().into_iter().map(|entry| entry.user).collect()
    }

    #[test]
    fn entries_outlive_half_a_line_and_are_kept_for_whole_days() {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog::new(dir.path());
        let path = log.append(&entry("2027-01-01T23:00Z", "root (alice)")).unwrap();
        File::options().append(true).open(path).unwrap().write_all(b"{\"time\":").unwrap();
        log.append(&entry("2027-01-01T23:30Z", "bob")).unwrap();
        log.append(&entry("2027-01-02T01:00Z", "malice")).unwrap();

        let all = AuditFilter::default;
        assert_eq!(users(&log, all()), ["root (alice)", "bob", "malice"]);
        assert_eq!(users(&log, AuditFilter { limit: Some(1), ..all() }), ["bob", "malice"]);
        let alice = AuditFilter { user: Some("alice".into()), ..all() };
        assert_eq!(users(&log, alice), ["root (alice)"]);

        log.expire(1, "2027-01-02T23:59Z".parse().unwrap()).unwrap();
        assert_eq!(users(&log, all()).len(), 3);
        log.expire(1, "2027-01-03T00:00Z".parse().unwrap()).unwrap();
        assert_eq!(users(&log, all()), ["malice"]);
    }

    #[test]
    fn version_1_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog::new(dir.path());
        disk::create_dir(&log.dir, PRIVATE_DIR).unwrap();
        let line = r#"{"time":"2027-01-02T03:04:05Z","user":"root","action":"reload",
            "details":{"result":"applied"},"master":"m1","id":"1"}"#;
        fs::write(log.dir.join("2027-01-02.v1.jsonl"), line.replace('\n', "")).unwrap();
        assert_eq!(users(&log, AuditFilter::default()), ["root"]);
    }
}
