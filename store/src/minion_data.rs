//! What is known of each minion: its grains, its pillar and its mine.

use std::path::{Path, PathBuf};

use saltern_common::{Map, MinionId, Series, Value, map, msgpack};

use crate::disk::{self, Draft, PRIVATE_FILE, Result};

#[derive(Clone, Copy)]
pub struct MinionData<'a> {
    cachedir: &'a Path,
    series: Series,
}

impl<'a> MinionData<'a> {
    pub fn new(cachedir: &'a Path, series: Series) -> Self {
        Self { cachedir, series }
    }

    pub fn grains(self, id: &MinionId) -> Result<Value> {
        self.read("grains", id)
    }

    pub fn pillar(self, id: &MinionId) -> Result<Value> {
        self.read("pillar", id)
    }

    pub fn mine(self, id: &MinionId) -> Result<Map> {
        Ok(self.read("mine", id)?.into_map().unwrap_or_default())
    }

    pub fn save(self, id: &MinionId, grains: &Map, pillar: &Map) -> Result<()> {
        match self.series {
            Series::V3006 => self.write(
                "grains",
                id,
                &map! { "grains" => grains.clone(), "pillar" => pillar.clone() },
            ),
            Series::V3008 => {
                self.write("grains", id, grains).and_then(|()| self.write("pillar", id, pillar))
            }
        }
    }

    pub fn save_mine(self, id: &MinionId, mine: &Map) -> Result<()> {
        self.write("mine", id, mine)
    }

    /// In both layouts, so that a later minion of the same name inherits nothing.
    pub fn forget(self, id: &MinionId) -> Result<()> {
        for series in [Series::V3006, Series::V3008] {
            for kind in ["grains", "pillar", "mine"] {
                disk::remove(&Self { series, ..self }.path(kind, id))?;
            }
        }
        Ok(())
    }

    fn read(self, kind: &str, id: &MinionId) -> Result<Value> {
        let stored = disk::read_value(&self.path(kind, id))?;
        let shares_file = self.series == Series::V3006 && kind != "mine";
        Ok(if shares_file { stored.into_map().unwrap_or_default().take(kind) } else { stored })
    }

    fn write(self, kind: &str, id: &MinionId, data: &Map) -> Result<()> {
        Draft::new(&self.path(kind, id), &msgpack::encode_map(data), PRIVATE_FILE)?.replace()
    }

    fn path(self, kind: &str, id: &MinionId) -> PathBuf {
        match self.series {
            Series::V3006 => self
                .cachedir
                .join("minions")
                .join(id.as_str())
                .join(if kind == "mine" { "mine.p" } else { "data.p" }),
            Series::V3008 => self.cachedir.join(kind).join(format!("{id}.p")),
        }
    }
}
