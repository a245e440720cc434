//! A master, and in the same process its minions, which reach it over connections in memory.
//!
//! The minions have their keys from before, as after a restart of the master, so they do not sign
//! in. They answer every job with success.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use saltern_common::crypto::{self, SealingKey};
use saltern_common::zmtp::{self, Decoder, Incoming, SocketType};
use saltern_common::{Map, Value, map, msgpack};
use saltern_config::Loaded;
use saltern_master::{Dial, MemoryStream, Options};
use saltern_store::{KeyState, KeyStore};
use saltern_tests::wait_for;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::{LocalSet, spawn_local};

/// The first argument with which this program is such a master.
pub(crate) const COMMAND: &str = "master-in-memory";
/// This many minions may be connected and not yet probed.
const ARRIVING: usize = 2000;

/// What all minions share.
struct Fleet {
    dials: mpsc::Sender<Dial>,
    publish_key: SealingKey,
    session_secret: SealingKey,
    epoch: u64,
    public_pem: String,
    token: Vec<u8>,
}

struct Link {
    stream: MemoryStream,
    decoder: Decoder,
    unread: BytesMut,
}

pub(crate) fn run_master() -> ExitCode {
    saltern_master::signals::block();
    let config_dir = PathBuf::from(std::env::args().nth(2).unwrap());
    let minions = std::env::args().nth(3).unwrap().parse().unwrap();
    let (sender, dials) = mpsc::channel(64);
    let dir = config_dir.clone();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        LocalSet::new().block_on(&runtime, connect_all(Fleet::read(&dir, sender), minions));
    });
    let options = Options { config_dir, overrides: Map::new(), last_good: false };
    saltern_master::run_with_dials(options, dials).unwrap();
    ExitCode::SUCCESS
}

async fn connect_all(fleet: Fleet, minions: usize) {
    let fleet = Rc::new(fleet);
    let arriving = std::sync::Arc::new(Semaphore::new(ARRIVING));
    for number in 1..=minions {
        let arrival = arriving.clone().acquire_owned().await.unwrap();
        spawn_local(Rc::clone(&fleet).serve(format!("m{number}"), arrival));
    }
    std::future::pending::<()>().await;
}

impl Fleet {
    /// All minions have the same key, whose token is in the file `token`.
    fn read(config_dir: &Path, dials: mpsc::Sender<Dial>) -> Self {
        let config = Loaded::read(config_dir).unwrap().config;
        let path = config.cachedir.join("saltern/keyring.json");
        let keyring: serde_json::Value =
            wait_for("the keyring", || serde_json::from_slice(&std::fs::read(&path).ok()?).ok());
        let key = |name: &str| SealingKey::parse(keyring[name].as_str().unwrap()).unwrap();
        let first = saltern_common::MinionId::parse("m1").unwrap();
        Self {
            dials,
            publish_key: key("publish_key"),
            session_secret: key("session_secret"),
            epoch: keyring["epoch"].as_u64().unwrap(),
            public_pem: KeyStore::new(&config.pki_dir)
                .read(KeyState::Accepted, &first)
                .unwrap()
                .unwrap(),
            token: std::fs::read(config_dir.join("token")).unwrap(),
        }
    }

    async fn serve(self: Rc<Self>, id: String, arrival: OwnedSemaphorePermit) {
        let context = [&self.epoch.to_be_bytes(), id.as_bytes(), self.public_pem.as_bytes()];
        let session = self.session_secret.derive(&context).unwrap();
        let mut requests = self.dial(Dial::RequestPort, SocketType::Req).await;
        let mut jobs = self.dial(Dial::PublishPort, SocketType::Sub).await;
        jobs.stream.write(&zmtp::subscribe(b"")).unwrap();

        let mut arrival = Some(arrival);
        loop {
            let (is_turn, request) = self.answer(&id, &session, &jobs.receive().await);
            if is_turn {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            requests.stream.write(&request).unwrap();
            drop(request);
            assert!(matches!(msgpack::decode(&requests.receive().await), Ok(Value::Bytes(_))));
            arrival.take();
        }
    }

    /// Returns whether the job is a rollout's turn, and the request that has its return.
    fn answer(&self, id: &str, session: &SealingKey, frame: &[u8]) -> (bool, Bytes) {
        let sealed = msgpack::peek(frame, &["load"]).unwrap();
        let mut job = msgpack::decode_map(&self.publish_key.open("", sealed).unwrap()).unwrap();
        let is_turn = job.text("fun") == Some("saltern_service.turn");
        let result = if is_turn {
            map! { "outcome" => "healthy", "reason" => "", "return" => true }.into()
        } else {
            Value::from(true)
        };
        let mut load =
            map! { "cmd" => "_return", "id" => id, "return" => result, "success" => true };
        load.set("fun_args", job.take("arg"));
        load.extend(job.pick(&["jid", "fun", "user", "metadata"]));
        load.extend(map! { "nonce" => crypto::nonce().unwrap(), "tok" => self.token.clone() });

        let sealed = session.seal("", &msgpack::encode_map(&load)).unwrap();
        let envelope = map! { "enc" => "aes", "load" => sealed, "version" => 3, "id" => id };
        (is_turn, zmtp::message(&[Vec::new(), msgpack::encode_map(&envelope)]))
    }

    async fn dial(&self, port: fn(MemoryStream) -> Dial, own_type: SocketType) -> Link {
        let (stream, theirs) = MemoryStream::pair();
        assert!(self.dials.send(port(theirs)).await.is_ok());
        stream.write(&zmtp::handshake(own_type)).unwrap();
        Link { stream, decoder: Decoder::new(own_type), unread: BytesMut::new() }
    }
}

impl Link {
    /// Returns the last frame of the next message, and answers the pings that come before it.
    async fn receive(&mut self) -> Bytes {
        loop {
            match self.decoder.decode(&mut self.unread).unwrap() {
                Some(Incoming::Message(mut frames)) => return frames.pop().unwrap(),
                Some(Incoming::Ping(context)) => _ = self.stream.write(&zmtp::pong(&context)),
                Some(_) => {}
                None => {
                    // An idle minion holds no buffer.
                    self.unread = BytesMut::from(&self.unread[..]);
                    assert!(self.stream.has_more().await, "the master has hung up");
                    self.read();
                }
            }
        }
    }

    fn read(&mut self) {
        let mut buffer = [0; 4096];
        let count = self.stream.read_now(&mut buffer).unwrap();
        self.unread.extend_from_slice(&buffer[..count]);
    }
}
