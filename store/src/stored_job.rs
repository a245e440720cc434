//! Reads one job of the job cache, whichever master or command has written it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use saltern_common::returns::has_succeeded;
use saltern_common::{Jid, MinionId, Value, msgpack, python};

use crate::disk::{self, Result};
use crate::jobs::{JID, JobCache, NO_CACHE, REQUEST};

const HEAD_KEYS: [&str; 6] = ["fun", "arg", "fun_args", "tgt", "user", "kwargs"];

pub struct StoredJob {
    /// Its directory inside the job cache, which begins with the name of its bucket.
    pub place: String,
    dir: PathBuf,
}

/// What was asked for, by whom and when.
pub struct JobHead {
    pub jid: Jid,
    pub time: Timestamp,
    /// A name, or a list of names.
    pub function: Value,
    pub arguments: Value,
    pub target: String,
    pub user: String,
}

impl JobCache {
    #[doc(hidden)]
    pub fn stored(&self, jid: &Jid) -> Result<StoredJob> {
        let dir = self.dir(jid)?;
        let place = dir.strip_prefix(&self.root).unwrap_or(&dir).to_string_lossy().into();
        Ok(StoredJob { place, dir })
    }

    /// Returns the jobs in one of the 256 buckets.
    #[doc(hidden)]
    pub fn bucket(&self, number: u8) -> Result<Vec<StoredJob>> {
        let names = disk::list(&self.root.join(format!("{number:02x}")))?;
        let places = names.into_iter().map(|name| format!("{number:02x}/{name}"));
        Ok(places.map(|place| StoredJob { dir: self.root.join(&place), place }).collect())
    }
}

impl StoredJob {
    /// Returns when the job last gained a file, or a minion's first return.
    pub fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.dir).and_then(|dir| dir.modified()).ok()
    }

    /// Returns `None` if the job is gone, has yet to be written, or is damaged.
    pub fn head(&self) -> Result<Option<JobHead>> {
        let jid = disk::read_text(&self.dir.join(JID))?.and_then(|jid| Jid::parse(jid.trim()));
        let packed = disk::read(&self.dir.join(REQUEST))?.unwrap_or_default();
        let load = msgpack::decode_part(&packed, &[], |key| HEAD_KEYS.contains(&key));
        let (Some(jid), Ok(load)) = (jid, load) else { return Ok(None) };

        // Each slice of a batch is sent to a list, under the same jid.
        let batch_target = load.field("kwargs").field("saltern").field("target");
        let first_given = |values: [&Value; 2]| values.into_iter().find(|it| !it.is_nil()).cloned();
        // A runner's arguments are stored with its result.
        let of_runner = || msgpack::decode_part(&packed, &["return"], |key| key == "fun_args");
        let written = || self.dir.join(JID).metadata().ok()?.modified().ok()?.try_into().ok();
        Ok(Some(JobHead {
            time: time_of(&jid).or_else(written).unwrap_or_default(),
            jid,
            function: load.field("fun").clone(),
            arguments: first_given([load.field("arg"), load.field("fun_args")])
                .or_else(|| Some(of_runner().ok()?.field("fun_args").clone()))
                .unwrap_or_default(),
            target: joined(&first_given([batch_target, load.field("tgt")]).unwrap_or_default()),
            user: joined(load.field("user")),
        }))
    }

    /// Returns the minions whose returns are to be expected here.
    pub fn expected(&self) -> Vec<MinionId> {
        if self.dir.join(NO_CACHE).is_file() {
            return Vec::new();
        }
        // Each syndic has a list of its own.
        let files = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let lists =
            files.filter(|file| file.file_name().to_string_lossy().starts_with(".minions."));
        let mut all = BTreeSet::new();
        for list in lists {
            let listed = disk::read_value(&list.path()).unwrap_or_default();
            let ids = listed.as_list().unwrap_or_default().iter();
            all.extend(ids.filter_map(|id| MinionId::parse(id.as_str()?).ok()));
        }
        all.into_iter().collect()
    }

    /// Returns the minions that may have returned. This opens none of their directories.
    pub fn answered(&self) -> Result<Vec<MinionId>> {
        Ok(disk::list(&self.dir)?.iter().filter_map(|name| MinionId::parse(name).ok()).collect())
    }

    pub fn return_path(&self, minion: &MinionId) -> PathBuf {
        self.dir.join(minion.as_str()).join("return.p")
    }

    /// Says whether the job has succeeded on this minion, without building the result. Returns
    /// `None` if there is no return that can be read.
    pub fn outcome(&self, minion: &MinionId, is_on_master: bool) -> Option<bool> {
        let packed = fs::read(self.return_path(minion)).ok()?;
        let path: &[&str] = if is_on_master { &["return"] } else { &[] };
        let load = msgpack::decode_part(&packed, path, |key| ["retcode", "success"].contains(&key));
        Some(has_succeeded(&load.ok()?))
    }
}

impl JobHead {
    pub fn function_name(&self) -> String {
        joined(&self.function)
    }

    /// Whether it is a runner or a wheel function, whose outcome is stored inside its result.
    pub fn is_on_master(&self) -> bool {
        let name = self.function.as_str().unwrap_or_default();
        name.starts_with("runner.") || name.starts_with("wheel.")
    }

    /// Whether it applies a minion's whole top file, and is no test run.
    pub fn is_highstate(&self) -> bool {
        let is_function = |name| self.function.as_str() == Some(name);
        let narrows = |argument: &Value| match argument {
            Value::Map(named) => named.field("mods").is_truthy() || named.field("test").is_truthy(),
            word => match python::str(word).split_once('=') {
                Some(("test", value)) => !value.eq_ignore_ascii_case("false"),
                Some((name, _)) => name == "mods",
                None => true,
            },
        };
        (is_function("state.apply") || is_function("state.highstate"))
            && !self.arguments.as_list().unwrap_or_default().iter().any(narrows)
    }
}

fn time_of(jid: &Jid) -> Option<Timestamp> {
    let time = DateTime::strptime("%Y%m%d%H%M%S%6f", jid.as_str().get(..20)?).ok()?;
    TimeZone::UTC.to_timestamp(time).ok()
}

fn joined(value: &Value) -> String {
    match value {
        Value::Nil => String::new(),
        Value::List(items) => Vec::from_iter(items.iter().map(python::str)).join(","),
        one => python::str(one),
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::crypto::HashType;
    use saltern_common::map;

    use super::*;

    #[test]
    fn a_runner_has_its_arguments() {
        let dir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(dir.path(), HashType::Sha256);
        let jid = Jid::parse("20270102030405000006").unwrap();
        let arguments = Value::List(vec!["deploy".into()]);
        let result = map! { "fun_args" => &arguments };
        let load = map! { "fun" => "runner.state.orchestrate", "return" => result };
        cache.save_job(&jid, &load, &[], true).unwrap();
        assert_eq!(cache.stored(&jid).unwrap().head().unwrap().unwrap().arguments, arguments);
    }

    #[test]
    fn only_a_whole_run_that_is_no_test_is_a_highstate() {
        let dir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(dir.path(), HashType::Sha256);
        let jid = Jid::parse("20270102030405000006").unwrap();
        for (function, argument, expected) in [
            ("state.apply", Value::from(map! { "queue" => true }), true),
            ("state.highstate", "test=False".into(), true),
            ("state.highstate", map! { "test" => true }.into(), false),
            ("state.apply", "web".into(), false),
            ("state.apply", "mods=web".into(), false),
            ("state.show_top", Value::from(map! { "queue" => true }), false),
        ] {
            let load = map! { "fun" => function, "arg" => vec![argument] };
            cache.save_job(&jid, &load, &[], true).unwrap();
            let head = cache.stored(&jid).unwrap().head().unwrap().unwrap();
            assert_eq!(head.is_highstate(), expected, "{}", load.to_json());
            assert_eq!(head.time.to_string(), "2027-01-02T03:04:05.000006Z");
        }
    }
}
