//! A minion's side of the protocol, with all the checks that a stock minion makes.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use saltern_common::crypto::{
    self, Encryption, HashType, PrivateKey, PublicKey, SealingKey, Signing,
};
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, map, msgpack, probe};

use crate::socket::Socket;

const ENCRYPTION: Encryption = Encryption::OaepSha1;
const SIGNING: Signing = Signing::Pkcs1Sha1;

/// A minion's key pair. Making one is slow, so simulated minions share theirs.
pub struct Identity {
    pub key: PrivateKey,
    pub public_pem: String,
    /// Salt's `tok`: a signature that proves that a request comes from the key's owner.
    token: Vec<u8>,
}

/// The keys and the port that the master hands out when it accepts a sign-in.
#[derive(Clone)]
pub struct Session {
    /// The key for this minion's requests and their replies.
    pub key: SealingKey,
    /// The key for jobs, which all minions share.
    pub publish_key: SealingKey,
    pub master: PublicKey,
    pub publish_port: u16,
}

/// The result of a sign-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignIn {
    Accepted,
    Pending,
    Refused,
}

/// A minion's connection to the request port.
pub struct Minion {
    pub id: String,
    pub socket: Socket,
    identity: Arc<Identity>,
    address: SocketAddr,
    session: Option<Session>,
}

/// A reply, and the nonce of its request. Checking it is a separate step, so that a benchmark can
/// time the master without the client's own cryptography.
pub struct UncheckedReply {
    nonce: String,
    reply: Value,
}

/// A minion's connection to the publish port.
pub struct Subscription {
    pub socket: Socket,
    session: Session,
    /// The serial of the last job.
    serial: u64,
}

impl Identity {
    pub fn new(key: PrivateKey) -> Result<Arc<Self>> {
        let public_pem = key.public_pem()?;
        let token = key.sign_x931(b"salt")?;
        Ok(Arc::new(Self { key, public_pem, token }))
    }
}

impl Minion {
    pub async fn connect(address: SocketAddr, id: &str, identity: &Arc<Identity>) -> Result<Self> {
        let socket = Socket::connect(address, SocketType::Req).await?;
        Ok(Self { id: id.into(), socket, identity: Arc::clone(identity), address, session: None })
    }

    pub fn session(&self) -> Result<&Session> {
        self.session.as_ref().context("not signed in")
    }

    /// Signs in. `extra` holds further fields for the request, such as `autosign_grains`.
    pub async fn sign_in(&mut self, extra: Map) -> Result<SignIn> {
        let unchecked = self.offer_key(extra).await?;
        self.finish_sign_in(&unchecked)
    }

    /// Sends the request of [`sign_in`](Self::sign_in), and leaves the reply unchecked.
    pub async fn offer_key(&mut self, extra: Map) -> Result<UncheckedReply> {
        let nonce = crypto::nonce()?;
        let mut load = map! {
            "cmd" => "_auth",
            "id" => &self.id,
            "nonce" => &nonce,
            "pub" => &self.identity.public_pem,
        };
        load.extend(extra);
        let envelope = map! { "enc" => "clear", "version" => 3, "load" => load };
        let reply = self.socket.request(&envelope).await?;
        Ok(UncheckedReply { nonce, reply })
    }

    /// Checks the reply to [`offer_key`](Self::offer_key), and keeps the session that it grants.
    pub fn finish_sign_in(&mut self, unchecked: &UncheckedReply) -> Result<SignIn> {
        let UncheckedReply { nonce, reply: signed } = unchecked;
        let packed = bytes_field(signed, "load")?;
        let reply = msgpack::decode(packed)?;
        ensure!(reply.field("nonce").as_str() == Some(nonce), "the reply is for another sign-in");

        let Some(master_pem) = reply.field("pub_key").as_str() else {
            let is_pending = reply.field("ret") == &true.into();
            return Ok(if is_pending { SignIn::Pending } else { SignIn::Refused });
        };
        let master = PublicKey::parse(master_pem)?;
        let publish_key = self.unwrap_key(&reply, "aes")?;

        let digest = HashType::Sha256.hex(publish_key.key_string().expose().as_bytes())?;
        ensure!(
            master.verifies(packed, bytes_field(signed, "sig")?, SIGNING),
            "the reply is not signed by the master"
        );
        ensure!(
            master.verifies_x931(digest.as_bytes(), bytes_field(&reply, "sig")?),
            "the publish key is not signed by the master"
        );

        let publish_port = reply.field("publish_port").as_int().context("no publish port")?;
        let key = self.unwrap_key(&reply, "session")?;
        self.session = Some(Session { key, publish_key, master, publish_port });
        Ok(SignIn::Accepted)
    }

    /// Builds what Salt calls the load: the fields of a request, before they are encrypted.
    pub fn load(&self, command: &str, fields: Map) -> Result<Map> {
        let mut load = map! { "cmd" => command, "id" => &self.id };
        load.extend(fields);
        load.extend(map! {
            "ts" => Timestamp::now().as_second(),
            "nonce" => crypto::nonce()?,
            "tok" => self.identity.token.clone(),
        });
        Ok(load)
    }

    /// Encrypts a load, and wraps it for the wire.
    pub fn envelope(&self, load: &Map) -> Result<Map> {
        let sealed = self.session()?.key.seal("", &msgpack::encode_map(load))?;
        Ok(map! { "enc" => "aes", "load" => sealed, "version" => 3, "id" => &self.id })
    }

    /// Makes a request, and returns the decrypted reply.
    pub async fn request(&mut self, command: &str, fields: Map) -> Result<Value> {
        let load = self.load(command, fields)?;
        self.send(&load).await
    }

    /// Sends a load as it is, and returns the decrypted reply.
    pub async fn send(&mut self, load: &Map) -> Result<Value> {
        let unchecked = self.exchange(load).await?;
        self.open(&unchecked)
    }

    /// Sends a load, and leaves the reply unchecked.
    pub async fn exchange(&mut self, load: &Map) -> Result<UncheckedReply> {
        let nonce = load.text("nonce").unwrap_or_default().into();
        let envelope = self.envelope(load)?;
        let reply = self.socket.request(&envelope).await?;
        Ok(UncheckedReply { nonce, reply })
    }

    /// Checks and decrypts the reply to [`exchange`](Self::exchange).
    pub fn open(&self, unchecked: &UncheckedReply) -> Result<Value> {
        let UncheckedReply { nonce, reply } = unchecked;
        match reply {
            Value::Bytes(sealed) => {
                let packed = self.session()?.key.open(nonce, sealed)?;
                Ok(msgpack::decode(&packed)?)
            }
            Value::Map(_) => self.open_pillar(reply, nonce),
            refusal => {
                bail!("the master refused the request: {}", refusal.as_str().unwrap_or_default())
            }
        }
    }

    pub async fn pillar(&mut self, grains: Map) -> Result<Value> {
        self.request("_pillar", map! { "grains" => grains, "ver" => "2" }).await
    }

    /// Connects to the publish port. The empty topic receives every job.
    pub async fn subscribe(&self, topic: &str) -> Result<Subscription> {
        let session = self.session()?.clone();
        let address = SocketAddr::new(self.address.ip(), session.publish_port);
        let mut socket = Socket::connect(address, SocketType::Sub).await?;
        socket.send(&zmtp::subscribe(topic.as_bytes())).await?;
        Ok(Subscription { socket, session, serial: 0 })
    }

    /// A pillar is signed by the master, and encrypted with a key that comes with it.
    fn open_pillar(&self, reply: &Value, nonce: &str) -> Result<Value> {
        let key = self.unwrap_key(reply, "key")?;
        let decrypted = key.open("", bytes_field(reply, "pillar")?)?;
        let signed = msgpack::decode(&decrypted)?;

        let packed = bytes_field(&signed, "data")?;
        ensure!(
            self.session()?.master.verifies(packed, bytes_field(&signed, "sig")?, SIGNING),
            "the pillar is not signed by the master"
        );

        let mut data = msgpack::decode_map(packed)?;
        ensure!(
            data.text("nonce") == Some(nonce) && data.field("key") == reply.field("key"),
            "the pillar is for another request"
        );
        Ok(data.take("pillar"))
    }

    /// Decrypts a key that the master has encrypted with this minion's public key.
    fn unwrap_key(&self, reply: &Value, field: &str) -> Result<SealingKey> {
        let key_string = self.identity.key.unwrap(bytes_field(reply, field)?, ENCRYPTION)?;
        Ok(SealingKey::parse(str::from_utf8(&key_string)?)?)
    }
}

impl Subscription {
    /// Waits for the next job. It skips probes, so the master never learns which minion this
    /// connection belongs to.
    pub async fn next_job(&mut self) -> Result<Map> {
        loop {
            let frame = self.socket.receive().await?;
            let job = self.open(&frame)?;
            if !probe::is_probe(&job) {
                return Ok(job);
            }
        }
    }

    /// Decrypts a job. Fails if the job is under another publish key, or its serial does not rise.
    pub fn open(&mut self, frame: &[u8]) -> Result<Map> {
        let envelope = msgpack::decode(frame)?;
        let packed = self.session.publish_key.open("", bytes_field(&envelope, "load")?)?;
        let job = msgpack::decode_map(&packed)?;

        match job.field("serial").as_int() {
            Some(serial) if serial > self.serial => self.serial = serial,
            _ => bail!("the job's serial does not rise"),
        }
        Ok(job)
    }

    /// Takes over the keys of a new sign-in.
    pub fn renew(&mut self, session: &Session) {
        self.session = session.clone();
    }
}

fn bytes_field<'a>(message: &'a Value, field: &str) -> Result<&'a [u8]> {
    let bytes = message.field(field).as_bytes();
    bytes.with_context(|| format!("the master's message has no `{field}`"))
}

// Released programs use this name.
#[doc(hidden)]
pub use UncheckedReply as Exchange;
