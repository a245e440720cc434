//! Records the samples in `tests/cases/formats` from a released binary. The README there says what
//! they hold.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;

use saltern::client::minion::Subscription;
use saltern_common::event::{self, Event};
use saltern_common::{Map, map, msgpack};
use saltern_tests::{
    FakeMinion, Master, Release, Repository, Site, Stock, block_on, locate, repository, wait_until,
};
use serde_json::{Value as Json, json};

use super::support::{RETURNER, clear_envelope, document, on_the_wire, saltern};

/// The longest time that a leave or a queued job may be given.
const A_YEAR: &str = "365d";

/// The samples name their Python, so it is reached by a link that says nothing of this machine.
const PYTHON: &str = "$ROOT/salt/bin/python";

/// The stand-in for the next binary is bash, which takes each subcommand for the name of a script.
const STAND_IN: [(&str, &str); 2] = [
    ("bin/stand-trial", "echo saltern can take over >&2"),
    (
        "bin/master",
        "IFS=: read -r _ descriptor _ <<<$SALTERN_HAND_OVER\n\
        cat /proc/self/fd/$descriptor >$ROOT/hand-over",
    ),
];

#[test]
#[ignore = "it adds files to the source tree, and is run once for each release"]
fn record_the_samples_of_a_new_release() {
    for release in Release::all() {
        let samples = repository().join("tests/cases/formats/1").join(release.name);
        if !samples.exists() {
            record(&release, &samples);
        }
    }
}

fn record(release: &Release, samples: &Path) {
    let site = Stock::V3008.plugin_site(&format!("timeout: 9\nsaltern: {{python: {PYTHON}}}"));
    write_files(&site);
    let mut master = release.start(&site, &["--log-level", "info"]);
    let mut settings = fleet_settings();
    master.apply(&settings.to_string());

    run_the_stock_minion(&site, &master);
    let _slow = back_up_a_subscriber(&site, &master);
    let _members = [pause_a_service(&site, &master), begin_a_job(&site, &master)];
    let _leaving = tag_and_take_leaves(&site, &master);

    add_plugin_settings(&mut settings);
    master.apply(&settings.to_string());
    let _callers = occupy_the_plugins(&site, &master);

    // A rollback leaves a generation that was restored, and pillars that are yet to be refreshed.
    settings["nodegroups"] = json!({ "web": "web1" });
    master.apply(&settings.to_string());
    let _peers = leave_messages_unfinished(&site, &master);
    site.install(&locate("bash").unwrap());
    site.saltern(&["config", "rollback"]).ok();
    site.saltern(&["upgrade"]);
    assert!(master.daemon.wait().success());

    copy_samples(&site, samples);
}

fn write_files(site: &Site) {
    let sleeper =
        |function: &str| format!("import time\ndef {function}(name=None):\n    time.sleep(600)");
    site.write("modules/returners/own.py", RETURNER);
    site.write("modules/runners/own.py", &sleeper("hold"));
    site.write("modules/engines/own.py", &sleeper("start"));
    site.write("pillar/top.sls", "base: {py1: [slow]}");
    site.write("pillar/slow.sls", &format!("#!py\n{}", sleeper("run")));
    site.write("slow.sls", &format!("#!py\n{}", sleeper("run")));
    site.write("run.sls", "x: {runner.own.hold: [args: [name: reaction]]}");
    site.write("vault.yaml", "word: swordfish");
    site.write("states/proxy.conf", "port 80");
    for (path, script) in STAND_IN {
        site.write(path, script);
    }

    symlink(Stock::V3008.bin().join(".."), site.path("salt")).unwrap();

    let remote = Repository::new(site, "repo", &[("motd", "from master")]);
    remote.git(&["tag", "v1"]);
    remote.commit("dev", &[("motd", "from dev")]);
    remote.git(&["bundle", "create", "../remote.bundle", "--branches", "--tags"]);
}

fn fleet_settings() -> Json {
    let template = json!({ "source": "salt://proxy.conf", "destination": "$ROOT/proxy.conf" });
    json!({
        "auto_accept": true,
        "nodegroups": { "web": "web*" },
        "fileserver_backend": ["roots", "gitfs"],
        "gitfs_remotes": ["file://$ROOT/repo"],
        "saltern": {
            "metrics": "$HOST:24507",
            "python": PYTHON,
            "python_runs": 1,
            "python_renders": 1,
            "python_timeout": 600,
            "services": {
                "app": {
                    "target": "app*",
                    "command": "restart",
                    "update": { "healthy_deadline": A_YEAR },
                },
                "proxy": {
                    "target": "proxy1",
                    "templates": [template],
                    "command": "echo restarted >> $ROOT/restarts",
                    "update": { "min_healthy_time": 0 },
                },
            },
        },
    })
}

fn add_plugin_settings(settings: &mut Json) {
    settings["engines"] = json!(["own"]);
    settings["event_return"] = json!("own");
    settings["event_return_whitelist"] = json!(["backlog/*"]);
    settings["ext_job_cache"] = json!("own");
    settings["schedule"] = json!({ "nightly": { "function": "own.hold", "seconds": 1 } });
    settings["reactor"] =
        json!([{ "app/run": ["$ROOT/run.sls"] }, { "app/slow": ["$ROOT/slow.sls"] }]);
    settings["vault"] = json!({ "driver": "yaml", "files": ["$ROOT/vault.yaml"] });
    settings["site_word"] = json!("sdb://vault/word");
}

/// A member whose every answer is chosen here.
struct Member {
    minion: FakeMinion,
    jobs: Subscription,
}

impl Member {
    fn join(master: &Master<'_>, id: &str) -> Self {
        let (minion, jobs) = master.member(id);
        Self { minion, jobs }
    }

    fn wait_for_job(&mut self, function: &str) -> Map {
        let mut jobs = std::iter::repeat_with(|| block_on(self.jobs.next_job()).unwrap());
        jobs.find(|job| job.text("fun") == Some(function)).unwrap()
    }

    fn answer(&mut self, function: &str, answer: Map) {
        let mut load = self.wait_for_job(function);
        load.set("return", answer);
        self.minion.ask("_return", load);
    }
}

/// Only a stock minion, with the release's extension, writes a service's record.
fn run_the_stock_minion(site: &Site, master: &Master<'_>) {
    let minion = Stock::V3008.minion(site, "proxy1", "");
    wait_until("the proxy to be current", || {
        let rollout = document(site, &["rollout", "status", "proxy"]);
        rollout["state"] == "done" && site.path("restarts").exists()
    });
    drop(minion);
    master.wait_for_presence("proxy1", "failed");
}

/// Publishes until the kernel takes no more, so that the master holds a little that is unwritten.
fn back_up_a_subscriber(site: &Site, master: &Master<'_>) -> Member {
    let member = Member::join(master, "slow1");
    let mut refused = 0;
    while refused < 3 {
        let before = bytes_in_the_kernel(site);
        master.publish("glob", "slow1", "test.echo", vec!["x".repeat(4000).into()]);
        refused = if bytes_in_the_kernel(site) == before { refused + 1 } else { 0 };
    }
    member
}

/// Returns how much has been written to the subscribers' sockets and not yet read from them.
fn bytes_in_the_kernel(site: &Site) -> u64 {
    let host = u32::from_ne_bytes(site.host.octets());
    let address = format!("{host:08X}:{:04X}", site.publish_address().port());
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    sockets
        .lines()
        .filter(|socket| socket.contains(&address))
        .flat_map(|socket| socket.split_whitespace().nth(4).unwrap().split(':'))
        .map(|queue| u64::from_str_radix(queue, 16).unwrap())
        .sum()
}

/// Leaves the service `app` paused, with one member current and one owed.
fn pause_a_service(site: &Site, master: &Master<'_>) -> [Member; 2] {
    saltern(site, &["rollout", "pause", "app"]).ok();
    let current = map! { "outcome" => "current", "revision" => "r2" };
    let owed = map! { "outcome" => "owed", "revision" => "r2", "reason" => "changed: app.conf" };
    [("app1", current), ("app2", owed)].map(|(id, answer)| {
        let mut member = Member::join(master, id);
        member.answer("saltern_service.check", answer);
        member
    })
}

/// Leaves the rollout `run-1` with one member done, and the other in the middle of its turn.
fn begin_a_job(site: &Site, master: &Master<'_>) -> [Member; 2] {
    let [mut first, mut second] = ["web1", "web2"].map(|id| Member::join(master, id));
    let job = json!({
        "selection": { "kind": "glob", "target": "web*" },
        "function": "test.echo",
        "arguments": ["rolling"],
        "health": { "tcp": "80" },
        "update": { "healthy_deadline": A_YEAR, "canary": 1 },
    });
    // The command line would wait for the rollout to end.
    let mut control = UnixStream::connect(site.path("run/saltern.sock")).unwrap();
    writeln!(control, "{}", json!({ "command": "rollout_run", "job": job })).unwrap();

    let healthy = map! { "outcome" => "healthy", "reason" => "done", "return" => "rolling" };
    first.answer("saltern_service.turn", healthy);
    second.wait_for_job("saltern_service.turn");
    [first, second]
}

/// Returns the member that has announced its leave, and is still connected.
fn tag_and_take_leaves(site: &Site, master: &Master<'_>) -> Member {
    saltern(site, &["member", "tag", "web1", "rack=7", "zone=süd"]).ok();
    let request = map! { "grains" => Map::new(), "saltenv" => "dev", "pillarenv" => "staging" };
    master.minion("web1").ask("_pillar", request);

    let [offline, left, leaving] = ["db1", "db2", "db3"].map(|id| Member::join(master, id));
    saltern(site, &["member", "leave", "db1", "--for", A_YEAR, "--reason", "kernel"]).ok();
    saltern(site, &["member", "leave", "db2", "--permanent", "--reason", "retired"]).ok();
    saltern(site, &["member", "leave", "db3", "--for", A_YEAR, "--reason", "disk"]).ok();
    drop([offline, left]);
    master.wait_for_presence("db1", "offline");
    master.wait_for_presence("db2", "left");
    saltern(site, &["run", "--queue", A_YEAR, "db1", "test.echo", "queued"]).ok();
    leaving
}

/// Leaves runners at work and waiting, a pillar and a reaction that wait for Python, and backlogs.
fn occupy_the_plugins(site: &Site, master: &Master<'_>) -> [FakeMinion; 2] {
    let wait_for_calls = |running: usize, waiting: usize| {
        wait_until("the calls to Python", || {
            let python = master.status().python;
            python.calls_running == running && python.calls_waiting == waiting
        });
    };
    let mut caller = master.minion("web1");
    // The scheduled job takes the only slot for runners.
    wait_for_calls(1, 0);
    caller.fire("app/run", Map::new());
    wait_for_calls(1, 1);
    caller.send(&clear_envelope(map! {
        "cmd" => "runner",
        "fun" => "own.hold",
        "kwarg" => map! { "name" => "client" },
        "key" => site.read("cache/.root_key"),
    }));
    wait_for_calls(1, 2);

    let mut asker = master.minion("py1");
    let load = asker.0.load("_pillar", map! { "grains" => Map::new() }).unwrap();
    let request = on_the_wire(&asker.0.envelope(&load).unwrap());
    block_on(asker.0.socket.send(&request)).unwrap();
    wait_for_calls(2, 2);
    caller.fire("app/slow", Map::new());
    wait_for_calls(2, 3);

    caller.fire("backlog/1", Map::new());
    caller.fire("backlog/2", Map::new());
    [caller, asker]
}

/// Returns the peers, which must stay connected until the hand-over.
fn leave_messages_unfinished(site: &Site, master: &Master<'_>) -> impl Sized + use<> {
    // This minion has signed in but not subscribed, so the master holds its job.
    let mut arriving = master.minion("new1");
    master.publish("glob", "new1", "test.echo", vec!["held".into()]);
    let unidentified = arriving.subscribe("broadcast");

    let ping = on_the_wire(&clear_envelope(map! { "cmd" => "ping" }));
    block_on(arriving.0.socket.send(&ping[..20])).unwrap();

    let mut greeting = TcpStream::connect(site.publish_address()).unwrap();
    greeting.write_all(b"\xff\0\0\0\0\0\0\0\0\x7f").unwrap();

    let addresses = master.addresses();
    let body =
        Event::new("half/written", Map::new()).pack(addresses.salt_version, event::MAX_FRAME);
    let mut writer = UnixStream::connect(addresses.event_writer_socket).unwrap();
    writer.write_all(&event::frame(&body)[..16]).unwrap();

    (arriving, unidentified, greeting, writer, master.events())
}

fn copy_samples(site: &Site, samples: &Path) {
    let hand_over = fs::read(site.path("hand-over")).unwrap();
    assert_is_populated(&hand_over);
    let save = |name: &str, content: &[u8]| {
        let cache = std::env::var("SALTERN_TEST_CACHE").unwrap();
        assert!(!String::from_utf8_lossy(content).contains(&cache), "{name} names {cache}");
        let path = samples.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    };
    let save_text = |name: &str, source: &str| {
        let text = fs::read_to_string(site.path(source)).unwrap();
        let text = text.replace(&site.expand("$ROOT"), "$ROOT");
        save(name, text.replace(&site.expand("$HOST"), "$HOST").as_bytes());
    };

    save("hand-over", &hand_over);
    save("remote.bundle", &fs::read(site.path("remote.bundle")).unwrap());
    save("environments/web1", &fs::read(site.path("cache/saltern/environments/web1")).unwrap());
    for name in ["keyring.json", "members.json", "rollouts.json"] {
        save_text(name, &format!("cache/saltern/{name}"));
    }
    for generation in 1..=5 {
        for file in ["master", "generation.json"] {
            let name = format!("generations/{generation}/{file}");
            save_text(&name, &format!("cache/saltern/{name}"));
        }
    }
    let mirror = fs::read_dir(site.path("cache/saltern/git")).unwrap().next().unwrap().unwrap();
    save_text(
        "refs.json",
        &format!("cache/saltern/git/{}/refs.json", mirror.file_name().display()),
    );
    save_text("record.json", "proxy1/cache/saltern/services/proxy/record.json");
}

/// Some of the hand-over's content lasts only a moment, so a busy machine may miss it.
fn assert_is_populated(hand_over: &[u8]) {
    let fields = msgpack::decode_map(&hand_over[b"saltern hand-over \x01".len()..]).unwrap();
    for (name, value) in fields {
        assert!(value.is_truthy(), "the hand-over has no {name:?}; record it again");
    }
}
