//! `{% %}` tags, and the scopes that they open.

use minijinja::machinery::ast::{Expr, Stmt};

use super::budget::{self, MAX_DEPTH};
use super::object::Object;
use super::{Evaluator, Macro, Scope, ScopeId};
use crate::error::{Error, Result, outside};

#[derive(PartialEq, Eq)]
pub(super) enum Flow {
    Onward,
    Continue,
    Break,
}

impl<'a> Evaluator<'a, '_> {
    pub(super) fn block(&mut self, body: &'a [Stmt<'a>], out: &mut String) -> Result<Flow> {
        for statement in body {
            let flow = self.nested(|this| this.statement(statement, out))?;
            if flow != Flow::Onward {
                return Ok(flow);
            }
        }
        Ok(Flow::Onward)
    }

    fn statement(&mut self, statement: &'a Stmt<'a>, out: &mut String) -> Result<Flow> {
        match statement {
            Stmt::Template(template) => return self.block(&template.children, out),
            Stmt::EmitRaw(raw) => self.emit(raw.raw, out)?,
            Stmt::EmitExpr(emit) => {
                let value = self.evaluate(&emit.expr)?;
                let text = value
                    .printed()
                    .and_then(|text| self.guarded(&emit.expr, &value, text, out))
                    .map_err(|error| self.place(error, &emit.expr))?;
                self.emit(&text, out)?;
            }
            Stmt::IfCond(branch) => {
                let body =
                    if self.holds(&branch.expr)? { &branch.true_body } else { &branch.false_body };
                return self.block(body, out);
            }
            Stmt::ForLoop(each) => {
                self.repeat(each, out).map_err(|error| self.place(error, &each.iter))?
            }
            Stmt::Continue(_) => return Ok(Flow::Continue),
            Stmt::Break(_) => return Ok(Flow::Break),
            Stmt::Set(set) => {
                self.evaluate(&set.expr).and_then(|value| self.assign(&set.target, value))?
            }
            Stmt::SetBlock(set) => {
                let text = self.capture(&set.body)?;
                let value = set
                    .filter
                    .as_ref()
                    .map_or(Ok(text.clone()), |filter| self.filter_chain(filter, text))?;
                self.assign(&set.target, value)?;
            }
            Stmt::FilterBlock(block) => {
                let text = self
                    .capture(&block.body)
                    .and_then(|text| self.filter_chain(&block.filter, text))?;
                let text = self.guarded(&block.filter, &text, text.to_text()?, out)?;
                self.emit(&text, out)?;
            }
            Stmt::WithBlock(with) => {
                let values: Vec<_> = with
                    .assignments
                    .iter()
                    .map(|(_, value)| self.evaluate(value))
                    .collect::<Result<_>>()?;
                return self.scoped(self.scope, |this| {
                    with.assignments
                        .iter()
                        .zip(values)
                        .try_for_each(|((target, _), value)| this.assign(target, value))?;
                    this.block(&with.body, out)
                });
            }
            Stmt::Do(statement) => {
                let line = statement.span().start_line as usize;
                self.call(&statement.call).map_err(|error| error.at(self.unit.path, Some(line)))?;
            }
            Stmt::Macro(definition) => {
                self.pinned_scopes = self.scopes.len();
                self.macros.push(Macro { definition, scope: self.scope, unit: self.unit });
                self.define(definition.name, Object::Macro(self.macros.len() - 1));
            }
            Stmt::Import(import) => {
                self.import(import).map_err(|error| self.place(error, &import.name))?
            }
            Stmt::FromImport(import) => {
                self.import_names(import).map_err(|error| self.place(error, &import.expr))?
            }
            Stmt::Include(include) => {
                self.include(include, out).map_err(|error| self.place(error, &include.name))?
            }
            Stmt::AutoEscape(_) | Stmt::Block(_) | Stmt::Extends(_) | Stmt::CallBlock(_) => {
                return outside("the tags `autoescape`, `block`, `extends` and `call`");
            }
        }
        Ok(Flow::Onward)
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
                value.measure(Some(&holder))?;
                self.changes += 1;
                entries.borrow_mut().insert(attribute.name.into(), value);
                return Ok(());
            }
            Expr::List(list) => &list.items,
            Expr::Tuple(tuple) => &tuple.items,
            _ => return outside("this assignment"),
        };
        let values = value.items()?;
        if values.len() != targets.len() {
            return Err(Error::new(format!(
                "{} values cannot be unpacked into {} names",
                values.len(),
                targets.len()
            )));
        }
        targets.iter().zip(values).try_for_each(|(target, value)| self.assign(target, value))
    }

    pub(super) fn define(&mut self, name: &str, value: Object) {
        let scope = &mut self.scopes[self.scope];
        scope.imported.retain(|imported| imported != name);
        scope.variables.insert(name.into(), value);
    }

    pub(super) fn capture(&mut self, body: &'a [Stmt<'a>]) -> Result<Object> {
        let mut text = String::new();
        match self.scoped(self.scope, |this| this.block(body, &mut text))? {
            Flow::Onward => Ok(self.block_value(text)),
            _ => outside("`break` or `continue` inside a captured block"),
        }
    }

    pub(super) fn emit(&self, text: &str, out: &mut String) -> Result<()> {
        budget::check_size(out.len() + text.len())?;
        out.push_str(text);
        self.renderer.budget.spend(text.len())
    }

    pub(super) fn scoped<T>(
        &mut self,
        parent: ScopeId,
        inside: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.renderer.budget.step()?;
        let (outer, inner) = (self.scope, self.scopes.len());
        self.scopes.push(Scope { parent: Some(parent), ..Scope::default() });
        self.scope = inner;
        let result = inside(self);
        self.scope = outer;
        self.scopes.truncate(inner.max(self.pinned_scopes));
        result
    }

    pub(super) fn nested<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.renderer.budget.step()?;
        if self.depth == MAX_DEPTH {
            return outside(format!(
                "calls, includes or expressions that nest deeper than {MAX_DEPTH} levels"
            ));
        }
        self.depth += 1;
        let result = inside(self);
        self.depth -= 1;
        result
    }

    pub(super) fn place(&self, error: Error, expression: &Expr<'_>) -> Error {
        error.at(self.unit.path, Some(expression.span().start_line as usize))
    }
}
