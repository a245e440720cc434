//! Jinja with Python's semantics, over minijinja's parser.
//!
//! minijinja's own evaluator is only close to Jinja, and a small difference gives a wrong pillar.
//! This evaluator lists the operations whose result is known to be the same, and refuses all
//! others.

mod addresses;
mod arguments;
mod budget;
mod collections;
mod dates;
mod expressions;
mod filters;
mod format;
mod functions;
mod guard;
mod inherited;
mod lookup;
mod loops;
mod matching;
mod merging;
mod methods;
mod modules;
mod object;
mod operators;
mod predicates;
mod python;
mod regexes;
mod renderer;
mod salt;
mod sequences;
mod statements;
mod tags;
mod templates;
mod text;
mod yaml;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use minijinja::machinery::ast;
use saltern_common::{Map, Value, map};
use typed_arena::Arena;

pub(crate) use budget::{Budget, ITEM_BYTES, MAX_DEPTH};
pub(crate) use guard::Guard;
use inherited::{Inherited, Origin};
use object::Object;
pub(crate) use renderer::Renderer;
pub(crate) use salt::Salt;
pub(crate) use tags::standardize;
pub(crate) use templates::Imports;
use templates::{Import, Parsed};

use crate::error::Result;

pub(crate) struct Template<'a> {
    pub(crate) environment: &'a str,
    pub(crate) path: &'a str,
    pub(crate) source: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

    let variables = reachable_variables(renderer, template, globals);
    let mut inherited = Inherited::default();
    // A reaction has no grains, and its variables are its own.
    if renderer.salt.grains.is_some() {
        for (name, value) in &variables {
            let origin = match name.as_str() {
                "grains" => Origin::Grains,
                "pillar" => Origin::Pillar,
                _ => Origin::Defaults,
            };
            inherited.add(origin, value);
        }
    }

    let paths = Arena::new();
    let trees = Arena::new();
    let mut evaluator = Evaluator {
        renderer,
        environment: template.environment,
        whitespace,
        paths: &paths,
        trees: &trees,
        scopes: vec![Scope { variables, ..Scope::default() }],
        scope: GLOBALS,
        pinned_scopes: 1,
        macros: Vec::new(),
        templates: HashMap::new(),
        modules: HashMap::new(),
        inherited,
        location: globals.pick(&["tplfile", "tpldir", "tpldot"]),
        source: TemplateSource { path: "", text: "" },
        depth: 0,
        changes: 0,
        folded: HashMap::new(),
    };
    let parsed =
        templates::parse_once(template.path, template.source, whitespace, &renderer.budget)?;
    let mut output = evaluator.run(template.path, parsed, GLOBALS)?.output.to_string();

    // Jinja drops the last newline, and Salt puts it back.
    if template.source.ends_with('\n') {
        output.push('\n');
    }
    Ok(output)
}

/// Copies only the variables that the template can reach: by name, or through another template.
fn reachable_variables(
    renderer: &Renderer<'_>,
    template: &Template<'_>,
    globals: &Map,
) -> HashMap<String, Object> {
    let loads_others = ["import", "include"].iter().any(|tag| template.source.contains(tag));
    let is_reachable = |name: &str| loads_others || template.source.contains(name);

    let mut variables = HashMap::new();
    for (name, value) in globals.iter() {
        if let Some(name) = name.as_str()
            && is_reachable(name)
        {
            variables.insert(name.into(), value.into());
        }
    }
    renderer.salt.add_globals(&mut variables, is_reachable);
    variables
}

/// Whether saltern has this function of Salt's, for its usual arguments.
pub(crate) fn has_function(name: &str) -> bool {
    [&salt::DATA_FUNCTIONS[..], &functions::NAMES, &matching::NAMES]
        .iter()
        .any(|names| names.contains(&name))
}

/// Returns the variables that tell a template where it is.
pub(crate) fn location(path: &str, dir: &str) -> Map {
    map! {
        "tplfile" => path,
        "tpldir" => if dir.is_empty() { "." } else { dir },
        "tpldot" => dir.replace('/', "."),
    }
}

/// An index into [`Evaluator::scopes`]. A macro and its scope refer to each other, so counted
/// references would leak.
type ScopeId = usize;
const GLOBALS: ScopeId = 0;

#[derive(Default)]
struct Scope {
    variables: HashMap<String, Object>,
    /// The names that a module has only imported, and therefore does not export.
    imported: Vec<String>,
    parent: Option<ScopeId>,
}

/// The template that a piece of syntax is from.
#[derive(Clone, Copy)]
struct TemplateSource<'a> {
    path: &'a str,
    text: &'a str,
}

#[derive(Clone, Copy)]
struct Macro<'a> {
    definition: &'a ast::Macro<'a>,
    scope: ScopeId,
    source: TemplateSource<'a>,
}

/// A template that has run.
#[derive(Clone)]
struct Module {
    output: Rc<str>,
    /// The scope that holds the template's variables and macros.
    scope: ScopeId,
}

/// A template that has run for another one, and its file.
type Loaded = (Module, Rc<Import>);

/// The state of rendering one file, with all that it imports and includes.
struct Evaluator<'a> {
    renderer: &'a Renderer<'a>,
    environment: &'a str,
    whitespace: Whitespace,
    /// These two keep the loaded templates alive, for the macros that borrow from them.
    paths: &'a Arena<String>,
    trees: &'a Arena<Arc<Parsed>>,
    scopes: Vec<Scope>,
    scope: ScopeId,
    /// How many scopes must stay, because a macro or a module holds the last of them.
    pinned_scopes: usize,
    macros: Vec<Macro<'a>>,
    /// The path of each loaded template, by the name under which it was first asked for.
    templates: HashMap<String, String>,
    /// Each template that has run without context, by name.
    modules: HashMap<String, Loaded>,
    inherited: Inherited,
    /// `tplfile`, `tpldir` and `tpldot`. Salt's loader changes these for all templates as it loads
    /// each one.
    location: Map,
    /// The template that is running.
    source: TemplateSource<'a>,
    depth: usize,
    /// How often a list, a dict or a namespace may have been changed.
    changes: usize,
    /// What Python has given for each filter on constants, by the address of its syntax.
    folded: HashMap<*const (), Value>,
}
