//! What an accepted minion still cannot do.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use saltern_common::crypto::Signing;
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, python};
use saltern_store::JobCache;
use saltern_tests::{FakeMinion, Master, Site, block_on, identity};

use crate::faults::is_acknowledged;

fn stored_return(master: &Master<'_>, jid: &str, id: &str) -> Value {
    let site = master.addresses();
    let cache = JobCache::new(&site.cachedir, site.hash_type);
    let stored = cache.return_of(&Jid::parse(jid).unwrap(), &MinionId::parse(id).unwrap()).unwrap();
    stored.field("return").clone()
}

fn all_bytes_under(dir: &Path) -> Vec<u8> {
    let read =
        |path: &Path| if path.is_dir() { all_bytes_under(path) } else { fs::read(path).unwrap() };
    fs::read_dir(dir).unwrap().flat_map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn no_path_or_environment_leads_out_of_the_file_roots() {
    let roots = "file_roots: {base: [$ROOT/states], __env__: [$ROOT/envs/__env__]}\n\
        file_ignore_glob: ['*.key']\n";
    let site = Site::new(&format!("{roots}fileserver_followsymlinks: false"));
    for path in ["secret", "states/open", "states/tls.key", "envs/dev/open"] {
        site.write(path, "content");
    }
    symlink(site.path("secret"), site.path("states/link")).unwrap();
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut is_served = |environment: &str, path: &str| {
        let load =
            map! { "saltenv" => site.expand(environment), "path" => site.expand(path), "loc" => 0 };
        let answers = [
            minion.ask("_serve_file", load.clone()).field("data").is_truthy(),
            minion.ask("_file_find", load.clone()).field("path").is_truthy(),
            minion.ask("_file_hash_and_stat", load.clone()).as_list().unwrap()[0].is_truthy(),
            minion.ask("_file_hash", load.clone()).is_truthy(),
        ];
        assert!(!python::repr(&minion.ask("_file_list", load)).contains("secret"), "{environment}");
        assert_eq!(answers, [answers[0]; 4]);
        answers[0]
    };
    assert!(is_served("base", "open"));
    assert!(is_served("dev", "./open"));
    assert!(is_served("none", "open?saltenv=dev"));
    for path in [
        "../secret",
        "x/../../secret",
        "$ROOT/secret",
        "|../secret",
        "secret?saltenv=..",
        "open\0",
        "link",
        "tls.key",
        "tls.key/",
    ] {
        assert!(!is_served("base", path), "{path}");
    }
    for environment in ["..", "dev/../..", "../../..$ROOT", "$ROOT", ""] {
        assert!(!is_served(environment, "secret"), "{environment}");
        assert!(!is_served(environment, "dev/open"), "{environment}");
    }
    master.apply(roots);
    assert!(is_served("base", "link"));
}

#[test]
fn neither_an_environment_nor_a_grain_leads_out_of_the_pillar_roots() {
    let site = Site::new("pillar_roots: {base: [$ROOT/pillar], __env__: [$ROOT/envs/__env__]}");
    site.write("top.sls", "{{ saltenv }}: {'*': [secret]}");
    site.write("secret.sls", "secret: leaked");
    site.write("pillar/top.sls", "base: {'*': [own]}");
    site.write("pillar/own.sls", "{% include grains['file'] %}");
    fs::create_dir(site.path("envs")).unwrap();
    let master = site.start();
    let mut minion = master.minion("web1");
    for file in ["../secret.sls", "$ROOT/secret.sls", "x/../../secret.sls"] {
        let pillar = minion.pillar(map! { "file" => site.expand(file) });
        assert_eq!(
            pillar.as_map().unwrap().keys().collect::<Value>(),
            Value::from_iter(["_errors"]),
            "{file}"
        );
    }
    assert_eq!(
        minion.ask("_pillar", map! { "grains" => Map::new(), "pillarenv" => ".." }),
        Map::new().into()
    );
}

#[test]
fn uploads_stay_in_the_minions_own_directory_and_within_their_limit() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut upload = |path: &[&str], offset: i64| {
        let path: Value = path.iter().map(|step| site.expand(step)).collect();
        let load = map! { "path" => path, "loc" => offset, "data" => "ab" };
        minion.ask("_file_recv", load) == true.into()
    };
    assert!(!upload(&["etc", "motd"], 0));
    master.apply("file_recv: true\nfile_recv_max_size: 1");
    assert!([0, 2, 2].iter().all(|offset| upload(&["etc", "motd"], *offset)));
    assert_eq!(site.read("cache/minions/web1/files/etc/motd"), "abab");
    assert!(!upload(&["..", "data.p"], 0));
    assert!(!upload(&["../../db1/x"], 0));
    assert!(!upload(&["$ROOT/x"], 0));
    assert!(!upload(&["large"], 1 << 20) && !upload(&["negative"], -1));
}

#[test]
fn a_return_is_filed_once_under_the_authenticated_id_and_a_sound_jid() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let _victim = master.minion("db1");
    let jid = master.ping("*").jid;
    let events = master.events();
    for result in ["first", "second"] {
        let load = map! { "jid" => &jid, "return" => result, "resource_id" => "db1" };
        assert_eq!(minion.ask("_return", load), Value::Nil);
    }
    for jid in ["../../escaped", "1/new", ""] {
        assert_eq!(minion.ask("_return", map! { "jid" => jid, "return" => 1 }), false.into());
    }
    assert_eq!(events.tags_until_now(), [format!("salt/job/{jid}/ret/web1")]);
    assert_eq!(
        [stored_return(&master, &jid, "web1"), stored_return(&master, &jid, "db1")],
        ["first".into(), Value::Nil]
    );
}

#[test]
fn a_return_that_cannot_be_stored_is_not_acknowledged() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let events = master.events();
    fs::remove_dir(site.path("cache/jobs")).unwrap();
    site.write("cache/jobs", "in the way");
    assert!(!is_acknowledged(&mut minion, "1"));

    fs::remove_file(site.path("cache/jobs")).unwrap();
    assert!(is_acknowledged(&mut minion, "1"));
    assert!(stored_return(&master, "1", "web1").is_truthy());
    assert_eq!(events.tags_until_now(), ["salt/job/1/ret/web1"]);
}

#[test]
fn signatures_on_returns_are_enforced_when_asked_for() {
    let site = Site::new("require_minion_sign_messages: true\ndrop_messages_signature_fail: true");
    let master = site.start();
    let mut minion = master.minion("web1");
    let accepted = [None, Some(1), Some(0)].map(|key| {
        let mut load = minion.0.load("_return", map! { "jid" => "1", "return" => 1 }).unwrap();
        let signed = msgpack::encode_map(&load.pick(&["cmd", "id", "jid", "return", "ts"]));
        if let Some(key) = key {
            load.set("sig", identity(key).key.sign(&signed, Signing::Pkcs1Sha1).unwrap());
        }
        block_on(minion.0.send(&load)).unwrap().is_nil()
    });
    assert_eq!(accepted, [false, false, true]);
}

#[test]
fn minion_events_stay_off_the_masters_tags_in_every_form() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut jobs = minion.subscribe("");
    let events = master.events();
    let job = map! {
        "id" => "db1",
        "tgt" => "*",
        "fun" => "cmd.run",
        "jid" => "1",
        "return" => "forged",
    };
    let batch = |tag: &str| vec![Value::from(map! { "tag" => tag, "data" => job.clone() })];
    let reserved = [
        "salt/job/1/publish",
        "salt/job/1/new",
        "salt/job/1/return",
        "salt/job/1/ret/db1",
        "salt/key",
        "salt/auth",
        "salt/run/1/new",
        "salt/cloud/x",
        "salt/cluster/x",
        "salt/wheel/1/new",
        "salt/wheel/1/return",
        "saltern/reload/applied",
        "salt/key\n\nx",
    ];
    for tag in reserved {
        minion.ask("_minion_event", map! { "tag" => tag, "data" => job.clone() });
        minion.ask("_minion_event", map! { "events" => batch(tag) });
        let (pretag, rest) = tag.split_once('/').unwrap();
        minion.ask("_minion_event", map! { "events" => batch(rest), "pretag" => pretag });
        assert!(events.tags_until_now().iter().all(|fired| fired == rest), "{tag}");
    }
    minion.ask("_minion_event", map! { "events" => batch("salt/job/1/prog/x") });
    assert_eq!(events.next("salt/job/*").data.text("id"), Some("web1"));

    // Not even a local writer can start a job by an event.
    let forged = saltern_common::event::Event::new("salt/job/1/publish", job.clone());
    saltern::client::bus::fire(&master.addresses(), [forged]).unwrap();
    events.next("salt/job/1/publish");
    master.ping("*");
    assert_eq!(block_on(jobs.next_job()).unwrap().text("fun"), Some("test.ping"));
}

#[test]
fn the_id_grain_is_the_authenticated_one_and_ext_is_held_to_its_list() {
    let site = Site::new("on_demand_ext_pillar: [libvirt]");
    site.write("pillar/top.sls", "base: {'*': [own], 'G@id:db1': [db]}");
    site.write("pillar/own.sls", "seen_as: {{ grains['id'] }}");
    site.write("pillar/db.sls", "password: secret");
    let master = site.start();
    let mut minion = master.minion("web1");
    let own = Value::from(map! { "seen_as" => "web1" });
    assert_eq!(minion.pillar(map! { "id" => "db1" }), own);
    assert!(master.publish("grain", "id:db1", "test.ping", vec![]).minions.is_empty());

    let mut with_ext =
        |ext: Map| minion.ask("_pillar", map! { "grains" => Map::new(), "ext" => ext });
    assert_eq!(with_ext(map! { "cmd_yaml" => site.expand("touch $ROOT/ran") }), own);
    let errors = python::repr(with_ext(map! { "libvirt" => "../x" }).field("_errors"));
    assert!(errors.contains("cannot run the external pillar 'libvirt'"));
    assert!(!site.path("ran").exists());
}

#[test]
fn the_mine_honours_mine_get_allow_tgt_and_exact_pillar_targets() {
    let site = Site::new("mine_get: {'web.*': ['net.*', guarded]}");
    site.write("pillar/top.sls", "base: {db1: [db]}");
    site.write("pillar/db.sls", "password: hunter2");
    let master = site.start();
    let [mut owner, mut web1, mut web2] = ["db1", "web1", "web2"].map(|id| master.minion(id));
    owner.pillar(Map::new());
    let guarded = map! { "__saltmine_acl__" => 1, "__data__" => "few", "allow_tgt" => "web1" };
    owner.ask("_mine", map! { "data" => map! { "net.ip" => "all", "disk" => "none" } });
    owner.ask("_mine", map! { "data" => map! { "guarded" => guarded } });
    let get = |minion: &mut FakeMinion, kind: &str, target: &str, function: &str| {
        let load = map! { "tgt_type" => kind, "tgt" => target, "fun" => function };
        python::repr(&minion.ask("_mine_get", load))
    };
    assert_eq!(
        get(&mut web1, "glob", "*", "net.ip,disk,guarded"),
        "{'net.ip': {'db1': 'all'}, 'guarded': {'db1': 'few'}}"
    );
    assert_eq!(
        [get(&mut web2, "glob", "*", "guarded"), get(&mut owner, "glob", "*", "net.ip")],
        ["{}", "{}"]
    );
    assert_eq!(get(&mut web1, "pillar", "password:hunter2", "net.ip"), "{'db1': 'all'}");
    for (kind, guess) in [
        ("pillar", "password:h*"),
        ("PILLAR_PCRE", "password:h.*"),
        ("compound", "I@password:h*"),
        ("compound", "J@password:h.*"),
    ] {
        assert_eq!(get(&mut web1, kind, guess, "net.ip"), "{}", "{guess}");
    }
    owner.ask("_mine_delete", map! { "fun" => "net.ip" });
    assert_eq!(get(&mut web1, "glob", "*", "net.ip,guarded"), "{'guarded': {'db1': 'few'}}");
    owner.ask("_mine_flush", Map::new());
    assert_eq!(get(&mut web1, "glob", "*", "guarded"), "{}");
}

#[test]
fn tokens_nonces_keys_and_passwords_reach_no_event_file_or_log() {
    let site = Site::new("log_level: all");
    let master = site.start();
    let mut minion = master.minion("web1");
    let events = master.events();
    let job = map! {
        "tgt" => "*",
        "fun" => "test.ping",
        "arg" => Value::List(vec![]),
        "kwargs" => map! { "password" => "hunter2" },
    };
    let jid = block_on(master.publisher().send(job)).unwrap().field("load").field("jid").clone();
    let session = minion.0.session().unwrap().clone();
    let user_keys = fs::read_dir(site.path("cache"))
        .unwrap()
        .filter_map(|entry| fs::read(entry.unwrap().path()).ok());
    let mut secrets: Vec<_> = [session.key, session.publish_key]
        .iter()
        .map(|key| key.key_string().expose().into())
        .chain(user_keys)
        .collect();
    secrets.push(b"hunter2".to_vec());
    let requests = [
        ("_return", map! { "jid" => jid }),
        ("_return", map! { "jid" => "req" }),
        ("_minion_event", map! { "tag" => "t" }),
    ];
    for (command, mut fields) in requests {
        fields.extend(map! { "return" => 1, "data" => 1 });
        let load = minion.0.load(command, fields).unwrap();
        secrets.extend(["tok", "nonce"].map(|key| load.field(key).as_bytes().unwrap().to_vec()));
        block_on(minion.0.send(&load)).unwrap();
    }
    master.reload();
    master.wait_for_log("unchanged");

    let events = events.until_now();
    assert_eq!(events.len(), 6);
    let fired = events.iter().flat_map(|event| msgpack::encode_map(&event.data)).collect();
    for exposed in
        [fired, all_bytes_under(&site.path("cache/jobs")), master.daemon.output().into_bytes()]
    {
        for secret in &secrets {
            assert!(!exposed.windows(secret.len()).any(|window| window == secret));
        }
    }
}

#[test]
fn every_uncached_return_fires_and_failed_states_fire_within_a_bound() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let events = master.events();
    for _ in 0..3 {
        minion.ask("_return", map! { "jid" => "nocache", "return" => 1 });
    }
    assert_eq!(events.tags_until_now(), ["salt/job/nocache/ret/web1"; 3]);

    let states: Map = (0..2000)
        .map(|n| (format!("pkg_|-{n}_|-x_|-installed").into(), map! { "result" => false }.into()))
        .collect();
    let load = map! {
        "jid" => "1",
        "fun" => "state.sls",
        "retcode" => 2,
        "return" => states,
        "user" => "u".repeat(500_000),
    };
    minion.ask("_return", load);
    let tags = events.tags_until_now();
    assert_eq!(
        tags[..3],
        ["salt/job/1/ret/web1", "pkg.installed", "salt/job/1/sub/web1/error/state.sls"]
    );
    assert!(tags.len() < 100);
}
