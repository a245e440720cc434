//! Expressions: names, lookups and calls.

use std::rc::Rc;

use minijinja::machinery::ast::{
    BinOp, BinOpKind, Call, CallArg, Compare, CompareOpKind, Expr, UnaryOpKind,
};
use minijinja::value::ValueKind;
use saltern_common::python;

use super::arguments::Arguments;
use super::object::Object;
use super::{Evaluator, Scope, filters, lookup, methods, operators, predicates, sequences, tags};
use crate::error::{Error, Result, unsupported};

const FUNCTIONS: [&str; 4] = ["range", "dict", "namespace", "raise"];
/// Salt defines these names, so they must not be taken for undefined.
const OTHER_GLOBALS: &str = "lipsum cycler joiner show_full_context proxy tplpath tplroot tmplpath \
    renderers context grains pillar odict loop caller varargs kwargs self super _pillar_rend \
    argline fileclient ifelse";
/// Jinja's sandbox has this limit.
const MAX_RANGE: usize = 100_000;

impl<'a> Evaluator<'a> {
    pub(super) fn evaluate(&mut self, expression: &'a Expr<'a>) -> Result<Object> {
        let value = self.nested(|this| {
            let value = this.expression(expression)?;
            let is_new = !matches!(
                expression,
                Expr::Var(_) | Expr::GetAttr(_) | Expr::GetItem(_) | Expr::IfExpr(_)
            );
            let new_bytes = if is_new { value.shallow_size() } else { 0 };
            this.renderer.budget.spend(new_bytes)?;
            Ok(value)
        });
        value.map_err(|error| self.at_line_of(error, expression))
    }

    pub(super) fn is_true(&mut self, condition: &'a Expr<'a>) -> Result<bool> {
        self.evaluate(condition)?.truth().map_err(|error| self.at_line_of(error, condition))
    }

    fn expression(&mut self, expression: &'a Expr<'a>) -> Result<Object> {
        match expression {
            Expr::Var(variable) => self.variable(variable.id),
            Expr::Const(constant) => literal(&constant.value),
            Expr::List(list) => Ok(Object::list(self.evaluate_all(&list.items)?)),
            Expr::Tuple(tuple) => Ok(Object::Tuple(self.evaluate_all(&tuple.items)?.into())),
            Expr::Map(map) => {
                let keys = self.evaluate_all(&map.keys)?;
                let keys = keys.iter().map(Object::as_key).collect::<Result<Vec<_>>>()?;
                let values = self.evaluate_all(&map.values)?;
                Ok(Object::dict(keys.into_iter().zip(values)))
            }
            Expr::UnaryOp(unary) => match (&unary.op, self.evaluate(&unary.expr)?) {
                (UnaryOpKind::Not, operand) => Ok((!operand.truth()?).into()),
                (UnaryOpKind::Neg, Object::Float(float)) => Ok(Object::Float(-float)),
                (UnaryOpKind::Neg, operand) => {
                    operators::binary(&BinOpKind::Sub, &Object::Int(0), &operand)
                }
            },
            Expr::BinOp(binary) => self.binary(binary),
            Expr::Compare(chain) => self.comparison_chain(chain).map(Into::into),
            Expr::IfExpr(choice) => {
                if self.is_true(&choice.test_expr)? {
                    self.evaluate(&choice.true_expr)
                } else if let Some(otherwise) = &choice.false_expr {
                    self.evaluate(otherwise)
                } else {
                    Ok(Object::Blank)
                }
            }
            Expr::Filter(_) => self.filter_chain(expression, Object::Blank),
            Expr::Test(test) => {
                let subject = self.evaluate(&test.expr)?;
                let arguments = self.arguments(test.name, &test.args)?;
                predicates::apply(&subject, arguments).map(Into::into)
            }
            Expr::GetAttr(lookup) => {
                let holder = self.evaluate(&lookup.expr)?;
                self.attribute(&holder, lookup.name)
            }
            Expr::GetItem(lookup) => {
                let holder = self.evaluate(&lookup.expr)?;
                let key = self.evaluate(&lookup.subscript_expr)?;
                match holder {
                    Object::Salt(_) | Object::Opts | Object::Module(_) => {
                        self.attribute(&holder, key.as_text()?)
                    }
                    _ => lookup::item(&holder, &key),
                }
            }
            Expr::Slice(slice) => {
                let subject = self.evaluate(&slice.expr)?;
                let start = self.slice_bound(slice.start.as_ref())?;
                let stop = self.slice_bound(slice.stop.as_ref())?;
                let step = self.slice_bound(slice.step.as_ref())?.unwrap_or(1);
                sequences::slice(&subject, start, stop, step)
            }
            Expr::Call(call) => self.call(call),
        }
    }

    fn binary(&mut self, binary: &'a BinOp<'a>) -> Result<Object> {
        let left = self.evaluate(&binary.left)?;
        match &binary.op {
            // As in Python, `and` and `or` give the operand that decides the result.
            BinOpKind::ScAnd if !left.truth()? => Ok(left),
            BinOpKind::ScOr if left.truth()? => Ok(left),
            BinOpKind::ScAnd | BinOpKind::ScOr => self.evaluate(&binary.right),
            operator => operators::binary(operator, &left, &self.evaluate(&binary.right)?),
        }
    }

    /// Evaluates a chain such as `a < b < c`, up to the first comparison that is false.
    fn comparison_chain(&mut self, chain: &'a Compare<'a>) -> Result<bool> {
        let mut left = self.evaluate(&chain.expr)?;
        for link in &chain.ops {
            let right = self.evaluate(&link.expr)?;
            if !compare(&link.op, &left, &right)? {
                return Ok(false);
            }
            left = right;
        }
        Ok(true)
    }

    fn slice_bound(&mut self, bound: Option<&'a Expr<'a>>) -> Result<Option<i128>> {
        let Some(bound) = bound else { return Ok(None) };
        match self.evaluate(bound)? {
            Object::None => Ok(None),
            value => value.as_int().map(Some),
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
        let result = match self.filter(&input, arguments.clone()) {
            Err(refusal) if refusal.outside => {
                let refusal = self.at_line_of(refusal, chain);
                self.filter_in_python(chain, &input, arguments, refusal)
            }
            native => native,
        };
        result.map_err(|error| self.at_line_of(error, chain))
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
        let plain_text = self.block_text(input);
        filters::apply(plain_text.as_ref().unwrap_or(input), arguments)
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
                holder => return self.call_method(&holder, method.name, &call.args),
            },
            other => self.evaluate(other)?,
        };

        match &callee {
            Object::Macro(index) => {
                let arguments = self.arguments(self.macros[*index].definition.name, &call.args)?;
                self.call_macro(*index, arguments)
            }
            Object::Function(name) => call_function(self.arguments(name, &call.args)?),
            Object::Salt(name) => {
                let arguments = self.arguments(name, &call.args)?;
                self.call_salt(arguments, &call.expr)
            }
            _ => callee.refuse("a call"),
        }
    }

    fn call_method(
        &mut self,
        holder: &Object,
        name: &str,
        written: &'a [CallArg<'a>],
    ) -> Result<Object> {
        let size_before = holder.shallow_size();
        if methods::may_change(holder, name) {
            self.inherited.check_change(holder)?;
            self.changes += 1;
        }

        let result = methods::call(holder, self.arguments(name, written)?)?;
        let growth = holder.shallow_size().saturating_sub(size_before);
        self.renderer.budget.spend(growth)?;
        Ok(result)
    }

    /// Returns the current scope and its parents, with the innermost first.
    pub(super) fn visible_scopes(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(&self.scopes[self.scope]), |scope| {
            Some(&self.scopes[scope.parent?])
        })
    }

    fn variable(&self, name: &str) -> Result<Object> {
        if let Some(value) = self.visible_scopes().find_map(|scope| scope.variables.get(name)) {
            return Ok(value.clone());
        }
        let name = if name == tags::SELF { "self" } else { name };
        if OTHER_GLOBALS.split(' ').any(|global| global == name) {
            return unsupported(format!("`{name}`"));
        }
        match FUNCTIONS.into_iter().find(|function| *function == name) {
            Some(function) => Ok(Object::Function(function)),
            None => Ok(Object::Undefined(format!("`{name}`").into())),
        }
    }

    fn attribute(&mut self, holder: &Object, name: &str) -> Result<Object> {
        match holder {
            Object::Salt(start) if start.is_empty() => Ok(Object::Salt(name.into())),
            Object::Salt(start) => Ok(Object::Salt(format!("{start}.{name}").into())),
            Object::Opts => match self.opt(name)? {
                Some(value) => Ok(value),
                None => Ok(Object::Undefined(format!("the option `{name}`").into())),
            },
            Object::Module(module) => self.export(*module, name),
            // After a dot, a method wins over a key of the same name.
            _ if lookup::has_attribute(holder, name) => {
                unsupported(format!("the attribute `{name}`, other than to call it"))
            }
            _ => lookup::item(holder, &name.into()),
        }
    }

    fn evaluate_all(&mut self, expressions: &'a [Expr<'a>]) -> Result<Vec<Object>> {
        expressions.iter().map(|expression| self.evaluate(expression)).collect()
    }

    fn arguments(&mut self, callee: &str, written: &'a [CallArg<'a>]) -> Result<Arguments> {
        let mut arguments = Arguments { callee: callee.into(), ..Arguments::default() };
        for argument in written {
            match argument {
                CallArg::Pos(value) => arguments.positional.push(self.evaluate(value)?),
                CallArg::Kwarg(name, value) => {
                    arguments.named.push(((*name).into(), self.evaluate(value)?));
                }
                CallArg::PosSplat(values) => {
                    arguments.positional.extend(self.evaluate(values)?.items()?);
                }
                CallArg::KwargSplat(values) => {
                    let entries = self.evaluate(values)?.as_dict()?.borrow().clone();
                    for (name, value) in entries {
                        arguments.named.push((python::str(&name), value));
                    }
                }
            }
        }
        Ok(arguments)
    }
}

fn literal(value: &minijinja::Value) -> Result<Object> {
    let object = match value.kind() {
        ValueKind::None => Ok(Object::None),
        ValueKind::Bool => Ok(value.is_true().into()),
        ValueKind::String => Ok(value.as_str().unwrap_or_default().into()),
        _ if value.is_integer() => i128::try_from(value.clone()).map(Object::Int),
        _ => f64::try_from(value.clone()).map(Object::Float),
    };
    object.or_else(|_| unsupported("this literal"))
}

fn compare(kind: &CompareOpKind, left: &Object, right: &Object) -> Result<bool> {
    let operator = match kind {
        CompareOpKind::Eq => BinOpKind::Eq,
        CompareOpKind::Ne => BinOpKind::Ne,
        CompareOpKind::Lt => BinOpKind::Lt,
        CompareOpKind::Lte => BinOpKind::Lte,
        CompareOpKind::Gt => BinOpKind::Gt,
        CompareOpKind::Gte => BinOpKind::Gte,
        CompareOpKind::In => BinOpKind::In,
        CompareOpKind::NotIn => return Ok(!operators::contains(right, left)?),
    };
    operators::binary(&operator, left, right)?.truth()
}

/// Calls one of [`FUNCTIONS`].
fn call_function(arguments: Arguments) -> Result<Object> {
    match arguments.callee.as_str() {
        "range" => range(&arguments.positional),
        "raise" => Err(Error::new("the template called `raise`")),
        "namespace" => Ok(Object::Namespace(Rc::clone(dict(arguments)?.as_dict()?))),
        _ => dict(arguments),
    }
}

fn dict(arguments: Arguments) -> Result<Object> {
    let dict = Object::dict([]);
    methods::call(&dict, Arguments { callee: "update".into(), ..arguments })?;
    Ok(dict)
}

fn range(arguments: &[Object]) -> Result<Object> {
    let bound = |number: &Object| {
        i64::try_from(number.as_int()?).or_else(|_| unsupported("a range this large"))
    };
    let bounds = arguments.iter().map(bound).collect::<Result<Vec<_>>>()?;
    let (start, stop, step) = match bounds[..] {
        [stop] => (0, stop, 1),
        [start, stop] => (start, stop, 1),
        [start, stop, step] if step != 0 => (start, stop, step),
        _ => return unsupported("`range` with these arguments"),
    };

    let numbers = sequences::range_numbers(start.into(), stop.into(), step.into());
    let numbers: Vec<_> = numbers.take(MAX_RANGE + 1).map(Object::Int).collect();
    if numbers.len() > MAX_RANGE {
        return Err(Error::new(format!("a range may have at most {MAX_RANGE} numbers")));
    }
    Ok(Object::Range(numbers.into()))
}
