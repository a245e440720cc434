//! The tokens of a cluster, which are one record in etcd.

use saltern_cluster::Transaction;
use tokio::task::spawn_local;

use super::Cluster;
use crate::format::tokens::Tokens;
use crate::format::v1::cluster::records::TOKENS;
use crate::shared::CommandError;

const TRIES: usize = 10;

type Result<T> = std::result::Result<T, CommandError>;

impl Cluster {
    pub(super) fn take_tokens(&self, all: Tokens) {
        let tokens = self.parts.tokens.clone();
        tokens.replace(all);
        let guard = self.parts.gate.guard();
        spawn_local(async move {
            if let Err(error) = tokens.save().await {
                log::error!("cannot store this master's copy of the tokens: {error:#}");
            }
            drop(guard);
        });
    }

    pub(super) async fn seed_tokens(&self) -> Result<()> {
        let mut seed = Transaction::default();
        seed.if_at(TOKENS, 0).put(TOKENS, &self.parts.tokens.all());
        self.peers.agreement.commit(&seed).await.map(drop)
    }

    /// Returns once etcd has the change, and this master has taken it up.
    pub(crate) async fn change_tokens<T>(
        &self,
        change: impl Fn(&mut Tokens) -> Result<T>,
    ) -> Result<T> {
        let agreement = &self.peers.agreement;
        for _ in 0..TRIES {
            agreement.require_etcd()?;
            let (mut all, revision) =
                match agreement.records.get(TOKENS).await.map_err(CommandError::no_etcd)? {
                    Some(record) => {
                        (record.decode().map_err(CommandError::Failed)?, record.revision)
                    }
                    None => (self.parts.tokens.all(), 0),
                };
            let result = change(&mut all)?;
            let mut update = Transaction::default();
            if let Some(written) =
                agreement.commit(update.if_at(TOKENS, revision).put(TOKENS, &all)).await?
            {
                if !self.has_followed(written).await {
                    self.take_tokens(all);
                }
                return Ok(result);
            }
        }
        Err(CommandError::Busy("others are changing the tokens just now; try again".into()))
    }
}
