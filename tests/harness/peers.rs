//! The product's own clients, made blocking so that tests read from top to bottom.

use std::cell::RefCell;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock, OnceLock};

use saltern::client::bus::{self, EventReader};
use saltern::client::minion::{Identity, Minion, SignIn, Subscription};
use saltern::client::socket::Socket;
use saltern_common::crypto::{self, PrivateKey};
use saltern_common::event::Event;
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, glob, msgpack};
use saltern_master::control::protocol::Site;
use socket2::{Domain, Type};
use tokio::runtime::{Builder, Runtime};

use crate::PATIENCE;

#[track_caller]
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, work).await }).expect("gave up waiting")
}

/// Key pairs are slow to make, so all tests share three.
pub fn identity(number: usize) -> &'static Arc<Identity> {
    static IDENTITIES: [OnceLock<Arc<Identity>>; 3] = [const { OnceLock::new() }; 3];
    IDENTITIES[number].get_or_init(|| Identity::new(PrivateKey::generate(2048).unwrap()).unwrap())
}

pub(crate) fn master_pem() -> &'static str {
    static PEM: LazyLock<crypto::Secret> = LazyLock::new(|| identity(2).key.pem(None).unwrap());
    PEM.expose()
}

/// A minion that speaks Salt's protocol, and does only what a test tells it to.
pub struct FakeMinion(pub Minion);

impl FakeMinion {
    /// Connects without signing in. `key` is the number of an [`identity`].
    pub fn connect(address: SocketAddr, id: &str, key: usize) -> Self {
        Self(block_on(Minion::connect(address, id, identity(key))).unwrap())
    }

    pub fn sign_in(&mut self) -> SignIn {
        block_on(self.0.sign_in(Map::new())).unwrap()
    }

    /// Sends a sealed request, and returns the opened reply.
    #[track_caller]
    pub fn ask(&mut self, command: &str, fields: Map) -> Value {
        block_on(self.0.request(command, fields)).unwrap()
    }

    /// Sends any envelope, and gives the reply as it came.
    pub fn send(&mut self, envelope: &Map) -> Value {
        block_on(self.0.socket.request(envelope)).unwrap()
    }

    /// Returns a sealed request as it goes on the wire. Any connection can send it, and many can.
    pub fn message(&self, command: &str, fields: Map) -> Vec<u8> {
        let envelope = self.0.envelope(&self.0.load(command, fields).unwrap()).unwrap();
        zmtp::message(&[Vec::new(), msgpack::encode_map(&envelope)]).into()
    }

    pub fn fire(&mut self, tag: &str, data: Map) {
        self.ask("_minion_event", saltern_common::map! { "tag" => tag, "data" => data });
    }

    pub fn pillar(&mut self, grains: Map) -> Value {
        block_on(self.0.pillar(grains)).unwrap()
    }

    /// Returns once the master has taken the subscription, so the next job is sure to come.
    pub fn subscribe(&self, topic: &str) -> Subscription {
        let mut subscription = block_on(self.0.subscribe(topic)).unwrap();
        block_on(subscription.socket.ping()).unwrap();
        subscription
    }

    /// Waits for the next job, and answers it with this result and retcode. Returns the job.
    pub fn answer(
        &mut self,
        jobs: &mut Subscription,
        result: impl Into<Value>,
        retcode: i32,
    ) -> Map {
        let job = block_on(jobs.next_job()).unwrap();
        let mut load = job.pick(&["jid", "fun"]);
        load.extend(saltern_common::map! { "return" => result.into(), "retcode" => retcode });
        self.ask("_return", load);
        job
    }

    /// Answers the next job, which must be the master's presence probe.
    pub fn answer_probe(&mut self, jobs: &mut Subscription) {
        let frame = block_on(jobs.socket.receive()).unwrap();
        let mut probe = jobs.open(&frame).unwrap();
        assert!(saltern_common::probe::is_one(&probe));
        let arguments = probe.take("arg");
        probe.set("fun_args", arguments);
        self.ask("_return", probe);
    }
}

/// Sends a request on a connection of its own, and does not wait for the reply.
pub fn send_alone(address: SocketAddr, message: &[u8]) -> Socket {
    let mut socket = block_on(Socket::connect(address, SocketType::Req)).unwrap();
    block_on(socket.send(message)).unwrap();
    socket
}

/// Sends a request from behind a slow link: the kernel holds little of the reply, and the rest
/// stays with the master until it is read.
pub fn send_over_slow_link(address: SocketAddr, message: &[u8]) -> TcpStream {
    let socket = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.set_tcp_mss(1460).unwrap();
    socket.connect(&address.into()).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(&zmtp::handshake(SocketType::Req)).unwrap();
    // libzmq hangs up on a message that comes before it has sent more than its greeting.
    let mut seen = [0; 65];
    while (1..seen.len()).contains(&stream.peek(&mut seen).unwrap()) {
        std::thread::yield_now();
    }
    stream.write_all(message).unwrap();
    stream
}

/// A reader of the master's event bus.
pub struct Events {
    reader: RefCell<EventReader>,
    site: Site,
}

impl Events {
    pub(crate) fn connect(site: &Site) -> Self {
        Self { reader: block_on(EventReader::connect(site)).unwrap().into(), site: site.clone() }
    }

    /// Skips to the next event whose tag matches.
    pub fn next(&self, tag: &str) -> Event {
        self.all().find(|event| glob::matches(tag, &event.tag)).unwrap()
    }

    /// Returns every event that has been fired and not yet read. The bus keeps its order, so a
    /// marker event shows where they end. The entries of the audit log are left out, since some
    /// come by the clock.
    pub fn until_now(&self) -> Vec<Event> {
        let marker = crypto::nonce().unwrap();
        bus::fire(&self.site, [Event::new(&marker, Map::new())]).unwrap();
        let all = self.all().take_while(|event| event.tag != marker);
        all.filter(|event| !event.tag.starts_with("saltern/audit/")).collect()
    }

    pub fn tags_until_now(&self) -> Vec<String> {
        self.until_now().into_iter().map(|event| event.tag).collect()
    }

    fn all(&self) -> impl Iterator<Item = Event> {
        std::iter::repeat_with(|| block_on(self.reader.borrow_mut().next()).unwrap())
    }
}
