//! The tokens of the HTTP API. Only their digests are kept.
//!
//! In a cluster etcd has them, and each master keeps a copy for the time that etcd is away.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use saltern_common::crypto;
use saltern_protocol::TokenInfo;

use crate::format::tokens as wire;
use crate::state::{Record, RecordKind, Store};
use crate::sys::disk_threads::DiskThreads;

const RECORD: RecordKind =
    RecordKind { name: "tokens", version: 1, if_lost: "the tokens of the HTTP API are refused" };
/// This lets a scanner for leaked secrets, and the master itself, tell a token from other text.
pub(crate) const PREFIX: &str = "saltern_";

#[derive(Clone)]
pub(crate) struct Tokens(Arc<Shared>);

struct Shared {
    all: ArcSwap<wire::Tokens>,
    record: Record<wire::Tokens>,
    /// There is one thread, so that an older list never lands on a newer one.
    thread: DiskThreads,
}

pub(crate) fn new_secret() -> Result<String> {
    Ok(format!("{PREFIX}{}{}", crypto::nonce()?, crypto::nonce()?))
}

pub(crate) fn digest_of(secret: &str) -> String {
    crypto::base64(&crypto::sha256(secret.as_bytes()))
}

impl Tokens {
    pub(crate) fn load(store: &Store) -> Result<Self> {
        let record = store.record(RECORD);
        let all = ArcSwap::from_pointee(record.get()?.0.unwrap_or_default());
        Ok(Self(Arc::new(Shared { all, record, thread: DiskThreads::new(1) })))
    }

    /// Returns the token with this digest, unless it has expired.
    pub(crate) fn find(&self, digest: &str) -> Option<TokenInfo> {
        let all = self.0.all.load();
        let is_it =
            |token: &&wire::Token| crypto::same_bytes(token.digest.as_bytes(), digest.as_bytes());
        all.tokens.iter().find(is_it).map(|token| token.info.clone()).filter(|it| !it.has_expired())
    }

    pub(crate) fn all(&self) -> wire::Tokens {
        wire::Tokens::clone(&self.0.all.load())
    }

    /// The change holds at once. [`save`](Self::save) stores it.
    pub(crate) fn replace(&self, all: wire::Tokens) {
        self.0.all.store(Arc::new(all));
    }

    pub(crate) async fn save(&self) -> Result<()> {
        let shared = Arc::clone(&self.0);
        let write = move || shared.record.put_if(shared.record.revision(), &shared.all.load());
        self.0.thread.reserve().await?.run(write).await??;
        Ok(())
    }
}
