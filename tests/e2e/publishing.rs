//! Who may start a job.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::User;
use saltern_common::{Map, Value, map};
use saltern_config::yaml;
use saltern_tests::{Master, Site, block_on, has, signal};

/// Publishes a job, and returns the name of the error, or else the minions that it went to.
fn publish(master: &Master<'_>, identity: &Map, job: &str) -> String {
    let mut load = map! { "tgt" => "*", "fun" => "test.ping", "arg" => Value::List(vec![]) };
    load.extend(yaml::parse(job).unwrap().into_map().unwrap_or_default());
    load.extend(identity.clone());
    let reply = block_on(master.publisher().send(load)).unwrap();
    match reply.field("error").field("name").as_str() {
        Some(name) => name.into(),
        None => saltern_common::python::repr(reply.field("load").field("minions")),
    }
}

#[test]
fn nothing_is_done_for_a_publish_without_the_right_key() {
    let site = Site::new("");
    let master = site.start();
    let _minion = master.minion("web1");
    let events = master.events();
    let strangers = [
        map! { "key" => "" },
        map! { "key" => Value::Nil },
        map! { "key" => "guess" },
        map! { "kwargs" => map! { "eauth" => "pam" } },
    ];
    for stranger in strangers {
        // Even the target is not looked at: this one is malformed.
        assert_eq!(
            publish(&master, &stranger, "{tgt: '(', tgt_type: pcre}"),
            "AuthenticationError"
        );
    }
    assert_eq!(publish(&master, &Map::new(), "jid: ../../escaped"), "SaltInvocationError");
    assert_eq!(events.tags_until_now().len(), 0);
    assert_eq!(fs::read_dir(site.path("cache/jobs")).unwrap().count(), 0);
    assert_eq!(publish(&master, &Map::new(), ""), "['web1']");
}

#[test]
fn publisher_acl_grants_what_it_lists_and_a_reload_takes_it_away() {
    let site = Site::new(
        "publisher_acl: {nobody: [test.ping, \
         {'G@role:web': [pkg.*, {cmd.run: {args: ['uptime$']}}]}]}",
    );
    let master = site.start();
    let [mut web, _db] = ["web1", "db1"].map(|id| master.minion(id));
    web.pillar(map! { "role" => "web" });
    let user = map! { "user" => "nobody", "key" => site.read("cache/.nobody_key") };
    let cases = [
        ("", "['db1', 'web1']"),
        ("{tgt: web1, fun: pkg.upgrade}", "['web1']"),
        ("{tgt: web1, fun: cmd.run, arg: [uptime]}", "['web1']"),
        ("{tgt: web1, fun: cmd.run, arg: [reboot]}", "AuthorizationError"),
        ("fun: pkg.upgrade", "AuthorizationError"),
        ("{fun: [test.ping, cmd.run], arg: [[], [reboot]]}", "AuthorizationError"),
        ("{fun: [saltutil.find_job, cmd.run], arg: [[], [reboot]]}", "AuthorizationError"),
    ];
    for (job, expected) in cases {
        assert_eq!(publish(&master, &user, job), expected, "{job}");
    }
    for claimed in ["root", "sudo_nobody"] {
        assert_eq!(
            publish(&master, &map! { "user" => claimed, "key" => user.field("key") }, ""),
            "AuthenticationError"
        );
    }

    // Minions match for themselves, so a job granted for some goes to those by name.
    let mut jobs = web.subscribe("");
    publish(&master, &user, "{tgt: 'role:web', tgt_type: grain, fun: pkg.upgrade}");
    let job = block_on(jobs.next_job()).unwrap();
    assert_eq!(
        job.pick(&["tgt_type", "tgt"]),
        map! { "tgt_type" => "list", "tgt" => Value::from_iter(["web1"]) }
    );

    // Removing a leaked key's file and reloading revokes it.
    fs::remove_file(site.path("cache/.nobody_key")).unwrap();
    site.saltern(&["reload"]).ok().says("key of nobody");
    assert_eq!(publish(&master, &user, ""), "AuthenticationError");
    let user = map! { "user" => "nobody", "key" => site.read("cache/.nobody_key") };
    assert_eq!(publish(&master, &user, ""), "['db1', 'web1']");

    assert_eq!(site.mode("run/master_event_pub.ipc"), 0o660);
    master.apply("");
    assert_eq!(site.mode("run/master_event_pub.ipc"), 0o600);
    assert_eq!(publish(&master, &user, ""), "AuthenticationError");
    if has(&["root"]) {
        let file = fs::metadata(site.path("cache/.nobody_key")).unwrap();
        assert_eq!(file.uid(), User::from_name("nobody").unwrap().unwrap().uid.as_raw());
        assert_eq!(file.mode() & 0o777, 0o600);
    }
}

#[test]
fn the_blacklist_binds_everyone_and_sudo_acl_binds_sudo() {
    let rules = "publisher_acl: {ann: [test.*]}\n\
        publisher_acl_blacklist: {users: ['sudo_evil.*'], modules: [cmd.*]}\n";
    let site = Site::new(rules);
    let master = site.start();
    master.minion("web1");
    let through_sudo =
        |user: &str, job| publish(&master, &map! { "user" => format!("sudo_{user}") }, job);
    assert_eq!(publish(&master, &Map::new(), "fun: cmd.run"), "AuthorizationError");
    assert_eq!(
        publish(&master, &Map::new(), "{fun: [test.ping, cmd.run], arg: [[], []]}"),
        "AuthorizationError"
    );
    assert_eq!(
        [through_sudo("evil1", ""), through_sudo("ann", "fun: pkg.upgrade")],
        ["AuthorizationError", "['web1']"]
    );

    master.apply(&format!("{rules}sudo_acl: true"));
    let answers =
        [through_sudo("ann", ""), through_sudo("ann", "fun: pkg.upgrade"), through_sudo("bob", "")];
    assert_eq!(answers, ["['web1']", "AuthorizationError", "AuthenticationError"]);
}

#[test]
fn a_minion_is_sent_exactly_the_arguments_that_were_checked() {
    let site = Site::new("publisher_acl: {nobody: [{'*': [{a.b: {kwargs: {name: 'allowed$'}}}]}]}");
    let master = site.start();
    let mut jobs = master.minion("web1").subscribe("");
    let user = map! { "user" => "nobody", "key" => site.read("cache/.nobody_key") };
    let job = "{fun: a.b, arg: [name=forbidden, first, n=1, {__kwarg__: true, name: allowed}]}";
    assert_eq!(publish(&master, &user, job), "['web1']");
    assert_eq!(
        block_on(jobs.next_job()).unwrap().take("arg"),
        yaml::parse("[first, {__kwarg__: true, name: allowed, n: 1}]").unwrap()
    );
}

#[test]
fn the_list_that_a_syndic_sends_binds_its_job_and_widens_nobodys_rights() {
    let site = Site::new("publisher_acl: {nobody: [test.ping]}");
    let master = site.start();
    let _minion = master.minion("web1");
    let events = master.events();
    let job = |function: &str, list: &str| {
        format!("{{fun: {function}, jid: '7', kwargs: {{auth_list: {list}, user: ann}}}}")
    };
    let syndic = Map::new();
    assert_eq!(publish(&master, &syndic, &job("cmd.run", "[test.*]")), "AuthorizationError");
    let refusal = events.until_now().remove(0);
    assert_eq!(refusal.tag, "salt/job/7/error");
    assert_eq!(refusal.data.field("error").field("name"), &"AuthorizationError".into());
    assert!(!refusal.data.contains_key("key"));

    assert_eq!(
        publish(&master, &syndic, &job("cmd.run", "[{'db*': [cmd.*]}]")),
        "AuthorizationError"
    );
    assert_eq!(publish(&master, &syndic, &job("cmd.run", "true")), "AuthorizationError");
    assert_eq!(publish(&master, &syndic, &job("test.ping", "[test.*]")), "['web1']");
    assert_eq!(publish(&master, &syndic, &job("cmd.run", "[]")), "['web1']");
    let user = map! { "user" => "nobody", "key" => site.read("cache/.nobody_key") };
    for list in ["[]", "['.*']"] {
        assert_eq!(publish(&master, &user, &job("cmd.run", list)), "AuthorizationError");
    }
}

#[test]
fn a_job_is_announced_with_the_events_of_the_series() {
    let site = Site::new("");
    let master = site.start();
    let mut jobs = master.minion("web1").subscribe("");
    let events = master.events();
    publish(&master, &Map::new(), "{jid: '7', kwargs: {metadata: a, delimiter: ':'}}");
    let mut announced = events.next("salt/job/7/publish").data;
    announced.take("_stamp");
    let sent = block_on(jobs.next_job()).unwrap();
    assert_eq!(
        announced,
        sent.pick(&["fun", "arg", "tgt", "tgt_type", "jid", "ret", "user", "metadata"])
    );

    let site = Site::new("saltern: {salt_version: 3006}");
    let master = site.start();
    let _minion = master.minion("web1");
    let events = master.events();
    publish(&master, &Map::new(), "jid: '7'");
    let fired = events.until_now();
    assert_eq!(Vec::from_iter(fired.iter().map(|event| &event.tag)), ["7", "salt/job/7/new"]);
    assert_eq!(fired[0].data.field("minions"), &Value::from_iter(["web1"]));
}

#[test]
fn zmq_filtering_sends_a_job_only_to_its_minions() {
    let site = Site::new("zmq_filtering: true");
    let master = site.start();
    let web = master.minion("web1");
    let _db = master.minion("db1");
    let mut jobs =
        web.subscribe(&saltern_common::crypto::HashType::Sha1.hex(&b"web1"[..]).unwrap());
    master.ping("db1");
    let jid = master.ping("web*").jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
}

#[test]
fn without_cached_data_a_grain_target_goes_to_every_minion_to_judge() {
    let site =
        Site::new("minion_data_cache: false\npublisher_acl: {nobody: [{'m*': [test.ping]}]}");
    let master = site.start();
    let _minions = ["m1", "m2"].map(|id| master.minion(id));
    let job = "{tgt: 'os:Debian', tgt_type: grain}";
    assert_eq!(publish(&master, &Map::new(), job), "['m1', 'm2']");
    let user = map! { "user" => "nobody", "key" => site.read("cache/.nobody_key") };
    assert_eq!(publish(&master, &user, job), "AuthorizationError");
}

#[test]
fn a_job_whose_sender_gave_up_while_it_waited_is_not_published() {
    let site = Site::new("worker_threads: 1");
    let master = site.start();
    let _minion = master.minion("web1");
    let events = master.events();
    signal(master.workers()[0], Signal::SIGSTOP);
    let mut impatient = master.publisher();
    block_on(async {
        let job = map! { "tgt" => "*", "fun" => "cmd.run", "arg" => Value::List(vec![]) };
        assert!(
            tokio::time::timeout(Duration::from_millis(100), impatient.send(job)).await.is_err()
        );
    });
    drop(impatient);
    let jid = master.ping("*").jid;
    master.wait_for_log("stopped answering");
    assert_eq!(
        events.tags_until_now(),
        ["new", "publish"].map(|end| format!("salt/job/{jid}/{end}"))
    );
}
