//! Who sent a sealed request, and how to answer so that only they can read it.

use anyhow::{Context as _, Result, ensure};
use saltern_common::crypto::{Encryption, PublicKey, SealingKey, Signing};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use saltern_store::{KeyState, KeyStore};

use crate::context::Context;

const NONCE_LEN: usize = 32;

/// An authenticated minion, in the middle of one request.
pub(crate) struct Caller {
    pub(crate) id: MinionId,
    pub(crate) session: SealingKey,
    pub(crate) signing: Signing,
    /// The time of the request by the minion's own clock, in seconds.
    pub(crate) clock: i64,
    pem: String,
    encryption: Encryption,
    nonce: String,
}

/// Returns the caller and the load. The load has no `nonce` or `tok`, so no handler can leak them.
/// `epoch` is that of the request's arrival.
pub(crate) fn authenticate(
    context: &Context<'_>,
    envelope: &Map,
    epoch: u64,
) -> Result<(Caller, PackedMap)> {
    let id = MinionId::parse(envelope.text("id").unwrap_or_default())?;
    let pem = context
        .key_store()
        .read(KeyState::Accepted, &id)?
        .with_context(|| format!("the key of {id} is not accepted"))?;

    let sealed = envelope.field("load").as_bytes().unwrap_or_default();
    let (session, mut load) = context.keys.sessions.open(context.keys, epoch, &id, &pem, sealed)?;
    if let Some(ttl) = context.config.request_server_ttl.unless_zero() {
        let age =
            load.field("ts").as_int().map(|sent: i64| context.stamp.as_second().abs_diff(sent));
        ensure!(
            age.is_some_and(|age| age <= ttl.as_secs()),
            "{id} is outside request_server_ttl; a replay, or a wrong clock"
        );
    }

    let nonce = load
        .take("nonce")
        .as_str()
        .filter(|nonce| nonce.len() == NONCE_LEN)
        .context("there is no nonce")?
        .into();
    let encryption = Encryption::parse(envelope.text("enc_algo")).context("unknown enc_algo")?;
    let signing = Signing::parse(envelope.text("sig_algo")).context("unknown sig_algo")?;
    let clock = load.field("ts").as_int().unwrap_or(0);
    Ok((Caller { id, session, signing, clock, pem, encryption, nonce }, load))
}

impl Caller {
    pub(crate) fn public_key(&self) -> Result<PublicKey> {
        Ok(PublicKey::parse(&self.pem)?)
    }

    pub(crate) fn key_digest(&self) -> String {
        KeyStore::digest(&self.pem)
    }

    pub(crate) fn seal(&self, result: &Value) -> Result<Value> {
        self.seal_packed(&msgpack::encode(result))
    }

    pub(crate) fn seal_packed(&self, result: &[u8]) -> Result<Value> {
        Ok(self.session.seal(&self.nonce, result)?.into())
    }

    /// Signs a pillar, and seals it under a fresh key that is wrapped to the minion's own.
    pub(crate) fn seal_privately(&self, context: &Context<'_>, pillar: Value) -> Result<Value> {
        let key = SealingKey::generate()?;
        let wrapped =
            self.public_key()?.wrap(key.key_string().expose().as_bytes(), self.encryption)?;
        let data = msgpack::encode_map(
            &map! { "key" => wrapped.clone(), "pillar" => pillar, "nonce" => &self.nonce },
        );
        let signature = context.keys.master.sign(&data, self.signing)?;
        let sealed =
            key.seal("", &msgpack::encode_map(&map! { "data" => data, "sig" => signature }))?;
        Ok(map! { "key" => wrapped, "pillar" => sealed }.into())
    }
}
