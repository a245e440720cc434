//! Pillars of which Python or gpg does only a part, beside stock Salt's.

mod external;
mod isolation;
mod releases;
mod reuse;
mod secrets;

use saltern_common::Value;
use saltern_tests::{Keyring, Master, Site, Stock, has, on_both_series};
use serde_json::{Value as Json, json};

use crate::same_pillar::{comparable, grains};

on_both_series!(python_does_the_smallest_piece_and_the_result_is_salts);

const CASES: &str = include_str!("../../cases/pieces.txt");
const OWN_MODULE: &str = include_str!("../../oracle/own_module.py");

fn served(master: &Master<'_>, id: &str) -> Json {
    master.minion(id).pillar(Value::from_json(&grains()).into_map().unwrap()).to_json()
}

fn question(site: &Site, id: &str) -> Json {
    json!({ "ask": "pillar", "directory": site.path("etc"), "minion": id, "grains": grains() })
}

fn write_case(site: &Site, id: &str, files: &str) {
    let files = files.replace("$CASE", id).replace("$DIR", &format!("$ROOT/pillar/{id}"));
    for file in format!("a.sls{files}").split("\n--- ") {
        let (path, content) = file.split_once('\n').unwrap_or((file, ""));
        site.write(&format!("pillar/{id}/{path}"), &format!("{content}\n"));
    }
}

/// Returns the kinds of the pieces that `pillar verify` has found for one case.
fn kinds_of_pieces(verified: &Json, id: &str) -> String {
    let pieces = verified["pieces"].as_array().unwrap();
    let is_own = |piece: &&Json| piece["file"].as_str().unwrap().starts_with(&format!("{id}/"));
    let has = |kind: &&str| pieces.iter().filter(is_own).any(|piece| piece["kind"] == *kind);
    let mut kinds: Vec<_> = ["call", "filter", "file"].into_iter().filter(has).collect();
    let mut whole = verified["whole"].as_object().unwrap().values();
    if whole.any(|ids| ids.as_array().unwrap().contains(&id.into())) {
        kinds.push("whole");
    }
    if kinds.is_empty() { "none".into() } else { kinds.join(" ") }
}

fn python_does_the_smallest_piece_and_the_result_is_salts(stock: Stock) {
    if !has(&["gpg"]) {
        return;
    }
    let site = stock.plugin_site("site_word: configured\ngpg_keydir: $ROOT/keys");
    let keyring = Keyring::new(&site, "keys", "future-default");
    site.write("modules/modules/own.py", OWN_MODULE);
    site.write("states/served.yaml", "from: [the file server, {{ tplfile }}]");
    site.write("pillar/top.sls", "base: {'*': [{{ grains.id }}.a], 'G@os:Debian': {} }");
    let text =
        CASES.replace("$ONE", &keyring.encrypt("one\n")).replace("$TWO", &keyring.encrypt("twö"));
    let mut cases = Vec::new();
    for (number, case) in text.split("\n=== ").skip(1).enumerate() {
        let (heading, files) = case.split_at(case.find('\n').unwrap());
        let id = format!("case{number}");
        write_case(&site, &id, files);
        cases.push((id, heading));
    }

    let master = site.start();
    let ours: Vec<_> = cases.iter().map(|(id, _)| served(&master, id)).collect();
    let theirs = stock.ask(&Vec::from_iter(cases.iter().map(|(id, _)| question(&site, id))));
    let verified = site.saltern(&["pillar", "verify", "--json"]).json();

    let mut faults = Vec::new();
    for (((id, heading), ours), theirs) in cases.iter().zip(ours).zip(theirs) {
        if comparable(ours.clone()) != comparable(theirs.clone()) {
            faults.push(format!("{heading}\n  saltern: {ours}\n  Salt:    {theirs}"));
        }
        let by_series = heading.split_once(':').unwrap().0;
        let (old, new) = by_series.split_once('/').unwrap_or((by_series, by_series));
        let kinds = kinds_of_pieces(&verified, id);
        if kinds != if stock.series == 3006 { old } else { new } {
            faults.push(format!("{heading}\n  its pieces are: {kinds}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert_eq!(verified["different"], json!({}));
}
