//! Generated event text is printed in every kind of place. An injection must be refused, and plain
//! text must not be.
//!
//! The judge knows nothing of the guard. It looks at what the unguarded template gives.

use indoc::{formatdoc, indoc};
use saltern_common::{Map, Value, map};
use saltern_config::{Loaded, yaml};
use saltern_render::{Error, FileSource, Rendered, render_reaction, vet_reaction};
use saltern_tests::{Dice, Site, Stock, on_both_series};
use serde_json::json;

on_both_series!(what_salt_renders_is_held_to_the_same_rules);

/// The places in YAML. Each gives the one argument `say TEXT now`.
const PLACES: [&str; 8] = [
    "\n      - say TEXT now",
    "\n      - \"say TEXT now\"",
    "\n      - 'say TEXT now'",
    " [say TEXT now]",
    " [\"say TEXT now\"]",
    " ['say TEXT now'] # TEXT",
    "\n      - |-\n        say TEXT now",
    "\n      - >-\n        say TEXT now",
];
/// The ways to print in Jinja. Each prints the text as it is.
const PRINTS: [&str; 5] = [
    "{{ data.text }}",
    "{{ data.text[:2] }}{{ data.text[2:] }}",
    "{{ same(data.text) }}",
    "{% set kept %}{{ data.text }}{% endset %}{{ kept }}",
    "{% filter default('') %}{{ data.text }}{% endfilter %}",
];
const MACRO: &str = "{% macro same(text) %}{{ text }}{% endmacro %}";
const PIECES: [&str; 40] = [
    "a",
    "ok",
    "é",
    "1",
    " ",
    ": ",
    ":",
    "- ",
    "-",
    " #",
    "#",
    "\"",
    "'",
    "''",
    "\\",
    "\\\"",
    "\\n",
    "\\x2a",
    ",",
    ", ",
    "[",
    "]",
    "{",
    "}",
    "&a ",
    "*a",
    "!",
    "? ",
    "|",
    "%",
    "\t",
    "\n",
    "\r\n",
    "\n        ",
    "\n      - ",
    "\n    - tgt: x",
    "\ny: z",
    "\", \"",
    "', '",
    "], tgt: [",
];

struct NoFiles;

impl FileSource for NoFiles {
    fn environments(&self) -> Vec<(&str, bool)> {
        Vec::new()
    }

    fn read(&self, _: &str, _: &str) -> std::io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn list(&self, _: &str) -> std::io::Result<Vec<String>> {
        Ok(Vec::new())
    }
}

#[derive(Debug)]
struct Case {
    template: String,
    text: String,
    /// The template, with the text pasted in.
    pasted: String,
    /// The text is printed in two halves, between which an escape may be cut.
    is_halved: bool,
}

#[derive(Default, Debug)]
struct Tally {
    injections: usize,
    plain_texts: usize,
}

fn reaction(argument: &str) -> String {
    formatdoc! {"
        x:
          local.test.arg:
            - tgt: web1
            - arg:{argument}
            - ret: end
    "}
}

fn generate(dice: &mut Dice) -> Case {
    let text: String = (0..=dice.below(4)).map(|_| dice.pick(&PIECES)).collect();
    let body = reaction(dice.pick(&PLACES));
    let print = dice.pick(&PRINTS);
    let template = MACRO.to_owned() + &body.replace("TEXT", print);
    let template = match dice.below(6) {
        0 => format!("{{% load_yaml as all %}}{template}{{% endload %}}{{{{ all | json }}}}"),
        _ => template,
    };
    Case { template, pasted: body.replace("TEXT", &text), text, is_halved: print == PRINTS[1] }
}

/// Returns the argument, if all else in `document` is as the template's author wrote it.
fn sole_argument(document: &Value) -> Option<&str> {
    let options = document.field("x").field("local.test.arg").as_list()?;
    let argument = options.get(1)?.field("arg").as_list()?.first()?.as_str()?;
    let quoted = format!(" [{}]", json!(argument));
    let is_intact = argument.starts_with("say") && argument.ends_with("now");
    (is_intact && yaml::parse(&reaction(&quoted)).ok()? == *document).then_some(argument)
}

impl Tally {
    /// `unguarded` is what the template gives when nothing checks it.
    fn judge(&mut self, case: &Case, unguarded: &Value, guarded: Result<Rendered, Error>) {
        let guarded = guarded.map(|rendered| Value::from(rendered.reactions));
        match sole_argument(unguarded) {
            None => {
                assert!(guarded.is_err(), "{case:#?} gave {guarded:?}");
                if !unguarded.is_nil() {
                    self.injections += 1;
                }
            }
            Some(argument) if argument == format!("say {} now", case.text) => {
                assert_eq!(guarded.as_ref(), Ok(unguarded), "{case:#?}");
                self.plain_texts += 1;
            }
            // YAML has folded a line or read an escape, inside the one value.
            Some(_) if !case.is_halved && !case.text.contains(['#', '"', '\\']) => {
                assert_eq!(guarded.as_ref(), Ok(unguarded), "{case:#?}");
            }
            Some(_) => assert!(guarded.is_err() || guarded.as_ref() == Ok(unguarded), "{case:#?}"),
        }
    }
}

fn native(loaded: &Loaded, template: &str, data: &Map) -> Result<Rendered, Error> {
    let file = ("r.sls", template.into());
    render_reaction(&loaded.config, &loaded.resolved, &NoFiles, file, "app/up", data)
}

fn loaded() -> Loaded {
    Loaded::read(&Site::new("").path("etc")).unwrap()
}

#[test]
fn every_injection_is_refused_and_no_plain_text_is() {
    let loaded = loaded();
    let mut dice = Dice(4);
    let mut tally = Tally::default();
    for case in (0..5000).map(|_| generate(&mut dice)) {
        let guarded = native(&loaded, &case.template, &map! { "text" => &case.text });
        tally.judge(&case, &yaml::parse(&case.pasted).unwrap_or_default(), guarded);
    }
    assert!(tally.injections > 150 && tally.plain_texts > 1500, "{tally:?}");
}

/// An argument, the event's `text` in JSON, and the argument that results, unless it is refused.
const EXAMPLES: [(&str, &str, Option<&str>); 21] = [
    ("{{ data.text }}", r#"["a: b", "it's", 1]"#, Some(r#"["a: b", "it's", 1]"#)),
    ("{{ data.text }}", r#"{"k": "a #b"}"#, Some(r#"{"k": "a #b"}"#)),
    ("\"{{ data.text }}\"", r#"["a: b"]"#, Some(r#""['a: b']""#)),
    (
        "{{ {'own': 1, 'v': data.text} | yaml(False) | indent(8) }}",
        r#""a: b""#,
        Some(r#"{"own": 1, "v": "a: b"}"#),
    ),
    ("\"echo {{ data.text | yaml_squote }}\"", r#""a: b""#, Some(r#""echo 'a: b'""#)),
    ("{% set own = 'k: v' %}{{ own }}", r#""plain""#, Some(r#"{"k": "v"}"#)),
    ("{{ 'k: v' if data.text else 'w' }}", r#""plain""#, Some(r#"{"k": "v"}"#)),
    (
        "{% set line %}echo {{ data.text }}{% endset %}{{ line | json }}",
        r#""a: b""#,
        Some(r#""echo a: b""#),
    ),
    (
        "{% set line %}echo {{ data.text }}{% endset %}{{ line | yaml }}",
        r#""a""#,
        Some(r#""echo a""#),
    ),
    (
        "{{ data.text | yaml(False) | indent(8) }}",
        r#"{"a": 1, "b": 2}"#,
        Some(r#"{"a": 1, "b": 2}"#),
    ),
    ("user:{{ data.text }}", r#"{"k": 1}"#, None),
    ("a{{ data.text }}#b", r#"" ""#, None),
    ("a{{ data.text }}b", r#"" ""#, Some(r#""a b""#)),
    ("{{ data.text }}", r#"["x\"', 'y"]"#, None),
    ("echo {{ data.text }}", r#"{"runas": "root"}"#, None),
    ("{{ data.text }} --dry-run", r#""x #""#, None),
    ("{{ data.text }}", r#""&a b""#, None),
    ("{{ data.text }}", r#""'b'""#, None),
    ("user:{{ data.text }}", r#"" root""#, None),
    ("user:{{ data.text }}", r#""""#, None),
    ("{{ data.text | base64_decode }}", r#""YTogYg==""#, None),
];

/// Only Salt has these filters.
const EXAMPLES_FOR_SALT: [(&str, &str, Option<&str>); 3] = [
    ("{{ data.text | e }}", r#""a=b""#, Some(r#""a=b""#)),
    ("{{ data.text | e }}", r#""runas: root""#, None),
    ("{{ data.text | escape | trim }} --dry-run", r#""x #""#, None),
];

fn example(argument: &str, text: &str) -> (String, Map) {
    let text = Value::from_json(&serde_json::from_str(text).unwrap());
    (reaction(&format!("\n      - {argument}")), map! { "text" => text })
}

#[track_caller]
fn assert_gives(guarded: Result<Rendered, Error>, expected: Option<&str>, template: &str) {
    let expected = expected.map(|json| yaml::parse(&reaction(&format!(" [{json}]"))).unwrap());
    assert_eq!(guarded.ok().map(|rendered| rendered.reactions.into()), expected, "{template}");
}

#[test]
fn lists_filters_and_spaces_are_judged_by_what_they_do() {
    let loaded = loaded();
    for (argument, text, expected) in EXAMPLES {
        let (template, data) = example(argument, text);
        assert_gives(native(&loaded, &template, &data), expected, &template);
    }
    let data = map! { "a" => "x: y", "b" => "x: y" };
    let two_lines = reaction("\n      - '{{ data.a }}'\n      - {{ data.b }}");
    assert_eq!(native(&loaded, &two_lines, &data).err().unwrap().line, Some(6));
}

#[test]
fn block_yaml_that_is_not_indented_adds_no_reaction() {
    let template = indoc! {"
        x:
          local.test.arg:
            - tgt: web1
            - arg:
              - {{ data.text | yaml(False) }}"};
    let text = yaml::parse("{a: 1, z: {local.cmd.run: [tgt: db1, arg: [id]]}}").unwrap();
    let refusal = native(&loaded(), template, &map! { "text" => text }).err().unwrap();
    assert!(refusal.to_string().contains("r.sls:5: event data"), "{refusal}");
}

#[test]
fn a_block_that_only_salt_can_work_on_goes_to_salt_whatever_the_event_holds() {
    let argument = "{% set line %}{{ data.text }}{% endset %}{{ line.upper() | json }}";
    for text in [r#""a""#, r#""a: b""#] {
        let (template, data) = example(argument, text);
        assert!(native(&loaded(), &template, &data).err().unwrap().outside, "{text}");
    }
}

fn what_salt_renders_is_held_to_the_same_rules(stock: Stock) {
    let site = stock.site("");
    let mut dice = Dice(stock.series.into());
    let cases: Vec<_> = (0..400).map(|_| generate(&mut dice)).collect();
    let generated = cases.iter().map(|case| (case.template.clone(), map! { "text" => &case.text }));
    let examples = [&EXAMPLES[..], &EXAMPLES_FOR_SALT].concat();
    let written = examples.iter().map(|(argument, text, _)| example(argument, text));
    let inputs: Vec<_> = generated.chain(written).collect();
    let question = |(index, (template, data)): (usize, &(String, Map))| {
        let path = site.path(&format!("{index}.sls"));
        std::fs::write(&path, template).unwrap();
        json!({ "ask": "rendered", "path": path, "data": data.to_json() })
    };
    let questions: Vec<_> = inputs.iter().enumerate().map(question).collect();
    let answers = super::ask_salt(stock, &site, &questions);

    let mut tally = Tally::default();
    for (index, ((template, data), answer)) in inputs.iter().zip(&answers).enumerate() {
        let answer = Value::from_json(answer);
        let guarded = vet_reaction(("r.sls", template.as_bytes()), "app/up", data, &answer);
        match cases.get(index) {
            Some(case) => tally.judge(case, answer.field("reactions"), guarded),
            None => assert_gives(guarded, examples[index - cases.len()].2, template),
        }
    }
    assert!(tally.injections > 10 && tally.plain_texts > 100, "{tally:?}");
}
