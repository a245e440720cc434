//! The settings before and after a change, compiled once for all the minions that are assessed.

mod reach;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use saltern_common::impact::ImpactQuery;
use saltern_common::{Map, ipc, lock, msgpack};
use saltern_config::Config;

pub(crate) use reach::Reach;

/// The latest comparison, with the master's number for it. Its slices share the compiled settings.
#[derive(Default)]
pub(crate) struct LatestComparison(Mutex<Option<(u64, Arc<Comparison>)>>);

pub(crate) struct Comparison {
    /// The earlier settings, oldest first.
    pub(crate) before: Vec<ConfigVersion>,
    pub(crate) after: ConfigVersion,
    pub(crate) reach: Reach,
}

/// The settings before or after the change.
pub(crate) struct ConfigVersion {
    pub(crate) config: Config,
    pub(crate) settings: Map,
}

impl LatestComparison {
    pub(crate) fn get(&self, number: u64, query: &[u8]) -> Result<Arc<Comparison>> {
        let mut latest = lock(&self.0);
        if let Some((_, known)) = latest.as_ref().filter(|(known, _)| *known == number) {
            return Ok(Arc::clone(known));
        }
        let comparison = Arc::new(Comparison::unpack(query)?);
        *latest = Some((number, Arc::clone(&comparison)));
        Ok(comparison)
    }
}

impl Comparison {
    pub(crate) fn unpack(query: &[u8]) -> Result<Self> {
        let ImpactQuery { before, after } = ipc::decode(query)?;
        let before = before.iter().map(|packed| ConfigVersion::unpack(packed));
        let before = before.collect::<Result<Vec<_>>>()?;
        let after = ConfigVersion::unpack(&after)?;
        Ok(Self { reach: Reach::of(&before, &after), before, after })
    }
}

impl ConfigVersion {
    fn unpack(packed: &[u8]) -> Result<Self> {
        let settings = msgpack::decode_map(packed)?;
        Ok(Self { config: Config::from_resolved(&settings)?, settings })
    }
}
