//! The fleet at a glance: its nodegroups, its traffic, and one member's grains.

use std::collections::BTreeMap;

use saltern_common::MinionId;
use saltern_protocol::Presence;
use saltern_store::MinionData;
use schemars::JsonSchema;
use serde::Serialize;

use super::Api;
use super::handlers::{Handlers, Result, run_blocking};
use crate::metrics::TrafficSample;
use crate::shared::CommandError;
use crate::sys::turns::SLICE;

const MAX_NODEGROUPS: usize = 50;

/// How many members have each status.
type Counts = BTreeMap<&'static str, usize>;

#[derive(Serialize, JsonSchema)]
pub(crate) struct Fleet {
    members: Counts,
    /// The first 50 nodegroups.
    nodegroups: BTreeMap<String, Counts>,
    /// This master's requests in the last hour. Ten seconds with none have no sample.
    traffic: Vec<TrafficSample>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Grains {
    /// They are as the minion last sent them, or `null` if none are cached.
    grains: serde_json::Value,
}

impl Api {
    pub(crate) async fn fleet(&self) -> Result<Fleet> {
        self.on_hub(async |handlers| handlers.fleet().await).await
    }

    pub(crate) async fn grains(&self, id: MinionId) -> Result<Grains> {
        self.on_hub(async |handlers| {
            let running = handlers.live.running();
            let read = move || {
                let config = running.config();
                let grains =
                    MinionData::new(&config.cachedir, config.saltern.salt_version).grains(&id);
                grains
                    .map(|grains| Grains { grains: grains.to_json() })
                    .map_err(CommandError::failed)
            };
            run_blocking(&handlers.threads.readers, read).await?
        })
        .await
    }
}

impl Handlers {
    async fn fleet(&self) -> Result<Fleet> {
        let census = self.members.census().await;
        let running = self.live.running();
        let mut nodegroups = BTreeMap::new();
        for name in running.config().nodegroups.names().take(MAX_NODEGROUPS) {
            let mut counts = Counts::from(Presence::ALL.map(|status| (status.name(), 0)));
            for slice in self.workers.select("nodegroup", name.into()).await?.chunks(SLICE) {
                for id in slice {
                    *counts.entry(self.members.status(id).name()).or_default() += 1;
                }
                tokio::task::yield_now().await;
            }
            nodegroups.insert(name.into(), counts);
        }
        let members = Presence::ALL.map(|status| (status.name(), census.count(status))).into();
        Ok(Fleet { members, nodegroups, traffic: self.metrics.traffic() })
    }
}
