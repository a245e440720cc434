//! Who sent a sealed request, and how to answer so that only they can read it.

use std::collections::HashSet;
use std::sync::Mutex;

use anyhow::{Context as _, Result, bail, ensure};
use saltern_common::crypto::{self, Encryption, PublicKey, SealingKey, Signing};
use saltern_common::{Map, MinionId, Value, lock, map, msgpack};
use saltern_store::KeyState;

use crate::context::{Context, Keys};

const MAX_CACHED: usize = 50_000;
const NONCE_LEN: usize = 32;

/// An authenticated minion, in the middle of one request.
pub(crate) struct Caller {
    pub(crate) id: MinionId,
    pub(crate) session: SealingKey,
    pub(crate) signing: Signing,
    /// What its own clock said, in seconds.
    pub(crate) clock: i64,
    pem: String,
    encryption: Encryption,
    nonce: String,
}

/// Digests of each id, key and token that were found to match, which saves the RSA work. The key's file is
/// still read every time.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashSet<[[u8; 32]; 3]>>);

/// Any worker can derive this, so they share no table. A new key for an id gives a new session.
pub(crate) fn session_key(keys: &Keys, epoch: u64, id: &MinionId, pem: &str) -> Result<SealingKey> {
    Ok(keys.session_secret.derive(&[
        &epoch.to_be_bytes(),
        id.as_str().as_bytes(),
        pem.as_bytes(),
    ])?)
}

impl Sessions {
    /// The load comes back without its `nonce` and `tok`, so no handler can leak them.
    pub(crate) fn authenticate(
        &self,
        context: &Context<'_>,
        envelope: &Map,
    ) -> Result<(Caller, Map)> {
        let id = MinionId::parse(envelope.text("id").unwrap_or_default())?;
        let pem = context
            .key_store()
            .read(KeyState::Accepted, &id)?
            .with_context(|| format!("the key of {id} is not accepted"))?;

        let (session, packed) =
            open(context.keys, &id, &pem, envelope.field("load").as_bytes().unwrap_or_default())?;
        let mut load = msgpack::decode_map(&packed)?;

        ensure!(load.text("id") == Some(id.as_str()), "{id} claims to be another minion");
        ensure!(
            self.is_genuine(&id, &pem, load.take("tok").as_bytes().unwrap_or_default())?,
            "the token of {id} is wrong"
        );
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
        let encryption =
            Encryption::parse(envelope.text("enc_algo")).context("unknown enc_algo")?;
        let signing = Signing::parse(envelope.text("sig_algo")).context("unknown sig_algo")?;
        let clock = load.field("ts").as_int().unwrap_or(0);
        Ok((Caller { id, session, signing, clock, pem, encryption, nonce }, load))
    }

    fn is_genuine(&self, id: &MinionId, pem: &str, token: &[u8]) -> Result<bool> {
        let digests = [id.as_str().as_bytes(), pem.as_bytes(), token].map(crypto::sha256);
        if lock(&self.0).contains(&digests) {
            return Ok(true);
        }
        if !PublicKey::parse(pem)?.verifies_x931(b"salt", token) {
            return Ok(false);
        }
        let mut verified = lock(&self.0);
        if verified.len() >= MAX_CACHED {
            verified.clear();
        }
        verified.insert(digests);
        Ok(true)
    }
}

/// The session before the last rotation still counts, so a rotation turns no return away.
fn open(keys: &Keys, id: &MinionId, pem: &str, sealed: &[u8]) -> Result<(SealingKey, Vec<u8>)> {
    for epoch in [keys.epoch, keys.epoch.wrapping_sub(1)] {
        let session = session_key(keys, epoch, id, pem)?;
        if let Ok(packed) = session.open("", sealed) {
            return Ok((session, packed));
        }
    }
    bail!("{id} has no current session")
}

impl Caller {
    pub(crate) fn public_key(&self) -> Result<PublicKey> {
        Ok(PublicKey::parse(&self.pem)?)
    }

    pub(crate) fn seal(&self, result: &Value) -> Result<Value> {
        Ok(self.session.seal(&self.nonce, &msgpack::encode(result))?.into())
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
