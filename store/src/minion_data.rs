//! What is known of each minion: its grains, its pillar and its mine.

use std::path::{Path, PathBuf};

use saltern_common::{Map, MinionId, Series, Value, map, msgpack};

use crate::disk::{self, Draft, PRIVATE_FILE, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Grains,
    Pillar,
    Mine,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Grains => "grains",
            Self::Pillar => "pillar",
            Self::Mine => "mine",
        }
    }
}

/// What a minion asked for with its latest pillar. Salt keeps no record of it.
#[derive(Default, PartialEq, Eq)]
pub struct Environments {
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
}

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
        self.read(Kind::Grains, id)
    }

    pub fn pillar(self, id: &MinionId) -> Result<Value> {
        self.read(Kind::Pillar, id)
    }

    pub fn mine(self, id: &MinionId) -> Result<Map> {
        Ok(self.read(Kind::Mine, id)?.into_map().unwrap_or_default())
    }

    pub fn save(self, id: &MinionId, grains: &Map, pillar: &Map) -> Result<()> {
        match self.series {
            Series::V3006 => self.write(
                Kind::Grains,
                id,
                &msgpack::encode_maps(&[("grains", grains), ("pillar", pillar)]),
            ),
            Series::V3008 => self
                .write(Kind::Grains, id, &msgpack::encode_map(grains))
                .and_then(|()| self.write(Kind::Pillar, id, &msgpack::encode_map(pillar))),
        }
    }

    pub fn save_mine(self, id: &MinionId, mine: &Map) -> Result<()> {
        self.write(Kind::Mine, id, &msgpack::encode_map(mine))
    }

    pub fn environments(self, id: &MinionId) -> Result<Environments> {
        let stored = disk::read_value(&self.environments_path(id))?;
        let name = |key| stored.field(key).as_str().map(String::from);
        Ok(Environments { saltenv: name("saltenv"), pillarenv: name("pillarenv") })
    }

    /// Most minions name none, and have no file.
    pub fn save_environments(self, id: &MinionId, asked: &Environments) -> Result<()> {
        if self.environments(id).is_ok_and(|known| known == *asked) {
            return Ok(());
        }
        let record = map! { "version" => 1, "saltenv" => asked.saltenv.as_ref(), "pillarenv" => asked.pillarenv.as_ref() };
        Draft::new(&self.environments_path(id), &msgpack::encode_map(&record), PRIVATE_FILE)?
            .replace()
    }

    fn environments_path(self, id: &MinionId) -> PathBuf {
        self.cachedir.join("saltern/environments").join(id.as_str())
    }

    /// In both layouts, so that a later minion of the same name inherits nothing.
    pub fn forget(self, id: &MinionId) -> Result<()> {
        for series in [Series::V3006, Series::V3008] {
            for kind in [Kind::Grains, Kind::Pillar, Kind::Mine] {
                disk::remove(&Self { series, ..self }.path(kind, id))?;
            }
        }
        disk::remove(&self.cachedir.join("pillar_cache").join(id.as_str()))?;
        disk::remove(&self.environments_path(id)).map(drop)
    }

    /// Takes `kind` out of the bytes of the file at its [`path`](Self::path).
    pub fn unpack(self, kind: Kind, id: &MinionId, content: &[u8]) -> Result<Value> {
        let stored = disk::unpack(&self.path(kind, id), content)?;
        let shares_file = self.series == Series::V3006 && kind != Kind::Mine;
        Ok(if shares_file {
            stored.into_map().unwrap_or_default().take(kind.name())
        } else {
            stored
        })
    }

    fn read(self, kind: Kind, id: &MinionId) -> Result<Value> {
        self.unpack(kind, id, &disk::read(&self.path(kind, id))?.unwrap_or_default())
    }

    fn write(self, kind: Kind, id: &MinionId, packed: &[u8]) -> Result<()> {
        let path = self.path(kind, id);
        // Most refreshes change nothing, and a read costs a fraction of a write.
        if disk::read(&path).is_ok_and(|known| known.as_deref() == Some(packed)) {
            return Ok(());
        }
        Draft::new(&path, packed, PRIVATE_FILE)?.replace()
    }

    pub fn path(self, kind: Kind, id: &MinionId) -> PathBuf {
        match self.series {
            Series::V3006 => self
                .cachedir
                .join("minions")
                .join(id.as_str())
                .join(if kind == Kind::Mine { "mine.p" } else { "data.p" }),
            Series::V3008 => self.cachedir.join(kind.name()).join(format!("{id}.p")),
        }
    }
}
