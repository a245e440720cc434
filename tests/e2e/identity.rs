//! Who is believed: sign-ins, sessions, and the commands that need neither.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use indoc::indoc;
use saltern::client::minion::SignIn::{self, Accepted, Pending, Refused};
use saltern_common::crypto::Signing;
use saltern_common::{Map, Value, map, msgpack, python};
use saltern_tests::{FakeMinion, Site, block_on, identity};
use serde_json::json;

fn sign_in(site: &Site, id: &str, key: usize) -> SignIn {
    FakeMinion::connect(site.request_address(), id, key).sign_in()
}

fn clear(load: Map) -> Map {
    map! { "enc" => "clear", "version" => 3, "load" => load }
}

#[test]
fn a_key_goes_from_pending_to_accepted_or_rejected_and_a_second_key_is_denied() {
    let site = Site::new("");
    let master = site.start();
    let events = master.events();
    assert_eq!(
        [sign_in(&site, "web", 0), sign_in(&site, "db", 0), sign_in(&site, "web", 1)],
        [Pending, Pending, Refused]
    );
    assert_eq!(
        site.json(&["key", "list"]),
        json!({ "accepted": [], "pending": ["db", "web"], "rejected": [], "denied": ["web"] })
    );
    site.saltern(&["key", "accept", "w*"]).ok().says("accepted web");
    assert_eq!(site.json(&["key", "reject", "db"]), json!({ "rejected": ["db"] }));
    assert_eq!(
        [sign_in(&site, "web", 0), sign_in(&site, "db", 0), sign_in(&site, "web", 1)],
        [Accepted, Refused, Refused]
    );
    site.saltern(&["key", "accept", "db"]).exits(1).says("no pending key matches `db`");
    site.saltern(&["key", "delete", "*"]).ok();
    assert_eq!(
        site.json(&["key", "list"]),
        json!({ "accepted": [], "pending": [], "rejected": [], "denied": [] })
    );

    let seen = events.until_now();
    let acts = |tag: &str| {
        let tagged = seen.iter().filter(|event| event.tag == tag);
        tagged.map(|event| event.data.text("act").unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(acts("salt/auth"), ["pend", "pend", "denied", "accept", "reject", "denied"]);
    assert_eq!(acts("salt/key")[..3], ["accept", "reject", "delete"]);
}

#[test]
fn rules_accept_and_reject_and_rejection_wins() {
    let site = Site::new(indoc! {"
        autosign_file: sign
        autoreject_file: reject
        autosign_grains_dir: grains
        saltern: {max_pending_keys: 2}"});
    site.write("sign", "\u{feff}web*\r\n# db*\r\n\r\napp\\d+\r\n");
    site.write("reject", "\u{feff}web-bad\r\n");
    site.write("grains/uuid", "1234\n");
    site.write("pki/minions_autosign/once", "");
    let master = site.start();
    let ids = ["web1", "app12", "once", "web-bad", "db1", "app12x", "one-too-many"];
    assert_eq!(
        ids.map(|id| sign_in(&site, id, 0)),
        [Accepted, Accepted, Accepted, Refused, Pending, Pending, Pending]
    );
    assert_eq!(site.json(&["key", "list"])["pending"], json!(["app12x", "db1"]));
    assert!(!site.path("pki/minions_autosign/once").exists());

    let with_grains = |grains: Map| {
        let mut minion = FakeMinion::connect(site.request_address(), "db1", 0);
        block_on(minion.0.sign_in(map! { "autosign_grains" => grains }))
    };
    assert_eq!(with_grains(map! { "uuid" => 123, "../sign" => "web*" }).unwrap(), Pending);
    assert_eq!(with_grains(map! { "uuid" => 1234 }).unwrap(), Accepted);

    // Anyone could have added to a file that anyone can write. Rejections are safe to believe.
    for file in ["sign", "reject"] {
        fs::set_permissions(site.path(file), PermissionsExt::from_mode(0o666)).unwrap();
    }
    assert_eq!(sign_in(&site, "web2", 0), Pending);
    fs::remove_file(site.path("pki/minions_rejected/web-bad")).unwrap();
    master.apply("auto_accept: true\nautoreject_file: reject");
    assert_eq!(
        [sign_in(&site, "web-bad", 0), sign_in(&site, "web2", 0), sign_in(&site, "web2", 1)],
        [Refused, Accepted, Refused]
    );
    master.apply("open_mode: true");
    assert_eq!([sign_in(&site, "web-bad", 0), sign_in(&site, "web2", 1)], [Accepted, Accepted]);
}

#[test]
fn an_id_must_name_a_file_directly_inside_the_key_directory() {
    let site = Site::new("auto_accept: true");
    let _master = site.start();
    for id in
        ["../escaped", "a/b", "a\\b", "a\0b", "", ".", "..", ".hidden", "a\nb", &"x".repeat(300)]
    {
        assert_eq!(sign_in(&site, id, 0), Refused, "{id:?}");
    }
    assert_eq!(fs::read_dir(site.path("pki/minions")).unwrap().count(), 0);
    assert!(!site.path("pki/escaped").exists());
}

#[test]
fn only_listed_commands_are_served_and_none_reveals_the_publishing_secret() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let key_files: Vec<_> = fs::read_dir(master.addresses().cachedir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.to_string_lossy().ends_with("_key"))
        .collect();
    let secret = fs::read_to_string(&key_files[0]).unwrap();
    let events = master.events();

    let job = map! {
        "tgt" => "*",
        "fun" => "cmd.run",
        "arg" => Value::from_iter(["id"]),
        "user" => "root",
    };
    for command in [
        "_prep_auth_info",
        "_send_pub",
        "_file_envs",
        "_pillar",
        "get_token",
        "mk_token",
        "runner",
        "wheel",
        "ping",
    ] {
        // With the right key, these two are served.
        let key = if matches!(command, "runner" | "wheel") { "guess" } else { &secret };
        let mut load = map! { "cmd" => command, "id" => "web1", "key" => key };
        load.extend(job.clone());
        let reply = minion.send(&clear(load));
        assert!(!python::repr(&reply).contains(&secret), "{command}");
        let is_refused = !reply.is_truthy() || reply.field("error").is_truthy();
        assert!(is_refused || command == "ping", "{command}: {reply:?}");
    }
    for command in [
        "publish",
        "_auth",
        "_prep_auth_info",
        "minion_pub",
        "minion_publish",
        "minion_runner",
        "pub_ret",
        "_syndic_return",
    ] {
        let mut load = map! {
            "key" => &secret,
            "jid" => "1",
            "return" => map! { "other" => map! { "return" => 1 } },
        };
        load.extend(job.clone());
        assert_eq!(minion.ask(command, load), Map::new().into(), "{command}");
    }
    assert_eq!(events.tags_until_now(), [""; 0]);
}

#[test]
fn every_sealed_request_needs_an_accepted_key_its_own_id_and_its_own_token() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let _victim = master.minion("db1");
    let mut is_served = |inner: Map, outer: Map| {
        let mut load = minion.0.load("_file_envs", Map::new()).unwrap();
        load.extend(inner);
        let mut envelope = minion.0.envelope(&load).unwrap();
        envelope.extend(outer);
        minion.send(&envelope) != "bad load".into()
    };
    let nothing = Map::new;
    assert!(is_served(nothing(), nothing()));
    assert!(!is_served(map! { "id" => "db1" }, nothing()));
    assert!(!is_served(map! { "id" => "db1" }, map! { "id" => "db1" }));
    assert!(!is_served(map! { "tok" => Value::Nil }, nothing()));
    assert!(!is_served(map! { "tok" => identity(1).key.sign_x931(b"salt").unwrap() }, nothing()));
    assert!(!is_served(map! { "nonce" => Value::Nil }, nothing()));
    for version in [2.into(), Value::Nil, "3".into()] {
        assert!(!is_served(nothing(), map! { "version" => version }));
    }

    // A rejected key is refused at once, not at the next rotation. A new key for the same id does
    // not revive the old session.
    fs::rename(site.path("pki/minions/web1"), site.path("pki/minions_rejected/web1")).unwrap();
    assert!(!is_served(nothing(), nothing()));
    site.write("pki/minions/web1", &identity(1).public_pem);
    assert!(!is_served(nothing(), nothing()));
}

#[test]
fn old_protocol_versions_cannot_sign_in_or_use_the_publish_key() {
    let site = Site::new("auto_accept: true");
    let master = site.start();
    let mut minion = master.minion("web1");
    let offer =
        map! { "cmd" => "_auth", "id" => "old", "pub" => &identity(0).public_pem, "nonce" => "n" };
    assert_eq!(
        minion.send(&map! { "enc" => "clear", "version" => 2, "load" => offer }),
        "bad load".into()
    );
    assert!(!site.path("pki/minions/old").exists());

    let load = msgpack::encode_map(&minion.0.load("_file_envs", Map::new()).unwrap());
    let sealed = minion.0.session().unwrap().publish_key.seal("", &load).unwrap();
    assert_eq!(
        minion.send(&map! { "enc" => "aes", "version" => 3, "id" => "web1", "load" => sealed }),
        "bad load".into()
    );
}

#[test]
fn request_server_ttl_refuses_a_replay_of_an_old_request() {
    let site = Site::new("request_server_ttl: 600");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut is_served = |change: fn(i64) -> Value| {
        let mut load = minion.0.load("_file_envs", Map::new()).unwrap();
        load.set("ts", change(load.field("ts").as_int().unwrap()));
        block_on(minion.0.send(&load)).is_ok()
    };
    assert!(is_served(|now| (now - 60).into()));
    assert!(!is_served(|now| (now - 700).into()));
    assert!(!is_served(|now| (now + 700).into()));
    assert!(!is_served(|_| Value::Nil));
}

/// The client refuses any sign-in or pillar that lacks its signature or nonce, in every test.
#[test]
fn refusals_and_jobs_are_signed_too_and_jobs_are_numbered() {
    let site = Site::new("");
    let master = site.start();
    let mut minion = master.minion("web1");
    let master_key = minion.0.session().unwrap().master.clone();
    let is_signed = |message: &Value| {
        master_key.verifies(
            message.field("load").as_bytes().unwrap(),
            message.field("sig").as_bytes().unwrap(),
            Signing::Pkcs1Sha1,
        )
    };
    let offer = map! {
        "cmd" => "_auth",
        "id" => "new",
        "pub" => &identity(0).public_pem,
        "nonce" => "abc",
    };
    let pending = minion.send(&clear(offer));
    assert!(is_signed(&pending));
    assert_eq!(
        msgpack::decode_map(pending.field("load").as_bytes().unwrap()),
        Ok(map! { "ret" => true, "nonce" => "abc" })
    );
    let unknown = minion.send(&clear(map! { "cmd" => "_auth", "sig_algo" => "none" }));
    assert_eq!(unknown.field("load").field("ret"), &"bad sig algo".into());

    let mut jobs = minion.subscribe("");
    let serials = [(); 3].map(|()| {
        master.ping("*");
        let frame = block_on(jobs.socket.receive()).unwrap();
        assert!(is_signed(&msgpack::decode(&frame).unwrap()));
        jobs.open(&frame).unwrap().field("serial").as_int::<u64>().unwrap()
    });
    assert_eq!(serials, [1, 2, 3]);
}

#[test]
fn revoke_auth_removes_only_the_callers_key() {
    let site = Site::new("allow_minion_key_revoke: false");
    let master = site.start();
    let mut minion = master.minion("web*");
    let _other = master.minion("web1");
    assert_eq!(minion.ask("revoke_auth", Map::new()), false.into());
    master.apply("");
    assert_eq!(minion.ask("revoke_auth", map! { "match" => "web1" }), true.into());
    assert_eq!(site.json(&["key", "list"])["accepted"], json!(["web1"]));
}
