//! Who sent a sealed request, and how to answer so that only they can read it.

use anyhow::{Context as _, Result, bail, ensure};
use saltern_common::crypto::{self, Encryption, PublicKey, SealingKey, Signing};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use saltern_store::{KeyState, KeyStore};

use crate::cache::{self, Cache};
use crate::context::{Context, Keys};

const MAX_SESSIONS: usize = 250_000;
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

/// The sessions that earlier requests under these [`Keys`] have proven, by the digests of the id
/// and of its key. That saves deriving the session and checking the token again. The key's file is
/// still read every time.
pub(crate) struct SessionCache(Cache<[Digest; 2], ProvenSession>);

/// A session that has opened a request, and the digest of the token that was found valid.
#[derive(Clone)]
struct ProvenSession {
    session: SealingKey,
    token: Digest,
}

type Digest = [u8; 32];

/// Any worker can derive a session key, so workers share no table. A new key for an id gives a new
/// session.
pub(crate) fn session_key(keys: &Keys, epoch: u64, id: &MinionId, pem: &str) -> Result<SealingKey> {
    Ok(keys.session_secret.derive(&[
        &epoch.to_be_bytes(),
        id.as_str().as_bytes(),
        pem.as_bytes(),
    ])?)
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

impl Default for SessionCache {
    fn default() -> Self {
        Self(cache::with_capacity(MAX_SESSIONS))
    }
}

impl SessionCache {
    /// Returns the session and the load, if the load is from the holder of `pem` and names `id`.
    fn open(
        &self,
        keys: &Keys,
        epoch: u64,
        id: &MinionId,
        pem: &str,
        sealed: &[u8],
    ) -> Result<(SealingKey, PackedMap)> {
        let holder = [id.as_str(), pem].map(|text| crypto::sha256(text.as_bytes()));
        let known = self.0.get(&holder);
        let opened = known.and_then(|known| Some((known.session.open("", sealed).ok()?, known)));
        let (session, packed, proven_token) = match opened {
            Some((packed, known)) => (known.session, packed, Some(known.token)),
            None => {
                let (session, packed) = derive_and_open(keys, epoch, id, pem, sealed)?;
                (session, packed, None)
            }
        };
        let mut load = PackedMap::read(&packed.into())?;
        ensure!(load.field("id").as_str() == Some(id.as_str()), "{id} claims to be another minion");

        let token = load.take("tok");
        let token = token.as_bytes().unwrap_or_default();
        let digest = crypto::sha256(token);
        if proven_token != Some(digest) {
            ensure!(
                PublicKey::parse(pem)?.verifies_x931(b"salt", token),
                "the token of {id} is wrong"
            );
            // The session of a request that has waited long may be too old for any other.
            if epoch == keys.epoch {
                self.0.insert(holder, ProvenSession { session: session.clone(), token: digest });
            }
        }
        Ok((session, load))
    }
}

/// The session before the last rotation still counts, so a rotation turns no return away.
fn derive_and_open(
    keys: &Keys,
    at_arrival: u64,
    id: &MinionId,
    pem: &str,
    sealed: &[u8],
) -> Result<(SealingKey, Vec<u8>)> {
    for epoch in [at_arrival, at_arrival.wrapping_sub(1), keys.epoch] {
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

#[cfg(test)]
mod tests {
    use saltern_common::crypto::PrivateKey;
    use saltern_common::ipc;

    use super::*;

    #[test]
    fn a_remembered_proof_admits_nothing_that_a_first_request_would_not() {
        let [own, other] = [(); 2].map(|()| PrivateKey::generate(2048).unwrap());
        let [own_pem, other_pem] = [&own, &other].map(|key| key.public_pem().unwrap());
        let secret = SealingKey::generate().unwrap().key_string();
        let sent = ipc::Keys {
            master_pem: other.pem(None).unwrap(),
            publish_key: secret.clone(),
            session_secret: secret,
            epoch: 5,
        };
        let keys = Keys::new(sent).unwrap();
        let id = MinionId::parse("web").unwrap();
        let admits = |on_file: &str, epoch: u64, signer: &PrivateKey, claims: &str| {
            let load = map! { "id" => claims, "tok" => signer.sign_x931(b"salt").unwrap() };
            let session = session_key(&keys, epoch, &id, &own_pem).unwrap();
            let sealed = session.seal("", &msgpack::encode_map(&load)).unwrap();
            keys.sessions.open(&keys, keys.epoch, &id, on_file, &sealed).is_ok()
        };
        let load = map! { "id" => "web", "tok" => own.sign_x931(b"salt").unwrap() };
        let session = session_key(&keys, 3, &id, &own_pem).unwrap();
        let spooled = session.seal("", &msgpack::encode_map(&load)).unwrap();
        assert!(keys.sessions.open(&keys, 3, &id, &own_pem, &spooled).is_ok());
        assert!(keys.sessions.open(&keys, 5, &id, &own_pem, &spooled).is_err());

        for epoch in [5, 4, 5] {
            assert!(admits(&own_pem, epoch, &own, "web"));
            assert!(!admits(&other_pem, epoch, &own, "web"), "its key was replaced");
            assert!(!admits(&own_pem, epoch, &other, "web"), "another's token");
            assert!(!admits(&own_pem, epoch, &own, "db"), "another's id");
            assert!(!admits(&own_pem, 3, &own, "web"), "a session of two rotations ago");
        }
    }
}
