//! Jinja's tests: what follows `is`.

use minijinja::machinery::ast::BinOpKind as Operator;

use super::arguments::Arguments;
use super::object::Object;
use super::{filters, operators};
use crate::error::{Result, outside};

pub(super) fn apply(subject: &Object, arguments: Arguments) -> Result<bool> {
    use Object::{Bool, Dict, Float, Int, List, Markup, Range, Stream, Text, Tuple, View};
    let name = arguments.callee.clone();
    let operator = match name.as_str() {
        "defined" | "undefined" => {
            return arguments.none().map(|()| subject.is_defined() == (name == "defined"));
        }
        "eq" | "equalto" | "==" => Operator::Eq,
        "ne" | "!=" => Operator::Ne,
        "lt" | "lessthan" | "<" => Operator::Lt,
        "le" | "<=" => Operator::Lte,
        "gt" | "greaterthan" | ">" => Operator::Gt,
        "ge" | ">=" => Operator::Gte,
        "in" => Operator::In,
        "divisibleby" => {
            let [divisor] = arguments.required(["num"])?;
            return Ok(
                !operators::binary(&Operator::Rem, &Int(subject.as_int()?), &divisor)?.truth()?
            );
        }
        "match" => {
            return Ok(filters::regex(arguments, ["rgx"], true)?.0.matches(subject.as_text()?));
        }
        _ if matches!(
            subject,
            Object::Salt(_) | Object::Opts | Object::Opaque(_) | Object::Namespace(_)
        ) =>
        {
            return subject.refuse("a test");
        }
        _ => {
            arguments.none()?;
            return match name.as_str() {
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
                "odd" | "even" => Ok((subject.as_int()? % 2 == 0) == (name == "even")),
                "sequence" | "iterable"
                    if !subject.is_defined()
                        || matches!(subject, Range(_) | View(..) | Stream(_)) =>
                {
                    outside(format!("`is {name}` here"))
                }
                "sequence" | "iterable" => {
                    Ok(matches!(subject, Text(_) | Markup(_) | List(_) | Tuple(_) | Dict(_)))
                }
                _ => outside(format!("the test `{name}`")),
            };
        }
    };
    let [other] = arguments.required(["other"])?;
    operators::binary(&operator, subject, &other)?.truth()
}
