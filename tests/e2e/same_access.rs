//! What access lists grant, beside the stock master's own handlers.
//!
//! saltern must grant a request exactly if Salt grants it, and Salt would also grant each of its
//! functions with the arguments that the function is really called with.

use std::collections::BTreeMap;
use std::fs::File;

use saltern_common::{Map, Value, map};
use saltern_config::yaml;
use saltern_tests::{Dice, FakeMinion, Master, Site, Stock, on_both_series, repository, run};
use serde_json::{Value as Json, json};

on_both_series!(no_request_is_granted_that_salt_refuses, a_malformed_list_has_salts_effect);

const USERS: usize = 24;
const REQUESTS: usize = 1500;

const FUNCTIONS: [&str; 4] = ["site.mark", "site.mark", "site.other", "test.ping"];
const NAMES: [&str; 7] = ["site.mark", "site.mark", "'site.*'", "mark", "'.*'", "test.ping", "7"];
const SUBJECTS: [&str; 9] = [
    "'*'",
    "'*'",
    "'web*'",
    "'L@db1,web1'",
    "'@runner'",
    "'@wheel'",
    "'@runners'",
    "'@site'",
    "'@site'",
];
const RULES: [&str; 18] = [
    "{kwargs: {name: 'allowed$'}}",
    "{kwargs: {name: 'allowed$'}}",
    "{kwargs: {name: 'allowed$'}}",
    "{args: ['allowed$']}",
    "{args: ['allowed$']}",
    "{args: [null, 'allowed$']}",
    "{args: ['allowed$'], kwargs: {name: null}}",
    "[{args: [forbidden, '1']}, {kwargs: {name: allowed}}]",
    "{args: [1]}",
    "{kwargs: {name: [allowed]}}",
    "{args: allowed}",
    "{args: null}",
    "{args: [allowed], kwargs: null}",
    "{kwargs: [{name: allowed}]}",
    "[allowed]",
    "null",
    "[]",
    "{}",
];
const ODD_ITEMS: [&str; 9] = [
    "test.ping",
    "'@wheel'",
    "'@site'",
    "7",
    "null",
    "[site.mark]",
    "{}",
    "{'*': [site.mark], 'web*': [site.mark]}",
    "{'*': {site.mark: {}, site.other: {}}}",
];
const ARGUMENTS: [&str; 16] = [
    "allowed",
    "allowed",
    "allowed",
    "forbidden",
    "1",
    "name=allowed",
    "name=forbidden",
    "'\"name=forbidden\"'",
    "\"name=forbidden\\n\"",
    "allowed=1",
    "'{__kwarg__: true, name: forbidden}'",
    "{__kwarg__: true, name: allowed}",
    "{__kwarg__: true, name: allowed}",
    "{__kwarg__: true, name: forbidden}",
    "{__kwarg__: false, name: allowed}",
    "{name: allowed}",
];

/// Joins a random number of items, up to `most`, with commas.
fn up_to(dice: &mut Dice, most: usize, mut item: impl FnMut(&mut Dice) -> String) -> String {
    let count = dice.below(most + 1);
    (0..count).map(|_| item(dice)).collect::<Vec<_>>().join(", ")
}

fn access_list(dice: &mut Dice) -> String {
    let rule = |dice: &mut Dice| match dice.below(6) {
        0 => dice.pick(&NAMES).to_owned(),
        _ => format!("{{{}: {}}}", dice.pick(&NAMES), dice.pick(&RULES)),
    };
    let item = |dice: &mut Dice| match dice.below(7) {
        0 => dice.pick(&ODD_ITEMS).to_owned(),
        1 => format!("{{{}: {}}}", dice.pick(&SUBJECTS), rule(dice)),
        _ => format!("{{{}: [{}, {}]}}", dice.pick(&SUBJECTS), rule(dice), rule(dice)),
    };
    format!("[{}, {}, {}]", item(dice), item(dice), up_to(dice, 3, item))
}

fn arguments(dice: &mut Dice) -> String {
    format!("[{}]", up_to(dice, 3, |dice| dice.pick(&ARGUMENTS).into()))
}

/// Generates the fields that can carry the arguments of a runner or wheel function.
fn low(dice: &mut Dice, depth: u32) -> Vec<String> {
    let word = |dice: &mut Dice| dice.pick(&["allowed", "allowed", "forbidden"]);
    let mut fields = Vec::new();
    match dice.below(5) {
        0 => {}
        1 => fields.push("arg: ''".into()),
        _ => fields.push(format!("arg: [{}]", up_to(dice, 2, |dice| word(dice).into()))),
    }
    if depth > 0 && dice.below(8) > 0 {
        fields.push(format!("kwarg: {{{}}}", low(dice, depth - 1).join(", ")));
    }
    if dice.below(3) > 0 {
        fields.push(format!("name: {}", word(dice)));
    }
    fields
}

fn request(dice: &mut Dice) -> String {
    let user = dice.below(USERS);
    let function = dice.pick(&FUNCTIONS);
    let job = format!("tgt: '{}', tgt_type: glob, ret: ''", dice.pick(&["web1", "web*", "db1"]));
    let publish = format!("cmd: publish, {job}, jid: '', user: sudo_u{user}, key: secret");
    let fields = match dice.below(12) {
        0..3 => format!("{publish}, fun: {function}, arg: {}", arguments(dice)),
        3 => {
            let second = dice.pick(&["site.mark", "cmd.run", "saltutil.find_job"]);
            let lists = [arguments(dice), up_to(dice, 1, arguments)].join(", ");
            format!("{publish}, fun: [{second}, {function}], arg: [{lists}]")
        }
        4 => {
            let list = access_list(dice);
            format!(
                "{publish}, fun: {function}, arg: {}, kwargs: {{auth_list: {list}}}",
                arguments(dice)
            )
        }
        5 | 6 => format!(
            "cmd: minion_pub, id: p{user}, {job}, fun: {function}, arg: {}",
            arguments(dice)
        ),
        7 => {
            let second = dice.pick(&["site.mark", "cmd.run"]);
            let words = dice.pick(&["allowed", "", "allowed=1 allowed forbidden", "name=allowed"]);
            format!(
                "cmd: minion_pub, id: p{user}, {job}, fun: '{function},{second}', \
                 arg: ['{words}', allowed]"
            )
        }
        _ => {
            let client = dice.pick(&["runner", "wheel"]);
            let function = if dice.below(20) == 0 { "site.mark.more" } else { function };
            format!("cmd: {client}, token: u{user}, fun: {function}, {}", low(dice, 2).join(", "))
        }
    };
    format!("{{{fields}}}")
}

struct Sender<'a> {
    master: &'a Master<'a>,
    key: String,
    minions: BTreeMap<String, FakeMinion>,
}

impl<'a> Sender<'a> {
    fn new(site: &Site, master: &'a Master<'a>) -> Self {
        let key = site.read(&format!("cache/.{}_key", master.addresses().user.unwrap()));
        let mut minions =
            BTreeMap::from(["web1", "web2", "db1"].map(|id| (id.into(), master.minion(id))));
        let data = map! { "data" => map! { "site.mark" => 1 } };
        minions.get_mut("db1").unwrap().ask("_mine", data);
        Self { master, key, minions }
    }

    /// Returns the reply in the form of the oracle's answers. There is no Python, so a function
    /// that is granted fails for want of it.
    fn send(&mut self, request: &str) -> Json {
        let mut load = yaml::parse(request).unwrap().into_map().unwrap();
        let reply = if let Value::Text(id) = load.take("id") {
            let minion = self.minions.entry(id).or_insert_with_key(|id| self.master.minion(id));
            minion.ask(load.take("cmd").as_str().unwrap(), load)
        } else {
            // The same list binds this user by `sudo_acl`, which is quicker than a login.
            if let Value::Text(user) = load.take("token") {
                load.set("user", format!("sudo_{user}"));
            }
            load.set("key", &self.key);
            let envelope = map! { "enc" => "clear", "version" => 3, "load" => load };
            self.minions.get_mut("web1").unwrap().send(&envelope)
        };
        let error = reply.field("error");
        json!({ "granted": error.is_nil() && reply != Map::new().into(), "error": error.to_json() })
    }
}

fn question(site: &Site, settings: &str, requests: &[String]) -> Json {
    json!({ "directory": site.path("etc"), "settings": settings, "requests": requests })
}

fn ask_salt(stock: Stock, site: &Site, questions: &[Json]) -> Vec<Json> {
    std::fs::write(site.path("questions"), json!(questions).to_string()).unwrap();
    let mut oracle = stock.command("python");
    oracle.arg(repository().join("tests/oracle/ask_master.py"));
    oracle.stdin(File::open(site.path("questions")).unwrap());
    serde_json::from_value(run(&mut oracle).ok().json()).unwrap()
}

fn no_request_is_granted_that_salt_refuses(stock: Stock) {
    let mut dice = Dice(stock.series.into());
    let lists: Vec<_> = (0..USERS).map(|_| access_list(&mut dice)).collect();
    let by_name = |prefix: &str, suffix: &str| {
        let entries =
            lists.iter().enumerate().map(|(n, list)| format!("{prefix}{n}{suffix}: {list}"));
        entries.collect::<Vec<_>>().join(", ")
    };
    let settings = format!(
        "sudo_acl: true\npublisher_acl: {{{}}}\npeer: {{{}}}",
        by_name("u", ""),
        by_name("p", "$")
    );
    let site = stock.site(&settings);
    let master = site.start();
    let mut sender = Sender::new(&site, &master);
    let requests: Vec<_> = (0..REQUESTS).map(|_| request(&mut dice)).collect();
    let ours: Vec<_> = requests.iter().map(|request| sender.send(request)).collect();

    let theirs = ask_salt(stock, &site, &[question(&site, &settings, &requests)]).remove(0);
    let mut granted = BTreeMap::<_, usize>::new();
    let mut differences = Vec::new();
    for ((request, ours), theirs) in requests.iter().zip(ours).zip(theirs.as_array().unwrap()) {
        let is_publish = request.starts_with("{cmd: publish");
        let has_other_words = is_publish && !theirs["error"].is_null() && ours != *theirs;
        if ours["granted"] != theirs["granted"] || has_other_words {
            differences.push(format!("{request}\n  saltern {ours}, Salt {theirs}"));
        }
        let command = request.split(',').next().unwrap();
        // A command that is never granted must be counted too, with zero.
        let count = granted.entry(command).or_default();
        if ours["granted"] == true {
            *count += 1;
        }
    }
    assert!(differences.is_empty(), "{lists:#?}\n{}", differences.join("\n"));
    assert!(granted.values().all(|count| *count >= 15), "too few are granted: {granted:?}");
}

/// Malformed access lists, each with its flaw on its last line.
const MALFORMED: [&str; 27] = [
    "peer: true",
    "peer: [{web1: [site.mark]}]",
    "peer:\n  db1: [site.mark]\n  web1: site.mark",
    "peer:\n  db1: [site.mark]\n  web1: {'*': [site.mark]}",
    "peer:\n  web.*: [site.mark]\n  web1:",
    "peer:\n  web1: [site.mark]\n  7: [site.mark]",
    "peer:\n  db1: [site.mark]\n  web1: [7, [x], site.mark]",
    "peer:\n  db1: [site.mark]\n  web1: ['']",
    "peer:\n  db1: []\n  web1: [{'*': [{site.mark: {kwargs: }}]}, site.mark]",
    "peer_run: true",
    "peer_run: [{web1: [site.mark]}]",
    "peer_run:\n  db1: [site.mark]\n  web1: site.mark",
    "peer_run:\n  web.*: [site.mark]\n  web1: [{site.mark: {args: [a]}}]",
    "peer_run:\n  db1: [site.mark]\n  web1: [site.mark, 7]",
    "peer_run:\n  web1: [site.mark]\n  7: [site.mark]",
    "mine_get:",
    "mine_get: true",
    "mine_get: [{web1: [site.mark]}]",
    "mine_get:\n  db1: [site.mark]\n  web1: site.mark",
    "mine_get:\n  web.*: [site.mark]\n  web1: [[site.mark]]",
    "mine_get:\n  web1: [site.mark]\n  7: [site.mark]",
    "publisher_acl:\n  bob: [site.mark]\n  ann: .*",
    "publisher_acl:\n  a.*: [site.mark]\n  ann:",
    "publisher_acl:\n  ann: [site.mark]\n  7: [site.mark]",
    "publisher_acl:\n  bob: [site.mark]\n  ann: [{'*': [{site.mark: {args: [1]}}]}]",
    "publisher_acl:\n  bob: [site.mark]\n  ann: [{'*': site.mark, 'web*': site.mark}]",
    "publisher_acl_blacklist:\n  modules: cmd.*\n  users: [7, sudo_bob]",
];

fn a_malformed_list_has_salts_effect(stock: Stock) {
    let site = stock.site("sudo_acl: true");
    let master = site.start();
    let mut sender = Sender::new(&site, &master);
    let call = "fun: site.mark, arg: [1], tgt: db1, tgt_type: glob, ret: ''";
    let mut requests = Vec::new();
    for id in ["web1", "db1"] {
        let commands = ["minion_pub", "minion_runner", "_mine_get"];
        requests.extend(commands.map(|command| format!("{{cmd: {command}, id: {id}, {call}}}")));
    }
    for user in ["sudo_ann", "sudo_bob", "sudo_7", "'7'"] {
        requests.push(format!("{{cmd: publish, user: {user}, key: secret, jid: '', {call}}}"));
    }
    // Salt accepts any user name only with root's key, so the last request needs root.
    if master.addresses().user.as_deref() != Some("root") {
        requests.pop();
    }

    let mut ours = Vec::new();
    for settings in MALFORMED {
        site.write("etc/master.d/acl.conf", settings);
        let report = master.reload();
        let is_named = report.warnings.iter().any(|warning| {
            warning.line == Some(settings.lines().count())
                && warning.file.as_ref().unwrap().ends_with("acl.conf")
                && !warning.message.contains("Python")
        });
        assert!(is_named && report.errors.is_empty(), "{settings}: {report:?}");
        ours.push(requests.iter().map(|request| sender.send(request)).collect::<Vec<_>>());
    }
    site.write("etc/master.d/acl.conf", "");
    let theirs =
        ask_salt(stock, &site, &MALFORMED.map(|settings| question(&site, settings, &requests)));
    for ((settings, ours), theirs) in MALFORMED.iter().zip(ours).zip(theirs) {
        for ((request, ours), theirs) in requests.iter().zip(ours).zip(theirs.as_array().unwrap()) {
            assert_eq!(ours["granted"], theirs["granted"], "{settings}\n{request}");
        }
    }
}

#[test]
fn check_refuses_a_list_that_salt_would_widen_and_warns_of_each_flaw_in_a_logins() {
    let site = Site::new("");
    let cases = [
        ("publisher_acl:\n  ann: test.ping", "errors", "each character"),
        ("publisher_acl:\n  ann: {'s*': [test.ping]}", "errors", "on every minion"),
        (
            "peer:\n  web1: [a, {'*': [{cmd.run: {arg: [ls]}}]}]",
            "errors",
            "item 2: `arg` limits no",
        ),
        ("peer_run:\n  '*': [test.arg]", "errors", "not a regular expression"),
        ("\npublisher_acl_blacklist: [{users: [eve]}]", "errors", "must be a map"),
        ("publisher_acl_blacklist:\n  users: true", "errors", "write a list"),
        ("\npublisher_acl: [{ann: [test.ping]}]", "warnings", "grants nothing"),
        ("\nexternal_auth: [{pam: {ann: [test.ping]}}]", "warnings", "grants nothing"),
        ("external_auth:\n  pam: [ann]", "warnings", "grants nothing"),
        ("external_auth: {pam: {\n  ann: test.ping}}", "warnings", "each character"),
        ("external_auth: {pam: {\n  ann: {'@runner': [a.b]}}}", "warnings", "granted whole"),
        ("external_auth: {pam: {\n  ann: }}", "warnings", "granted nothing"),
        ("external_auth: {pam: {\n  7: [a.b]}}", "warnings", "nobody of this system"),
        ("external_auth: {pam: {\n  ann: [a.b, '(']}}", "warnings", "item 2: `(` is not"),
        ("external_auth: {pam: {\n  ann: [{'N@none': [a.b]}]}}", "warnings", "none"),
        ("external_auth: {pam: {\n  ann: [{'*': [{a.b: {arg: [c]}}]}]}}", "errors", "grants any"),
    ];
    for (settings, kind, cause) in cases {
        site.write("etc/master.d/acl.conf", settings);
        let report = site.saltern(&["check", "--json"]).json();
        let is_named = report[kind].as_array().unwrap().iter().any(|problem| {
            problem["line"] == 2 && problem["message"].as_str().unwrap().contains(cause)
        });
        assert!(is_named, "{settings}: {report}");
    }

    let sound = "external_auth: {rest: {^url: 'https://a', \
        ann: ['@jobs', {'ldap(OU=a b)': [a.b]}]}, own: }";
    site.write("etc/master.d/acl.conf", sound);
    site.write("states/top.sls", "");
    site.write("pillar/top.sls", "");
    assert_eq!(site.saltern(&["check", "--json"]).json()["warnings"], json!([]));
}
