//! Starting, stopping and crashing.

use nix::sys::signal::Signal;
use saltern_common::{Map, Value, map};
use saltern_tests::{Site, block_on, is_alive, signal, wait_until};

#[test]
fn sigterm_finishes_the_requests_in_flight() {
    let site = Site::new("worker_threads: 1");
    let mut master = site.start();
    let minions: Vec<_> = (0..20).map(|number| master.minion(&format!("m{number}"))).collect();
    let jid = master.ping("*").jid;
    let worker = master.workers()[0];

    // The requests cannot be answered until after the stop has begun.
    signal(worker, Signal::SIGSTOP);
    let answers = std::thread::scope(|scope| {
        let fields = map! { "jid" => &jid, "return" => true };
        let sending: Vec<_> = minions
            .into_iter()
            .map(|mut minion| {
                let fields = fields.clone();
                scope.spawn(move || minion.ask("_return", fields))
            })
            .collect();
        wait_until("the requests to arrive", || {
            let status = master.status();
            status.requests_in_flight + status.queued["returns"] == 20 || !is_alive(worker)
        });
        signal(-master.pid(), Signal::SIGTERM);
        wait_until("the port to close", || {
            std::net::TcpStream::connect(site.request_address()).is_err()
        });
        signal(worker, Signal::SIGCONT);
        sending.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });

    assert_eq!(answers, vec![Value::Nil; 20]);
    assert!(master.daemon.wait().success());
    assert!(!is_alive(worker) && !site.path("master.pid").exists());
    site.saltern(&["status"]).exits(3);
}

#[test]
fn kill_9_leaves_no_orphan_and_the_next_master_has_the_same_key_and_a_higher_serial() {
    let site = Site::new("");
    let mut master = site.start();
    let before = master.minion("web1");
    let next_serial = |master: &saltern_tests::Master<'_>| {
        // The subscription uses the keys of the first sign-in.
        let mut jobs = before.subscribe("");
        master.ping("*");
        block_on(jobs.next_job()).unwrap().field("serial").as_int::<u64>().unwrap()
    };
    let serial = next_serial(&master);
    let workers = master.workers();
    signal(workers[0], Signal::SIGSTOP);
    master.daemon.end(Signal::SIGKILL);

    let successor = site.start();
    wait_until("the old workers to be gone", || !workers.iter().copied().any(is_alive));
    assert!(next_serial(&successor) > serial);
    assert_eq!(successor.status().generation, 2);
    let request = before.0.envelope(&before.0.load("_file_envs", Map::new()).unwrap()).unwrap();
    let reply =
        saltern_tests::FakeMinion::connect(site.request_address(), "web1", 0).send(&request);
    assert!(matches!(reply, Value::Bytes(_)), "the old session is refused: {reply:?}");
}

#[test]
fn a_second_master_on_the_same_directories_is_refused_and_harms_nothing() {
    let site = Site::new("");
    let master = site.start();
    site.saltern(&["master"]).exits(1).says("another master is already running");
    site.configure("publish_port: 24600\nret_port: 24601");
    site.saltern(&["master"]).exits(1).says("another master is already running");
    assert_eq!(site.read("master.pid"), master.pid().to_string());
    master.minion("web1");
    master.events();
}

#[test]
fn a_worker_that_is_sent_sigterm_is_replaced() {
    let site = Site::new("");
    let master = site.start();
    let worker = master.workers()[0];
    signal(worker, Signal::SIGTERM);
    wait_until("its successor", || !is_alive(worker) && master.workers().len() == 2);
    assert_eq!(master.daemon.output(), "");
}

#[test]
fn damaged_state_is_named_and_a_damaged_master_key_stops_the_start() {
    let site = Site::new("");
    site.write("cache/saltern/keyring.json", "{\"version\":1,");
    site.start().wait_for_log("keyring.json is damaged, and was set aside");
    assert_eq!(site.read("cache/saltern/keyring.damaged"), "{\"version\":1,");

    site.write("cache/saltern/keyring.json", "{\"version\":2}");
    site.saltern(&["master"]).exits(1).says("from a newer saltern");
    site.write("pki/master.pem", "-----BEGIN RSA");
    site.saltern(&["master"]).exits(1).says("master.pem: not a valid key");
}
