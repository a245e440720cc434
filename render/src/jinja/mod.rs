//! Jinja with Python's semantics, over minijinja's parser.
//!
//! minijinja's own evaluator is close to Jinja, and close gives wrong pillars. This one lists the
//! operations whose result it is sure of, and refuses all others.

mod arguments;
mod budget;
mod cursor;
mod expressions;
mod filters;
mod format;
mod guard;
mod inherited;
mod loops;
mod methods;
mod modules;
mod object;
mod operators;
mod predicates;
mod salt;
mod sequences;
mod statements;
mod tags;
mod yaml;

use std::collections::HashMap;

use minijinja::machinery::ast;
use saltern_common::{Map, map};
use typed_arena::Arena;

pub(crate) use budget::{Budget, ITEM_BYTES, MAX_DEPTH};
pub(crate) use guard::Guard;
use inherited::{Inherited, Origin};
use object::Object;
pub(crate) use salt::Salt;
pub(crate) use tags::standardize;

use crate::error::Result;
use crate::sls::Renderer;

pub(crate) struct Template<'a> {
    pub(crate) environment: &'a str,
    pub(crate) path: &'a str,
    pub(crate) source: &'a str,
}

#[derive(Clone, Copy)]
pub(crate) struct Whitespace {
    pub(crate) trim_blocks: bool,
    pub(crate) lstrip_blocks: bool,
}

pub(crate) fn render(
    renderer: &Renderer<'_>,
    template: &Template<'_>,
    globals: &Map,
    whitespace: Whitespace,
) -> Result<String> {
    if !["{{", "{%", "{#", "#jinja2:"].iter().any(|mark| template.source.contains(mark)) {
        return Ok(template.source.into());
    }
    let (texts, trees) = (Arena::new(), Arena::new());
    // A variable is copied in only if it can be reached: by its name, or from another template.
    let loads_others = ["import", "include"].iter().any(|tag| template.source.contains(tag));
    let is_reachable = |name: &str| loads_others || template.source.contains(name);
    let mut variables: HashMap<String, Object> = globals
        .iter()
        .filter_map(|(name, value)| {
            Some((name.as_str().filter(|name| is_reachable(name))?.into(), value.into()))
        })
        .collect();
    variables.extend(renderer.salt.globals(is_reachable));
    let mut inherited = Inherited::default();
    // A reaction has no grains, and its variables are its own.
    for (name, value) in variables.iter().filter(|_| renderer.salt.grains.is_some()) {
        let origin = match name.as_str() {
            "grains" => Origin::Grains,
            "pillar" => Origin::Pillar,
            _ => Origin::Defaults,
        };
        inherited.add(origin, value);
    }
    let mut evaluator = Evaluator {
        renderer,
        environment: template.environment,
        whitespace,
        texts: &texts,
        trees: &trees,
        scopes: vec![Scope { variables, ..Scope::default() }],
        scope: GLOBALS,
        pinned_scopes: 1,
        macros: Vec::new(),
        templates: HashMap::new(),
        modules: HashMap::new(),
        inherited,
        location: globals.pick(&["tplfile", "tpldir", "tpldot"]),
        unit: Unit { path: "", source: "" },
        depth: 0,
        changes: 0,
    };
    let mut output = evaluator.run(template.path, template.source, GLOBALS)?.0;
    // Jinja drops the last newline, and Salt puts it back.
    output.extend(template.source.ends_with('\n').then_some('\n'));
    Ok(output)
}

/// The variables that tell a template where it is.
pub(crate) fn location(path: &str, dir: &str) -> Map {
    map! { "tplfile" => path, "tpldir" => if dir.is_empty() { "." } else { dir }, "tpldot" => dir.replace('/', ".") }
}

/// An index into [`Evaluator::scopes`]. A macro and its scope refer to each other, and indices
/// cannot leak.
type ScopeId = usize;
const GLOBALS: ScopeId = 0;

#[derive(Default)]
struct Scope {
    variables: HashMap<String, Object>,
    /// What a module has only imported, it does not export.
    imported: Vec<String>,
    parent: Option<ScopeId>,
}

/// The template that a piece of syntax is from.
#[derive(Clone, Copy)]
struct Unit<'a> {
    path: &'a str,
    source: &'a str,
}

#[derive(Clone, Copy)]
struct Macro<'a> {
    definition: &'a ast::Macro<'a>,
    scope: ScopeId,
    unit: Unit<'a>,
}

struct Evaluator<'a, 'text> {
    renderer: &'a Renderer<'a>,
    environment: &'a str,
    whitespace: Whitespace,
    texts: &'text Arena<String>,
    trees: &'a Arena<ast::Stmt<'text>>,
    scopes: Vec<Scope>,
    scope: ScopeId,
    /// So many scopes must stay, because a macro or a module holds the last of them.
    pinned_scopes: usize,
    macros: Vec<Macro<'a>>,
    /// The path of each template that has been loaded, by the name that it was first asked for with.
    templates: HashMap<String, String>,
    /// The output and the values of each template that has run without context.
    modules: HashMap<String, (String, ScopeId)>,
    inherited: Inherited,
    /// Salt's loader changes these for all templates as it loads each one.
    location: Map,
    unit: Unit<'a>,
    depth: usize,
    /// How often a list, a dict or a namespace may have been changed.
    changes: usize,
}
