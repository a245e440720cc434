//! What is known of each minion: its grains, its pillar and its mine.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use saltern_common::target::DataKeys;
use saltern_common::{Map, MinionId, Series, Value, map, msgpack};

use crate::cache_marks;
use crate::disk::{self, Draft, PRIVATE_FILE, Result};

/// For each minion, the pillars of this many environments are kept beside its own.
const MAX_PILLARENVS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Grains,
    Pillar,
    Mine,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Grains, Self::Pillar, Self::Mine];

    fn name(self) -> &'static str {
        match self {
            Self::Grains => "grains",
            Self::Pillar => "pillar",
            Self::Mine => "mine",
        }
    }
}

/// The environments that a minion asked for with the pillar that is cached as its own. Salt keeps
/// no record of them.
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
            Series::V3008 => {
                self.write(Kind::Grains, id, &msgpack::encode_map(grains))?;
                self.write(Kind::Pillar, id, &msgpack::encode_map(pillar))
            }
        }
    }

    /// Saves the grains, and leaves the pillar as it is.
    pub fn save_grains(self, id: &MinionId, grains: &Map) -> Result<()> {
        match self.series {
            Series::V3006 => {
                self.save(id, grains, &self.pillar(id)?.into_map().unwrap_or_default())
            }
            Series::V3008 => self.write(Kind::Grains, id, &msgpack::encode_map(grains)),
        }
    }

    /// Returns the name under which 3008 keeps a minion's pillar of one environment, unless no file
    /// can have that name.
    pub fn pillar_key(id: &MinionId, pillarenv: &str) -> Option<MinionId> {
        MinionId::parse(&format!("{id}:{pillarenv}")).ok()
    }

    /// Saves a pillar as `ID:pillarenv`, as 3008 does. When the minion has too many, the one that
    /// it asked for first is removed.
    pub fn save_under_pillarenv(self, id: &MinionId, pillarenv: &str, pillar: &Map) -> Result<()> {
        let Some(key) = Self::pillar_key(id, pillarenv) else { return Ok(()) };
        let mut names = self.pillarenvs(id);
        if !names.iter().any(|name| name == pillarenv) {
            if names.len() >= MAX_PILLARENVS {
                let oldest = names.remove(0);
                self.remove_pillarenv(id.as_str(), &format!("{id}:{oldest}"))?;
            }
            names.push(pillarenv.into());
            let record = map! { "version" => 1, "names" => Value::from_iter(names) };
            write_if_changed(&self.pillarenvs_path(id), &msgpack::encode_map(&record))?;
        }
        self.write(Kind::Pillar, &key, &msgpack::encode_map(pillar))
    }

    /// A damaged record counts as empty, and the next save replaces it.
    fn pillarenvs(self, id: &MinionId) -> Vec<String> {
        let record = disk::read_value(&self.pillarenvs_path(id)).unwrap_or_default();
        let names = record.field("names").as_list().unwrap_or_default();
        names.iter().filter_map(Value::as_str).map(Into::into).collect()
    }

    fn pillarenvs_path(self, id: &MinionId) -> PathBuf {
        self.cachedir.join("saltern/pillarenvs").join(id.as_str())
    }

    /// `key` is `ID:pillarenv`. An id may have a colon in it, so the file may be another minion's.
    fn remove_pillarenv(self, id: &str, key: &str) -> Result<()> {
        let store = Self { series: Series::V3008, ..self };
        let Ok(file) = MinionId::parse(key) else { return Ok(()) };
        let is_minion = |name: &str| {
            MinionId::parse(name).is_ok_and(|other| store.path(Kind::Grains, &other).exists())
        };
        let mut longer_ids = possible_ids(key).take_while(|name| name.len() > id.len());
        if is_minion(key) || longer_ids.any(is_minion) {
            return Ok(());
        }
        store.remove(Kind::Pillar, &file)
    }

    /// Returns the files that a request for a pillar may write.
    #[doc(hidden)]
    pub fn pillar_files(self, id: &MinionId, pillarenv: Option<&str>) -> Vec<PathBuf> {
        let mut paths = vec![self.path(Kind::Grains, id), self.path(Kind::Pillar, id)];
        paths.dedup();
        paths.push(self.environments_path(id));
        if let Some(key) = pillarenv.and_then(|name| Self::pillar_key(id, name)) {
            paths.extend([self.path(Kind::Pillar, &key), self.pillarenvs_path(id)]);
        }
        paths
    }

    /// Whether a pillar has ever been cached as this minion's own, even if a runner has cleared it.
    pub fn has_had_pillar(self, id: &MinionId) -> bool {
        self.environments_path(id).exists() || self.path(Kind::Pillar, id).exists()
    }

    pub fn save_mine(self, id: &MinionId, mine: &Map) -> Result<()> {
        self.write(Kind::Mine, id, &msgpack::encode_map(mine))
    }

    pub fn environments(self, id: &MinionId) -> Result<Environments> {
        let stored = disk::read_value(&self.environments_path(id))?;
        let name = |key| stored.field(key).as_str().map(String::from);
        Ok(Environments { saltenv: name("saltenv"), pillarenv: name("pillarenv") })
    }

    pub fn save_environments(self, id: &MinionId, asked: &Environments) -> Result<()> {
        let record = map! {
            "version" => 1,
            "saltenv" => asked.saltenv.as_ref(),
            "pillarenv" => asked.pillarenv.as_ref(),
        };
        write_if_changed(&self.environments_path(id), &msgpack::encode_map(&record))
    }

    fn environments_path(self, id: &MinionId) -> PathBuf {
        self.cachedir.join("saltern/environments").join(id.as_str())
    }

    /// Removes a minion's data in the layouts of both series, so that a later minion of the same
    /// name inherits nothing.
    pub fn forget(self, id: &MinionId) -> Result<()> {
        self.forget_all(std::slice::from_ref(id))
    }

    /// Does as [`forget`](Self::forget) for many minions. Salt keeps no record of a minion's
    /// `ID:pillarenv` files, so their directory is listed, once for all `ids`.
    pub fn forget_all(self, ids: &[MinionId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        for id in ids {
            self.remove_own_files(id)?;
        }
        let ids: HashSet<_> = ids.iter().map(MinionId::as_str).collect();
        let files = disk::list(&self.cachedir.join(Kind::Pillar.name()))?;
        for key in files.iter().filter_map(|name| name.strip_suffix(".p")) {
            if let Some(id) = possible_ids(key).find(|id| ids.contains(id)) {
                self.remove_pillarenv(id, key)?;
            }
        }
        Ok(())
    }

    fn remove_own_files(self, id: &MinionId) -> Result<()> {
        for series in [Series::V3006, Series::V3008] {
            for kind in Kind::ALL {
                Self { series, ..self }.remove(kind, id)?;
            }
        }
        disk::remove(&self.pillarenvs_path(id))?;
        disk::remove(&self.cachedir.join("pillar_cache").join(id.as_str()))?;
        disk::remove(&self.environments_path(id)).map(drop)
    }

    /// Takes `kind` out of the bytes of the file at its [`path`](Self::path).
    pub fn unpack(self, kind: Kind, id: &MinionId, content: &[u8]) -> Result<Value> {
        let stored = disk::unpack(&self.path(kind, id), content)?;
        Ok(if self.shares_file(kind) {
            stored.into_map().unwrap_or_default().take(kind.name())
        } else {
            stored
        })
    }

    /// Reads only these top-level keys, which costs far less than the whole.
    pub fn read_part(self, kind: Kind, id: &MinionId, keys: &DataKeys) -> Result<Value> {
        let path = self.path(kind, id);
        let content = disk::read(&path)?.unwrap_or_default();
        if content.is_empty() {
            return Ok(Value::Nil);
        }
        let section: &[&str] = if self.shares_file(kind) { &[kind.name()] } else { &[] };
        msgpack::decode_part(&content, section, |key| keys.contains(key))
            .map_err(|error| disk::Error::other(&path, error))
    }

    fn read(self, kind: Kind, id: &MinionId) -> Result<Value> {
        self.read_part(kind, id, &DataKeys::All)
    }

    /// Whether grains and pillar are two sections of one file.
    fn shares_file(self, kind: Kind) -> bool {
        self.series == Series::V3006 && kind != Kind::Mine
    }

    fn write(self, kind: Kind, id: &MinionId, packed: &[u8]) -> Result<()> {
        let path = self.path(kind, id);
        // The first mark outlasts a crash, and the second a keeper that was quicker than the write.
        cache_marks::mark(self.cachedir, &path)?;
        write_if_changed(&path, packed)?;
        // This is marked even if it is as before, because a runner may have cleared the other copy.
        cache_marks::mark(self.cachedir, &path)
    }

    fn remove(self, kind: Kind, id: &MinionId) -> Result<()> {
        let path = self.path(kind, id);
        if disk::remove(&path)? {
            cache_marks::mark(self.cachedir, &path)?;
        }
        Ok(())
    }

    pub fn path(self, kind: Kind, id: &MinionId) -> PathBuf {
        match self.series {
            Series::V3006 => {
                let file = if kind == Kind::Mine { "mine.p" } else { "data.p" };
                self.cachedir.join("minions").join(id.as_str()).join(file)
            }
            Series::V3008 => self.cachedir.join(kind.name()).join(format!("{id}.p")),
        }
    }
}

/// Returns each text that may be the `ID` of the key `ID:pillarenv`, longest first.
fn possible_ids(key: &str) -> impl Iterator<Item = &str> {
    key.rmatch_indices(':').map(|(at, _)| &key[..at])
}

/// Most refreshes change nothing, and a read costs a fraction of a write.
fn write_if_changed(path: &Path, packed: &[u8]) -> Result<()> {
    if disk::read(path).is_ok_and(|known| known.as_deref() == Some(packed)) {
        return Ok(());
    }
    Draft::new(path, packed, PRIVATE_FILE)?.replace()
}
