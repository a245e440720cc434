use bytes::{Bytes, BytesMut};
use saltern_common::zmtp::{self, Decoder, Incoming, SocketType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::shared::testing::{live_config, on_hub_thread};

/// Reports each call on a channel.
struct Watcher(mpsc::UnboundedSender<String>);

impl PublishPortWatcher for Watcher {
    fn opened(&self) -> std::io::Result<ConnectionId> {
        self.0.send("opened".into()).unwrap();
        Ok(7)
    }

    fn subscribed(&self, connection: ConnectionId) {
        self.0.send(format!("subscribed {connection}")).unwrap();
    }

    fn closed(&self, connection: ConnectionId) {
        self.0.send(format!("closed {connection}")).unwrap();
    }
}

/// Returns the peer's end of a new connection, on which it has sent its handshake.
async fn connect(network: &Rc<Network>, kind: ConnectionKind, peer_type: SocketType) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let ours = listener.accept().await.unwrap().0.into_std().unwrap();
    let connection = Connection::new(ours.into(), kind).unwrap();
    connection.push(&[zmtp::handshake(kind.socket_type())]);
    network.serve(connection, None);

    peer.write_all(&zmtp::handshake(peer_type)).await.unwrap();
    peer
}

async fn read_message(peer: &mut TcpStream, own_type: SocketType) -> Vec<Bytes> {
    let mut decoder = Decoder::new(own_type);
    let mut buffer = BytesMut::new();
    loop {
        match decoder.decode(&mut buffer).unwrap() {
            Some(Incoming::Message(frames)) => return frames,
            Some(_) => {}
            None => assert_ne!(peer.read_buf(&mut buffer).await.unwrap(), 0),
        }
    }
}

#[test]
fn the_network_reports_requests_and_the_life_of_a_subscriber() {
    on_hub_thread(async {
        let (live, _root) = live_config("");
        let (requests, mut received) = mpsc::channel(1);
        let (calls, mut watched) = mpsc::unbounded_channel();
        let outlets = Outlets {
            requests,
            publish_port: Rc::default(),
            watcher: Rc::new(Watcher(calls)),
            http: mpsc::channel(1).0,
        };
        let network = Network::new(live, Metrics::new(), CancellationToken::new(), outlets);

        let mut client = connect(&network, ConnectionKind::Requests, SocketType::Req).await;
        client.write_all(&zmtp::message(&["", "question"])).await.unwrap();
        let RawRequest { payload, requester } = received.recv().await.unwrap();
        assert_eq!(payload, "question");
        requester.reply.send("answer".into()).unwrap();
        assert_eq!(read_message(&mut client, SocketType::Req).await, ["", "answer"]);

        let mut minion = connect(&network, ConnectionKind::Jobs(None), SocketType::Sub).await;
        minion.write_all(&zmtp::message(&[[1]])).await.unwrap();
        assert_eq!(watched.recv().await.unwrap(), "opened");
        assert_eq!(watched.recv().await.unwrap(), "subscribed 7");
        drop(minion);
        assert_eq!(watched.recv().await.unwrap(), "closed 7");
    });
}
