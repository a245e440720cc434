//! What a unit test needs to build one part without the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::ipc::Snapshot;
use saltern_config::{Files, Loaded, yaml};
use tempfile::TempDir;
use tokio::task::LocalSet;
use tokio::time::timeout;

use super::{LiveConfig, Running};
use crate::sys::setup;

/// Compiles `settings` as generation 1, with every path in a new temporary directory.
pub(crate) fn live_config(settings: &str) -> (LiveConfig, TempDir) {
    let root = tempfile::tempdir().unwrap();
    let text = format!("root_dir: {}\n{settings}", root.path().display());
    let settings = yaml::parse(&text).unwrap().into_map().unwrap();
    let loaded = Loaded::compile(Files { settings, ..Files::default() }).unwrap();
    setup::create_dirs(&loaded.config).unwrap();
    let snapshot = Snapshot {
        generation: 1,
        host_generation: 1,
        settings: Bytes::new(),
        user_keys: BTreeMap::new(),
        administrators: Vec::new(),
        key_signatures: BTreeMap::new(),
    };
    (
        LiveConfig::new(Running { loaded, snapshot, host: None, tls: None, restored_from: None }),
        root,
    )
}

/// Runs `test` on a runtime like the hub's. A test that hangs fails.
pub(crate) fn on_hub_thread(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let test = async { timeout(Duration::from_secs(90), test).await };
    LocalSet::new().block_on(&runtime, test).expect("gave up waiting");
}
