//! Each external pillar runs in its place in the order.

use indoc::{formatdoc, indoc};
use saltern_common::{Value, map};
use saltern_tests::{Keyring, Repository, Stock, has, on_both_series};
use serde_json::json;

use super::{OWN_MODULE, question};
use crate::same_pillar::grains;

on_both_series!(external_pillars_see_and_change_what_they_would_in_salt);

/// Each entry has a step, which does what the minion's grain `step` of that name says.
const STEP: &str = indoc! {"
    def ext_pillar(minion, pillar, name, extra_minion_data=None):
        __context__['runs'] = __context__.get('runs', 0) + 1
        seen = {
            'keys': sorted(map(str, pillar)),
            'shown': sorted(map(str, __pillar__)),
            'odd': type(pillar.get('odd')).__name__,
            'secret': pillar['secret'][:6],
            'ids': [minion, __opts__['id'], __grains__['id']],
            'counts': [__context__['runs'], __salt__['own.count']()],
            'extra': extra_minion_data,
        }
        scope = {'pillar': pillar, 'shown': __pillar__, 'result': {name: seen}}
        exec(__grains__.get(name, ''), scope)
        return scope['result']
"};

const STEPS: [[&str; 2]; 15] = [
    ["", ""],
    ["result = None", "result = {}"],
    ["result['shop'] = {'port': 1}", "pillar['blog']['port'] += 1"],
    ["pillar['shop']['added'] = 1; result = pillar", ""],
    ["del pillar['local']; result = {}", ""],
    ["", "del pillar['local']"],
    ["result['odd'] = (1, b'two')", "result['list'] = [(3,), (3,), 2]"],
    ["raise ValueError('no')", "pillar['before'] = 1; raise KeyError('neither')"],
    ["result['a'] = result['b'] = {'x': 1}", "result['a'] = {'y': 2}"],
    ["result = pillar", "del pillar['local']"],
    ["", "shown['late'] = 1"],
    ["pillar['list'].append(3)", ""],
    ["result['odd'] = pillar['secret'].encode()", ""],
    ["import decimal; result['odd'] = decimal.Decimal(1)", "result['odd'] = str(pillar['odd'])"],
    ["result['kinds'] = [type(pillar['shop']).__name__, type(pillar['blog']).__name__]", ""],
];

fn external_pillars_see_and_change_what_they_would_in_salt(stock: Stock) {
    if !has(&["gpg"]) {
        return;
    }
    let site = stock.plugin_site(indoc! {"
        pillar_merge_lists: true
        gpg_keydir: $ROOT/keys
        ext_pillar:
          - step: first
          - step: [second]
          - git: ['master file://$ROOT/repo']
          - gpg: {}
          - step: {name: last}
    "});
    site.lend(&["git"]);
    let keyring = Keyring::new(&site, "keys", "future-default");
    site.write("modules/modules/own.py", OWN_MODULE);
    site.write("modules/pillar/step.py", STEP);
    site.write("pillar/top.sls", "base: {'*': [a]}");
    let local = formatdoc! {"
        local: {{{{ salt['own.count']() }}}}
        secret: {}
        list: &list [1, 2]
        same_list: *list
        shop: &site {{port: 443}}
        blog: *site
    ", keyring.encrypt("hunter2")};
    site.write("pillar/a.sls", &local);
    let in_git = "git: {{ [salt['own.count'](), salt['own.surroundings']().settings] | json }}";
    Repository::new(&site, "repo", &[("top.sls", "base: {'*': [b]}"), ("b.sls", in_git)]);
    let master = site.start();
    let mut minion = master.minion("web1");

    let mut questions = Vec::new();
    for [first, second] in STEPS {
        let mut question = question(&site, "web1");
        question["grains"] = grains();
        question["grains"]["first"] = first.into();
        question["grains"]["second"] = second.into();
        questions.push(question);
    }
    questions[0]["extra_minion_data"] = json!({ "rack": 7 });
    questions[2]["pillar_override"] = json!({ "given": 1 });

    for (question, theirs) in questions.iter().zip(stock.ask(&questions)) {
        let question = Value::from_json(question).into_map().unwrap();
        let mut request = question.pick(&["grains", "extra_minion_data", "pillar_override"]);
        request.extend(map! { "ver" => "2" });
        let ours = minion.ask("_pillar", request);
        let theirs = Value::from_json(&theirs);
        let different = saltern_worker::changed_keys(&ours, &theirs);
        let [ours, theirs] = [ours, theirs].map(|pillar| pillar.to_json());
        assert!(different.is_empty(), "{different:?}\n  saltern: {ours}\n  Salt:    {theirs}");
    }

    minion.pillar(map! {});
    let shown = site.json(&["pillar", "show", "web1"]);
    let pieces = shown["pieces"].as_array().unwrap().iter();
    let pieces: Vec<_> =
        pieces.map(|piece| json!([piece["name"], piece["file"], piece["runs"]])).collect();
    let expected = json!([
        ["own.count", "a.sls", 1],
        ["step", null, 3],
        ["own.count", "b.sls", 1],
        ["own.surroundings", "b.sls", 1],
    ]);
    assert_eq!((json!(pieces), &shown["renderer"]), (expected, &json!("python")));
    site.saltern(&["pillar", "verify"])
        .ok()
        .says("ms  salt['own.count'] at a.sls:1")
        .says("1 compared: 0 different, 1 the same");
}
