//! The daily commands. `Site::saltern` runs them with nothing on `PATH`, so with no Python.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use saltern_common::{Map, Value, map};
use saltern_tests::{Daemon, Site, binary, block_on, is_alive, run, signal, wait_until};
use serde_json::json;

#[test]
fn run_takes_every_kind_of_target_and_types_its_arguments() {
    let site =
        Site::new("auto_accept: true\nnodegroups: {pair: [m1, m2], second: N@pair and not m1}");
    site.write("pillar/top.sls", "base: {'*': [own]}");
    site.write("pillar/own.sls", "double: {{ grains['number'] * 2 }}");
    let master = site.start();
    let _swarm = master.swarm(3, None);
    let targets = [
        ["-N", "second"],
        ["-C", "N@second or db*"],
        ["-G", "number:2"],
        ["-L", "m2"],
        ["-E", "m[2]"],
        ["-I", "double:4"],
        ["-J", "double:[4]"],
    ];
    for [flag, target] in targets {
        assert_eq!(site.json(&["run", flag, target, "test.ping"]), json!({ "m2": true }), "{flag}");
    }
    assert_eq!(site.json(&["run", "-S", "127.0.0.0/8", "test.ping"]).as_object().unwrap().len(), 3);
    assert_eq!(
        site.json(&["run", "m1", "test.arg", "-1", "a b", "x=[1]"])["m1"],
        json!([-1, "a b", { "x": [1], "__kwarg__": true }])
    );
    assert_eq!(
        site.saltern(&["run", "m1", "test.echo", "a\x1b[2Jb\nc"]).ok().out,
        "m1:\n    a\\u{1b}[2Jb\n    c\n"
    );

    site.saltern(&["run", "m1", "no.such"]).exits(1).says("has no no.such");
    site.saltern(&["run", "db*", "test.ping"]).exits(1).says("no accepted minion matches");
    site.saltern(&["run", "-N", "none", "test.ping"]).exits(1).says("there is no nodegroup `none`");
    site.saltern(&["run", "-L", "m1,m9", "test.ping"])
        .exits(1)
        .says("m9: no accepted minion has this id");
}

#[test]
fn run_waits_for_a_minion_that_is_still_working_and_names_one_that_is_silent() {
    let site = Site::new("timeout: 0\ngather_job_timeout: 3\nmax_event_size: 1024");
    let master = site.start();
    let mut slow = master.minion("slow");
    let _silent = master.minion("silent");
    let mut jobs = slow.subscribe("");
    let large = "x".repeat(5000);
    let ran = std::thread::scope(|scope| {
        let running = scope.spawn(|| site.saltern(&["run", "--json", "*", "test.sleep"]));
        let mut next_jid = || block_on(jobs.next_job()).unwrap().take("jid");
        let jid = next_jid();
        for _ in 0..2 {
            slow.ask("_return", map! { "jid" => next_jid(), "return" => map! { "jid" => &jid } });
        }
        // This return is too large for an event, so it has to come from the job cache.
        slow.ask("_return", map! { "jid" => jid, "return" => &large });
        running.join().unwrap()
    });
    assert_eq!(ran.exits(1).says("silent: no answer").json(), json!({ "slow": large }));
}

#[test]
fn events_prints_what_matches() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut events = Daemon::start(
        &mut site.command(&["events", "app/*", "--count", "1", "--json"]),
        &site.path("events.out"),
    );
    wait_until("the reader", || master.status().event_readers == 1);
    for tag in ["other", "app/up"] {
        minion.ask("_minion_event", map! { "tag" => tag, "data" => 7 });
    }
    assert!(events.wait().success());
    let event: serde_json::Value = serde_json::from_str(&events.output()).unwrap();
    assert_eq!(event["tag"], json!("app/up"));
    assert_eq!(event["data"]["data"], json!(7));
    assert_eq!(event["data"]["id"], json!("web1"));
}

#[test]
fn without_a_master_commands_exit_with_3_and_keys_still_work() {
    let site = Site::new("");
    for command in [
        &["status"][..],
        &["reload"],
        &["config", "show"],
        &["config", "history"],
        &["events"],
        &["run", "*", "test.ping"],
        &["swarm"],
    ] {
        let ran =
            site.saltern(&[command, &["--json"]].concat()).exits(3).says("no master is running");
        assert!(ran.json()["error"].is_string());
    }
    site.write("pki/minions_pre/*", &saltern_tests::identity(0).public_pem);
    site.write("pki/minions_pre/web1", &saltern_tests::identity(0).public_pem);
    assert_eq!(site.json(&["key", "accept", "*"]), json!({ "accepted": ["*"] }));
}

#[test]
fn the_swarm_runs_alone_stops_by_itself_and_keeps_to_loopback() {
    let site = Site::new("auto_accept: true");
    let master = site.start();
    let mut swarm =
        Daemon::start(&mut site.command(&["swarm", "-n", "4", "--json"]), &site.path("swarm.out"));
    wait_until("its minions", || {
        site.saltern(&["run", "-L", "swarm-1,swarm-2,swarm-3,swarm-4", "test.ping"]).code == 0
    });
    assert!(swarm.end(Signal::SIGINT).success());
    assert!(swarm.output().contains(r#""started":4,"sign_ins":4"#), "{}", swarm.output());
    site.saltern(&["swarm", "-n", "1", "--duration", "0"]).says("sign ins");

    let mut elsewhere = master.addresses();
    elsewhere.request_address.set_ip([192, 0, 2, 1].into());
    let plan = saltern::swarm::Plan { minions: 0, prefix: "m".into(), busy: None };
    let refusal = saltern::swarm::Swarm::start(&elsewhere, plan);
    assert!(
        refusal.is_err_and(|error| error.to_string().contains("only against a master on loopback"))
    );
}

#[test]
fn the_demo_measures_its_counts_and_cleans_up_unless_kept() {
    let scratch = tempfile::tempdir_in("/tmp").unwrap();
    let demo = |arguments: &[&str]| {
        run(Command::new(binary())
            .arg("demo")
            .args(arguments)
            .env("TMPDIR", scratch.path())
            .current_dir("/"))
        .ok()
    };
    demo(&[])
        .says("goes to 2 minions")
        .says("applied: generation 2")
        .says("goes to 4 minions")
        .says("groups.conf:4: not valid YAML")
        .says("0 returns lost");
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);

    let kept = demo(&["--keep"]).out;
    let pids = kept
        .split_once("  kill ")
        .unwrap()
        .1
        .split(' ')
        .map_while(|pid| pid.parse().ok())
        .collect::<Vec<i32>>();
    let suggested = kept.lines().find(|line| line.contains("pillar.items")).unwrap();
    let tried = run(Command::new("sh").args(["-c", suggested]));
    for pid in &pids {
        signal(*pid, Signal::SIGTERM);
    }
    tried.ok().says("greeting: Hello, minion-4");
    wait_until("the kept processes to end", || !pids.iter().copied().any(is_alive));
}

#[test]
fn file_lists_and_hashes_are_never_stale() {
    let site = Site::new("file_roots: {base: [$ROOT/states, $ROOT/more]}");
    site.write("states/a", "one");
    site.write("more/a", "hidden");
    site.write("more/dir/b", "");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut look = || {
        let hash = minion.ask("_file_hash", map! { "path" => "a", "saltenv" => "base" });
        let files = minion.ask("_file_list", Map::new());
        let own =
            files.as_list().unwrap().iter().filter(|file| !file.as_str().unwrap().starts_with('_'));
        (hash.field("hsum").as_str().unwrap()[..8].to_owned(), own.collect::<Value>())
    };
    // Only what has been still for a while is cached at all.
    wait_until("the files to settle", || {
        let modified = fs::metadata(site.path("more/dir")).unwrap().modified().unwrap();
        modified.elapsed().unwrap().as_secs() >= 3
    });
    for _ in 0..4 {
        assert_eq!(look(), ("7692c3ad".into(), Value::from_iter(["a", "dir/b"])));
    }
    let modified = fs::metadata(site.path("states/a")).unwrap().modified().unwrap();
    fs::write(site.path("states/a"), "two").unwrap();
    fs::File::open(site.path("states/a")).unwrap().set_modified(modified).unwrap();
    site.write("more/dir/c", "");
    assert_eq!(look(), ("3fc4ccfe".into(), Value::from_iter(["a", "dir/b", "dir/c"])));
}

#[test]
fn old_jobs_expire() {
    let site = Site::new("keep_jobs_seconds: 1");
    let master = site.start();
    master.minion("web1");
    master.ping("*");
    let bucket = fs::read_dir(site.path("cache/jobs")).unwrap().next().unwrap().unwrap().path();
    wait_until("the job to expire", || fs::read_dir(&bucket).unwrap().count() == 0);
}
