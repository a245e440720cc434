//! Who sent a sealed request, and how to answer so that only they can read it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context as _, Result, ensure};
use saltern_common::crypto::{self, Encryption, PublicKey, SealingKey, Signing};
use saltern_common::{Map, MinionId, Value, map, msgpack};
use saltern_store::KeyState;

use crate::context::{Context, Keys};

const MAX_CACHED: usize = 20_000;
const NONCE_LEN: usize = 32;

/// An authenticated minion, in the middle of one request.
pub(crate) struct Caller {
    pub(crate) id: MinionId,
    pub(crate) session: SealingKey,
    pub(crate) signing: Signing,
    /// What its own clock said, in seconds.
    pub(crate) clock: i64,
    known: Arc<Known>,
    encryption: Encryption,
    nonce: String,
}

/// Saves the RSA work on a key that has been seen before. The key's file is still read every time.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<MinionId, Arc<Known>>>);

struct Known {
    pem: String,
    epoch: u64,
    session: SealingKey,
    public: PublicKey,
    verified_token: OnceLock<Vec<u8>>,
}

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
        let known = self.known(context.keys, &id, pem)?;
        let (session, packed) =
            known.open(context.keys, &id, envelope.field("load").as_bytes().unwrap_or_default())?;
        let mut load = msgpack::decode_map(&packed)?;

        ensure!(load.text("id") == Some(id.as_str()), "{id} claims to be another minion");
        ensure!(
            known.made(load.take("tok").as_bytes().unwrap_or_default()),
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
        Ok((Caller { id, session, signing, clock, known, encryption, nonce }, load))
    }

    fn known(&self, keys: &Keys, id: &MinionId, pem: String) -> Result<Arc<Known>> {
        let cache = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) =
            cache().get(id).filter(|known| known.pem == pem && known.epoch == keys.epoch)
        {
            return Ok(Arc::clone(known));
        }
        let (session, public) = (session_key(keys, keys.epoch, id, &pem)?, PublicKey::parse(&pem)?);
        let known = Arc::new(Known {
            pem,
            epoch: keys.epoch,
            session,
            public,
            verified_token: OnceLock::new(),
        });
        let mut cache = cache();
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(id.clone(), Arc::clone(&known));
        Ok(known)
    }
}

impl Known {
    /// The session before the last rotation still counts, so a rotation turns no return away.
    fn open(&self, keys: &Keys, id: &MinionId, sealed: &[u8]) -> Result<(SealingKey, Vec<u8>)> {
        if let Ok(packed) = self.session.open("", sealed) {
            return Ok((self.session.clone(), packed));
        }
        let previous = session_key(keys, self.epoch.wrapping_sub(1), id, &self.pem)?;
        let packed =
            previous.open("", sealed).with_context(|| format!("{id} has no current session"))?;
        Ok((previous, packed))
    }

    fn made(&self, token: &[u8]) -> bool {
        if let Some(verified) = self.verified_token.get() {
            return crypto::same_bytes(verified, token);
        }
        let is_genuine = self.public.verifies_x931(b"salt", token);
        if is_genuine {
            self.verified_token.get_or_init(|| token.to_vec());
        }
        is_genuine
    }
}

impl Caller {
    pub(crate) fn public_key(&self) -> &PublicKey {
        &self.known.public
    }

    pub(crate) fn seal(&self, result: &Value) -> Result<Value> {
        Ok(self.session.seal(&self.nonce, &msgpack::encode(result))?.into())
    }

    /// Signs a pillar, and seals it under a fresh key that is wrapped to the minion's own.
    pub(crate) fn seal_privately(&self, context: &Context<'_>, pillar: Value) -> Result<Value> {
        let key = SealingKey::generate()?;
        let wrapped =
            self.known.public.wrap(key.key_string().expose().as_bytes(), self.encryption)?;
        let data = msgpack::encode_map(
            &map! { "key" => wrapped.clone(), "pillar" => pillar, "nonce" => &self.nonce },
        );
        let signature = context.keys.master.sign(&data, self.signing)?;
        let sealed =
            key.seal("", &msgpack::encode_map(&map! { "data" => data, "sig" => signature }))?;
        Ok(map! { "key" => wrapped, "pillar" => sealed }.into())
    }
}
