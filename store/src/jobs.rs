//! The job cache: a directory for each job, named by the hash of its jid.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use saltern_common::crypto::HashType;
use saltern_common::msgpack::PackedMap;
use saltern_common::{Jid, Map, MinionId, Value, msgpack};

use crate::disk::{self, At, Draft, Result, SHARED_FILE};

pub(crate) const JID: &str = "jid";
pub(crate) const REQUEST: &str = ".load.p";
pub(crate) const MINIONS: &str = ".minions.p";
/// Marks a job whose returns are not to be kept.
pub(crate) const NO_CACHE: &str = "nocache";

pub struct JobCache {
    pub(crate) root: PathBuf,
    hash: HashType,
}

impl JobCache {
    pub fn new(cachedir: &Path, hash: HashType) -> Self {
        Self { root: cachedir.join("jobs"), hash }
    }

    pub fn has(&self, jid: &Jid) -> Result<bool> {
        Ok(self.dir(jid)?.join(REQUEST).exists())
    }

    /// The request is written last, since readers take it to mean that the job exists. A batch
    /// saves its job once for each slice, so `minions` are added to those that the job has.
    pub fn save_job(
        &self,
        jid: &Jid,
        request: &Map,
        minions: &[MinionId],
        keep_returns: bool,
    ) -> Result<()> {
        let dir = self.dir(jid)?;
        let write =
            |name, content: &[u8]| Draft::new(&dir.join(name), content, SHARED_FILE)?.replace();
        write(JID, jid.as_str().as_bytes())?;
        if !keep_returns {
            write(NO_CACHE, b"")?;
        }
        // As in Salt, a list that cannot be read is begun anew.
        let earlier = disk::read_value(&dir.join(MINIONS)).unwrap_or_default();
        let earlier = earlier.as_list().unwrap_or_default().iter().filter_map(Value::as_str);
        let all: BTreeSet<_> = earlier.chain(minions.iter().map(MinionId::as_str)).collect();
        write(MINIONS, &msgpack::encode(&all.into_iter().collect()))?;
        write(REQUEST, &msgpack::encode_map(request))
    }

    /// Stores the job of a return that has come before it, unless the job has come meanwhile.
    #[doc(hidden)]
    pub fn save_stand_in(&self, jid: &Jid, load: &Map, minion: &MinionId) -> Result<()> {
        let dir = self.dir(jid)?;
        let add =
            |name, content: &[u8]| Draft::new(&dir.join(name), content, SHARED_FILE)?.create();
        add(JID, jid.as_str().as_bytes())?;
        if load.field("nocache").is_truthy() {
            add(NO_CACHE, b"")?;
        }
        add(MINIONS, &msgpack::encode(&Value::from_iter([minion])))?;
        add(REQUEST, &msgpack::encode_map(load)).map(drop)
    }

    /// Stores whom the job is for below a syndic, and returns the file.
    #[doc(hidden)]
    pub fn save_minions_below(
        &self,
        jid: &Jid,
        syndic: &MinionId,
        minions: &[Value],
    ) -> Result<PathBuf> {
        let path = self.dir(jid)?.join(format!(".minions.{syndic}.p"));
        let earlier = disk::read_value(&path).unwrap_or_default();
        let all = earlier.as_list().unwrap_or_default().iter().chain(minions);
        let ids: BTreeSet<_> = all.filter_map(Value::as_str).collect();
        Draft::new(&path, &msgpack::encode(&ids.into_iter().collect()), SHARED_FILE)?.replace()?;
        Ok(path)
    }

    /// Returns the files that a job may have, in the order in which they are written.
    #[doc(hidden)]
    pub fn job_files(&self, jid: &Jid) -> Result<Vec<PathBuf>> {
        let dir = self.dir(jid)?;
        Ok([JID, NO_CACHE, MINIONS, REQUEST].map(|name| dir.join(name)).into())
    }

    /// Returns the files that a return may have added to its job.
    #[doc(hidden)]
    pub fn return_files(&self, jid: &Jid, minion: &MinionId) -> Result<Vec<PathBuf>> {
        let job = self.dir(jid)?;
        let dir = job.join(minion.as_str());
        Ok(vec![dir.join("out.p"), dir.join("return.p"), job.join("endtime")])
    }

    /// The first return of a minion stands; a later one changes nothing.
    pub fn save_return(&self, jid: &Jid, minion: &MinionId, load: &Map) -> Result<()> {
        self.save_packed_return(jid, minion, &load.into())
    }

    /// Does as [`save_return`](Self::save_return), without building the result.
    pub fn save_packed_return(&self, jid: &Jid, minion: &MinionId, load: &PackedMap) -> Result<()> {
        let dir = self.dir(jid)?;
        let is_stored = dir.join(minion.as_str()).join("return.p").exists();
        if is_stored || dir.join(NO_CACHE).is_file() {
            return Ok(());
        }
        let add = |name, packed: &[u8]| {
            Draft::new(&dir.join(minion.as_str()).join(name), packed, SHARED_FILE)?.create()
        };
        if load.contains_key("out") {
            add("out.p", &msgpack::encode(&load.field("out")))?;
        }
        add("return.p", &load.pick(&["return", "retcode", "success"]).encode())?;
        Ok(())
    }

    pub fn remove(&self, jid: &Jid) -> Result<()> {
        let dir = self.dir(jid)?;
        fs::remove_dir_all(&dir).if_present(&dir).map(drop)
    }

    pub fn save_end_time(&self, jid: &Jid, time: &str) -> Result<()> {
        Draft::new(&self.dir(jid)?.join("endtime"), time.as_bytes(), SHARED_FILE)?.replace()
    }

    pub fn request(&self, jid: &Jid) -> Result<Value> {
        disk::read_value(&self.dir(jid)?.join(REQUEST))
    }

    /// Returns the minions whose results are stored.
    pub fn returned(&self, jid: &Jid) -> Result<Vec<MinionId>> {
        let dir = self.dir(jid)?;
        Ok(disk::list(&dir)?
            .iter()
            .filter(|name| dir.join(name).join("return.p").exists())
            .filter_map(|name| MinionId::parse(name).ok())
            .collect())
    }

    /// Returns nil if that minion has not returned.
    pub fn return_of(&self, jid: &Jid, minion: &MinionId) -> Result<Value> {
        disk::read_value(&self.dir(jid)?.join(minion.as_str()).join("return.p"))
    }

    /// Removes the jobs older than `lifetime`, and returns how many there were.
    pub fn expire(&self, lifetime: Duration) -> Result<usize> {
        let mut removed = 0;
        for bucket in disk::list(&self.root)? {
            let bucket = self.root.join(bucket);
            for job in disk::list(&bucket)? {
                let dir = bucket.join(job);
                let begun = fs::metadata(dir.join(JID))
                    .or_else(|_| fs::metadata(&dir))
                    .and_then(|file| file.modified());
                let age = begun.ok().and_then(|begun| begun.elapsed().ok());
                let has_expired = age.is_some_and(|age| age > lifetime);
                if has_expired && fs::remove_dir_all(&dir).if_present(&dir)?.is_some() {
                    removed += 1;
                }
            }
        }
        Ok(removed)
    }

    pub(crate) fn dir(&self, jid: &Jid) -> Result<PathBuf> {
        let hash = self.hash.hex(jid.as_str().as_bytes()).at(&self.root)?;
        Ok(self.root.join(&hash[..2]).join(&hash[2..]))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use saltern_common::map;

    use super::*;

    #[test]
    fn the_first_return_stands_until_the_job_expires() {
        let dir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(dir.path(), HashType::Sha256);
        let old = Jid::parse("1").unwrap();
        let new = Jid::parse("2").unwrap();
        let web = MinionId::parse("web").unwrap();
        for jid in [&old, &new] {
            cache.save_job(jid, &map! { "fun" => "f" }, &[], true).unwrap();
            cache.save_return(jid, &web, &map! { "return" => "first" }).unwrap();
            cache.save_return(jid, &web, &map! { "return" => "second" }).unwrap();
        }
        fs::File::open(cache.dir(&old).unwrap().join(JID))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        assert_eq!(cache.expire(Duration::from_secs(60)).unwrap(), 1);
        assert!(!cache.has(&old).unwrap());
        assert_eq!(cache.returned(&new).unwrap(), std::slice::from_ref(&web));
        assert_eq!(cache.return_of(&new, &web).unwrap(), map! { "return" => "first" }.into());
    }
}
