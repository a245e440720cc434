//! With `fileserver_events`, tells the bus what has changed under `file_roots`.

use std::time::Instant;

use anyhow::Result;
use saltern_common::{Value, map};
use saltern_config::Config;
use saltern_config::settings::Backend;
use saltern_store::mtime_map::{self, Changes};

use crate::shared::{EventSender, UpgradeGate};

pub(crate) struct RootEvents {
    gate: UpgradeGate,
    events: EventSender,
    looked: Option<Instant>,
}

impl RootEvents {
    pub(crate) fn new(gate: UpgradeGate, events: EventSender) -> Self {
        Self { gate, events, looked: None }
    }

    /// As in Salt, there is an event for each look, also if nothing has changed.
    pub(crate) fn run(&mut self, config: &Config) -> Result<()> {
        let is_wanted =
            config.fileserver_events && config.fileserver_backend.contains(&Backend::Roots);
        let is_due = self.looked.is_none_or(|at| at.elapsed() >= config.roots_update_interval.0);
        if !is_wanted || !is_due {
            return Ok(());
        }
        self.looked = Some(Instant::now());

        // Salt does not look into the directories that `__env__` stands for.
        let roots = &config.file_roots;
        let dirs = roots.environments().filter_map(|name| roots.named(name)).flatten();
        // Once the map is written, only this event tells of the changes.
        let _guard = self.gate.guard();
        let changes = mtime_map::update(&config.cachedir, dirs.cloned().collect(), |path| {
            config.ignores_file(path)
        })?;
        let has_changed = !changes.is_empty();
        let Changes { added, changed, removed } = changes;
        let files = map! {
            "changed" => Value::from_iter(changed),
            "removed" => Value::from_iter(removed),
            "added" => Value::from_iter(added),
        };
        let data = map! { "changed" => has_changed, "files" => files, "backend" => "roots" };
        self.events.fire("salt/fileserver/roots/update", data);
        Ok(())
    }
}
