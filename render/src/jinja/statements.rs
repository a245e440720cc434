//! `{% %}` tags, and the scopes that they open.

use minijinja::machinery::ast::{Expr, Stmt, WithBlock};

use super::budget::{self, MAX_DEPTH};
use super::object::Object;
use super::{Evaluator, Macro, Scope, ScopeId};
use crate::error::{Error, Result, unsupported};

/// How a statement has ended, for the loop around it.
#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Normal,
    Continue,
    Break,
}

impl<'a> Evaluator<'a> {
    pub(super) fn block(&mut self, body: &'a [Stmt<'a>], out: &mut String) -> Result<Flow> {
        for statement in body {
            let flow = self.nested(|this| this.statement(statement, out))?;
            if flow != Flow::Normal {
                return Ok(flow);
            }
        }
        Ok(Flow::Normal)
    }

    fn statement(&mut self, statement: &'a Stmt<'a>, out: &mut String) -> Result<Flow> {
        match statement {
            Stmt::Template(template) => return self.block(&template.children, out),
            Stmt::EmitRaw(raw) => self.emit(raw.raw, out)?,
            Stmt::EmitExpr(emit) => self.print(&emit.expr, out)?,
            Stmt::IfCond(branch) => {
                let body = if self.is_true(&branch.expr)? {
                    &branch.true_body
                } else {
                    &branch.false_body
                };
                return self.block(body, out);
            }
            Stmt::ForLoop(for_loop) => {
                self.run_loop(for_loop, out)
                    .map_err(|error| self.at_line_of(error, &for_loop.iter))?;
            }
            Stmt::Continue(_) => return Ok(Flow::Continue),
            Stmt::Break(_) => return Ok(Flow::Break),
            Stmt::Set(set) => {
                let value = self.evaluate(&set.expr)?;
                self.assign(&set.target, value)?;
            }
            Stmt::SetBlock(set) => {
                let mut value = self.capture(&set.body)?;
                if let Some(filter) = &set.filter {
                    value = self.filter_chain(filter, value)?;
                }
                self.assign(&set.target, value)?;
            }
            Stmt::FilterBlock(block) => {
                let input = self.capture(&block.body)?;
                let value = self.filter_chain(&block.filter, input)?;
                let text = self.guarded(&block.filter, &value, value.to_text()?, out)?;
                self.emit(&text, out)?;
            }
            Stmt::WithBlock(with) => return self.with_block(with, out),
            Stmt::Do(statement) => {
                let line = statement.span().start_line as usize;
                self.call(&statement.call)
                    .map_err(|error| error.at(self.source.path, Some(line)))?;
            }
            Stmt::Macro(definition) => {
                self.pinned_scopes = self.scopes.len();
                self.macros.push(Macro { definition, scope: self.scope, source: self.source });
                self.define(definition.name, Object::Macro(self.macros.len() - 1));
            }
            Stmt::Import(import) => {
                self.import(import).map_err(|error| self.at_line_of(error, &import.name))?;
            }
            Stmt::FromImport(import) => {
                self.import_names(import).map_err(|error| self.at_line_of(error, &import.expr))?;
            }
            Stmt::Include(include) => {
                self.include(include, out)
                    .map_err(|error| self.at_line_of(error, &include.name))?;
            }
            Stmt::AutoEscape(_) | Stmt::Block(_) | Stmt::Extends(_) | Stmt::CallBlock(_) => {
                return unsupported("the tags `autoescape`, `block`, `extends` and `call`");
            }
        }
        Ok(Flow::Normal)
    }

    /// Runs one `{{ }}`.
    fn print(&mut self, expression: &'a Expr<'a>, out: &mut String) -> Result<()> {
        let value = self.evaluate(expression)?;
        let text = value
            .printed()
            .and_then(|text| self.guarded(expression, &value, text, out))
            .map_err(|error| self.at_line_of(error, expression))?;
        self.emit(&text, out)
    }

    fn with_block(&mut self, with: &'a WithBlock<'a>, out: &mut String) -> Result<Flow> {
        // All values are evaluated in the outer scope, so none of them sees another.
        let mut values = Vec::new();
        for (_, expression) in &with.assignments {
            values.push(self.evaluate(expression)?);
        }

        self.scoped(self.scope, |this| {
            for ((target, _), value) in with.assignments.iter().zip(values) {
                this.assign(target, value)?;
            }
            this.block(&with.body, out)
        })
    }

    pub(super) fn assign(&mut self, target: &'a Expr<'a>, value: Object) -> Result<()> {
        let targets = match target {
            Expr::Var(variable) => {
                self.define(variable.id, value);
                return Ok(());
            }
            Expr::GetAttr(attribute) => {
                let holder = self.evaluate(&attribute.expr)?;
                let Object::Namespace(entries) = &holder else {
                    return holder.refuse("setting an attribute");
                };
                value.check_storable_in(&holder)?;
                self.changes += 1;
                entries.borrow_mut().insert(attribute.name.into(), value);
                return Ok(());
            }
            Expr::List(list) => &list.items,
            Expr::Tuple(tuple) => &tuple.items,
            _ => return unsupported("this assignment"),
        };

        let values = value.items()?;
        if values.len() != targets.len() {
            return Err(Error::new(format!(
                "{} values cannot be unpacked into {} names",
                values.len(),
                targets.len()
            )));
        }
        for (target, value) in targets.iter().zip(values) {
            self.assign(target, value)?;
        }
        Ok(())
    }

    pub(super) fn define(&mut self, name: &str, value: Object) {
        let scope = &mut self.scopes[self.scope];
        scope.imported.retain(|imported| imported != name);
        scope.variables.insert(name.into(), value);
    }

    /// Runs `body` in a scope of its own, and returns its output as a value.
    pub(super) fn capture(&mut self, body: &'a [Stmt<'a>]) -> Result<Object> {
        let mut text = String::new();
        match self.scoped(self.scope, |this| this.block(body, &mut text))? {
            Flow::Normal => Ok(self.block_value(text)),
            _ => unsupported("`break` or `continue` inside a captured block"),
        }
    }

    pub(super) fn emit(&self, text: &str, out: &mut String) -> Result<()> {
        budget::check_size(out.len() + text.len())?;
        out.push_str(text);
        self.renderer.budget.spend(text.len())
    }

    /// Runs `inside` in a new scope under `parent`.
    pub(super) fn scoped<T>(
        &mut self,
        parent: ScopeId,
        inside: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.renderer.budget.step()?;
        let outer = self.scope;
        let inner = self.scopes.len();
        self.scopes.push(Scope { parent: Some(parent), ..Scope::default() });
        self.scope = inner;
        let result = inside(self);
        self.scope = outer;
        self.scopes.truncate(inner.max(self.pinned_scopes));
        result
    }

    /// Runs `inside` one level deeper, within the limits on depth and time.
    pub(super) fn nested<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.renderer.budget.step()?;
        if self.depth == MAX_DEPTH {
            return unsupported(format!(
                "calls, includes or expressions that nest deeper than {MAX_DEPTH} levels"
            ));
        }

        self.depth += 1;
        let result = inside(self);
        self.depth -= 1;
        result
    }

    /// Adds the file and the line of `expression` to an error.
    pub(super) fn at_line_of(&self, error: Error, expression: &Expr<'_>) -> Error {
        error.at(self.source.path, Some(expression.span().start_line as usize))
    }
}
