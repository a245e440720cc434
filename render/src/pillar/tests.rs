//! To Python, `1`, `1.0` and `true` are one key, wherever keys are compared.

use std::{fs, io};

use saltern_common::{Map, MinionId, Value};
use saltern_config::{Loaded, yaml};

use super::{Request, compile};
use crate::FileSource;

/// The files `a.sls` and `b.sls`, which every minion gets.
struct TwoFiles([&'static str; 2]);

impl FileSource for TwoFiles {
    fn environments(&self) -> Vec<(&str, bool)> {
        vec![("base", true)]
    }

    fn read(&self, _environment: &str, path: &str) -> io::Result<Option<Vec<u8>>> {
        let text = match path {
            "top.sls" => "base: {'*': [a, b]}",
            "a.sls" => self.0[0],
            "b.sls" => self.0[1],
            _ => return Ok(None),
        };
        Ok(Some(text.into()))
    }

    fn list(&self, _environment: &str) -> io::Result<Vec<String>> {
        Ok(vec!["top.sls".into(), "a.sls".into(), "b.sls".into()])
    }
}

fn assert_pillar(strategy: &str, files: [&'static str; 2], expected: &str) {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().display();
    let settings = format!("root_dir: {root}\npillar_source_merging_strategy: {strategy}\n");
    fs::write(dir.path().join("master"), settings).unwrap();
    let loaded = Loaded::read(dir.path()).unwrap();

    let request = Request {
        minion: &MinionId::parse("web1").unwrap(),
        grains: &Map::new().into(),
        saltenv: None,
        pillarenv: None,
        overrides: &Map::new(),
    };
    let compiled = compile(&loaded.config, &loaded.resolved, &TwoFiles(files), &request);
    assert_eq!(Value::Map(compiled.pillar), yaml::parse(expected).unwrap());
}

#[test]
fn a_template_finds_a_float_key_by_an_equal_integer() {
    let template = "{% set table = '{1.0: found}' | load_yaml %}key: {{ table[1] }}";
    assert_pillar("recurse", [template, ""], "key: found");
}

#[test]
fn filter_by_merges_equal_keys() {
    let template = "{% set table = {'default': {1: {'a': 1} } } %}
        {% set row = salt['grains.filter_by'](table, merge={true: {'b': 2} }) %}
        key: {{ row[1] | json }}";
    assert_pillar("recurse", [template, ""], "key: {a: 1, b: 2}");
}

#[test]
fn filter_by_takes_no_base_that_is_false() {
    let template = "{% set table = {0: {'a': 1}, 'default': {'b': 2} } %}
        key: {{ salt['grains.filter_by'](table, base=0) | json }}";
    assert_pillar("recurse", [template, ""], "key: {b: 2}");
}

#[test]
fn equal_keys_merge_in_a_map_that_aliases_share() {
    let files = ["x: &shared {1: {a: 1}}\ny: *shared", "x: {true: {b: 2}}"];
    assert_pillar("recurse", files, "x: {1: {a: 1, b: 2}}\ny: {1: {a: 1, b: 2}}");
}

#[test]
fn overwrite_replaces_the_value_of_an_equal_key() {
    assert_pillar("overwrite", ["1: {a: 1}", "true: {b: 2}"], "1: {b: 2}");
}
