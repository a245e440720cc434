//! The generation in force, and where the next one comes from.

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;
use openssl::ssl::SslAcceptor;
use saltern_common::Map;
use saltern_common::ipc::{Generation, Snapshot};
use saltern_config::{Config, Loaded};
use saltern_host::Host;

/// No part keeps its own copy of a setting. Each asks this handle whenever it needs one.
#[derive(Clone)]
pub(crate) struct LiveConfig(Arc<ArcSwap<Running>>);

/// One generation, with all that was prepared for it.
pub(crate) struct Running {
    pub(crate) loaded: Loaded,
    pub(crate) snapshot: Snapshot,
    pub(crate) host: Option<Arc<Host>>,
    /// The certificate of `saltern.http`.
    pub(crate) tls: Option<SslAcceptor>,
    /// The earlier generation that this is a copy of, if it is not what the files say.
    pub(crate) restored_from: Option<Generation>,
}

/// What the command line says about the configuration.
#[derive(Clone)]
pub(crate) struct ConfigSource {
    pub(crate) dir: PathBuf,
    /// The settings given as flags, which win over the files at every reload.
    pub(crate) overrides: Map,
}

impl LiveConfig {
    pub(crate) fn new(running: Running) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(running)))
    }

    pub(crate) fn running(&self) -> Arc<Running> {
        self.0.load_full()
    }

    pub(crate) fn swap(&self, running: Arc<Running>) {
        self.0.store(running);
    }
}

impl Running {
    pub(crate) fn config(&self) -> &Config {
        &self.loaded.config
    }

    pub(crate) fn generation(&self) -> Generation {
        self.snapshot.generation
    }
}
