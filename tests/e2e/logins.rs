//! External authentication, by the stock `salt -a` and `salt-api`, and all that it must refuse.

use std::process::Command;

use indoc::indoc;
use saltern_common::{Map, map, python};
use saltern_config::yaml;
use saltern_tests::{Daemon, Site, Stock, block_on, has, on_both_series, run, wait_until};
use serde_json::json;

on_both_series!(salt_api_and_salt_a_work, a_login_gets_what_it_is_granted_and_no_more);

const USERS: &str = "external_auth: {own: {ann: [test.*, {'db*': [pkg.*]}, \
    {'@runner': [test.arg, {test.sleep: {kwargs: {s_time: '0$'}}}]}, \
    {'@site': [{mark: {kwargs: {name: 'allowed$'}}}]}, \
    {'@key': [list_all]}], 'ops%': ['@wheel']}}\n";

pub(crate) fn site(stock: Stock, settings: &str) -> Site {
    let site = stock.plugin_site(settings);
    site.write(
        "modules/auth/own.py",
        indoc! {"
            def auth(username, password):
                return password == username + '-hunter2'
            def groups(username, **_):
                return ['ops'] if username == 'bob' else []"},
    );
    for kind in ["runners", "wheel"] {
        site.write(&format!("modules/{kind}/site.py"), "def mark(name, **_):\n    return name");
    }
    site
}

fn salt_api_and_salt_a_work(stock: Stock) {
    if !has(&["curl"]) {
        return;
    }
    let api = "rest_cherrypy: {host: $HOST, port: 24580, disable_ssl: true}\n\
        netapi_enable_clients: [local, runner, wheel]\n";
    let site = site(stock, &format!("{USERS}{api}auto_accept: true"));
    let master = site.start();
    assert_eq!(site.mode("run/master_event_pub.ipc"), 0o660, "`salt -a` reads its results there");
    let _swarm = master.swarm(1, None);
    let events = master.events();
    let ping = ["-a", "own", "--username=ann", "--password=ann-hunter2", "m1", "test.ping"];
    assert_eq!(stock.salt(&site, &ping), json!({ "m1": true }));
    assert_eq!(events.next("salt/job/*/new").data.text("user"), Some("ann"));

    let _api = Daemon::start(
        stock.command("salt-api").arg("-c").arg(site.path("etc")),
        &site.path("api.out"),
    );
    wait_until("salt-api", || std::net::TcpStream::connect((site.host, 24580)).is_ok());
    let post = |path: &str, token: &str, body: serde_json::Value| {
        let mut curl = Command::new("curl");
        curl.args(["--noproxy", "*", "-sS", "--fail"]);
        curl.args(["--json", &body.to_string()]);
        curl.args(["-H", &format!("X-Auth-Token: {token}")]);
        run(curl.arg(site.expand(&format!("http://$HOST:24580{path}"))))
    };
    let log_in = |password: &str| {
        post("/login", "", json!({ "eauth": "own", "username": "ann", "password": password }))
    };
    log_in("guess").says("401");
    let session = log_in("ann-hunter2").ok().json();
    let call = |low| post("/", session["return"][0]["token"].as_str().unwrap(), low);
    let result = |low| call(low).ok().json()["return"][0].take();
    assert_eq!(
        result(json!({ "client": "local", "tgt": "m1", "fun": "test.ping" })),
        json!({ "m1": true })
    );
    assert_eq!(
        result(json!({ "client": "runner", "fun": "test.arg", "arg": [1] }))["args"],
        json!([1])
    );
    assert_eq!(
        result(json!({ "client": "wheel", "fun": "key.list_all" }))["data"]["return"]["minions"],
        json!(["m1"])
    );
    call(json!({ "client": "local", "tgt": "m1", "fun": "cmd.run" })).says("401");
    call(json!({ "client": "wheel", "fun": "key.delete", "match": "m1" })).says("401");

    let seen = format!("{:?}", events.until_now()) + &master.daemon.output();
    assert!(!seen.contains("hunter2"), "{seen}");
    run(Command::new("grep").args(["-r", "hunter2"]).arg(site.path("cache/jobs"))).exits(1);
}

#[expect(clippy::too_many_lines, reason = "one long scenario")]
fn a_login_gets_what_it_is_granted_and_no_more(stock: Stock) {
    let rest =
        "publisher_acl: {nobody: [test.ping]}\npublisher_acl_blacklist: {modules: [test.fib]}\n";
    let site = site(stock, &format!("{USERS}{rest}"));
    let master = site.start();
    let mut web = master.minion("web1");
    let _db = master.minion("db1");
    let mut send = |load: &str, credentials: &Map| {
        let mut load = yaml::parse(load).unwrap().into_map().unwrap();
        if load.text("cmd") == Some("publish") {
            load.extend(map! {
                "kwargs" => credentials.clone(),
                "arg" => Vec::<saltern_common::Value>::new(),
                "user" => "root",
            });
        } else {
            load.extend(credentials.clone());
        }
        let envelope = map! { "enc" => "clear", "version" => 3, "load" => load };
        block_on(web.0.socket.request(&envelope)).unwrap()
    };
    let login = |user: &str| {
        map! {
            "eauth" => "own",
            "username" => user,
            "password" => format!("{user}-hunter2"),
        }
    };
    let token = send("cmd: mk_token", &login("ann")).into_map().unwrap().pick(&["token"]);
    assert_eq!(send("cmd: get_token", &token).field("name"), &"ann".into());
    let with =
        |credentials: &Map, more: Map| credentials.clone().into_iter().chain(more).collect::<Map>();
    let wrong = with(&login("ann"), map! { "password" => "guess" });
    let posing = with(&token, login("bob"));
    assert_eq!(send("cmd: mk_token", &wrong), "".into());
    assert_eq!(send("cmd: get_token", &Map::new()), false.into());
    for bad in ["abc123", "../.root_key", ""] {
        assert_eq!(send("cmd: get_token", &map! { "token" => bad }), Map::new().into());
    }

    let ping = "{cmd: publish, tgt: '*', fun: test.ping}";
    let runner = "{cmd: runner, fun: test.arg}";
    let wheel = "{cmd: wheel, fun: key.finger_master}";
    let key = |user: &str| map! { "key" => site.read(&format!("cache/.{user}_key")) };
    let mut cases = vec![
        (ping, token.clone(), "None"),
        ("{cmd: publish, tgt: db1, fun: pkg.upgrade}", token.clone(), "None"),
        ("{cmd: publish, tgt: '*', fun: pkg.upgrade}", token.clone(), "AuthorizationError"),
        ("{cmd: publish, tgt: '*', fun: test.fib}", token.clone(), "AuthorizationError"),
        (ping, with(&login("ann"), map! { "token" => "" }), "AuthenticationError"),
        (ping, login("eve"), "AuthorizationError"),
        (ping, with(&login("ann"), map! { "eauth" => "auto" }), "AuthenticationError"),
        (ping, map! { "token" => "../.root_key" }, "AuthenticationError"),
        (ping, map! { "token" => "abc123" }, "AuthenticationError"),
        (runner, token.clone(), "None"),
        (
            "{cmd: runner, fun: test.sleep, kwarg: {arg: [], kwarg: {s_time: 0}}}",
            token.clone(),
            "None",
        ),
        (
            "{cmd: runner, fun: test.sleep, kwarg: {s_time: 9, kwarg: {s_time: 0}}}",
            token.clone(),
            "TokenAuthenticationError",
        ),
        (
            "{cmd: runner, fun: test.sleep, kwarg: {arg: [9, 's_time=0'], kwarg: {}}}",
            token.clone(),
            "TokenAuthenticationError",
        ),
        (wheel, login("bob"), "None"),
        (wheel, posing, "TokenAuthenticationError"),
    ];
    if has(&["root"]) {
        cases.push((runner, key("root"), "None"));
        cases.push((runner, key("nobody"), "UserAuthenticationError"));
    }
    for (load, credentials, expected) in cases {
        let reply = send(load, &credentials);
        assert_eq!(
            python::str(reply.field("error").field("name")),
            expected,
            "{load} {credentials:?}"
        );
    }

    let failure = |rest: &str| format!("Authentication failure of type {rest}");
    let worded = [
        (ping, wrong.clone(), "AuthenticationError", "Authentication error occurred.".into()),
        (
            "{cmd: publish, tgt: '*', fun: a.b}",
            token.clone(),
            "AuthorizationError",
            "Authorization error occurred.".into(),
        ),
        (runner, wrong, "EauthAuthenticationError", failure("\"eauth\" occurred for user ann.")),
        (
            wheel,
            map! { "token" => "abc123" },
            "TokenAuthenticationError",
            failure("\"token\" occurred."),
        ),
        (runner, Map::new(), "UserAuthenticationError", failure("\"user\" occurred")),
        (
            wheel,
            token.clone(),
            "TokenAuthenticationError",
            failure("\"token\" occurred for user ann."),
        ),
        (
            "{cmd: runner, fun: test}",
            token.clone(),
            "SaltInvocationError",
            "A command invocation error occurred: Check syntax.".into(),
        ),
    ];
    for (load, credentials, name, message) in worded {
        let error = map! { "name" => name, "message" => message };
        assert_eq!(send(load, &credentials), map! { "error" => error }.into(), "{load}");
    }

    // Wherever else `allowed` stands, the name that the function would get decides.
    let events = master.events();
    for (name, is_granted) in [("forbidden", false), ("allowed", true)] {
        let low =
            format!("arg: '', name: allowed, kwarg: {{name: {name}, kwarg: {{name: allowed}}}}");
        let started = send(&format!("{{cmd: runner, fun: site.mark, kwarg: {{{low}}}}}"), &token);
        let done = send(&format!("{{cmd: wheel, fun: site.mark, {low}}}"), &token);
        assert_eq!([&started, &done].map(|reply| reply.field("error").is_nil()), [is_granted; 2]);
        if let Some(tag) = started.field("tag").as_str() {
            assert_eq!(events.next(&format!("{tag}/ret")).data.text("return"), Some(name));
            assert_eq!(done.field("data").field("return").as_str(), Some(name));
        }
    }

    // The blacklist also binds the user who runs the command, whoever they log in as.
    master.apply(&format!("{USERS}publisher_acl_blacklist: {{users: [root]}}"));
    assert_eq!(send(ping, &token).field("error").field("name"), &"AuthorizationError".into());

    master.apply(&format!("external_auth: {{own: {{bob: [test.*]}}}}\n{rest}"));
    assert_eq!(send(ping, &token).field("error").field("name"), &"AuthorizationError".into());
}
