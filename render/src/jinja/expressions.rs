//! Expressions: names, lookups and calls.

use std::rc::Rc;

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, CompareOpKind, Expr, UnaryOpKind};
use minijinja::value::ValueKind;
use saltern_common::python;

use super::arguments::{Arguments, given};
use super::object::Object;
use super::{Evaluator, Scope, filters, methods, operators, predicates, sequences};
use crate::error::{Error, Result, outside};

const FUNCTIONS: [&str; 4] = ["range", "dict", "namespace", "raise"];
/// Defined in Salt, so not to be taken for undefined.
const OTHER_GLOBALS: &str = "lipsum cycler joiner show_full_context proxy tplpath tplroot tmplpath renderers context \
    grains pillar odict loop caller varargs kwargs self super _pillar_rend argline fileclient";

impl<'a> Evaluator<'a, '_> {
    pub(super) fn evaluate(&mut self, expression: &'a Expr<'a>) -> Result<Object> {
        let value = self.nested(|this| {
            let value = this.expression(expression)?;
            let is_new = !matches!(
                expression,
                Expr::Var(_) | Expr::GetAttr(_) | Expr::GetItem(_) | Expr::IfExpr(_)
            );
            this.renderer.budget.spend(if is_new { value.shallow_size() } else { 0 })?;
            Ok(value)
        });
        value.map_err(|error| self.place(error, expression))
    }

    pub(super) fn holds(&mut self, condition: &'a Expr<'a>) -> Result<bool> {
        self.evaluate(condition)?.truth().map_err(|error| self.place(error, condition))
    }

    fn expression(&mut self, expression: &'a Expr<'a>) -> Result<Object> {
        match expression {
            Expr::Var(variable) => self.variable(variable.id),
            Expr::Const(constant) => literal(&constant.value),
            Expr::List(list) => Ok(Object::list(self.each(&list.items)?)),
            Expr::Tuple(tuple) => Ok(Object::Tuple(self.each(&tuple.items)?.into())),
            Expr::Map(map) => {
                let keys =
                    self.each(&map.keys)?.iter().map(Object::as_key).collect::<Result<Vec<_>>>()?;
                Ok(Object::dict(keys.into_iter().zip(self.each(&map.values)?)))
            }
            Expr::UnaryOp(unary) => match (&unary.op, self.evaluate(&unary.expr)?) {
                (UnaryOpKind::Not, operand) => Ok((!operand.truth()?).into()),
                (UnaryOpKind::Neg, Object::Float(float)) => Ok(Object::Float(-float)),
                (UnaryOpKind::Neg, operand) => {
                    operators::binary(&BinOpKind::Sub, &Object::Int(0), &operand)
                }
            },
            Expr::BinOp(binary) => match (&binary.op, self.evaluate(&binary.left)?) {
                (BinOpKind::ScAnd, left) => {
                    if left.truth()? {
                        self.evaluate(&binary.right)
                    } else {
                        Ok(left)
                    }
                }
                (BinOpKind::ScOr, left) => {
                    if left.truth()? {
                        Ok(left)
                    } else {
                        self.evaluate(&binary.right)
                    }
                }
                (operator, left) => {
                    operators::binary(operator, &left, &self.evaluate(&binary.right)?)
                }
            },
            Expr::Compare(chain) => {
                let mut left = self.evaluate(&chain.expr)?;
                for link in &chain.ops {
                    let right = self.evaluate(&link.expr)?;
                    let (operator, expected) = comparison(&link.op);
                    if operators::binary(&operator, &left, &right)?.truth()? != expected {
                        return Ok(false.into());
                    }
                    left = right;
                }
                Ok(true.into())
            }
            Expr::IfExpr(choice) if self.holds(&choice.test_expr)? => {
                self.evaluate(&choice.true_expr)
            }
            Expr::IfExpr(choice) => choice
                .false_expr
                .as_ref()
                .map_or(Ok(Object::Blank), |otherwise| self.evaluate(otherwise)),
            Expr::Filter(_) => self.filter_chain(expression, Object::Blank),
            Expr::Test(test) => {
                let subject = self.evaluate(&test.expr)?;
                predicates::apply(&subject, self.arguments(test.name, &test.args)?).map(Into::into)
            }
            Expr::GetAttr(lookup) => {
                self.evaluate(&lookup.expr).and_then(|holder| self.attribute(&holder, lookup.name))
            }
            Expr::GetItem(lookup) => {
                match (self.evaluate(&lookup.expr)?, self.evaluate(&lookup.subscript_expr)?) {
                    (holder @ (Object::Salt(_) | Object::Opts | Object::Module(_)), key) => {
                        self.attribute(&holder, key.as_text()?)
                    }
                    (holder, key) => sequences::item(&holder, &key),
                }
            }
            Expr::Slice(slice) => {
                let subject = self.evaluate(&slice.expr)?;
                let mut bound = |bound: &'a Option<Expr<'a>>| {
                    given(bound.as_ref().map(|bound| self.evaluate(bound)).transpose()?)
                        .map(|bound| bound.as_int())
                        .transpose()
                };
                sequences::slice(
                    &subject,
                    bound(&slice.start)?,
                    bound(&slice.stop)?,
                    bound(&slice.step)?.unwrap_or(1),
                )
            }
            Expr::Call(call) => self.call(call),
        }
    }

    /// In a `filter` or `set` block, the first filter has no input of its own and takes `block`.
    pub(super) fn filter_chain(&mut self, chain: &'a Expr<'a>, block: Object) -> Result<Object> {
        let Expr::Filter(filter) = chain else { return self.evaluate(chain) };
        let input = match &filter.expr {
            Some(input) => self.nested(|this| this.filter_chain(input, block))?,
            None => block,
        };
        let arguments = self.arguments(filter.name, &filter.args)?;
        self.filter(&input, arguments).map_err(|error| self.place(error, chain))
    }

    fn filter(&mut self, input: &Object, arguments: Arguments) -> Result<Object> {
        let applied = match (arguments.callee.as_str(), arguments.positional.first()) {
            ("map", Some(Object::Text(name))) => name,
            (name, _) => name,
        };
        if applied != "yaml" {
            return filters::apply(input, arguments);
        }
        self.inherited.check_dump(input)?;
        filters::apply(self.block_text(input).as_ref().unwrap_or(input), arguments)
    }

    pub(super) fn call(&mut self, call: &'a Call<'a>) -> Result<Object> {
        let callee = match &call.expr {
            Expr::GetAttr(method) => match self.evaluate(&method.expr)? {
                Object::Opts => {
                    let arguments = self.arguments(method.name, &call.args)?;
                    return self.opts_method(arguments);
                }
                holder @ (Object::Salt(_) | Object::Module(_)) => {
                    self.attribute(&holder, method.name)?
                }
                holder => {
                    let before = holder.shallow_size();
                    if methods::may_change(&holder, method.name) {
                        self.inherited.check_change(&holder)?;
                        self.changes += 1;
                    }
                    let result = methods::call(&holder, self.arguments(method.name, &call.args)?)?;
                    return self
                        .renderer
                        .budget
                        .spend(holder.shallow_size().saturating_sub(before))
                        .map(|()| result);
                }
            },
            other => self.evaluate(other)?,
        };
        match &callee {
            Object::Macro(index) => self
                .arguments(self.macros[*index].definition.name, &call.args)
                .and_then(|arguments| self.call_macro(*index, arguments)),
            Object::Function(name) => function(self.arguments(name, &call.args)?),
            Object::Salt(name) => {
                let arguments = self.arguments(name, &call.args)?;
                self.call_salt(arguments)
            }
            _ => callee.refuse("a call"),
        }
    }

    /// Innermost first.
    pub(super) fn visible_scopes(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(&self.scopes[self.scope]), |scope| {
            Some(&self.scopes[scope.parent?])
        })
    }

    fn variable(&self, name: &str) -> Result<Object> {
        if let Some(value) = self.visible_scopes().find_map(|scope| scope.variables.get(name)) {
            return Ok(value.clone());
        }
        if OTHER_GLOBALS.split(' ').any(|global| global == name) {
            return outside(format!("`{name}`"));
        }
        let function = FUNCTIONS.into_iter().find(|function| *function == name);
        Ok(function.map_or_else(|| Object::Undefined(format!("`{name}`").into()), Object::Function))
    }

    fn attribute(&mut self, holder: &Object, name: &str) -> Result<Object> {
        match holder {
            Object::Salt(start) if start.is_empty() => Ok(Object::Salt(name.into())),
            Object::Salt(start) => Ok(Object::Salt(format!("{start}.{name}").into())),
            Object::Opts => Ok(self
                .opt(name)?
                .unwrap_or_else(|| Object::Undefined(format!("the option `{name}`").into()))),
            Object::Module(module) => self.export(*module, name),
            // After a dot, a method wins over a key of the same name.
            _ if methods::exists(holder, name) => {
                outside(format!("the attribute `{name}`, other than to call it"))
            }
            _ => sequences::item(holder, &name.into()),
        }
    }

    fn each(&mut self, expressions: &'a [Expr<'a>]) -> Result<Vec<Object>> {
        expressions.iter().map(|expression| self.evaluate(expression)).collect()
    }

    fn arguments(&mut self, callee: &str, written: &'a [CallArg<'a>]) -> Result<Arguments> {
        let mut arguments = Arguments { callee: callee.into(), ..Arguments::default() };
        for argument in written {
            match argument {
                CallArg::Pos(value) => arguments.positional.push(self.evaluate(value)?),
                CallArg::Kwarg(name, value) => {
                    arguments.named.push(((*name).into(), self.evaluate(value)?))
                }
                CallArg::PosSplat(values) => {
                    arguments.positional.extend(self.evaluate(values)?.items()?)
                }
                CallArg::KwargSplat(values) => {
                    let entries = self.evaluate(values)?.as_dict()?.borrow().clone();
                    arguments.named.extend(
                        entries.into_iter().map(|(name, value)| (python::str(&name), value)),
                    );
                }
            }
        }
        Ok(arguments)
    }
}

fn literal(value: &minijinja::Value) -> Result<Object> {
    let number = || match value.is_integer() {
        true => i128::try_from(value.clone()).map(Object::Int),
        false => f64::try_from(value.clone()).map(Object::Float),
    };
    match value.kind() {
        ValueKind::None => Ok(Object::None),
        ValueKind::Bool => Ok(value.is_true().into()),
        ValueKind::String => Ok(value.as_str().unwrap_or_default().into()),
        _ => number().or_else(|_| outside("this literal")),
    }
}

fn comparison(kind: &CompareOpKind) -> (BinOpKind, bool) {
    match kind {
        CompareOpKind::Eq => (BinOpKind::Eq, true),
        CompareOpKind::Ne => (BinOpKind::Ne, true),
        CompareOpKind::Lt => (BinOpKind::Lt, true),
        CompareOpKind::Lte => (BinOpKind::Lte, true),
        CompareOpKind::Gt => (BinOpKind::Gt, true),
        CompareOpKind::Gte => (BinOpKind::Gte, true),
        CompareOpKind::In => (BinOpKind::In, true),
        CompareOpKind::NotIn => (BinOpKind::In, false),
    }
}

fn function(arguments: Arguments) -> Result<Object> {
    match arguments.callee.as_str() {
        "range" => {
            let numbers = arguments.positional.iter().map(|number| {
                i64::try_from(number.as_int()?).or_else(|_| outside("a range this large"))
            });
            let (start, stop, step) = match numbers.collect::<Result<Vec<_>>>()?[..] {
                [stop] => (0, stop, 1),
                [start, stop] => (start, stop, 1),
                [start, stop, step] if step != 0 => (start, stop, step),
                _ => return outside("`range` with these arguments"),
            };
            let numbers: Vec<_> = sequences::stride(start.into(), stop.into(), step.into())
                .take(100_001)
                .map(Object::Int)
                .collect();
            // Jinja's sandbox has this limit.
            if numbers.len() > 100_000 {
                Err(Error::new("a range may have at most 100000 numbers"))
            } else {
                Ok(Object::Range(numbers.into()))
            }
        }
        "raise" => Err(Error::new("the template called `raise`")),
        name => {
            let (is_namespace, dict) = (name == "namespace", Object::dict([]));
            methods::call(&dict, Arguments { callee: "update".into(), ..arguments })?;
            Ok(if is_namespace { Object::Namespace(Rc::clone(dict.as_dict()?)) } else { dict })
        }
    }
}
