//! Other templates: `import`, `from`, `include`, and the macros that they bring.

use minijinja::machinery::ast::{BinOpKind, Expr, FromImport, Import, Include, Spanned};
use minijinja::machinery::{Span, parse};
use minijinja::syntax::SyntaxConfig;
use saltern_common::python;

use super::arguments::Arguments;
use super::object::Object;
use super::{Evaluator, GLOBALS, ScopeId, Unit, filters, location, tags};
use crate::error::{Error, Result, outside};
use crate::sls;

impl<'a> Evaluator<'a, '_> {
    /// Renders a template in a scope of its own, which is kept for whoever imports from it.
    pub(super) fn run(
        &mut self,
        path: &str,
        source: &str,
        parent: ScopeId,
    ) -> Result<(String, ScopeId)> {
        let mut syntax = SyntaxConfig::builder();
        syntax
            .trim_blocks(self.whitespace.trim_blocks)
            .lstrip_blocks(self.whitespace.lstrip_blocks);
        let syntax = syntax.build().map_err(|error| tags::unparsed(&error, path))?;
        self.renderer.budget.spend(source.len() * 8)?;
        let path = self.texts.alloc(path.into()).as_str();
        let source = self.texts.alloc(tags::standardize(source, path, &syntax)?).as_str();
        let tree = &*self
            .trees
            .alloc(parse(source, path, syntax).map_err(|error| tags::unparsed(&error, path))?);
        let outer = std::mem::replace(&mut self.unit, Unit { path, source });
        let rendered = self.scoped(parent, |this| {
            this.pinned_scopes = this.scopes.len();
            let mut out = String::new();
            this.block(std::slice::from_ref(tree), &mut out)?;
            Ok((out, this.scope))
        });
        self.unit = outer;
        rendered.map_err(|error| error.at(path, None))
    }

    pub(super) fn import(&mut self, import: &'a Spanned<Import<'a>>) -> Result<()> {
        let Expr::Var(name) = &import.name else { return outside("this import") };
        let with_context = self.context_clause(import.span()) == Some(true);
        match self.marked_format(&import.expr)? {
            Some((format, path)) => {
                let (text, _) =
                    self.run_file(&path, with_context)?.ok_or_else(|| not_found(&path))?;
                self.define(name.id, filters::load(format, &text)?);
            }
            None => {
                let module = self.module(&import.expr, with_context)?;
                self.define_imported(name.id, Object::Module(module));
            }
        }
        Ok(())
    }

    pub(super) fn import_names(&mut self, import: &'a Spanned<FromImport<'a>>) -> Result<()> {
        let module = self.module(&import.expr, self.context_clause(import.span()) == Some(true))?;
        for (name, alias) in &import.names {
            let (Expr::Var(name), Expr::Var(alias)) = (name, alias.as_ref().unwrap_or(name)) else {
                return outside("this import");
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
        match self.run_file(path.as_text()?, self.context_clause(include.span()) != Some(false))? {
            Some((text, _)) => self.emit(&text, out),
            None if include.ignore_missing => Ok(()),
            None => Err(not_found(path.as_text()?)),
        }
    }

    pub(super) fn export(&self, module: ScopeId, name: &str) -> Result<Object> {
        let module = &self.scopes[module];
        match module.variables.get(name).filter(|_| !module.imported.iter().any(|own| own == name))
        {
            _ if name.starts_with('_') => outside("a module's private name"),
            found => Ok(found
                .cloned()
                .unwrap_or_else(|| Object::Undefined(format!("the import `{name}`").into()))),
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
        let outer = std::mem::replace(&mut self.unit, callee.unit);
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
        self.unit = outer;
        result
    }

    fn define_imported(&mut self, name: &str, value: Object) {
        self.define(name, value);
        self.scopes[self.scope].imported.push(name.into());
    }

    fn module(&mut self, path: &'a Expr<'a>, with_context: bool) -> Result<ScopeId> {
        let path = self.evaluate(path)?;
        let path = path.as_text()?;
        let (_, module) = self.run_file(path, with_context)?.ok_or_else(|| not_found(path))?;
        Ok(module)
    }

    /// Without context a template runs once, and all who load it share its output and its values.
    fn run_file(&mut self, name: &str, with_context: bool) -> Result<Option<(String, ScopeId)>> {
        if let Some(module) = self.modules.get(name).filter(|_| !with_context) {
            return Ok(Some(module.clone()));
        }
        let Some(path) = self.locate(name)? else { return Ok(None) };
        let Some(content) = sls::read(self.renderer.source, self.environment, &path)? else {
            return Ok(None);
        };
        self.templates.insert(name.into(), path.clone());
        let module = self.run_source(&path, &sls::decode(&content, &path)?, with_context)?;
        if !with_context {
            self.modules.insert(name.into(), module.clone());
        }
        Ok(Some(module))
    }

    /// Jinja remembers a template by its name, even a relative one, and does not ask Salt's loader again.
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
            return outside("a template path that leaves the pillar tree");
        }
        let dir = if is_relative {
            &*current_dir
        } else {
            path.rsplit_once('/').map_or("", |(dir, _)| dir)
        };
        self.location = location(name, dir);
        Ok(Some(path))
    }

    fn run_source(
        &mut self,
        path: &str,
        source: &str,
        with_context: bool,
    ) -> Result<(String, ScopeId)> {
        // A context is a copy: the template does not see what is set after it was loaded.
        let variables: Vec<_> = if with_context {
            let scopes: Vec<_> = self.visible_scopes().collect();
            scopes
                .into_iter()
                .rev()
                .flat_map(|scope| scope.variables.clone())
                .filter(|(name, _)| name != "loop")
                .collect()
        } else {
            self.location.iter().map(|(name, value)| (python::str(name), value.into())).collect()
        };
        self.scoped(GLOBALS, |this| {
            variables.into_iter().for_each(|(name, value)| this.define(&name, value));
            this.run(path, source, this.scope)
        })
    }

    /// Undoes what [`tags::standardize`] made of `import_yaml` and its kin.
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
            return outside("this way of naming a file to import");
        }
        Ok(Some((format, start + &self.evaluate(&joined.right)?.to_text()?)))
    }

    /// The parser drops `with context` and `without context`, so they are read from the source.
    fn context_clause(&self, statement: Span) -> Option<bool> {
        let tag = self.unit.source.get(statement.start_offset as usize..)?.split("%}").next()?;
        let mut words = tag.trim_end_matches(['-', '+']).split_whitespace().rev();
        words.next().filter(|word| *word == "context").and(words.next()).and_then(|word| match word
        {
            "with" => Some(true),
            "without" => Some(false),
            _ => None,
        })
    }
}

fn not_found(path: &str) -> Error {
    Error::new(format!("there is no template `{path}`"))
}

/// `None` if the path climbs out of the tree.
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
