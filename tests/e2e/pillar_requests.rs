//! What a pillar request leaves in the cache, what it does when files can't be read, and
//! `pillar verify`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use indoc::indoc;
use saltern_common::{Map, MinionId, Series, Value, map};
use saltern_store::{MinionData, disk};
use saltern_tests::{FakeMinion, Master, Site, Stock, has, on_both_series, run};
use serde_json::json;

on_both_series!(verify_says_what_it_compared_and_what_fails_in_salt);

const ANY_ENVIRONMENT: &str = "pillar_roots: {__env__: [$ROOT/pillar]}";

fn write_pillar_of_any_environment(site: &Site) {
    site.write("pillar/top.sls", "'{{ saltenv }}': {'*': [a]}");
    site.write("pillar/a.sls", "env: {{ saltenv }}");
}

fn request(minion: &mut FakeMinion, mut options: Map) -> Value {
    options.entry("grains".into()).or_insert(Map::new().into());
    minion.ask("_pillar", options)
}

fn matched(master: &Master<'_>, kind: &str, target: &str) -> String {
    let minions = master.publish(kind, target, "test.ping", vec![]).minions;
    minions.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

fn cached_pillars(site: &Site) -> Vec<String> {
    let mut names = disk::list(&site.path("cache/pillar")).unwrap();
    names.sort();
    names
}

#[test]
fn on_3008_another_pillarenv_is_kept_beside_the_pillar_that_targets_match() {
    let stock = Stock::V3008;
    let site = stock.site(ANY_ENVIRONMENT);
    write_pillar_of_any_environment(&site);
    let master = site.start();
    let [mut web1, mut dev1] = ["web1", "dev1"].map(|id| master.minion(id));
    request(&mut web1, map! {});
    request(&mut dev1, map! { "pillarenv" => "dev" });

    let asked = request(&mut web1, map! { "pillarenv" => "dev", "grains" => map! { "n" => 2 } });
    assert_eq!(asked.to_json(), json!({ "env": "dev" }));
    request(&mut dev1, map! { "pillarenv" => "qa" });
    assert_eq!(matched(&master, "pillar", "env:base"), "web1");
    assert_eq!(matched(&master, "pillar", "env:dev"), "dev1");
    assert_eq!(matched(&master, "grain", "n:2"), "web1");
    assert_eq!(site.json(&["pillar", "show", "web1"])["pillar"], json!({ "env": "base" }));
    let by_stock = ["--out=json", "pillar.show_pillar_cache", "web1", "pillarenv=dev"];
    assert_eq!(
        stock.run(&site, "salt-run", &by_stock).ok().json(),
        json!({ "web1": { "env": "dev" } })
    );

    // A minion whose own setting has changed says so with its next refresh.
    request(&mut dev1, map! { "pillarenv" => "qa", "clean_cache" => true });
    assert_eq!(matched(&master, "pillar", "env:qa"), "dev1");

    // Stock's `pillar.clear_pillar_cache` removes this file.
    fs::remove_file(site.path("cache/pillar/web1.p")).unwrap();
    request(&mut web1, map! { "pillarenv" => "dev" });
    assert_eq!(matched(&master, "pillar", "env:dev"), "");

    site.saltern(&["key", "delete", "dev1", "--yes"]).ok();
    assert_eq!(cached_pillars(&site), ["web1:dev.p"]);
}

#[test]
fn a_pillarenv_cannot_fill_the_cache_or_name_another_file() {
    let site = Stock::V3008.site(&format!("{ANY_ENVIRONMENT}\npillarenv_from_saltenv: true"));
    write_pillar_of_any_environment(&site);
    let master = site.start();
    let [mut web, mut other] = ["web", "web:80"].map(|id| master.minion(id));
    request(&mut web, map! {});
    request(&mut other, map! {});
    for name in ["80", "feature/x", "../../x", &"long".repeat(99)] {
        request(&mut web, map! { "pillarenv" => name });
    }
    assert_eq!(cached_pillars(&site), ["web.p", "web:80.p"]);
    for number in 0..20 {
        request(&mut web, map! { "saltenv" => format!("env{number}") });
    }
    assert_eq!(cached_pillars(&site).len(), 2 + 16);
    assert_eq!(matched(&master, "pillar", "env:base"), "web,web:80");
}

#[test]
fn deleting_a_key_removes_the_pillars_that_salt_cached_for_it_and_no_others() {
    let site = Stock::V3008.site("");
    for id in ["web", "web:80", "webs"] {
        site.write(&format!("pki/minions/{id}"), "");
        for file in [format!("grains/{id}"), format!("pillar/{id}"), format!("pillar/{id}:dev")] {
            site.write(&format!("cache/{file}.p"), "");
        }
    }
    site.saltern(&["key", "delete", "web"]).ok();
    assert_eq!(cached_pillars(&site), ["web:80.p", "web:80:dev.p", "webs.p", "webs:dev.p"]);
    site.saltern(&["key", "delete", "web*", "--yes"]).ok();
    assert_eq!(cached_pillars(&site), [""; 0]);
}

#[test]
fn an_override_refreshes_the_grains_and_is_never_cached() {
    for stock in [Stock::V3006, Stock::V3008] {
        let site = stock.site(ANY_ENVIRONMENT);
        write_pillar_of_any_environment(&site);
        let master = site.start();
        let mut minion = master.minion("web1");
        request(&mut minion, map! {});
        let events = master.events();
        let overrides = map! { "env" => "secret" };
        request(
            &mut minion,
            map! { "pillar_override" => overrides, "grains" => map! { "n" => 2 } },
        );
        events.next("minion/refresh/web1");
        assert_eq!(matched(&master, "grain", "n:2"), "web1");
        assert_eq!(matched(&master, "pillar", "env:base"), "web1");

        // In both series a `saltenv` makes no second pillar, and in 3006 a `pillarenv` makes none.
        request(&mut minion, map! { "saltenv" => "qa" });
        assert_eq!(matched(&master, "pillar", "env:qa"), "web1");
        request(&mut minion, map! { "pillarenv" => "dev" });
        let kept = if stock.series == 3006 { "env:dev" } else { "env:qa" };
        assert_eq!(matched(&master, "pillar", kept), "web1");
    }
}

#[test]
fn on_3008_pillar_cache_is_kept_and_cleared_for_each_pillarenv() {
    let site = Stock::V3008.plugin_site(&format!("{ANY_ENVIRONMENT}\npillar_cache: true"));
    write_pillar_of_any_environment(&site);
    // Python keeps its compiled copy of a file that has the same size and second.
    let write = |n: usize| {
        let padding = "\n".repeat(n);
        site.write("pillar/a.sls", &format!("#!py\ndef run():\n    return {{'n': {n}}}{padding}"));
    };
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut ask = |pillarenv: Option<&str>| {
        request(&mut minion, map! { "pillarenv" => pillarenv }).to_json()["n"].take()
    };
    write(1);
    assert_eq!([ask(None), ask(Some("dev"))], [1, 1]);
    write(2);
    assert_eq!(ask(Some("dev")), 1);
    // Stock's `pillar.clear_pillar_cache pillarenv=dev` removes this file.
    fs::remove_file(site.path("cache/pillar/web1:dev.p")).unwrap();
    assert_eq!([ask(None), ask(Some("dev"))], [1, 2]);
}

#[test]
fn an_unreadable_root_or_file_is_an_error_and_not_a_smaller_pillar() {
    if !has(&["root", "setpriv"]) {
        return;
    }
    let site = Site::new("");
    site.write("pillar/top.sls", "base: {'*': [a, users.ann, {ignore_missing: true}]}");
    site.write("pillar/a.sls", "a: 1\n{% include 'lib/part.jinja' ignore missing %}");
    site.write("pillar/lib/part.jinja", "part: 1");
    site.write("pillar/users/ann.sls", "ann: 1");
    let show = || {
        // Without these two rights, root is bound by a file's mode as anyone is.
        let mut command = Command::new("setpriv");
        command.arg("--bounding-set=-dac_override,-dac_read_search");
        command.args(["env", "PATH="]).arg(saltern_tests::binary());
        run(command.args(["pillar", "show", "web1", "--json", "-c"]).arg(site.path("etc"))).json()
    };
    assert_eq!(show()["pillar"], json!({ "a": 1, "part": 1, "ann": 1 }));
    for path in ["", "top.sls", "a.sls", "lib", "lib/part.jinja", "users", "users/ann.sls"] {
        let path = site.path("pillar").join(path);
        let mode = fs::metadata(&path).unwrap().permissions();
        fs::set_permissions(&path, Permissions::from_mode(0o000)).unwrap();
        let pillar = show()["pillar"].take();
        assert!(
            pillar["_errors"][0].to_string().contains("Permission denied"),
            "{path:?}: {pillar}"
        );
        fs::set_permissions(&path, mode).unwrap();
    }
}

fn verify_says_what_it_compared_and_what_fails_in_salt(stock: Stock) {
    if !has(&["gpg"]) {
        return;
    }
    let site = stock.plugin_site("gpg_decrypt_must_succeed: false");
    site.write("etc/gpgkeys/gpg.conf", "no-autostart");
    site.write(
        "pillar/top.sls",
        "base: {code: [code], whole: [whole], sealed: [sealed], noisy: [noisy]}",
    );
    site.write("pillar/code.sls", "#!py\ndef run():\n    return {'a': 1}");
    site.write("pillar/whole.sls", "include: [code: {defaults: {context: {}}}]");
    site.write("pillar/noisy.sls", "a: '{{ salt['cmd.run']('false') }}'");
    site.write(
        "pillar/sealed.sls",
        indoc! {"
            #!yaml|gpg
            a: |
              -----BEGIN PGP MESSAGE-----

              bm90IGEgbWVzc2FnZQ==
              -----END PGP MESSAGE-----
        "},
    );
    for id in ["code", "whole", "sealed", "noisy", "plain", "new"] {
        site.write(&format!("pki/minions/{id}"), "");
    }
    let loaded = saltern_config::Loaded::read(&site.path("etc")).unwrap();
    let series = if stock.series == 3006 { Series::V3006 } else { Series::V3008 };
    let store = MinionData::new(&loaded.config.cachedir, series);
    for id in ["code", "whole", "sealed", "noisy", "plain"] {
        store.save_grains(&MinionId::parse(id).unwrap(), &map! { "id" => id }).unwrap();
    }

    site.saltern(&["pillar", "verify", "whole"])
        .ok()
        .says("nothing was compared; 1 compiled by Salt alone");
    site.saltern(&["pillar", "verify", "new"])
        .exits(1)
        .says("nothing was compared; 1 not compiled");
    site.saltern(&["pillar", "verify"])
        .exits(1)
        .says("sealed fails in Salt: gpg cannot decrypt a value")
        .says("Salt logged errors, and the pillar may lack something: noisy")
        .says(
            "4 compared: 0 different, 4 the same; 1 compiled by Salt alone; \
             1 failed in Salt; 1 not compiled",
        );
}
