//! The accepted minions that a target selects, going by their cached grains and pillar.

use std::cell::OnceCell;

use anyhow::Result;
use saltern_common::target::{Subject, Target};
use saltern_common::{MinionId, Value};
use saltern_store::{KeyState, MinionData};

use crate::context::Context;

pub(crate) fn select(context: &Context<'_>, target: &Target) -> Result<Vec<MinionId>> {
    let mut minions = context.key_store().list(KeyState::Accepted)?;
    minions.retain(|id| is_selected(context, target, id));
    Ok(minions)
}

pub(crate) fn is_selected(context: &Context<'_>, target: &Target, id: &MinionId) -> bool {
    let store = context.config.minion_data_cache.then(|| context.minion_data());
    target.matches(&Cached { id, store, grains: OnceCell::new(), pillar: OnceCell::new() })
}

struct Cached<'a> {
    id: &'a MinionId,
    store: Option<MinionData<'a>>,
    grains: OnceCell<Value>,
    pillar: OnceCell<Value>,
}

impl<'a> Cached<'a> {
    /// One minion's damaged file must not stop a job for all the others.
    fn read(&self, read: fn(MinionData<'a>, &MinionId) -> saltern_store::Result<Value>) -> Value {
        self.store
            .and_then(|store| read(store, self.id).inspect_err(|error| log::warn!("{error}")).ok())
            .unwrap_or_default()
    }
}

impl Subject for Cached<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn grains(&self) -> &Value {
        self.grains.get_or_init(|| self.read(MinionData::grains))
    }

    fn pillar(&self) -> &Value {
        self.pillar.get_or_init(|| self.read(MinionData::pillar))
    }
}
