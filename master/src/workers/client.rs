//! Lets a part of the master put a request of its own to a worker.

use anyhow::anyhow;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use tokio::sync::{mpsc, oneshot};

use crate::net::{RawRequest, Requester};
use crate::shared::CommandError;

/// Workers trust these requests without a key, so they reach the hub on a channel of their own.
#[derive(Clone)]
pub(crate) struct WorkerClient(mpsc::Sender<RawRequest>);

impl WorkerClient {
    pub(crate) fn new(hub: mpsc::Sender<RawRequest>) -> Self {
        Self(hub)
    }

    pub(crate) async fn ask(&self, request: &Map) -> Result<Map, CommandError> {
        let (sender, reply) = oneshot::channel();
        let payload = msgpack::encode_map(request).into();
        // If this fails, the sender of the reply is dropped with it.
        let _ = self.0.send(RawRequest { payload, requester: Requester::new(sender) }).await;
        let reply = reply.await.map_err(|_| CommandError::Stopping)?;
        let reply = msgpack::decode_map(&reply).map_err(|error| {
            CommandError::Failed(anyhow!(error).context("no worker could answer"))
        })?;
        match reply.text("error") {
            Some(error) => Err(CommandError::Refused(error.into())),
            None => Ok(reply),
        }
    }

    /// Returns the accepted minions of each target, sorted. A target is a type and an expression.
    pub(crate) async fn select(
        &self,
        targets: impl IntoIterator<Item = (&str, Value)>,
    ) -> Result<Vec<Vec<MinionId>>, CommandError> {
        let targets: Vec<Value> = targets
            .into_iter()
            .map(|(kind, target)| map! { "kind" => kind, "target" => target }.into())
            .collect();
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let answer = self.ask(&map! { "cmd" => "select", "targets" => targets }).await?;
        Ok(answer.field("minions").as_list().unwrap_or_default().iter().map(minion_ids).collect())
    }
}

fn minion_ids(list: &Value) -> Vec<MinionId> {
    let ids = list.as_list().unwrap_or_default();
    ids.iter().filter_map(|id| MinionId::parse(id.as_str()?).ok()).collect()
}
