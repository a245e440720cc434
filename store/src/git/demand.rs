//! How a worker asks the master to fetch a mirror: by an empty file, which the master takes away.

use std::time::Duration;

use super::{Mirror, age};
use crate::disk::{self, Draft, PRIVATE_FILE, Result};

const OPEN: &str = "demand";
const MET: &str = "demand-met";
/// Minions choose what is asked for, and must not keep a remote busy.
const PAUSE: Duration = Duration::from_secs(10);

impl Mirror<'_> {
    /// Asks for a fetch, and returns whether one will follow. No fetch follows if a demand was met
    /// a moment ago.
    pub fn demand_fetch(&self) -> Result<bool> {
        if self.open_demand().is_some() {
            return Ok(true);
        }
        if age(&self.dir.join(MET)).is_some_and(|age| age < PAUSE) {
            return Ok(false);
        }
        Draft::new(&self.dir.join(OPEN), b"", PRIVATE_FILE)?.create().map(|_| true)
    }

    /// Returns for how long a demand has been waiting, if there is one.
    pub fn open_demand(&self) -> Option<Duration> {
        age(&self.dir.join(OPEN))
    }

    /// Notes that a fetch, begun after the demand, has ended.
    pub fn close_demand(&self) -> Result<()> {
        let noted = Draft::new(&self.dir.join(MET), b"", PRIVATE_FILE).and_then(Draft::replace);
        disk::remove(&self.dir.join(OPEN)).and(noted)
    }
}
