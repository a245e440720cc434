//! The master's keys of one epoch, and the sessions that are derived from them.

use anyhow::{Result, bail, ensure};
use saltern_common::crypto::{self, HashType, PrivateKey, PublicKey, SealingKey, Secret};
use saltern_common::msgpack::PackedMap;
use saltern_common::{MinionId, ipc};

use crate::cache::{self, Cache};

const MAX_SESSIONS: usize = 250_000;

pub(crate) struct Keys {
    pub(crate) master: PrivateKey,
    pub(crate) master_public_pem: String,
    pub(crate) publish: Secret,
    /// The proof to a minion that the publish key is ours. All get the same, so it is made once.
    publish_signature: std::sync::OnceLock<Vec<u8>>,
    pub(crate) session_secret: SealingKey,
    pub(crate) epoch: u64,
    pub(crate) sessions: SessionCache,
}

impl Keys {
    pub(crate) fn new(sent: ipc::Keys) -> Result<Self> {
        let master = PrivateKey::parse(sent.master_pem.expose().as_bytes(), None)?;
        Ok(Self {
            master_public_pem: crypto::clean_pem(&master.public_pem()?),
            master,
            publish: sent.publish_key,
            publish_signature: Default::default(),
            session_secret: SealingKey::parse(sent.session_secret.expose())?,
            epoch: sent.epoch,
            sessions: SessionCache::default(),
        })
    }

    pub(crate) fn publish_signature(&self) -> Result<Vec<u8>> {
        if let Some(signature) = self.publish_signature.get() {
            return Ok(signature.clone());
        }
        let digest = HashType::Sha256.hex(self.publish.expose().as_bytes())?;
        let signature = self.master.sign_x931(digest.as_bytes())?;
        Ok(self.publish_signature.get_or_init(|| signature).clone())
    }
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

impl Default for SessionCache {
    fn default() -> Self {
        Self(cache::with_capacity(MAX_SESSIONS))
    }
}

impl SessionCache {
    /// Returns the session and the load, if the load is from the holder of `pem` and names `id`.
    pub(crate) fn open(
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

#[cfg(test)]
mod tests {
    use saltern_common::{map, msgpack};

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
