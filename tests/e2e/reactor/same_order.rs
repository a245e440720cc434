//! Generated reaction files give the same calls, in the same order, as in Salt's reactor.

use saltern_common::{Map, glob};
use saltern_tests::{Dice, Stock, on_both_series, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(reactions_merge_by_id_and_run_in_salts_order);

const CASES: usize = 120;
const IDS: [&str; 6] = ["a", "b", "B", "c1", "c10", "__hidden"];
const CALLS: [&str; 4] = ["local.test.arg", "local.test.echo", "cmd.test.arg", "local"];
const OPTIONS: [&str; 14] = [
    "order: 1",
    "order: 2",
    "order: 500",
    "order: 0",
    "order: -1",
    "order: 1.5",
    "order: first",
    "order: last",
    "name: a",
    "name: z",
    "names: [y, x, y]",
    "names: [w, {v: [arg: [MARK-named]]}]",
    "require: [b]",
    "require: [local: c1*]",
];

/// Each call's argument is a mark of its own, which begins with `mark`.
fn reaction_file(dice: &mut Dice, mark: &str) -> String {
    let mut text = String::new();
    for id in IDS {
        let first_call = dice.below(2 * CALLS.len());
        let calls: Vec<_> = CALLS.iter().skip(first_call).take(1 + dice.below(5) / 4).collect();
        if !calls.is_empty() {
            text += &format!("{id}:\n");
        }
        for call in calls {
            let mut items = vec!["tgt: web1", "arg: [MARK]"];
            // Now and then, a call is malformed: it has no function, or two.
            let is_malformed = dice.below(60) == 0;
            let needs_function = *call == "local";
            if needs_function != is_malformed {
                items.push("test.arg");
            }
            items.extend((0..dice.below(3)).map(|_| dice.pick(&OPTIONS)));
            let items = items.join(", ").replace("MARK", &format!("{mark}-{id}-{call}"));
            text += &format!("  {call}: [{items}]\n");
        }
    }
    text
}

fn reactions_merge_by_id_and_run_in_salts_order(stock: Stock) {
    let site = stock.site("reactor: $ROOT/map.yaml");
    let mut dice = Dice(13);
    let mut map = String::new();
    let mut questions = Vec::new();
    for case in 0..CASES {
        for name in ["p", "q"] {
            let text = reaction_file(&mut dice, &format!("{case}/{name}"));
            site.write(&format!("{case}/{name}.sls"), &text);
        }
        let names = dice.pick(&[&["p"][..], &["p", "p"], &["p", "q"], &["p", "q", "p"]]);
        let files = names.iter().map(|name| site.expand(&format!("$ROOT/{case}/{name}.sls")));
        let files: Vec<_> = files.collect();
        for (file, pattern) in files.iter().zip(["app", "a*", "*"]) {
            map += &format!("- '{pattern}/{case}': [{file}]\n");
        }
        questions.push(json!({ "ask": "calls", "files": files }));
    }
    site.write("map.yaml", &map);
    let expected = super::ask_salt(stock, &site, &questions);

    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    for case in 0..CASES {
        web.fire(&format!("app/{case}"), Map::new());
    }
    wait_until("the reactor to rest", || master.status().requests_in_flight == 0);
    let jobs = events.until_now().into_iter();
    let jobs = jobs.filter(|event| glob::matches("salt/job/*/new", &event.tag));
    let marks: Vec<Json> = jobs.map(|job| job.data.field("arg").to_json()[0].take()).collect();
    assert!(marks.len() > CASES);
    for (case, expected) in expected.iter().enumerate() {
        let is_own = |mark: &&Json| mark.as_str().unwrap().starts_with(&format!("{case}/"));
        let [p, q] = ["p", "q"].map(|name| site.read(&format!("{case}/{name}.sls")));
        assert_eq!(&json!(Vec::from_iter(marks.iter().filter(is_own))), expected, "\n{p}---\n{q}");
    }
}
