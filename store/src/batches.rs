//! Batches, as Salt 3008 keeps them: a state beside each job, and an index of those that have not
//! ended. The `salt` command begins a batch by writing both, and the `batch` runner reads them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use saltern_common::crypto::HashType;
use saltern_common::{Jid, Map, Value, msgpack};

use crate::JobCache;
use crate::disk::{self, Draft, Result, SHARED_FILE};

const STATE: &str = ".batch.p";
const INDEX: &str = "batch_active.p";

pub struct BatchStore {
    pub jobs: JobCache,
    index: PathBuf,
}

impl BatchStore {
    pub fn new(cachedir: &Path, hash: HashType) -> Self {
        Self { jobs: JobCache::new(cachedir, hash), index: cachedir.join(INDEX) }
    }

    pub fn state(&self, jid: &Jid) -> Result<Option<Map>> {
        Ok(read(&self.jobs.dir(jid)?.join(STATE))?.into_map())
    }

    pub fn save_state(&self, jid: &Jid, state: &Map) -> Result<()> {
        let path = self.jobs.dir(jid)?.join(STATE);
        Draft::new(&path, &msgpack::encode_map(state), SHARED_FILE)?.replace()
    }

    /// Returns the batches that have not ended.
    pub fn active(&self) -> Result<Vec<Jid>> {
        let index = read(&self.index)?;
        let jids = index.as_list().unwrap_or_default().iter();
        Ok(jids.filter_map(|jid| Jid::parse(jid.as_str()?)).collect())
    }

    pub fn set_active(&self, jid: &Jid, is_active: bool) -> Result<()> {
        let listed = self.active()?;
        let mut jids: BTreeSet<_> = listed.iter().map(Jid::as_str).collect();
        let has_changed =
            if is_active { jids.insert(jid.as_str()) } else { jids.remove(jid.as_str()) };
        if !has_changed {
            return Ok(());
        }
        let packed = msgpack::encode(&jids.into_iter().collect());
        Draft::new(&self.index, &packed, SHARED_FILE)?.replace()
    }
}

/// As in Salt, a damaged file counts as none. A file that cannot be read is an error.
fn read(path: &Path) -> Result<Value> {
    Ok(disk::unpack(path, &disk::read(path)?.unwrap_or_default()).unwrap_or_default())
}
