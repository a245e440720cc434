//! A minion's side of the protocol, with all the checks that a stock minion makes.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use saltern_common::crypto::{
    self, Encryption, HashType, PrivateKey, PublicKey, SealingKey, Signing,
};
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, map, msgpack, probe};

use super::socket::Socket;

const ENCRYPTION: Encryption = Encryption::OaepSha1;
const SIGNING: Signing = Signing::Pkcs1Sha1;

/// A key pair. Making one is slow, so simulated minions share it.
pub struct Identity {
    pub key: PrivateKey,
    pub public_pem: String,
    token: Vec<u8>,
}

/// What an accepted sign-in yields.
#[derive(Clone)]
pub struct Session {
    pub key: SealingKey,
    pub publish_key: SealingKey,
    pub master: PublicKey,
    pub publish_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignIn {
    Accepted,
    Pending,
    Refused,
}

pub struct Minion {
    pub id: String,
    pub socket: Socket,
    identity: Arc<Identity>,
    address: SocketAddr,
    session: Option<Session>,
}

/// A reply that has yet to be checked.
pub struct Exchange {
    nonce: String,
    reply: Value,
}

pub struct Subscription {
    pub socket: Socket,
    session: Session,
    serial: u64,
}

impl Identity {
    pub fn new(key: PrivateKey) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { public_pem: key.public_pem()?, token: key.sign_x931(b"salt")?, key }))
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

    /// `extra` is added to the request, as `autosign_grains` would be.
    pub async fn sign_in(&mut self, extra: Map) -> Result<SignIn> {
        let exchange = self.offer_key(extra).await?;
        self.finish_sign_in(&exchange)
    }

    /// The first half of [`sign_in`](Self::sign_in).
    pub async fn offer_key(&mut self, extra: Map) -> Result<Exchange> {
        let nonce = crypto::nonce()?;
        let mut load = map! { "cmd" => "_auth", "id" => &self.id, "nonce" => &nonce, "pub" => &self.identity.public_pem };
        load.extend(extra);
        let envelope = map! { "enc" => "clear", "version" => 3, "load" => load };
        Ok(Exchange { nonce, reply: self.socket.request(&envelope).await? })
    }

    pub fn finish_sign_in(&mut self, exchange: &Exchange) -> Result<SignIn> {
        let Exchange { nonce, reply: signed } = exchange;
        let packed = bytes(signed, "load")?;
        let reply = msgpack::decode(packed)?;
        ensure!(reply.field("nonce").as_str() == Some(nonce), "the reply is for another sign-in");
        let Some(master) = reply.field("pub_key").as_str() else {
            return Ok(if reply.field("ret") == &true.into() {
                SignIn::Pending
            } else {
                SignIn::Refused
            });
        };
        let (master, publish_key) = (PublicKey::parse(master)?, self.unwrap_key(&reply, "aes")?);
        let digest = HashType::Sha256.hex(publish_key.key_string().expose().as_bytes())?;
        ensure!(
            master.verifies(packed, bytes(signed, "sig")?, SIGNING),
            "the reply is not signed by the master"
        );
        ensure!(
            master.verifies_x931(digest.as_bytes(), bytes(&reply, "sig")?),
            "the publish key is not signed by the master"
        );
        let publish_port = reply.field("publish_port").as_int().context("no publish port")?;
        self.session = Some(Session {
            key: self.unwrap_key(&reply, "session")?,
            publish_key,
            master,
            publish_port,
        });
        Ok(SignIn::Accepted)
    }

    /// A request before it is sealed.
    pub fn load(&self, command: &str, fields: Map) -> Result<Map> {
        let mut load = map! { "cmd" => command, "id" => &self.id };
        load.extend(fields);
        load.extend(map! { "ts" => Timestamp::now().as_second(), "nonce" => crypto::nonce()?, "tok" => self.identity.token.clone() });
        Ok(load)
    }

    pub fn envelope(&self, load: &Map) -> Result<Map> {
        let sealed = self.session()?.key.seal("", &msgpack::encode_map(load))?;
        Ok(map! { "enc" => "aes", "load" => sealed, "version" => 3, "id" => &self.id })
    }

    pub async fn request(&mut self, command: &str, fields: Map) -> Result<Value> {
        self.send(&self.load(command, fields)?).await
    }

    pub async fn send(&mut self, load: &Map) -> Result<Value> {
        let exchange = self.exchange(load).await?;
        self.open(&exchange)
    }

    /// The first half of [`send`](Self::send).
    pub async fn exchange(&mut self, load: &Map) -> Result<Exchange> {
        let nonce = load.text("nonce").unwrap_or_default().into();
        Ok(Exchange { nonce, reply: self.socket.request(&self.envelope(load)?).await? })
    }

    pub fn open(&self, Exchange { nonce, reply }: &Exchange) -> Result<Value> {
        match reply {
            Value::Bytes(sealed) => Ok(msgpack::decode(&self.session()?.key.open(nonce, sealed)?)?),
            Value::Map(_) => self.open_pillar(reply, nonce),
            refusal => anyhow::bail!(
                "the master refused the request: {}",
                refusal.as_str().unwrap_or_default()
            ),
        }
    }

    pub async fn pillar(&mut self, grains: Map) -> Result<Value> {
        self.request("_pillar", map! { "grains" => grains, "ver" => "2" }).await
    }

    pub async fn subscribe(&self, topic: &str) -> Result<Subscription> {
        let session = self.session()?.clone();
        let mut socket = Socket::connect(
            SocketAddr::new(self.address.ip(), session.publish_port),
            SocketType::Sub,
        )
        .await?;
        socket.send(&zmtp::subscribe(topic.as_bytes())).await?;
        Ok(Subscription { socket, session, serial: 0 })
    }

    fn open_pillar(&self, reply: &Value, nonce: &str) -> Result<Value> {
        let signed =
            msgpack::decode(&self.unwrap_key(reply, "key")?.open("", bytes(reply, "pillar")?)?)?;
        let packed = bytes(&signed, "data")?;
        ensure!(
            self.session()?.master.verifies(packed, bytes(&signed, "sig")?, SIGNING),
            "the pillar is not signed by the master"
        );
        let mut data = msgpack::decode_map(packed)?;
        ensure!(
            data.text("nonce") == Some(nonce) && data.field("key") == reply.field("key"),
            "the pillar is for another request"
        );
        Ok(data.take("pillar"))
    }

    fn unwrap_key(&self, reply: &Value, field: &str) -> Result<SealingKey> {
        Ok(SealingKey::parse(str::from_utf8(
            &self.identity.key.unwrap(bytes(reply, field)?, ENCRYPTION)?,
        )?)?)
    }
}

impl Subscription {
    /// Probes are passed over, so the master never learns whose this connection is.
    pub async fn next_job(&mut self) -> Result<Map> {
        loop {
            let frame = self.socket.receive().await?;
            let job = self.open(&frame)?;
            if !probe::is_one(&job) {
                return Ok(job);
            }
        }
    }

    /// Fails if the job is under another publish key, or if its serial does not rise.
    pub fn open(&mut self, frame: &[u8]) -> Result<Map> {
        let job = msgpack::decode_map(
            &self.session.publish_key.open("", bytes(&msgpack::decode(frame)?, "load")?)?,
        )?;
        self.serial = job
            .field("serial")
            .as_int()
            .filter(|serial| *serial > self.serial)
            .context("the job's serial does not rise")?;
        Ok(job)
    }

    /// After a new sign-in.
    pub fn renew(&mut self, session: &Session) {
        self.session = session.clone();
    }
}

fn bytes<'a>(message: &'a Value, field: &str) -> Result<&'a [u8]> {
    message
        .field(field)
        .as_bytes()
        .with_context(|| format!("the master's message has no `{field}`"))
}
