//! Follows the file that `reactor` may name, to know which events a worker should look at.
//!
//! The worker reads the file again for each of those, so it alone decides what runs.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use saltern_common::Value;
use saltern_config::reactor::ReactorMap;
use tokio::task::spawn_blocking;

use crate::shared::LiveConfig;

const INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct MapFile(RefCell<Readings>);

#[derive(Default)]
struct Readings {
    path: Option<PathBuf>,
    /// The latest reading that was valid.
    latest: ReactorMap,
    /// The reading before that. A file that is written in place can read as empty for a moment.
    previous: ReactorMap,
    complaints: Vec<String>,
}

impl MapFile {
    /// Whether an event with this tag may have a reaction under the setting `configured`.
    pub(super) fn may_react(&self, configured: &ReactorMap, tag: &str) -> bool {
        let has_rule = |map: &ReactorMap| map.files_for(tag).next().is_some();
        let readings = self.0.borrow();
        match configured.file() {
            None => has_rule(configured),
            // It has not been read yet.
            path if path != readings.path.as_deref() => true,
            _ => has_rule(&readings.latest) || has_rule(&readings.previous),
        }
    }

    pub(super) fn rules(&self) -> Value {
        self.0.borrow().latest.to_value()
    }

    pub(super) async fn follow(&self, live: &LiveConfig) {
        loop {
            let path = live.running().config().reactor.file().map(PathBuf::from);
            match path {
                Some(path) => self.refresh(path).await,
                None => *self.0.borrow_mut() = Readings::default(),
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn refresh(&self, path: PathBuf) {
        let file = path.clone();
        let Ok(outcome) = spawn_blocking(move || ReactorMap::read(&file)).await else { return };
        let mut readings = self.0.borrow_mut();
        let complaints = match outcome {
            Ok(map) => {
                let warnings = map.warnings().map(|text| format!("{}: {text}", path.display()));
                let warnings = warnings.collect();
                readings.previous = std::mem::replace(&mut readings.latest, map);
                warnings
            }
            Err(problem) => vec![format!("{problem}; no event has a reaction until it is mended")],
        };
        for complaint in complaints.iter().filter(|new| !readings.complaints.contains(new)) {
            log::error!("{complaint}");
        }
        readings.complaints = complaints;
        readings.path = Some(path);
    }
}
