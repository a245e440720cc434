//! A file of Jinja and YAML, rendered as a pillar and as a reaction.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{io, thread};

use saltern_common::{Map, MinionId, Value, map};
use saltern_config::Loaded;
use saltern_render::{FileSource, Request, STACK_SIZE, compile, render_reaction};

static SITE: LazyLock<Loaded> = LazyLock::new(|| Loaded::read(Path::new("fuzz/site")).unwrap());

/// A tree in which every minion gets `a.sls`, which has this content.
struct Tree<'a>(&'a [u8]);

impl FileSource for Tree<'_> {
    fn environments(&self) -> Vec<(&str, bool)> {
        vec![("base", true)]
    }

    fn read(&self, _: &str, path: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(match path {
            "top.sls" => Some("base: {'*': [a]}".into()),
            "a.sls" => Some(self.0.into()),
            "map.jinja" => Some("{% set ports = {'web': 80} %}".into()),
            _ => None,
        })
    }

    fn list(&self, _: &str) -> io::Result<Vec<String>> {
        Ok(["a.sls", "map.jinja", "top.sls"].map(Into::into).into())
    }
}

fn render(content: &[u8]) {
    let Loaded { config, resolved, .. } = &*SITE;
    let tree = Tree(content);
    let data = map! { "id" => "wéb", "number" => 7, "roles" => Value::from_iter(["a", "b"]) };
    let request = Request {
        minion: &MinionId::parse("web").unwrap(),
        grains: &data.clone().into(),
        saltenv: None,
        pillarenv: None,
        overrides: &Map::new(),
    };
    compile(config, resolved, &tree, &request);
    let _ = render_reaction(config, resolved, &tree, ("a.sls", content.into()), "a/b", &data);
}

libfuzzer_sys::fuzz_target!(|content: &[u8]| {
    thread::scope(|scope| {
        let as_in_a_worker = thread::Builder::new().stack_size(STACK_SIZE);
        as_in_a_worker.spawn_scoped(scope, || render(content)).unwrap();
    });
});
