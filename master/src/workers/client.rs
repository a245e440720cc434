//! Lets a part of the master put a request of its own to a worker.

use anyhow::anyhow;
use bytes::Bytes;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use tokio::sync::{mpsc, oneshot};

use super::matches::{Matches, MatchesUpdate};
use crate::net::{RawRequest, Requester};
use crate::shared::CommandError;
use crate::sys::turns;

type Result<T> = std::result::Result<T, CommandError>;

/// Workers trust these requests without a key, so they reach the hub on a channel of their own.
#[derive(Clone)]
pub(crate) struct WorkerClient(mpsc::Sender<RawRequest>);

impl WorkerClient {
    pub(crate) fn new(hub: mpsc::Sender<RawRequest>) -> Self {
        Self(hub)
    }

    pub(crate) async fn ask(&self, request: &Map) -> Result<Map> {
        decode(&self.exchange(request).await?)
    }

    /// Does as [`ask`](Self::ask), for a command that Salt's clients have too, whose reply need not
    /// be a map.
    pub(crate) async fn ask_any(&self, request: &Map) -> Result<Value> {
        let reply = self.exchange(request).await?;
        let size = reply.len() / size_of::<MinionId>();
        turns::aside_if_large(size, move || msgpack::decode(&reply).map_err(CommandError::failed))
            .await
    }

    /// Returns the accepted minions of a target, sorted.
    pub(crate) async fn select(&self, kind: &str, target: Value) -> Result<Vec<MinionId>> {
        let update = self.follow([(kind, target, Matches::default())]).await?.pop();
        Ok(update.map(|update| update.joined).unwrap_or_default())
    }

    /// Says how the matches of each target differ from those that are known. A target is a type and
    /// an expression. Matches that have not changed cost nothing, however many they are.
    pub(crate) async fn follow(
        &self,
        targets: impl IntoIterator<Item = (&str, Value, Matches)>,
    ) -> Result<Vec<MatchesUpdate>> {
        let mut asked = Vec::new();
        let mut known = Vec::new();
        for (kind, target, matches) in targets {
            asked.push(
                map! { "kind" => kind, "target" => target, "digest" => matches.digest() }.into(),
            );
            known.push(matches);
        }
        if asked.is_empty() {
            return Ok(Vec::new());
        }
        let reply =
            self.exchange(&map! { "cmd" => "select", "targets" => Value::List(asked) }).await?;

        // Unchanged matches make a short reply, and are not compared.
        let size = reply.len() / size_of::<MinionId>();
        let compare = move || {
            let answer = decode(&reply)?;
            let selections = answer.field("selections").as_list().unwrap_or_default();
            Ok(known.into_iter().zip(selections).map(|(known, now)| known.updated(now)).collect())
        };
        turns::aside_if_large(size, compare).await
    }

    async fn exchange(&self, request: &Map) -> Result<Bytes> {
        let (sender, reply) = oneshot::channel();
        let payload = msgpack::encode_map(request).into();
        // If this fails, the sender of the reply is dropped with it.
        let _ = self.0.send(RawRequest { payload, requester: Requester::new(sender) }).await;
        reply.await.map_err(|_| CommandError::Stopping)
    }
}

fn decode(reply: &[u8]) -> Result<Map> {
    let reply = msgpack::decode_map(reply)
        .map_err(|error| CommandError::Failed(anyhow!(error).context("no worker could answer")))?;
    match reply.text("error") {
        Some(error) => Err(CommandError::Refused(error.into())),
        None => Ok(reply),
    }
}
