//! What the master stores of members, queued jobs and rollouts, and what each change costs.

use std::fs;

use nix::sys::signal::Signal;
use saltern_tests::{Site, block_on, bytes_written, identity, wait_until};

fn accept_many(site: &Site, count: usize) {
    site.write("key", &identity(0).public_pem);
    fs::create_dir_all(site.path("pki/minions")).unwrap();
    for number in 0..count {
        fs::hard_link(site.path("key"), site.path(&format!("pki/minions/absent-{number}")))
            .unwrap();
    }
}

#[test]
fn a_tag_a_key_and_a_release_cost_their_own_size_among_thousands_of_members() {
    let site = Site::new("");
    accept_many(&site, 5000);
    let master = site.start();
    site.saltern(&["run", "--queue", "1h", "*", "test.ping"]).ok();

    let before = bytes_written(master.pid());
    site.saltern(&["member", "tag", "absent-1", "rack=7"]).ok();
    master.minion("newcomer");
    wait_until("the new key to be on record", || site.has_stored("holdersnewcomer"));
    let job = block_on(master.member("absent-2").1.next_job()).unwrap();
    assert_eq!(job.text("fun"), Some("test.ping"));
    // The members alone take more than this, as a list.
    assert!(bytes_written(master.pid()) - before < 200_000);
}

#[test]
fn a_rollout_writes_each_return_once_and_has_them_all_after_a_crash() {
    const MEMBERS: u64 = 30;
    const RETURN_BYTES: u64 = 20_000;
    let site = Site::new("auto_accept: true");
    let mut master = site.start();
    let _swarm = master.real_swarm(MEMBERS as u32);

    let before = bytes_written(master.pid());
    site.saltern(&["rollout", "run", "*", "test.rand_str", &RETURN_BYTES.to_string()]).ok();
    // This also counts what the master passes to its workers, and its answers to the command.
    assert!(bytes_written(master.pid()) - before < 10 * MEMBERS * RETURN_BYTES);

    site.saltern(&["rollout", "run", "m1", "test.ping"]).ok();
    master.daemon.end(Signal::SIGKILL);
    let _master = site.start();
    let status = site.json(&["rollout", "status", "run-1"]);
    assert_eq!(status["state"], "done");
    let sizes = status["members"].as_array().unwrap().iter();
    let sizes = sizes.map(|member| member["return"].as_str().unwrap().len() as u64);
    assert_eq!(Vec::from_iter(sizes), [RETURN_BYTES; MEMBERS as usize]);
}

#[test]
fn records_that_are_removed_under_a_running_master_are_all_written_again() {
    let site = Site::new("");
    let mut master = site.start();
    master.minion("web1");
    site.saltern(&["member", "tag", "web1", "rack=7"]).ok();
    site.saltern(&["run", "--queue", "1h", "web1", "test.ping"]).ok();

    for suffix in ["db", "db-wal"] {
        fs::remove_file(site.path(&format!("cache/saltern/state.{suffix}"))).unwrap();
    }
    site.saltern(&["member", "leave", "web1", "--reason", "disk"]).ok();
    master.daemon.end(Signal::SIGKILL);

    let master = site.start();
    site.saltern(&["members"]).says("rack=7").says("disk");
    let job = block_on(master.member("web1").1.next_job()).unwrap();
    assert_eq!(job.text("fun"), Some("test.ping"));
}

#[test]
fn a_stop_writes_the_records_again_if_they_have_just_been_removed() {
    let site = Site::new("");
    let mut master = site.start();
    master.minion("web1");
    site.saltern(&["member", "tag", "web1", "rack=7"]).ok();
    fs::remove_file(site.path("cache/saltern/state.db")).unwrap();
    master.daemon.end(Signal::SIGTERM);

    let _master = site.start();
    site.saltern(&["members"]).says("rack=7");
}

#[test]
fn a_finished_job_says_the_same_whoever_is_connected() {
    let site = Site::new("auto_accept: true");
    let mut master = site.start();
    let swarm = master.real_swarm(2);
    site.saltern(&["member", "leave", "m2"]).ok();
    site.saltern(&["rollout", "run", "*", "test.sleep", "0.01"]);
    let check = || {
        let status = site.saltern(&["rollout", "status", "run-1"]);
        status.says("done (1 of 2 current)").says("m2  it was away, and is left out");
    };
    site.saltern(&["member", "return", "m2"]).ok();
    check();

    master.daemon.end(Signal::SIGTERM);
    drop(swarm);
    let _master = site.start();
    check();
}

#[test]
fn a_real_swarm_makes_the_requests_that_a_stock_highstate_was_recorded_to_make() {
    let site = Site::new("auto_accept: true\nsaltern: {metrics: '$HOST:24507'}");
    for name in ["top.sls", "app.sls", "app.conf"] {
        site.write(&format!("states/{name}"), "content");
    }
    let master = site.start();
    let _swarm = master.real_swarm(1);
    for _ in 0..2 {
        let returns = site.json(&["run", "m1", "state.apply"]);
        assert!(returns["m1"].to_string().len() > 200_000);
    }

    let count =
        |command| master.metric(24507, &format!("saltern_requests_total{{command=\"{command}\"}}"));
    let counts = ["_file_list", "_file_hash", "_file_find", "_serve_file"].map(count);
    assert_eq!(counts, [36.0, 8.0, 6.0, 6.0]);
    assert!(master.metric(24507, "saltern_io_longest_turn_seconds") > 0.0);
}
