//! Whom a reload touches: shown beforehand, and refreshed afterwards.

use saltern_common::{Value, map};
use saltern_tests::{Site, Stock};
use serde_json::json;

#[test]
fn a_dry_run_names_the_minions_and_keys_and_a_reload_refreshes_exactly_those() {
    let site = Site::new("nodegroups: {web: 'L@m1,m2'}");
    site.write("pillar/top.sls", "base: {'N@web': [web]}");
    site.write("pillar/web.sls", "tls: {key: hunter2}");
    let master = site.start();
    for id in ["m1", "m2", "m3", "m4"] {
        master.minion(id).pillar(map! { "os" => "Debian" });
    }
    let events = master.events();
    site.configure("nodegroups: {web: 'L@m2,m3'}");
    let impact = site.json(&["reload", "--dry-run"])["impact"].take();
    assert_eq!(impact["nodegroups"], json!({ "web": { "joined": ["m3"], "left": ["m1"] } }));
    assert_eq!(impact["pillar"], json!({ "m1": ["tls"], "m3": ["tls"] }));
    let shown = site.saltern(&["reload", "--dry-run"]).ok().says("pillar changes in tls: m1, m3");
    assert!(!shown.out.contains("hunter2"));
    site.write("pillar/web.sls", "tls: {{ broken");
    site.saltern(&["reload", "--dry-run"]).says("(it fails to compile, before or after): m1, m3");
    site.write("pillar/web.sls", "tls: {key: hunter2}");

    master.apply("nodegroups: {web: 'L@m1,m2,m4'}\nsaltern: {refresh_pillar: false}");
    master.apply("nodegroups: {web: 'L@m2,m3,m4'}\nsaltern: {refreshes_per_second: 1}");
    for id in ["m1", "m3"] {
        let job = events.next("salt/job/*/new").data.pick(&["fun", "minions"]);
        assert_eq!(
            job,
            map! { "fun" => "saltutil.refresh_pillar", "minions" => Value::from_iter([id]) }
        );
    }
}

#[test]
fn a_minions_own_environment_counts_and_so_does_a_group_that_goes_by_pillar() {
    let settings = |dev: &str| {
        format!(
            "nodegroups: {{new: 'I@k:two'}}\n\
             pillar_roots: {{base: [$ROOT/none], __env__: [$ROOT/{dev}]}}"
        )
    };
    let site = Site::new(&settings("one"));
    for dir in ["one", "two"] {
        site.write(&format!("{dir}/top.sls"), "dev: {'*': [a]}");
        site.write(&format!("{dir}/a.sls"), &format!("k: {dir}"));
    }
    let master = site.start();
    master.minion("m1").pillar(map! {});
    master.minion("m2").ask("_pillar", map! { "grains" => map! {}, "pillarenv" => "dev" });
    site.configure(&settings("two"));
    let impact = site.json(&["reload", "--dry-run"])["impact"].take();
    assert_eq!(impact["pillar"], json!({ "m2": ["k"] }));
    assert_eq!(impact["nodegroups"]["new"]["joined"], json!(["m2"]));
}

#[test]
fn each_setting_that_salt_renders_with_counts_as_a_change_of_pillar() {
    let site = Site::new("");
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write("pillar/a.sls", "k: '{{ salt['pillar.get']('absent') }}'");
    let master = site.start();
    master.minion("m1").pillar(map! {});
    for setting in [
        "pillar_raise_on_missing: true",
        "disable_modules: [pillar]",
        "whitelist_modules: [grains]",
        "providers: {pillar: config}",
        "renderer_whitelist: [json]",
    ] {
        site.configure(setting);
        let impact = site.json(&["reload", "--dry-run"])["impact"].take();
        assert_eq!(impact["pillar"], json!({ "m1": ["_errors", "k"] }), "{setting}");
    }
    // With no Python to hand every pillar to, these cannot be served at all.
    for setting in
        ["pillar: {k: v}", "disable_matchers: [grain_match]", "disable_pillars: [git_pillar]"]
    {
        site.configure(setting);
        site.saltern(&["reload"]).exits(1).says(setting.split(':').next().unwrap());
    }
}

#[test]
fn a_pillar_that_a_change_cannot_reach_is_not_compiled_or_refreshed() {
    let site = Stock::V3008.plugin_site("nodegroups: {web: m1}");
    site.write("pillar/top.sls", "base: {'*': [odd], 'N@web': [web]}");
    site.write("pillar/web.sls", "tls: true");
    // Only Python has this filter, so a pillar that is compiled is listed as one that may change.
    site.write("pillar/odd.sls", "k: {{ 'a' | uuid }}");
    let master = site.start();
    for id in ["m1", "m2", "m3"] {
        master.minion(id).pillar(map! { "os" => "Debian" });
    }
    let may_change = || site.json(&["reload", "--dry-run"])["impact"]["python"].take();
    site.configure("nodegroups: {web: m2}");
    assert_eq!(may_change(), json!(["m1", "m2"]));

    site.write("pillar/odd.sls", "k: {{ opts['nodegroups'] }}");
    assert_eq!(may_change(), json!(["m1", "m2", "m3"]));
}
