//! Links over real sockets. Each master has a runtime of its own, so that it can be ended at once.

use std::thread::{self, JoinHandle};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

struct Master {
    links: Links,
    data: mpsc::Receiver<Incoming>,
    stop: CancellationToken,
    thread: JoinHandle<()>,
}

impl Master {
    fn start(name: &str, secret: &str, port: &TcpListener, stored: Option<StoredLinks>) -> Self {
        Self::start_at(name, secret, port, port, stored)
    }

    fn start_at(
        name: &str,
        secret: &str,
        port: &TcpListener,
        advertised: &TcpListener,
        stored: Option<StoredLinks>,
    ) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (consumer, data) = mpsc::channel(4);
        let settings = LinkSettings {
            name,
            address: &address(advertised),
            secret: &ClusterSecret::new(secret.as_bytes()),
            identity: b"",
            consumers: Lane::ALL.map(|_| consumer.clone()),
        };
        let links = Links::start(settings, port.try_clone().unwrap(), stored, runtime.handle());
        let stop = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let thread = thread::spawn(move || runtime.block_on(stopped));
        Self { links: links.unwrap(), data, stop, thread }
    }

    fn end(self) -> StoredLinks {
        self.stop.cancel();
        self.thread.join().unwrap();
        let packed = rmp_serde::to_vec_named(&self.links.pack()).unwrap();
        rmp_serde::from_slice(&packed).unwrap()
    }

    fn receive(&mut self) -> Incoming {
        wait_for(|| self.data.try_recv().ok())
    }
}

fn port() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn address(port: &TcpListener) -> String {
    port.local_addr().unwrap().to_string()
}

fn wait_for<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn each_message_is_taken_once_and_in_order_through_upgrades_of_both_sides() {
    let ports = [port(), port()];
    let mut sender = Master::start("a", "secret", &ports[0], None);
    let mut receiver = Master::start("b", "secret", &ports[1], None);
    sender.links.connect("b", &address(&ports[1]));
    for number in 0..100 {
        sender.links.broadcast(Lane::Data, &number.to_string().into(), None);
    }
    for number in 0..100 {
        let Incoming { body, delivery } = receiver.receive();
        assert_eq!((delivery.sender(), &body[..]), ("a", number.to_string().as_bytes()));
        delivery.acknowledge(true);
        match number % 20 {
            5 => sender = Master::start("a", "secret", &ports[0], Some(sender.end())),
            15 => receiver = Master::start("b", "secret", &ports[1], Some(receiver.end())),
            _ => {}
        }
    }
    wait_for(|| sender.links.is_flushed(Lane::Data).then_some(()));
    assert!(receiver.data.is_empty());
}

#[test]
fn a_master_that_has_restarted_is_not_sent_what_it_may_have_acted_on() {
    let ports = [port(), port()];
    let sender = Master::start("a", "secret", &ports[0], None);
    let mut receiver = Master::start("b", "secret", &ports[1], None);
    sender.links.connect("b", &address(&ports[1]));
    sender.links.send("b", Lane::Data, "before".into());
    let stream = receiver.receive().delivery.stream;
    receiver.end();

    let mut receiver = Master::start("b", "secret", &ports[1], None);
    wait_for(|| sender.links.status("b", Lane::Data).filter(|link| link.stream_out != stream));
    sender.links.send("b", Lane::Data, "after".into());
    assert_eq!(receiver.receive().body, "after");
}

#[test]
fn a_caller_with_another_secret_is_not_heard() {
    let ports = [port(), port()];
    let stranger = Master::start("a", "guess", &ports[0], None);
    let receiver = Master::start("b", "secret", &ports[1], None);
    stranger.links.connect("b", &address(&ports[1]));
    stranger.links.send("b", Lane::Data, "job".into());
    wait_for(|| stranger.links.status("b", Lane::Data)?.error.filter(|why| why.contains("secret")));
    assert!(receiver.data.is_empty());
    assert!(receiver.links.addresses().is_empty());
}

#[test]
fn an_answer_to_a_master_that_has_restarted_is_not_dropped_with_the_old_backlog() {
    let ports = [port(), port(), port()];
    let mut answerer = Master::start("a", "secret", &ports[0], None);
    let mut asker = Master::start("b", "secret", &ports[1], None);
    answerer.links.connect("b", &address(&ports[1]));
    answerer.links.send("b", Lane::Data, "before".into());
    asker.receive();
    asker.end();

    // The new process names an address at which nobody answers yet, so only it can call.
    let mut asker = Master::start_at("b", "secret", &port(), &ports[2], None);
    asker.links.connect("a", &address(&ports[0]));
    asker.links.send("a", Lane::Data, "question".into());
    answerer.receive().delivery.acknowledge(true);
    answerer.links.send("b", Lane::Data, "answer".into());
    asker = Master::start("b", "secret", &ports[2], Some(asker.end()));
    assert_eq!(asker.receive().body, "answer");
}
