//! Peers that misbehave cost their own connection and nothing else.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use saltern::client::socket::Socket;
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, map, msgpack};
use saltern_tests::{PATIENCE, Site, block_on, resident_bytes, wait_until};
use zeromq::{Socket as _, SocketRecv, SocketSend};

fn connect(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The master may hang up before it has all been written.
    let _ = stream.write_all(bytes);
    stream
}

#[track_caller]
fn assert_is_dropped(mut stream: TcpStream) {
    let ended = stream.read_to_end(&mut Vec::new());
    let is_reset = ended.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
    assert!(ended.is_ok() || is_reset, "{ended:?}");
}

#[test]
fn garbage_huge_frames_and_silence_cost_only_their_own_connection() {
    let site = Site::new("");
    let master = site.start();
    let workers = master.workers();
    let mut minion = master.minion("web1");
    let mut jobs = minion.subscribe("");
    let declare = |size: u64| [&[2][..], &size.to_be_bytes()].concat();

    let mut offenders = Vec::new();
    for (address, kind) in
        [(site.request_address(), SocketType::Req), (site.publish_address(), SocketType::Sub)]
    {
        let greeted = |bytes: &[u8]| [&zmtp::handshake(kind), bytes].concat();
        let offences = [
            vec![],
            b"GET / HTTP/1.1\r\n\r\n".to_vec(),
            vec![0xff; 100_000],
            greeted(&declare(1 << 50)),
            greeted(&[1, 0].repeat(1000)),
        ];
        offenders.extend(offences.iter().map(|bytes| connect(address, bytes)));
        // These declare a frame that is within the limit, and never send it.
        offenders.extend((0..50).map(|_| connect(address, &greeted(&declare(60 << 20)))));
    }
    assert_eq!(
        minion.ask("_mine", map! { "data" => map! { "large" => "x".repeat(5 << 20) } }),
        true.into()
    );
    for offender in offenders {
        assert_is_dropped(offender);
    }

    master.ping("*");
    assert_eq!(block_on(jobs.next_job()).unwrap().text("fun"), Some("test.ping"));
    assert_eq!(minion.ask("_mine_flush", Map::new()), true.into());
    assert_eq!(master.workers(), workers);
    assert!(resident_bytes(master.pid()) < 100 << 20);
}

#[test]
fn senders_that_stall_on_large_messages_give_way_and_memory_stays_bounded() {
    let site = Site::new("log_level: info");
    let master = site.start();
    let mut minions: Vec<_> = (0..12).map(|number| master.minion(&format!("m{number}"))).collect();
    let most_of_a_message = [
        &zmtp::handshake(SocketType::Req)[..],
        &[2],
        &(64u64 << 20).to_be_bytes(),
        &vec![0; 40 << 20],
    ]
    .concat();
    let _stalled: Vec<_> =
        (0..8).map(|_| connect(site.request_address(), &most_of_a_message)).collect();

    // Together these are more than there is room for, so they must not wait on each other either.
    let padding = "x".repeat(30 << 20);
    std::thread::scope(|scope| {
        for minion in &mut minions {
            scope.spawn(|| {
                assert_eq!(minion.ask("_mine_flush", map! { "padding" => &padding }), true.into());
            });
        }
    });
    master.wait_for_log("while others waited");
    assert!(resident_bytes(master.pid()) < 900 << 20);
}

#[test]
fn malformed_msgpack_is_refused_by_a_worker_that_lives_on() {
    let site = Site::new("");
    let master = site.start();
    let workers = master.workers();
    let mut socket = block_on(Socket::connect(site.request_address(), SocketType::Req)).unwrap();
    let in_envelope =
        |bytes: &[u8]| [b"\x83\xa3enc\xa5clear\xa7version\x03\xa4load", bytes].concat();
    let many_values = [&b"\xdd\xff\xff\xff\xff"[..], &vec![0xc0; 20 << 20]].concat();
    for payload in [
        in_envelope(&vec![0x91; 1 << 20]),
        in_envelope(&many_values),
        in_envelope(b"\xdf\xff\xff\xff\xff"),
        vec![],
        vec![0xc1],
    ] {
        block_on(socket.send(&zmtp::message(&[vec![], payload]))).unwrap();
        assert_eq!(msgpack::decode(&block_on(socket.receive()).unwrap()), Ok("bad load".into()));
    }
    assert_eq!(master.workers(), workers);
    assert!(workers.into_iter().all(|worker| resident_bytes(worker) < 300 << 20));
}

#[test]
fn subscribers_that_never_read_are_dropped_while_the_others_get_every_job() {
    let site = Site::new("job_cache: false\nsign_pub_messages: false");
    let master = site.start();
    let minion = master.minion("web1");
    let mut jobs = minion.subscribe("");
    let _stalled = (0..20).map(|_| minion.subscribe("")).collect::<Vec<_>>();
    let argument = Value::from("x".repeat(1 << 20));
    for _ in 0..60 {
        let jid = master.publish("glob", "*", "test.echo", vec![argument.clone()]).jid;
        assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
    }
    wait_until("the stalled ones to be dropped", || master.status().minions_connected == 1);
    master.wait_for_log("it does not read its jobs");
    assert!(resident_bytes(master.pid()) < 150 << 20);
}

/// Stock minions bring libzmq, which speaks 3.1. This is the other implementation, and 3.0.
#[test]
fn zmq_rs_peers_are_served_on_both_ports() {
    let site = Site::new("");
    let master = site.start();
    master.minion("web1");
    let mut requester = zeromq::ReqSocket::new();
    let mut subscriber = zeromq::SubSocket::new();
    let reply = block_on(async {
        subscriber.connect(&format!("tcp://{}", site.publish_address())).await.unwrap();
        subscriber.subscribe("").await.unwrap();
        requester.connect(&format!("tcp://{}", site.request_address())).await.unwrap();
        let ping = map! { "enc" => "clear", "version" => 3, "load" => map! { "cmd" => "ping" } };
        requester.send(msgpack::encode_map(&ping).into()).await.unwrap();
        requester.recv().await.unwrap()
    });
    assert_eq!(msgpack::decode_map(reply.get(0).unwrap()), Ok(map! { "cmd" => "ping" }));
    wait_until("the subscriber", || master.status().minions_connected == 1);
    master.ping("*");
    let job = block_on(subscriber.recv()).unwrap();
    let envelope = msgpack::decode_map(job.get(0).unwrap()).unwrap();
    assert_eq!(envelope.text("enc"), Some("aes"));
}
