//! saltern's pillar beside stock Salt's, for the same files.

use saltern_tests::{Dice, Site, Stock, on_both_series};
use serde_json::{Value as Json, json};

on_both_series!(
    pillars_are_salts_or_are_refused_by_name,
    scalars_have_the_types_that_salt_gives_them
);

const CASES: &str = include_str!("../cases/pillar.txt");

fn grains() -> Json {
    json!({ "os": "Debian", "roles": ["web", "db"], "ipv4": ["10.1.2.3"], "disks": { "sda": { "size": 40 }, "sdb": { "size": 8 } } })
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
    let value = |dice: &mut Dice| match dice.below(if depth == 0 { 3 } else { 5 }) {
        0 => dice
            .pick(&[
                "1",
                "x",
                "null",
                "{{ sls }}",
                "{{ grains.os | lower }}",
                "{{ n | default(0) }}",
            ])
            .into(),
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

/// Four files that overlap and include each other, under some top file and way of merging.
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
        "\n--- master\npillar_source_merging_strategy: {}\npillar_merge_lists: {}\npillar_includes_override_sls: {}",
        dice.pick(&["smart", "recurse", "overwrite"]),
        dice.pick(&[true, false]),
        dice.pick(&[true, false]),
    );
    format!("generated {files:?}{files}")
}

/// A failed top file is reported in the words of whoever rendered it, and Salt may repeat itself.
fn comparable(mut pillar: Json) -> Json {
    if let Some(Json::Array(errors)) = pillar.get_mut("_errors") {
        errors.iter_mut().for_each(|error| *error = error.as_str().unwrap().lines().next().into());
        errors.dedup();
    }
    pillar
}

fn pillars_are_salts_or_are_refused_by_name(stock: Stock) {
    let site = Site::new("");
    site.write("grains.json", &grains().to_string());
    let (mut ours, mut questions) = (Vec::new(), Vec::new());
    let mut dice = Dice(4);
    let generated: Vec<_> = (0..40).map(|_| generated_case(&mut dice)).collect();
    let written = CASES.trim_end().split("\n=== ").skip(1);
    for (number, case) in written.chain(generated.iter().map(String::as_str)).enumerate() {
        let (name, files) = case.split_at(case.find('\n').unwrap());
        lay_out(&site, number, files);
        let dir = site.path(&format!("{number}/etc"));
        let mut show = std::process::Command::new(saltern_tests::binary());
        let shown = saltern_tests::run(
            show.args(["pillar", "show", "web1", "--json", "--grains"])
                .arg(site.path("grains.json"))
                .arg("-c")
                .arg(&dir),
        )
        .json();
        let is_outside = shown["errors"][0]["outside_subset"] == true;
        assert_eq!(is_outside, name.starts_with("outside:"), "{name}: {shown}");
        if is_outside {
            assert_eq!(
                shown["pillar"].as_object().unwrap().keys().collect::<Vec<_>>(),
                ["_errors"]
            );
            assert!(
                shown["pillar"]["_errors"][0].as_str().unwrap().starts_with("a.sls"),
                "{name}: {shown}"
            );
        } else {
            ours.push((name, shown));
            questions.push(
                json!({ "ask": "pillar", "directory": dir, "minion": "web1", "grains": grains() }),
            );
        }
    }
    let differences: Vec<_> = (ours.into_iter().zip(stock.ask(&questions)))
        .filter(|((_, ours), theirs)| {
            comparable(ours["pillar"].clone()) != comparable(theirs.clone())
        })
        .map(|((name, ours), theirs)| {
            format!("{name}\n  saltern: {} {}\n  Salt:    {theirs}", ours["pillar"], ours["errors"])
        })
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// Every text of up to four of these pieces.
fn scalars_have_the_types_that_salt_gives_them(stock: Stock) {
    let pieces = ["", "0", "1", "8", "59", "_", ".", ":", "-", "+", "e+", "0x", "0b", "inf"];
    let texts = (0..4).fold(vec![String::new()], |texts, _| {
        texts.iter().flat_map(|text| pieces.map(|piece| format!("{text}{piece}"))).collect()
    });
    let documents: std::collections::BTreeSet<_> =
        texts.iter().map(|text| format!("a: {text}")).collect();
    let answers = stock.ask(
        &documents.iter().map(|text| json!({ "ask": "yaml", "text": text })).collect::<Vec<_>>(),
    );
    for (document, theirs) in documents.iter().zip(answers) {
        let ours = saltern_config::yaml::parse(document)
            .map_or(json!({ "error": true }), |value| json!({ "value": value.to_json() }));
        assert_eq!(ours, theirs, "{document}");
    }
}
