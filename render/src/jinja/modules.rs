//! Other templates: `import`, `from`, `include`, and the macros that they bring.

use std::sync::Arc;

use minijinja::machinery::Span;
use minijinja::machinery::ast::{BinOpKind, Expr, FromImport, Import, Include, Spanned};
use saltern_common::python;

use super::arguments::Arguments;
use super::object::Object;
use super::templates::Parsed;
use super::{Evaluator, GLOBALS, Loaded, Module, ScopeId, TemplateSource, filters, location, tags};
use crate::error::{Error, Result, unsupported};

/// Whether a loaded template sees the variables of the template that loads it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Context {
    With,
    Without,
}

impl<'a> Evaluator<'a> {
    /// Renders a template in a scope of its own, which is kept for the templates that import it.
    pub(super) fn run(
        &mut self,
        path: &str,
        parsed: Arc<Parsed>,
        parent: ScopeId,
    ) -> Result<Module> {
        let path = self.paths.alloc(path.into()).as_str();
        let parsed = &*self.trees.alloc(parsed);
        let source = parsed.borrow_owner();
        let tree = parsed.borrow_dependent();

        let outer = std::mem::replace(&mut self.source, TemplateSource { path, text: source });
        let rendered = self.scoped(parent, |this| {
            this.pinned_scopes = this.scopes.len();
            let mut output = String::new();
            this.block(std::slice::from_ref(tree), &mut output)?;
            Ok(Module { output: output.into(), scope: this.scope })
        });
        self.source = outer;
        rendered.map_err(|error| error.at(path, None))
    }

    pub(super) fn import(&mut self, import: &'a Spanned<Import<'a>>) -> Result<()> {
        let Expr::Var(name) = &import.name else { return unsupported("this import") };
        let context = self.context_clause(import.span()).unwrap_or(Context::Without);
        match self.marked_format(&import.expr)? {
            Some((format, path)) => {
                let (module, file) =
                    self.run_file(&path, context)?.ok_or_else(|| not_found(&path))?;
                let data = match format {
                    "yaml" => Object::from(&file.load_yaml(&module.output)?),
                    _ => filters::load(format, &module.output)?,
                };
                self.define(name.id, data);
            }
            None => {
                let module = self.module(&import.expr, context)?;
                self.define_imported(name.id, Object::Module(module));
            }
        }
        Ok(())
    }

    pub(super) fn import_names(&mut self, import: &'a Spanned<FromImport<'a>>) -> Result<()> {
        let context = self.context_clause(import.span()).unwrap_or(Context::Without);
        let module = self.module(&import.expr, context)?;
        for (name, alias) in &import.names {
            let (Expr::Var(name), Expr::Var(alias)) = (name, alias.as_ref().unwrap_or(name)) else {
                return unsupported("this import");
            };
            self.define_imported(alias.id, self.export(module, name.id)?);
        }
        Ok(())
    }

    pub(super) fn include(
        &mut self,
        include: &'a Spanned<Include<'a>>,
        out: &mut String,
    ) -> Result<()> {
        let path = self.evaluate(&include.name)?;
        let path = path.as_text()?;
        let context = self.context_clause(include.span()).unwrap_or(Context::With);
        match self.run_file(path, context)? {
            Some((module, _)) => self.emit(&module.output, out),
            None if include.ignore_missing => Ok(()),
            None => Err(not_found(path)),
        }
    }

    /// Returns the variable or macro `name` of a module.
    pub(super) fn export(&self, module: ScopeId, name: &str) -> Result<Object> {
        if name.starts_with('_') || name == "self" {
            return unsupported("a module's private name");
        }

        let module = &self.scopes[module];
        let is_imported = module.imported.iter().any(|imported| imported == name);
        match module.variables.get(name) {
            Some(value) if !is_imported => Ok(value.clone()),
            _ => Ok(Object::Undefined(format!("the import `{name}`").into())),
        }
    }

    pub(super) fn call_macro(&mut self, index: usize, arguments: Arguments) -> Result<Object> {
        let callee = self.macros[index];
        let definition = callee.definition;
        let parameters: Vec<_> = definition
            .args
            .iter()
            .filter_map(|arg| if let Expr::Var(var) = arg { Some(var.id) } else { None })
            .collect();
        let arguments = arguments.bind_all(&parameters)?;
        let first_default = parameters.len().saturating_sub(definition.defaults.len());

        let outer = std::mem::replace(&mut self.source, callee.source);
        let result = self.scoped(callee.scope, |this| {
            for (index, (name, argument)) in parameters.iter().zip(arguments).enumerate() {
                let value = match (argument, index.checked_sub(first_default)) {
                    (Some(argument), _) => argument,
                    (None, Some(default)) => this.evaluate(&definition.defaults[default])?,
                    (None, None) => Object::Undefined(format!("the parameter `{name}`").into()),
                };
                this.define(name, value);
            }
            this.capture(&definition.body)
        });
        self.source = outer;
        result
    }

    fn define_imported(&mut self, name: &str, value: Object) {
        self.define(name, value);
        self.scopes[self.scope].imported.push(name.into());
    }

    fn module(&mut self, path: &'a Expr<'a>, context: Context) -> Result<ScopeId> {
        let path = self.evaluate(path)?;
        let path = path.as_text()?;
        let (module, _) = self.run_file(path, context)?.ok_or_else(|| not_found(path))?;
        Ok(module.scope)
    }

    /// Runs the template `name`, or returns `None` if there is none. Without context a template
    /// runs once, and every load shares its output and its values.
    fn run_file(&mut self, name: &str, context: Context) -> Result<Option<Loaded>> {
        if context == Context::Without
            && let Some(module) = self.modules.get(name)
        {
            return Ok(Some(module.clone()));
        }

        let Some(path) = self.locate(name)? else { return Ok(None) };
        let Some(file) = self.renderer.import(self.environment, &path, self.whitespace)? else {
            return Ok(None);
        };
        self.templates.insert(name.into(), path.clone());

        let loaded = (self.run_import(&path, Arc::clone(&file.template), context)?, file);
        if context == Context::Without {
            self.modules.insert(name.into(), loaded.clone());
        }
        Ok(Some(loaded))
    }

    /// Returns the path of the template `name`. Jinja remembers a template by its name, even a
    /// relative one, and does not ask Salt's loader again.
    fn locate(&mut self, name: &str) -> Result<Option<String>> {
        if let Some(path) = self.templates.get(name) {
            return Ok(Some(path.clone()));
        }

        let current_dir = self.location.text("tpldir").unwrap_or(".").to_owned();
        let is_relative = name.starts_with("./") || name.starts_with("../");
        let path = if is_relative {
            normalize(&format!("{current_dir}/{name}"))
        } else {
            Some(name.into())
        };
        let Some(path) = path else { return Ok(None) };
        if path.starts_with('/') || path.contains("..") || path.contains("://") {
            return unsupported("a template path that leaves the pillar tree");
        }

        let dir = if is_relative {
            &*current_dir
        } else {
            path.rsplit_once('/').map_or("", |(dir, _)| dir)
        };
        self.location = location(name, dir);
        Ok(Some(path))
    }

    fn run_import(&mut self, path: &str, parsed: Arc<Parsed>, context: Context) -> Result<Module> {
        let variables = match context {
            Context::With => self.copy_context(),
            Context::Without => {
                let location = self.location.iter();
                location.map(|(name, value)| (python::str(name), value.into())).collect()
            }
        };

        self.scoped(GLOBALS, |this| {
            for (name, value) in variables {
                this.define(&name, value);
            }
            this.run(path, parsed, this.scope)
        })
    }

    /// Returns the visible variables, with the outermost first. They are copied, because a template
    /// does not see what is set after it was loaded.
    fn copy_context(&self) -> Vec<(String, Object)> {
        let scopes: Vec<_> = self.visible_scopes().collect();
        let variables = scopes.into_iter().rev().flat_map(|scope| scope.variables.clone());
        variables.filter(|(name, _)| name != "loop" && name != tags::SELF).collect()
    }

    /// Returns the format and the path, if [`tags::standardize`] made this import from
    /// `import_yaml`, `import_json` or `import_text`.
    fn marked_format(&mut self, expression: &'a Expr<'a>) -> Result<Option<(&'a str, String)>> {
        let Expr::BinOp(joined) = expression else { return Ok(None) };
        let start = match &joined.left {
            Expr::Var(mark) => {
                mark.id.strip_prefix(tags::IMPORT_MARK).map(|format| (format, String::new()))
            }
            left => self.marked_format(left)?,
        };
        let Some((format, start)) = start else { return Ok(None) };
        if !matches!(joined.op, BinOpKind::Concat | BinOpKind::Add) {
            return unsupported("this way of naming a file to import");
        }
        Ok(Some((format, start + &self.evaluate(&joined.right)?.to_text()?)))
    }

    /// The parser drops `with context` and `without context`, so they are read from the source.
    fn context_clause(&self, statement: Span) -> Option<Context> {
        let tag = self.source.text.get(statement.start_offset as usize..)?.split("%}").next()?;
        let mut words = tag.trim_end_matches(['-', '+']).split_whitespace();
        if words.next_back()? != "context" {
            return None;
        }
        match words.next_back()? {
            "with" => Some(Context::With),
            "without" => Some(Context::Without),
            _ => None,
        }
    }
}

fn not_found(path: &str) -> Error {
    Error::new(format!("there is no template `{path}`"))
}

/// Resolves `.` and `..`. Returns `None` if the path climbs out of the tree.
fn normalize(path: &str) -> Option<String> {
    let mut steps = Vec::new();
    for step in path.split('/').filter(|step| !matches!(*step, "" | ".")) {
        match step {
            ".." => _ = steps.pop()?,
            _ => steps.push(step),
        }
    }
    Some(steps.join("/"))
}
