//! Stock minions and stock commands, unchanged, against saltern.

use std::fs;

use indoc::{formatdoc, indoc};
use nix::sys::signal::Signal;
use saltern_tests::{Site, Stock, on_both_series, wait_until};
use serde_json::json;

on_both_series!(
    a_minion_does_its_daily_work,
    a_stock_master_and_saltern_take_turns_on_the_same_directories,
    minions_follow_the_key_policy,
    git_states_a_reaction_and_a_peer_arrive_by_reload_under_a_signed_master_key,
    a_crash_and_a_rotation_cost_a_minion_no_job,
);

fn write_states_and_pillar(site: &Site) {
    site.write(
        "pillar/top.sls",
        indoc! {"
            base:
              '*': [common]
              web:
                - match: nodegroup
                - web
        "},
    );
    site.write(
        "pillar/common.sls",
        indoc! {"
            {% set role = salt['grains.get']('site:role', 'none') %}
            role: {{ role }}
            ports:
            {% for port in [80, 443] if grains['id'] != 'other' %}  - {{ port }}
            {% endfor %}mode: 0644
        "},
    );
    site.write("pillar/web.sls", "greeting: grüß {{ grains.id }}\n");
    site.write("states/top.sls", "base:\n  'N@web': [motd]\n");
    site.write(
        "states/motd/init.sls",
        indoc! {"
            $ROOT/out/motd:
              file.managed:
                - source: salt://motd/motd.j2
                - template: jinja
                - makedirs: true
            $ROOT/out/tree:
              file.recurse:
                - source: salt://tree
                - include_empty: true
        "},
    );
    site.write("states/motd/motd.j2", "{{ pillar['greeting'] }}, {{ pillar['role'] }}\n");
    fs::create_dir_all(site.path("states/tree/empty")).unwrap();
    let large: Vec<_> = (0..2_500_000u32).map(|n| (n % 251) as u8).collect();
    fs::write(site.path("states/tree/large.bin"), large).unwrap();
}

fn a_minion_does_its_daily_work(stock: Stock) {
    let settings = |web: &str| format!("nodegroups: {{web: '{web}'}}\nfile_recv: true");
    let site = stock.site(&settings("web1"));
    write_states_and_pillar(&site);
    let master = site.start();
    let events = master.events();
    let minion =
        "grains: {site: {role: front}}\nmine_functions: {test.ping: []}\nsign_pub_messages: true\n";
    let _minion = stock.minion(&site, "web1", minion);

    assert_eq!(events.next("salt/auth").data.text("act"), Some("pend"));
    assert_eq!(
        stock.run(&site, "salt-key", &["--out=json", "-L"]).ok().json()["minions_pre"],
        json!(["web1"])
    );
    stock.run(&site, "salt-key", &["-y", "-a", "web1"]).ok();
    events.next("salt/minion/web1/start");
    wait_until("the subscription", || master.status().minions_connected == 1);

    let pillar =
        json!({ "role": "front", "ports": [80, 443], "mode": 644, "greeting": "grüß web1" });
    let unmask: &[&str] = if stock.series == 3008 { &["unmask=True"] } else { &[] };
    assert_eq!(
        stock.salt(&site, &[&["-G", "site:role:front", "pillar.items"], unmask].concat()),
        json!({ "web1": pillar })
    );
    let states = stock.salt(&site, &["-N", "web", "state.apply"]);
    assert_eq!(states["web1"].as_object().map(|states| states.len()), Some(2), "{states}");
    assert_eq!(site.read("out/motd"), "grüß web1, front\n");
    assert!(
        fs::read(site.path("out/tree/large.bin")).unwrap()
            == fs::read(site.path("states/tree/large.bin")).unwrap()
    );
    assert!(site.path("out/tree/empty").is_dir());

    // Stock runners read the job cache and the cached grains.
    let runner = |arguments: &[&str]| {
        stock.run(&site, "salt-run", &[&["--out=json"], arguments].concat()).ok().json()
    };
    let jobs = runner(&["jobs.list_jobs", "search_function=pillar.items"]);
    let jid = jobs.as_object().unwrap().keys().next().unwrap();
    assert_eq!(runner(&["jobs.lookup_jid", jid]), json!({ "web1": pillar }));
    assert_eq!(runner(&["jobs.list_job", jid])["Minions"], json!(["web1"]));
    assert_eq!(runner(&["cache.grains", "web1"])["web1"]["site"]["role"], "front");

    assert_eq!(stock.call(&site, "web1", &["event.send", "app/deployed", "version=3"]), true);
    assert_eq!(events.next("app/deployed").data.field("data").field("version"), &3.into());
    assert_eq!(events.next("salt/job/*/ret/web1").data.text("fun"), Some("event.send"));
    site.json(&["run", "web1", "mine.update"]);
    assert_eq!(
        site.json(&["run", "-I", "role:front", "mine.get", "web*", "test.ping"]),
        json!({ "web1": { "web1": true } })
    );
    site.json(&["run", "-S", "127.0.0.0/8", "cp.push", "$ROOT/out/motd"]);
    assert_eq!(
        site.read(&site.expand("cache/minions/web1/files$ROOT/out/motd")),
        "grüß web1, front\n"
    );

    // A reload changes the pillar, and the minion notices nothing else.
    events.until_now();
    master.apply(&settings("other"));
    assert_eq!(
        stock.salt(&site, &[&["*", "pillar.items"], unmask].concat())["web1"].get("greeting"),
        None
    );
    assert!(
        !events.tags_until_now().iter().any(|tag| tag == "salt/auth" || tag.ends_with("/start"))
    );

    // What cannot be rendered stops a state run by name.
    site.write("pillar/common.sls", "now: {{ salt['cmd.run']('date') }}\n");
    site.saltern(&["run", "web1", "state.apply", "motd"])
        .exits(1)
        .says("common.sls:1: saltern cannot render `salt['cmd.run']`");
}

fn a_stock_master_and_saltern_take_turns_on_the_same_directories(stock: Stock) {
    let site = stock.site("auto_accept: true\nworker_threads: 2\nnodegroups: {web: web1}");
    write_states_and_pillar(&site);
    fs::remove_file(site.path("pki/master.pem")).unwrap();
    let mut minion = stock.minion(&site, "web1", "");
    let is_reachable = |word: &str| {
        let echo = stock.run(
            &site,
            "salt",
            &["--out=json", "--static", "--timeout=2", "web1", "test.echo", word],
        );
        echo.code == 0 && echo.out.contains(word)
    };
    let has_job = |word: &str| {
        stock.run(&site, "salt-run", &["--out=json", "jobs.list_jobs"]).ok().out.contains(word)
    };

    let mut stock_master = stock.master(&site);
    wait_until("the minion to be accepted", || {
        site.path("pki/minions/web1").exists() && minion.is_running()
    });
    wait_until("the minion under the stock master", || is_reachable("first"));
    site.saltern(&["master"]).exits(1).says("error:");
    stock_master.end(Signal::SIGTERM);
    drop(stock_master);
    let keys = [site.read("pki/master.pem"), site.read("web1/pki/minion_master.pub")];

    let mut master = site.start();
    assert_eq!(
        master.publish("grain", "id:web1", "test.true", Vec::new()).minions,
        ["web1"],
        "stock's cached grains"
    );
    wait_until("the minion under saltern", || is_reachable("second"));
    assert!(has_job("first"));
    assert!(master.daemon.end(Signal::SIGTERM).success());

    let _stock_master = stock.master(&site);
    wait_until("the stock master to listen", || {
        std::net::TcpStream::connect(site.request_address()).is_ok()
    });
    wait_until("the minion under the stock master again", || is_reachable("third"));
    assert!(has_job("second"));
    assert_eq!(keys, [site.read("pki/master.pem"), site.read("web1/pki/minion_master.pub")]);
}

fn minions_follow_the_key_policy(stock: Stock) {
    let site = stock.site(indoc! {"
        autosign_file: autosign
        autoreject_file: autoreject
        zmq_filtering: true
        require_minion_sign_messages: true
        drop_messages_signature_fail: true"});
    site.write("autosign", "web*\n");
    site.write("autoreject", "web-bad\n");
    site.write("pki/minions/web-twin", &saltern_tests::identity(0).public_pem);
    // The master's own key is made here, for stock minions to take.
    fs::remove_file(site.path("pki/master.pem")).unwrap();
    let master = site.start();
    let events = master.events();

    for (id, act) in [("web-bad", "reject"), ("web-twin", "denied")] {
        let minion = stock.minion(&site, id, "");
        let event = events.next("salt/auth");
        assert_eq!(event.data.text("id"), Some(id));
        assert_eq!(event.data.text("act"), Some(act));
        wait_until("the minion to understand", || {
            minion.output().contains("rejected this minion's public key")
        });
    }
    let _minion = stock.minion(
        &site,
        "web1",
        indoc! {"
            zmq_filtering: true
            minion_sign_messages: true
            encryption_algorithm: OAEP-SHA224
            signing_algorithm: PKCS1v15-SHA224
        "},
    );
    events.next("salt/minion/web1/start");
    wait_until("a filtered job to arrive", || {
        site.saltern(&["run", "web1", "test.ping"]).code == 0
    });
    assert_eq!(site.json(&["run", "-G", "id:web1", "test.ping"]), json!({ "web1": true }));
    // Text of this length is packed differently for the signature and for the wire.
    let text = "x".repeat(40);
    assert_eq!(site.json(&["run", "web1", "test.echo", &text]), json!({ "web1": text }));

    let listed = stock.run(&site, "salt-key", &["--out=json", "-L"]).ok().json();
    assert_eq!(listed["minions_rejected"], json!(["web-bad"]));
    assert_eq!(listed["minions_denied"], json!(["web-twin"]));
    assert_eq!(
        site.json(&["key", "list", "--finger"])["fingerprints"]["accepted"]["web1"],
        stock.call(&site, "web1", &["--local", "key.finger"])
    );
}

fn a_crash_and_a_rotation_cost_a_minion_no_job(stock: Stock) {
    let site = stock.site("auto_accept: true");
    let mut master = site.start();
    let events = master.events();
    let _minion = stock.minion(&site, "web1", "");
    events.next("salt/minion/web1/start");
    wait_until("a first job", || site.saltern(&["run", "web1", "test.ping"]).code == 0);

    // The minion has seen a serial, and would drop a job that started again from 1.
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    wait_until("a job after the crash", || {
        master.status().minions_connected == 1
            && site.saltern(&["run", "web1", "test.ping"]).code == 0
    });

    let events = master.events();
    master.minion("gone");
    stock.run(&site, "salt-key", &["-y", "-d", "gone"]).ok();
    assert_eq!(events.next("key").data.field("rotate_aes_key"), &true.into());
    assert_eq!(stock.salt(&site, &["web1", "test.ping"]), json!({ "web1": true }));
    assert_eq!(events.next("salt/auth").data.text("id"), Some("web1"));
}

fn git_states_a_reaction_and_a_peer_arrive_by_reload_under_a_signed_master_key(stock: Stock) {
    let base = "auto_accept: true\nmaster_sign_pubkey: true\n";
    let site = stock.site(base);
    site.lend(&["git"]);
    let master = site.start();
    let events = master.events();
    site.write("web1/pki/master_sign.pub", &site.read("pki/master_sign.pub"));
    let _minion = stock.minion(&site, "web1", "verify_master_pubkey_sign: true\n");
    events.next("salt/minion/web1/start");

    let files = [
        ("made.sls", "$ROOT/made: {file.managed: [source: 'salt://text']}"),
        ("text", "from git"),
        ("react.sls", "x: {local.state.apply: [tgt: {{ data.id | json }}, args: [mods: made]]}"),
    ];
    saltern_tests::Repository::new(&site, "repo", &files);
    master.apply(&formatdoc! {"
        {base}fileserver_backend: [gitfs]
        gitfs_remotes: ['file://$ROOT/repo']
        reactor: [{{app/up: ['salt://react.sls']}}]
        peer: {{web1: [test.echo]}}"});
    site.json(&["run", "web1", "event.send", "app/up"]);
    wait_until("the reaction", || site.read("made") == "from git");
    let echoed =
        site.json(&["run", "web1", "publish.publish", "web1", "test.echo", "hello", "timeout=60"]);
    assert_eq!(echoed, json!({ "web1": { "web1": "hello" } }));
}
