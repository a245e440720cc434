//! Every kind of target, parsed and then matched.

#![no_main]

use saltern_common::target::{Dialect, Nodegroups, Subject, Target};
use saltern_common::{Value, map};

const KINDS: [&str; 9] =
    ["compound", "glob", "grain", "grain_pcre", "ipcidr", "list", "nodegroup", "pcre", "pillar"];

/// A minion whose grains and pillar are the same value.
struct Minion(Value);

impl Subject for Minion {
    fn id(&self) -> &str {
        "web1"
    }

    fn grains(&self) -> &Value {
        &self.0
    }

    fn pillar(&self) -> &Value {
        &self.0
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let data =
        map! { "os" => map! { "name" => "Débian" }, "ipv4" => Value::from_iter(["10.0.0.1"]) };
    let minion = Minion(data.into());
    let nodegroups = Nodegroups::new(&map! { "web" => "web*", "own" => text }).unwrap_or_default();
    for kind in KINDS {
        if let Ok(target) = Target::parse(kind, &text.into(), Dialect::new(&nodegroups)) {
            target.matches(&minion);
        }
    }
});
