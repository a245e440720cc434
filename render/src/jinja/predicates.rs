//! Jinja's tests: what follows `is`.

use minijinja::machinery::ast::BinOpKind as Operator;

use super::arguments::Arguments;
use super::object::Object;
use super::operators;
use super::regexes::{self, Anchor};
use crate::error::{Result, unsupported};

pub(super) fn apply(subject: &Object, arguments: Arguments) -> Result<bool> {
    let name = arguments.callee.clone();
    if let Some(operator) = comparison(&name) {
        let [other] = arguments.required(["other"])?;
        return operators::binary(&operator, subject, &other)?.truth();
    }

    let has_unknown_type = matches!(
        subject,
        Object::Salt(_) | Object::Opts | Object::Opaque(_) | Object::Namespace(_)
    );
    match name.as_str() {
        "defined" => arguments.none().and_then(|()| subject.is_surely_defined()),
        "undefined" => arguments.none().and_then(|()| Ok(!subject.is_surely_defined()?)),
        "divisibleby" => {
            let [divisor] = arguments.required(["num"])?;
            let dividend = Object::Int(subject.as_int()?);
            let remainder = operators::binary(&Operator::Rem, &dividend, &divisor)?;
            Ok(!remainder.truth()?)
        }
        "match" => {
            let (regex, _) = regexes::compile(arguments, ["rgx"], Anchor::Start)?;
            Ok(regex.matches(subject.as_text()?))
        }
        _ if has_unknown_type => subject.refuse("a test"),
        _ => {
            arguments.none()?;
            apply_without_arguments(subject, &name)
        }
    }
}

/// Returns the operator of a test that compares its subject with another value.
fn comparison(name: &str) -> Option<Operator> {
    match name {
        "eq" | "equalto" | "==" => Some(Operator::Eq),
        "ne" | "!=" => Some(Operator::Ne),
        "lt" | "lessthan" | "<" => Some(Operator::Lt),
        "le" | "<=" => Some(Operator::Lte),
        "gt" | "greaterthan" | ">" => Some(Operator::Gt),
        "ge" | ">=" => Some(Operator::Gte),
        "in" => Some(Operator::In),
        _ => None,
    }
}

fn apply_without_arguments(subject: &Object, name: &str) -> Result<bool> {
    use Object::{Bool, Dict, Float, Generator, Int, List, Markup, Range, Text, Tuple, View};
    match name {
        "none" => Ok(matches!(subject, Object::None)),
        "true" => Ok(matches!(subject, Bool(true))),
        "false" => Ok(matches!(subject, Bool(false))),
        "boolean" => Ok(matches!(subject, Bool(_))),
        "integer" => Ok(matches!(subject, Int(_))),
        "float" => Ok(matches!(subject, Float(_))),
        "number" => Ok(matches!(subject, Bool(_) | Int(_) | Float(_))),
        "string" => Ok(matches!(subject, Text(_) | Markup(_))),
        "mapping" => Ok(matches!(subject, Dict(_))),
        "list" => Ok(matches!(subject, List(_))),
        "even" => Ok(subject.as_int()? % 2 == 0),
        "odd" => Ok(subject.as_int()? % 2 != 0),
        "sequence" | "iterable" => {
            if !subject.is_defined() || matches!(subject, Range(_) | View(..) | Generator(_)) {
                return unsupported(format!("`is {name}` here"));
            }
            Ok(matches!(subject, Text(_) | Markup(_) | List(_) | Tuple(_) | Dict(_)))
        }
        _ => unsupported(format!("the test `{name}`")),
    }
}
