//! What a release has stored opens, whole, in every later one. The samples are never edited, and
//! the README beside them says what they hold.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use saltern::client::minion::Subscription;
use saltern_common::{Map, map};
use saltern_master::upgrade::check_hand_over;
use saltern_tests::{Site, Stock, block_on, has, identity, repository, run, wait_for, wait_until};
use serde_json::{Value as Json, json};

fn sample_path(name: &str) -> PathBuf {
    repository().join("tests/cases/formats").join(name)
}

fn sample(name: &str) -> Vec<u8> {
    fs::read(sample_path(name)).unwrap()
}

fn sample_text(name: &str) -> String {
    String::from_utf8(sample(name)).unwrap()
}

fn sample_json(name: &str) -> Json {
    serde_json::from_slice(&sample(name)).unwrap()
}

fn accept(site: &Site, id: &str) {
    site.write(&format!("pki/minions/{id}"), &identity(0).public_pem);
}

fn wait_for_job(jobs: &mut Subscription, function: &str) -> Map {
    let mut jobs = std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap());
    jobs.find(|job| job.text("fun") == Some(function)).unwrap()
}

/// Returns these fields of each item, as one row for each.
fn rows(items: &Json, fields: &[&str]) -> Json {
    let row = |item: &Json| fields.iter().map(|field| item[field].clone()).collect::<Json>();
    items.as_array().unwrap().iter().map(row).collect()
}

/// Has a master move the files of version 1 into its database, and then crash.
fn migrate(site: &Site) {
    let mut master = site.start();
    wait_until("the migration", || {
        let is_gone = |name| !site.path("cache/saltern").join(name).exists();
        is_gone("members.json") && is_gone("rollouts.json")
    });
    assert!(!site.read("cache/saltern/keyring.json").contains("web1"));
    master.daemon.end(Signal::SIGKILL);
}

/// Returns a site with the keyring, the members and the rollouts that becaf36 recorded, after their
/// migration.
fn site_of_becaf36(settings: &str) -> Site {
    let site = Site::new(&format!("publish_session: 0\n{settings}"));
    for name in ["keyring.json", "members.json", "rollouts.json"] {
        // Nothing can be given more than a year, so the deadlines are moved out of the test's way.
        let text = sample_text(&format!("1/becaf36/{name}")).replace("\"2027-", "\"2999-");
        site.write(&format!("cache/saltern/{name}"), &text);
    }
    for id in sample_json("1/becaf36/keyring.json")["holders"].as_array().unwrap() {
        accept(&site, id.as_str().unwrap());
    }
    migrate(&site);
    site
}

#[test]
fn version_1_of_the_masters_files_opens() {
    let site = Site::new("publish_session: 0");
    for name in ["keyring.json", "members.json", "rollouts.json"] {
        site.write(&format!("cache/saltern/{name}"), &sample_text(&format!("1/{name}")));
    }
    site.write("cache/saltern/generations/1/generation.json", &sample_text("1/generation.json"));
    site.write("cache/saltern/generations/1/master", "timeout: 9");
    accept(&site, "web1");
    accept(&site, "web2");

    let master = site.start();
    assert!(master.status().set_aside.is_empty());
    assert_eq!(
        site.json(&["config", "history"])["generations"][0]["time"],
        "2026-12-25T11:19:59.897243771Z"
    );
    let members = site.json(&["members"])["members"].take();
    assert_eq!(members[0]["tags"], json!({ "rack": "7" }));
    assert_eq!(members[1]["reason"], "retired");
    site.saltern(&["rollout", "status", "run-1"]).says("overdue");

    let (minion, mut jobs) = master.member("web1");
    assert!(minion.0.session().unwrap().publish_key.key_string().expose().starts_with("AAAAAAAA"));
    assert_eq!(wait_for_job(&mut jobs, "test.ping").text("jid"), Some("20261225112516739938"));
}

#[test]
fn version_1_of_the_hand_over_opens_and_a_later_one_is_refused_by_name() {
    assert_eq!(check_hand_over(&sample("1/becaf36/hand-over")).unwrap(), 19);

    let mut packed = sample("1/hand-over");
    assert_eq!(check_hand_over(&packed).unwrap(), 0);
    packed["saltern hand-over ".len()] = 200;
    assert!(check_hand_over(&packed).unwrap_err().to_string().contains("version 200"));
}

#[test]
fn the_members_keys_and_queued_job_of_becaf36_are_kept() {
    let site = site_of_becaf36("");
    let master = site.start();
    assert!(master.status().set_aside.is_empty());

    let members = site.json(&["members", "-L", "db1,db2,proxy1,web1"])["members"].take();
    assert_eq!(
        rows(&members, &["id", "status", "reason", "tags"]),
        json!([
            ["db1", "offline", "kernel", {}],
            ["db2", "left", "retired", {}],
            ["proxy1", "failed", null, {}],
            ["web1", "alive", null, { "rack": "7", "zone": "süd" }],
        ])
    );
    let stored = &sample_json("1/becaf36/members.json")["members"]["db1"];
    let due_back = stored["leave"]["expected_back"].as_str().unwrap().replace("2027-", "2999-");
    assert_eq!(members[0]["since"], stored["since"]);
    assert_eq!(members[0]["expected_back"], due_back);
    assert_eq!(site.json(&["members", "db3"])["members"][0]["reason"], "disk");

    let keyring = sample_json("1/becaf36/keyring.json");
    let (minion, mut jobs) = master.member("db1");
    let publish_key = minion.0.session().unwrap().publish_key.key_string();
    assert_eq!(keyring["publish_key"], publish_key.expose());
    let queued = wait_for_job(&mut jobs, "test.echo").to_json();
    assert_eq!(queued["arg"], json!(["queued"]));
    assert!(queued["serial"].as_u64() > keyring["serials_reserved"].as_u64());
}

#[test]
fn the_rollouts_of_becaf36_go_on_from_where_they_were() {
    let site = site_of_becaf36("saltern: {services: {app: {target: 'app*', command: restart}}}");
    let master = site.start();
    let status = |name: &str| site.json(&["rollout", "status", name]);

    assert_eq!(status("app")["state"], "paused");
    let (mut owed, mut jobs) = master.member("app2");
    let mut check = wait_for_job(&mut jobs, "saltern_service.check");
    assert_eq!(status("app")["members"][1]["reason"], "changed: app.conf");
    check.set("return", map! { "outcome" => "owed", "revision" => "r2" });
    owed.ask("_return", check);
    assert_eq!(status("app")["state"], "paused");

    // The member is asked about the same turn, so it does not run the function a second time.
    let (mut in_turn, mut jobs) = master.member("web2");
    let mut turn = wait_for_job(&mut jobs, "saltern_service.turn");
    let stored = sample_json("1/becaf36/rollouts.json");
    let token = &stored["rollouts"]["run-1"]["members"]["web2"]["phase"]["turn"]["token"];
    let asked = &turn.to_json()["arg"][0];
    assert_eq!(asked["token"], token.to_string());
    assert_eq!(asked["definition"]["job"], json!({ "fun": "test.echo", "arg": ["rolling"] }));
    assert_eq!(asked["definition"]["health"], json!({ "tcp": "80" }));
    assert_eq!(asked["timing"]["min_healthy_time"], 10.0);

    turn.set("return", map! { "outcome" => "healthy", "return" => "later" });
    in_turn.ask("_return", turn);
    wait_until("the job to be done", || status("run-1")["state"] == "done");
    assert_eq!(
        rows(&status("run-1")["members"], &["id", "return"]),
        json!([["web1", "rolling"], ["web2", "later"]])
    );
}

#[test]
fn the_generations_of_becaf36_are_listed_and_can_be_restored() {
    // The generations name the user root, which no reload can change, and this Python.
    if !has(&["root"]) {
        return;
    }
    let site = Stock::V3008.plugin_site("");
    std::os::unix::fs::symlink(Stock::V3008.bin().join(".."), site.path("salt")).unwrap();
    for generation in 1..=5 {
        for file in ["master", "generation.json"] {
            let name = format!("generations/{generation}/{file}");
            site.write(
                &format!("cache/saltern/{name}"),
                &sample_text(&format!("1/becaf36/{name}")),
            );
        }
    }

    let _master = site.start();
    let history = site.json(&["config", "history"])["generations"].take();
    assert_eq!(
        rows(&history, &["generation", "trigger", "user"]),
        json!([
            [1, "start", null],
            [2, "command", "root"],
            [3, "command", "root"],
            [4, "command", "root"],
            [5, "rollback", "root"],
            [6, "start", null],
        ])
    );
    assert_eq!(history[3]["time"], sample_json("1/becaf36/generations/4/generation.json")["time"]);
    assert_eq!(
        rows(&history[3]["changes"], &["path", "old", "new"]),
        json!([["nodegroups.web", "web*", "web1"]])
    );

    assert_eq!(site.json(&["config", "rollback", "1"])["generation"], 7);
    assert_eq!(site.json(&["config", "show"])["settings"]["timeout"], 9);
}

#[test]
fn a_minions_environments_from_becaf36_choose_its_pillar() {
    let site = Site::new("pillar_roots: {base: [$ROOT/base], staging: [$ROOT/staging]}");
    for environment in ["base", "staging"] {
        site.write(&format!("{environment}/top.sls"), &format!("{environment}: {{'*': [a]}}"));
        site.write(&format!("{environment}/a.sls"), &format!("{environment}: true"));
    }
    let directory = site.path("cache/saltern/environments");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("web1"), sample("1/becaf36/environments/web1")).unwrap();

    let pillar = |id: &str| site.json(&["pillar", "show", id])["pillar"].take();
    assert_eq!(pillar("web1"), json!({ "staging": true }));
    assert_eq!(pillar("web2"), json!({ "base": true, "staging": true }));
}

#[test]
fn the_git_refs_of_becaf36_name_the_environments() {
    let site = Site::new("fileserver_backend: [gitfs]\ngitfs_remotes: ['file://$ROOT/repo']");
    site.lend(&["git"]);
    let git = |arguments: &[&str]| {
        run(Command::new("git").current_dir(site.path("")).args(arguments)).ok();
    };
    // The mirror gets the commits under other names, so `dev` and `v1` can only be the sample's.
    let bundle = sample_path("1/becaf36/remote.bundle");
    git(&["init", "--bare", "repo"]);
    git(&["-C", "repo", "fetch", bundle.to_str().unwrap(), "master:master", "dev:other"]);
    let mut master = site.start();
    site.saltern(&["git", "update"]).ok();
    master.daemon.end(Signal::SIGTERM);

    fs::remove_dir_all(site.path("repo")).unwrap();
    let mirror = fs::read_dir(site.path("cache/saltern/git")).unwrap().next().unwrap().unwrap();
    fs::write(mirror.path().join("refs.json"), sample("1/becaf36/refs.json")).unwrap();

    let master = site.start();
    let mut minion = master.minion("web1");
    for (saltenv, text) in [("base", "from master"), ("dev", "from dev"), ("v1", "from master")] {
        let chunk =
            minion.ask("_serve_file", map! { "saltenv" => saltenv, "path" => "motd", "loc" => 0 });
        assert_eq!(chunk.field("data").as_bytes(), Some(text.as_bytes()), "in {saltenv}");
    }
}

#[test]
fn a_service_that_becaf36_recorded_as_current_is_not_restarted() {
    let service = json!({
        "target": "proxy1",
        "templates": [{ "source": "salt://proxy.conf", "destination": "$ROOT/proxy.conf" }],
        "command": "echo restarted >> $ROOT/restarts",
        "update": { "min_healthy_time": 0 },
    });
    let settings = json!({ "auto_accept": true, "saltern": { "services": { "proxy": service } } });
    let site = Site::new(&settings.to_string());
    site.write("states/proxy.conf", "port 80");
    site.write("proxy.conf", "port 80");
    site.write(
        "proxy1/cache/saltern/services/proxy/record.json",
        &sample_text("1/becaf36/record.json"),
    );

    let master = site.start();
    let _minion = Stock::V3008.minion(&site, "proxy1", "");
    master.wait_for_presence("proxy1", "alive");
    let member = wait_for("the member to be checked", || {
        let member = site.json(&["rollout", "status", "proxy"])["members"][0].take();
        (member["state"] == "current").then_some(member)
    });
    // Without its record, a service that has a `command` is restarted once.
    assert_eq!(site.read("restarts"), "", "{member}");
}
