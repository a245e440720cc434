//! saltern's pillar beside stock Salt's, for the same files.

use indoc::indoc;
use saltern_common::{Value, map};
use saltern_tests::{Dice, Repository, Site, Stock, on_both_series};
use serde_json::{Value as Json, json};

on_both_series!(
    pillars_are_salts_or_are_refused_by_name,
    what_aliases_share_is_merged_as_in_salt,
    git_and_overrides_merge_into_what_aliases_share,
    a_change_to_grains_reaches_git_only_where_it_does_in_salt,
    scalars_have_the_types_that_salt_gives_them
);

const CASES: &str = include_str!("../cases/pillar.txt");

pub(crate) fn grains() -> Json {
    json!({
        "os": "Debian",
        "roles": ["web", "db"],
        "ipv4": ["10.1.2.3"],
        "disks": { "sda": { "size": 40 }, "sdb": { "size": 8 } },
    })
}

/// Writes a case under its number, as the configuration directory `NUMBER/etc`.
fn lay_out(site: &Site, number: usize, files: &str) {
    let pillar = format!("$ROOT/{number}/pillar");
    site.write(&format!("{number}/pillar/top.sls"), "base: {'*': [a]}");
    site.write(
        &format!("{number}/etc/master"),
        &format!("root_dir: $ROOT\nid: master\npillar_roots: {{base: [{pillar}]}}"),
    );
    for file in format!("a.sls{files}").split("\n--- ") {
        let (path, content) = file.split_once('\n').unwrap_or((file, ""));
        let path = if path == "master" {
            "etc/master.d/case.conf".into()
        } else {
            format!("pillar/{path}")
        };
        site.write(&format!("{number}/{path}"), &(content.replace("$PILLAR", &pillar) + "\n"));
    }
}

fn generated_data(dice: &mut Dice, depth: u32) -> String {
    let scalars =
        ["1", "x", "null", "{{ sls }}", "{{ grains.os | lower }}", "{{ n | default(0) }}"];
    let kinds = if depth == 0 { 3 } else { 5 };
    let value = |dice: &mut Dice| match dice.below(kinds) {
        0 => dice.pick(&scalars).into(),
        1 => format!("[{}, {}]", dice.below(3), dice.below(3)),
        2 => dice.pick(&["[]", "{}", "{{ grains.disks | json }}"]).into(),
        _ => generated_data(dice, depth - 1),
    };
    let entries: Vec<_> = ["p", "q", "sda"]
        .iter()
        .filter_map(|key| match dice.below(3) {
            0 => None,
            _ => Some(format!("{key}: {}", value(dice))),
        })
        .collect();
    format!("{{ {} }}", entries.join(", "))
}

/// Generates four files that overlap and include each other, a top file, and a way of merging.
fn generated_case(dice: &mut Dice) -> String {
    let mut files = String::new();
    for (index, name) in ["a", "b", "c", "d"].into_iter().enumerate() {
        let other = ["b", "c", "d", "missing"][index + dice.below(4 - index)];
        let include = match dice.below(4) {
            0 => format!("include: [{other}]\n"),
            1 => format!(
                "include: [{other}: {{key: '{}', defaults: {{n: 7}} }}]\n",
                dice.pick(&["p", "top:q"])
            ),
            _ => String::new(),
        };
        files += &format!(
            "\n--- {name}.sls\n{include}top: {}\np: {}",
            generated_data(dice, 2),
            generated_data(dice, 1)
        );
    }
    let mut entry = |targets: &[&str]| {
        format!(
            "'{}': [{}]",
            dice.pick(targets),
            dice.pick(&["a, b", "c", "d, a", "b, c, d", "'[bc]'"])
        )
    };
    files += &format!(
        "\n--- top.sls\nbase: {{ {}, {} }}",
        entry(&["*", "web*"]),
        entry(&["G@os:Debian", "not web1", "S@10.0.0.0/8"])
    );
    files += &format!(
        "\n\
         --- master\n\
         pillar_source_merging_strategy: {}\n\
         pillar_merge_lists: {}\n\
         pillar_includes_override_sls: {}",
        dice.pick(&["smart", "recurse", "overwrite"]),
        dice.pick(&[true, false]),
        dice.pick(&[true, false]),
    );
    format!("generated {files:?}{files}")
}

/// Writes YAML whose maps and lists have anchors, and are reused by aliases and merge keys.
struct Aliasing<'a> {
    dice: &'a mut Dice,
    maps: Vec<String>,
    lists: Vec<String>,
}

impl Aliasing<'_> {
    fn value(&mut self, depth: u32) -> String {
        match self.dice.below(10) {
            0..3 if !self.maps.is_empty() => self.map_alias(),
            3 if !self.lists.is_empty() => self.lists[self.dice.below(self.lists.len())].clone(),
            3 | 4 => {
                let first = self.value(0);
                let name = format!("l{}", self.lists.len());
                self.lists.push(format!("*{name} "));
                format!("&{name} [{first}, {}]", self.dice.below(3))
            }
            5 => self.dice.below(100).to_string(),
            _ if depth == 0 => self.dice.below(100).to_string(),
            _ => {
                let entries = self.entries(&["p", "q"], depth - 1).join(", ");
                let name = format!("m{}", self.maps.len());
                self.maps.push(format!("*{name} "));
                format!("&{name} {{ {entries} }}")
            }
        }
    }

    fn map_alias(&mut self) -> String {
        self.maps[self.dice.below(self.maps.len())].clone()
    }

    fn entries(&mut self, keys: &[&str], depth: u32) -> Vec<String> {
        let mut entries = Vec::new();
        for key in keys {
            if self.dice.below(4) > 0 {
                entries.push(format!("{key}: {}", self.value(depth)));
            }
        }
        if !self.maps.is_empty() && self.dice.below(4) == 0 {
            entries.push(format!("<<: {}", self.map_alias()));
        }
        entries
    }
}

/// Generates files with aliases that overlap and include each other, in two environments.
fn case_with_aliases(dice: &mut Dice) -> String {
    let mut files = String::new();
    for name in ["d/a", "d/b", "d/c", "d/e", "dev/f"] {
        let mut yaml = Aliasing { dice, maps: Vec::new(), lists: Vec::new() };
        let mut lines = yaml.entries(&["p", "q", "r"], 2);
        let includes: Vec<_> = (0..dice.pick(&[0, 0, 1, 2, 3]))
            .map(|_| {
                let name = dice.pick(&["d.b", "d.c", "d.e", ".b", ".c", ".e", "d.[ce]"]);
                match dice.below(4) {
                    0 => format!("'{name}': {{key: '{}'}}", dice.pick(&["p", "q:p", "s"])),
                    _ => format!("'{name}'"),
                }
            })
            .collect();
        if name.starts_with("d/") && !includes.is_empty() {
            lines.push(format!("include: [{}]", includes.join(", ")));
        }
        files += &format!("\n--- {name}.sls\n{}", lines.join("\n"));
    }
    files += &format!(
        "\n--- top.sls\n{{base: {{'*': [{}]}}, dev: {{'*': [f]}} }}",
        dice.pick(&["d.a, d.b", "d.c, d.a", "d.e, d.c, d.b, d.a", "d.*"])
    );
    files += &format!(
        "\n\
         --- master\n\
         pillar_roots: {{base: [$PILLAR], dev: [$PILLAR/dev]}}\n\
         env_order: {}\n\
         pillar_source_merging_strategy: {}\n\
         pillar_merge_lists: {}\n\
         pillar_includes_override_sls: {}",
        dice.pick(&["[]", "[dev, base]"]),
        dice.pick(&["smart", "recurse", "none", "overwrite"]),
        dice.pick(&[true, false]),
        dice.pick(&[true, false]),
    );
    format!("either: {files:?}{files}")
}

/// A failed top file is reported in the words of whoever rendered it, and Salt may repeat itself.
pub(crate) fn comparable(mut pillar: Json) -> Json {
    if let Some(Json::Array(errors)) = pillar.get_mut("_errors") {
        for error in errors.iter_mut() {
            *error = error.as_str().unwrap().lines().next().into();
        }
        errors.dedup();
    }
    pillar
}

fn pillars_are_salts_or_are_refused_by_name(stock: Stock) {
    let mut dice = Dice(4);
    let generated: Vec<_> = (0..40).map(|_| generated_case(&mut dice)).collect();
    let written = CASES.trim_end().split("\n=== ").skip(1);
    compare(stock, written.chain(generated.iter().map(String::as_str)));
}

/// `SALTERN_PILLAR_CASES` asks for a longer run.
fn what_aliases_share_is_merged_as_in_salt(stock: Stock) {
    let count = std::env::var("SALTERN_PILLAR_CASES").map_or(80, |count| count.parse().unwrap());
    let mut dice = Dice(stock.series.into());
    let cases: Vec<_> = (0..count).map(|_| case_with_aliases(&mut dice)).collect();
    let native = compare(stock, cases.iter().map(String::as_str));
    assert!(native * 10 >= count * 8, "only {native} of {count} were compiled natively");
}

fn git_and_overrides_merge_into_what_aliases_share(stock: Stock) {
    let site = stock.site("");
    site.lend(&["git"]);
    site.write("pillar/top.sls", "base: {'*': [a], 'I@git:*': [matched]}");
    site.write("pillar/a.sls", "shop: &site {tls: {port: 443}, l: [a]}\nblog: {<<: *site}");
    site.write("pillar/matched.sls", "matched: true");
    let first = "shop: {tls: {port: 8443}}\ndb: &db {n: 1}\nreplica: *db";
    Repository::new(&site, "first", &[("top.sls", "base: {'*': [a]}"), ("a.sls", first)]);
    // A glob finds files behind a link that stays inside the repository.
    let files =
        [("top.sls", "base: {'*': ['linked.*']}"), ("real/a.sls", "db: {n: 2}\nshop: {l: [git]}")];
    let second = Repository::new(&site, "second", &files);
    std::os::unix::fs::symlink("real", site.path("second/linked")).unwrap();
    second.commit("master", &[]);
    let settings = indoc! {"
        pillar_roots: {base: [$ROOT/pillar]}
        pillar_merge_lists: true
        ext_pillar: [{git: ['master file://$ROOT/first']}, {git: ['master file://$ROOT/second']}]"};
    site.write("stock/master", &format!("root_dir: $ROOT/stock\nid: master\n{settings}"));
    site.configure(settings);
    let master = site.start();
    let overrides = json!({ "shop": { "l": ["given"] } });
    let request = map! { "grains" => map! {}, "pillar_override" => Value::from_json(&overrides) };
    let ours = master.minion("web1").ask("_pillar", request).to_json();
    assert_eq!(ours["blog"]["tls"], json!({ "port": 8443 }));
    assert_eq!(ours["replica"]["n"], 2);
    let question = json!({
        "ask": "pillar",
        "directory": site.path("stock"),
        "minion": "web1",
        "grains": {},
        "pillar_override": overrides,
    });
    assert_eq!([ours], *stock.ask(&[question]));
}

fn a_change_to_grains_reaches_git_only_where_it_does_in_salt(stock: Stock) {
    let settings =
        "pillar_roots: {base: [$ROOT/pillar]}\next_pillar: [{git: ['master file://$ROOT/repo']}]";
    let site = stock.plugin_site(settings);
    site.lend(&["git"]);
    site.write("stock/master", &format!("root_dir: $ROOT/stock\nid: master\n{settings}"));
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write(
        "pillar/a.sls",
        "{% do grains.roles.append('db') %}{% do grains.update(tier=1) %}\n\
         local: {roles: {{ grains.roles }}, tier: {{ grains.tier }} }",
    );
    let files = [
        ("top.sls", "base: {'*': [b]}"),
        ("b.sls", "git: [{{ grains.roles }}, {{ grains.get('tier') }}]"),
    ];
    Repository::new(&site, "repo", &files);
    let master = site.start();
    let request = map! { "grains" => map! { "roles" => Value::from_iter(["web"]) } };
    let ours = master.minion("web1").ask("_pillar", request).to_json();
    assert_eq!(ours["local"]["roles"], json!(["web", "db"]));
    let question = json!({
        "ask": "pillar",
        "directory": site.path("stock"),
        "minion": "web1",
        "grains": { "roles": ["web"] },
    });
    assert_eq!([ours], *stock.ask(&[question]));
}

/// Compares each case with Salt, and returns the number of cases that were compiled natively.
fn compare<'a>(stock: Stock, cases: impl Iterator<Item = &'a str>) -> usize {
    let site = Site::new("");
    site.write("grains.json", &grains().to_string());
    let mut ours = Vec::new();
    let mut questions = Vec::new();
    for (number, case) in cases.enumerate() {
        let (name, files) = case.split_at(case.find('\n').unwrap());
        lay_out(&site, number, files);
        let dir = site.path(&format!("{number}/etc"));
        let mut show = std::process::Command::new(saltern_tests::binary());
        show.args(["pillar", "show", "web1", "--json", "--grains"]).arg(site.path("grains.json"));
        let shown = saltern_tests::run(show.arg("-c").arg(&dir)).json();
        let is_outside = shown["errors"][0]["outside_subset"] == true;
        if !name.starts_with("either:") {
            assert_eq!(is_outside, name.starts_with("outside:"), "{name}: {shown}");
        }
        if is_outside {
            assert_eq!(
                shown["pillar"].as_object().unwrap().keys().collect::<Vec<_>>(),
                ["_errors"]
            );
            let names_file = shown["pillar"]["_errors"][0].as_str().unwrap().contains(".sls:");
            assert!(names_file || name.starts_with("outside: a whole pillar"), "{name}: {shown}");
        } else {
            ours.push((name, shown));
            questions.push(
                json!({ "ask": "pillar", "directory": dir, "minion": "web1", "grains": grains() }),
            );
        }
    }

    let mut differences = Vec::new();
    for ((name, ours), theirs) in ours.into_iter().zip(stock.ask(&questions)) {
        if comparable(ours["pillar"].clone()) != comparable(theirs.clone()) {
            differences.push(format!(
                "{name}\n  saltern: {} {}\n  Salt:    {theirs}",
                ours["pillar"], ours["errors"]
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    questions.len()
}

/// Tries every text of up to four pieces.
fn scalars_have_the_types_that_salt_gives_them(stock: Stock) {
    let pieces = ["", "0", "1", "8", "59", "_", ".", ":", "-", "+", "e+", "0x", "0b", "inf"];
    let texts = (0..4).fold(vec![String::new()], |texts, _| {
        texts.iter().flat_map(|text| pieces.map(|piece| format!("{text}{piece}"))).collect()
    });
    let documents: std::collections::BTreeSet<_> =
        texts.iter().map(|text| format!("a: {text}")).collect();
    let questions: Vec<_> =
        documents.iter().map(|text| json!({ "ask": "yaml", "text": text })).collect();
    let answers = stock.ask(&questions);
    for (document, theirs) in documents.iter().zip(answers) {
        let ours = saltern_config::yaml::parse(document)
            .map_or(json!({ "error": true }), |value| json!({ "value": value.to_json() }));
        assert_eq!(ours, theirs, "{document}");
    }
}
