//! Real HTTP services under stock minions, probed while changes roll through them.

mod nginx;
mod outages;
pub(crate) mod scripted;
mod secrecy;
mod status;
mod strategies;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{
    Daemon, Master, Site, Stock, block_on, on_both_series, repository, wait_until,
};
use serde_json::{Value as Json, json};

on_both_series!(
    a_good_change_never_has_two_down_and_a_bad_one_never_reaches_the_second,
    an_owed_restart_survives_every_death
);

fn settings(stock: Stock, deadline: u32) -> String {
    let restart = format!(
        "{} {} $ROOT/{{{{ grains.id }}}}/app",
        stock.bin().join("python").display(),
        repository().join("tests/oracle/app.py").display()
    );
    let app = json!({
        "target": "web*",
        "templates": [{
            "source": "salt://app.j2",
             "destination": "$ROOT/{{ grains.id }}/app/app.conf",
        }],
        "command": restart,
        "health": { "http": "http://$HOST:{{ grains.port }}/" },
        "update": {
            "min_healthy_time": "0.5s",
            "healthy_deadline": deadline,
            "splay": "0.2s",
            "canary": 1,
        },
    });
    format!("saltern: {}", json!({ "salt_version": stock.series, "services": { "app": app } }))
}

fn site(stock: Stock, deadline: u32) -> Site {
    let site = stock.site("auto_accept: true");
    site.write("etc/master.d/series.conf", &settings(stock, deadline));
    site.write(
        "states/app.j2",
        "{% from 'word.j2' import word %}$HOST {{ grains.port }} {{ pillar.get(grains.id, word) }}",
    );
    edit(&site, "one");
    site
}

fn member(stock: Stock, site: &Site, master: &Master<'_>, number: u16) -> Daemon {
    let id = format!("web{number}");
    let minion = stock.minion(site, &id, &format!("grains: {{port: {}}}", 24600 + number));
    master.wait_for_presence(&id, "alive");
    minion
}

fn edit(site: &Site, word: &str) {
    site.write("states/word.j2", &format!("{{% set word = '{word}' %}}"));
}

/// Returns the word that a member's service answers with, unless it is down or unhealthy.
fn served(site: &Site, number: u16) -> Option<String> {
    let mut stream = TcpStream::connect((site.host, 24600 + number)).ok()?;
    let mut answer = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut answer).ok()?;
    answer.contains(" 200 ").then(|| answer.lines().last().unwrap().into())
}

/// Returns the words that a member's service has been started with, in order.
fn starts(site: &Site, number: u16) -> String {
    site.read(&format!("web{number}/app/starts")).split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn wait_for_state(site: &Site, state: &str, members: &[&str]) -> Json {
    let mut status = Json::Null;
    // The panic of a wait that gives up is caught, so that the last status can be shown.
    let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        wait_until(state, || {
            status = site.json(&["rollout", "status", "app"]);
            let states = || status["members"].as_array().unwrap().iter().map(|one| &one["state"]);
            status["state"] == state && states().eq(members)
        });
    }));
    assert!(waited.is_ok(), "{status}");
    status
}

#[track_caller]
fn wait_for_pause(site: &Site, members: &[&str], cause: &str) {
    let status = wait_for_state(site, "paused", members);
    assert!(status["reason"].as_str().unwrap().contains(cause), "{status}");
}

fn a_good_change_never_has_two_down_and_a_bad_one_never_reaches_the_second(stock: Stock) {
    let site = site(stock, 15);
    // Salt writes through a link, so a revert must too.
    site.write("web1/app/linked.conf", "");
    std::os::unix::fs::symlink("linked.conf", site.path("web1/app/app.conf")).unwrap();
    let master = site.start();
    let _minions = [1, 2, 3].map(|number| member(stock, &site, &master, number));
    wait_for_state(&site, "done", &["current"; 3]);
    let mut most_down = 0;
    thread::scope(|scope| {
        let changes = scope.spawn(|| {
            let events = master.events();
            site.saltern(&["rollout", "pause", "app"]).ok();
            for word in ["draft", "two"] {
                edit(&site, word);
            }
            let preview = site.saltern(&["rollout", "start", "app", "--dry-run"]).ok();
            preview.says(&site.expand("-$HOST 24601 one")).says(&site.expand("+$HOST 24603 two"));
            assert_eq!(starts(&site, 1), "one");
            site.saltern(&["rollout", "resume", "app"]).ok();
            events.next("saltern/rollout/app/done");

            // This pillar changes the file of only one member.
            site.write("pillar/a.sls", "web2: own");
            site.write("pillar/top.sls", "base: {'*': [a]}");
            assert_eq!(events.next("saltern/rollout/app/healthy").data.text("id"), Some("web2"));
            events.next("saltern/rollout/app/done");

            site.write(
                "states/word.j2",
                "{% set word = 'late' if grains.id != 'web3' else nonsense.x %}",
            );
            site.write(
                "states/app.j2",
                &site.read("states/app.j2").replace("import word", "import word with context"),
            );
            wait_for_pause(&site, &["owed", "current", "broken"], "nonsense");

            edit(&site, "bad");
            let failure = events.next("saltern/rollout/app/failed").data;
            assert!(failure.text("reason").unwrap().contains("runs on its earlier files again"));
            wait_for_state(&site, "paused", &["failed", "current", "owed"]);
            assert!(site.read("web1/app/app.conf").ends_with("two"));
            assert!(site.read("web3/app/app.conf").ends_with("two"));
            site.saltern(&["rollout", "abort", "app"]).ok().says("aborted");
            edit(&site, "three");
            events.next("saltern/rollout/app/done");
        });
        while !changes.is_finished() {
            let down = (1..=3).filter(|number| served(&site, *number).is_none()).count();
            most_down = most_down.max(down);
            thread::sleep(std::time::Duration::from_millis(20));
        }
    });
    assert_eq!(
        [1, 2, 3].map(|number| starts(&site, number)),
        ["one two bad two three", "one two own", "one two three"]
    );
    assert_eq!(most_down, 1);

    roll_out_jobs(&site);
}

/// Tests `rollout run` on three members whose service is up.
fn roll_out_jobs(site: &Site) {
    let append = site.expand("echo + >> $ROOT/trace; sleep 0.3; echo - >> $ROOT/trace; echo ran");
    let ran = site.json(&[
        "rollout",
        "run",
        "--tcp",
        "$HOST:24601",
        "--min-healthy-time=0",
        "--max-parallel=50%",
        "web*",
        "cmd.shell",
        &append,
    ]);
    assert_eq!(site.read("trace").replace('\n', ""), "+-+-+-");
    assert_eq!(ran["members"][2]["return"], json!("ran"));
    site.saltern(&["rollout", "run", "web*", "cmd.run", "echo x >> $ROOT/failures; false"])
        .exits(1)
        .says("web1: cmd.run failed");
    assert_eq!(site.read("failures"), "x\n");

    let gated = |check| {
        let times = ["--min-healthy-time=0", "--healthy-deadline=8s"];
        site.saltern(
            &[&["rollout", "run", "--command", check], &times[..], &["web2", "test.ping"]].concat(),
        )
    };
    let listed = site.saltern(&["rollout", "run", "--json", "-L", "web1, web2 typo", "test.ping"]);
    let listed = listed.ok().says("typo: no accepted minion").json();
    assert_eq!(listed["members"].as_array().unwrap().len(), 2);

    gated("true").ok();
    gated("false").exits(1).says("web2");
}

fn an_owed_restart_survives_every_death(stock: Stock) {
    let site = site(stock, 12);
    let mut master = site.start();
    let [first, second] = [1, 2].map(|number| member(stock, &site, &master, number));
    wait_for_state(&site, "done", &["current"; 2]);
    let hold = |word: &str| {
        site.write("web1/app/hold", "");
        edit(&site, word);
        wait_until("the restart to begin", || starts(&site, 1).ends_with(word));
    };

    hold("two");
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    assert_eq!(site.json(&["rollout", "status", "app"])["members"][0]["state"], "updating");
    fs::remove_file(site.path("web1/app/hold")).unwrap();
    wait_until("the second member", || served(&site, 2).is_some_and(|word| word == "two"));
    wait_for_state(&site, "done", &["current"; 2]);
    assert_eq!([1, 2].map(|number| starts(&site, number)), ["one two"; 2]);

    // The files are written, and the minion dies with its restart half done.
    hold("three");
    drop(first);
    site.write("web1/app/refuse", "");
    fs::remove_file(site.path("web1/app/hold")).unwrap();
    wait_for_pause(&site, &["overdue", "owed"], "holds its slot");
    drop(second);
    let _first = stock.start_minion(&site, "web1", &[]);
    wait_for_pause(&site, &["failed", "skipped"], "refused to start");

    fs::remove_file(site.path("web1/app/refuse")).unwrap();
    site.saltern(&["rollout", "resume", "app"]).ok();
    wait_for_state(&site, "done", &["current", "skipped"]);
    let _second = stock.start_minion(&site, "web2", &[]);
    wait_for_state(&site, "done", &["current"; 2]);
    assert_eq!([1, 2].map(|number| served(&site, number).unwrap()), ["three"; 2]);
    drop(master);
}

#[test]
fn the_drift_check_finds_what_was_changed_by_hand_and_each_step_is_counted() {
    let site = site(Stock::V3008, 15);
    site.write(
        "etc/master.d/drift.conf",
        "saltern: {drift_check: 2s, metrics: '$HOST:24700', \
         services: {app: {watch: [$ROOT/certificate]}}}",
    );
    site.write("certificate", "old");
    let master = site.start();
    let events = master.events();
    let _minion = member(Stock::V3008, &site, &master, 1);
    events.next("saltern/rollout/app/done");
    assert_eq!(starts(&site, 1), "one");

    site.write("certificate", "renewed");
    events.next("saltern/rollout/app/done");
    assert_eq!(starts(&site, 1), "one one");
    let page = master.metrics(24700);
    for step in ["started", "turn", "healthy", "done"] {
        let sample = format!("\nsaltern_rollout_steps_total{{step=\"{step}\"}} 2\n");
        assert!(page.contains(&sample), "{page}");
    }
}

#[test]
fn a_member_that_saw_older_files_than_the_master_is_checked_again() {
    let site = Site::new(
        "saltern: {services: {app: {target: '*', unit: a, \
         templates: [{source: 'salt://a', destination: /a}]}}}",
    );
    site.write("states/a", "new");
    let master = site.start();
    let (mut minion, mut jobs) = master.member("web1");
    let answers = [
        map! { "outcome" => "current", "sources" => map! { "salt://a" => "digest of the old" } },
        map! { "outcome" => "broken", "reason" => "on a second look" },
    ];
    for answer in answers {
        let mut job = block_on(jobs.next_job()).unwrap();
        assert_eq!(job.text("fun"), Some("saltern_service.check"));
        job.set("return", answer);
        minion.ask("_return", job);
    }
    let status = site.json(&["rollout", "status", "app"]);
    assert_eq!(status["members"][0]["reason"], "on a second look");
}

#[test]
fn check_validates_services() {
    let site = Site::new("");
    for (service, complaint) in [
        ("{target: 'N@none', unit: a}", "there is no nodegroup `none`"),
        ("{target: '*'}", "it needs a `unit`, or a `command`"),
        ("{target: '*', unit: a, change_mode: bounce}", "must be restart, reload, signal or noop"),
        (
            "{target: '*', unit: a, update: {max_paralel: 2}}",
            "update.max_paralel`: means nothing here",
        ),
        (
            "{target: '*', unit: a, update: {healthy_deadline: 5s}}",
            "longer than `min_healthy_time`",
        ),
        ("{target: '*', unit: a, health: {tcp: web}}", "`tcp` must be a port"),
        (
            "{target: '*', unit: a, templates: [{source: 'salt://a', destination: a}]}",
            "must be absolute",
        ),
        ("{target: '*', unit: a, check: ' '}", "app.check`: must be a command"),
        (
            "{target: '*', unit: a, \
             templates: [{source: 'salt://a', destination: /a, check_cmd: 1}]}",
            "check_cmd`: must be a command",
        ),
        (
            "{target: '*', unit: a, templates: [{source: 'salt://typo.j2', destination: /a}]}",
            "needs salt://typo.j2, which is not in `base`",
        ),
        ("{target: '*', unit: a, state: app}", "needs salt://app.sls or salt://app/init.sls"),
    ] {
        site.configure(&format!("saltern: {{services: {{app: {service}}}}}"));
        site.saltern(&["check"]).exits(1).says("etc/master:").says(complaint);
    }
}

#[test]
fn check_warns_of_a_rollout_that_would_wait_for_ever_or_go_on_blindly() {
    let site = Site::new("");
    site.write("states/a", "");
    for id in ["web1", "web2", "web3", "db1"] {
        site.write(&format!("pki/minions/{id}"), &saltern_tests::identity(0).public_pem);
    }
    let warnings = |own: &str, others: &str| {
        site.configure(&format!("nodegroups: {{web: 'web*'}}\nsaltern: {{{own}}}\n{others}"));
        let found = site.saltern(&["check", "--json"]).json()["warnings"].take();
        let is_ours = |warning: &&Json| warning["message"].to_string().contains("`web`");
        Vec::from_iter(found.as_array().unwrap().iter().filter(is_ours).cloned())
    };
    let warns = |own: &str, others: &str, text: &str| {
        let found = warnings(own, others);
        assert!(found.len() == 1 && found[0]["line"].is_number(), "{found:?}");
        assert!(found[0]["message"].as_str().unwrap().contains(text), "{found:?}");
    };
    let keeping = |count: &str| format!("availability: {{web: {{min_alive: {count}}}}}");
    warns(&keeping("4"), "", "above the size of the nodegroup `web` (accepted minions: 3)");
    for count in ["3", "67%", "100%"] {
        warns(&keeping(count), "", "leaves no member free to go");
    }
    let service = |more: &str| {
        format!(
            "services: {{web: {{target: '*', unit: a, \
             templates: [{{source: 'salt://a', destination: /a}}], {more}}}}}"
        )
    };
    warns(&service("change_mode: signal"), "", "no `check` or `check_cmd`");
    let unfetched = "fileserver_backend: [gitfs]\ngitfs_remotes: ['file://$ROOT/files']";
    warns(&service(""), unfetched, "cannot tell whether `web` has its salt://a");
    let roots_first = unfetched.replace("[gitfs]", "[roots, gitfs]");
    assert!(warnings(&service(""), &roots_first).is_empty());
    warns(&service(""), &unfetched.replace("[gitfs]", "[gitfs, roots]"), "cannot tell whether");
    for sound in [keeping("2"), keeping("66%"), service("change_mode: signal, check: a")] {
        assert!(warnings(&sound, "").is_empty(), "{sound}");
    }
    site.configure(&format!("saltern: {{probes: false, {}}}", service("")));
    site.saltern(&["check"]).ok().says("every accepted minion can read the definitions");
}
