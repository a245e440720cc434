//! Python's binary operators.

use std::cmp::Ordering;

use indexmap::IndexMap;
use minijinja::machinery::ast::BinOpKind as Operator;
use saltern_common::{Value, python};

use super::budget::check_size;
use super::format;
use super::object::{Cursor, Object};
use crate::error::{Error, Result, unsupported};

pub(super) fn binary(operator: &Operator, left: &Object, right: &Object) -> Result<Object> {
    use Object::{Float, Int, List, Text, Tuple};
    Ok(match (operator, left, right) {
        (Operator::Eq, ..) => equal(left, right)?.into(),
        (Operator::Ne, ..) => (!equal(left, right)?).into(),
        (Operator::Lt, ..) => compare(left, right)?.is_lt().into(),
        (Operator::Lte, ..) => compare(left, right)?.is_le().into(),
        (Operator::Gt, ..) => compare(left, right)?.is_gt().into(),
        (Operator::Gte, ..) => compare(left, right)?.is_ge().into(),
        (Operator::In, ..) => contains(right, left)?.into(),
        (Operator::Concat, ..) | (Operator::Add, Text(_), Text(_)) => {
            format!("{}{}", left.to_text()?, right.to_text()?).into()
        }
        (Operator::Add, List(_), List(_)) => Object::list([left.items()?, right.items()?].concat()),
        (Operator::Add, Tuple(a), Tuple(b)) => Tuple([&a[..], b].concat().into()),
        (Operator::Mul, repeated @ (Text(_) | List(_)), Int(times))
        | (Operator::Mul, Int(times), repeated @ (Text(_) | List(_))) => {
            let times = usize::try_from(*times.max(&0)).unwrap_or(usize::MAX);
            check_size(repeated.shallow_size().max(1).saturating_mul(times))?;
            if let Text(text) = repeated {
                text.repeat(times).into()
            } else {
                Object::list(vec![repeated.items()?; times].concat())
            }
        }
        (Operator::Rem, Text(template), _) => format::percent(template, right)?.into(),
        (Operator::Div, ..) | (_, Float(_), _) | (_, _, Float(_)) => {
            Float(float_arithmetic(operator, left.as_float()?, right.as_float()?)?)
        }
        _ => Int(int_arithmetic(operator, left.as_int()?, right.as_int()?)?),
    })
}

fn int_arithmetic(operator: &Operator, a: i128, b: i128) -> Result<i128> {
    let result = match operator {
        Operator::FloorDiv | Operator::Rem if b == 0 => return Err(Error::new("division by zero")),
        Operator::Add => a.checked_add(b),
        Operator::Sub => a.checked_sub(b),
        Operator::Mul => a.checked_mul(b),
        Operator::FloorDiv => floor_div(a, b),
        Operator::Rem => {
            floor_div(a, b).and_then(|quotient| a.checked_sub(quotient.checked_mul(b)?))
        }
        _ => u32::try_from(b).ok().and_then(|exponent| a.checked_pow(exponent)),
    };
    result.ok_or_else(|| Error::unsupported("a negative power, or a number beyond 127 bits"))
}

/// Python rounds a quotient down, where Rust rounds it towards zero.
fn floor_div(a: i128, b: i128) -> Option<i128> {
    let quotient = a.checked_div(b)?;
    let was_rounded_up = a % b != 0 && (a < 0) != (b < 0);
    Some(if was_rounded_up { quotient - 1 } else { quotient })
}

fn float_arithmetic(operator: &Operator, a: f64, b: f64) -> Result<f64> {
    let result = match operator {
        Operator::Div | Operator::FloorDiv | Operator::Rem if b == 0.0 => {
            return Err(Error::new("division by zero"));
        }
        Operator::Add => a + b,
        Operator::Sub => a - b,
        Operator::Mul => a * b,
        Operator::Div => a / b,
        Operator::Rem if a >= 0.0 && b > 0.0 => a % b,
        Operator::FloorDiv if a >= 0.0 && b > 0.0 => ((a - a % b) / b).round(),
        Operator::Pow if a > 0.0 => a.powf(b),
        _ => f64::NAN,
    };
    if result.is_finite() { Ok(result) } else { unsupported("this arithmetic on fractions") }
}

pub(super) fn equal(left: &Object, right: &Object) -> Result<bool> {
    left.check_limits()?;
    equal_unchecked(left, right)
}

fn equal_unchecked(left: &Object, right: &Object) -> Result<bool> {
    use Object::{Bool, Dict, Float, Int, List, Markup, None, Text, Tuple};
    let is_data = |object: &Object| {
        matches!(
            object,
            None | Bool(_) | Int(_) | Float(_) | Text(_) | Markup(_) | List(_) | Tuple(_) | Dict(_)
        )
    };
    match (left, right) {
        (None, None) => Ok(true),
        (Text(a) | Markup(a), Text(b) | Markup(b)) => Ok(a == b),
        (Bool(_) | Int(_), Bool(_) | Int(_)) => Ok(left.as_int()? == right.as_int()?),
        (Bool(_) | Int(_) | Float(_), Bool(_) | Int(_) | Float(_)) => {
            Ok(left.as_float()? == right.as_float()?)
        }
        (List(a), List(b)) => items_equal(&a.borrow(), &b.borrow()),
        (Tuple(a), Tuple(b)) => items_equal(a, b),
        (Dict(a), Dict(b)) => dicts_equal(&a.borrow(), &b.borrow()),
        _ if !is_data(left) => left.refuse("a comparison"),
        _ if !is_data(right) => right.refuse("a comparison"),
        _ => Ok(false),
    }
}

fn items_equal(left: &[Object], right: &[Object]) -> Result<bool> {
    if left.len() != right.len() {
        return Ok(false);
    }
    for (a, b) in left.iter().zip(right) {
        if !equal_unchecked(a, b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn dicts_equal(left: &IndexMap<Value, Object>, right: &IndexMap<Value, Object>) -> Result<bool> {
    if left.len() != right.len() {
        return Ok(false);
    }
    for (key, a) in left {
        let Some(b) = python::dict_get(right, key) else { return Ok(false) };
        if !equal_unchecked(a, b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) fn compare(left: &Object, right: &Object) -> Result<Ordering> {
    use Object::{Bool, Int, List, Text, Tuple};
    match (left, right) {
        (Text(a), Text(b)) => Ok(a.cmp(b)),
        (Bool(_) | Int(_), Bool(_) | Int(_)) => Ok(left.as_int()?.cmp(&right.as_int()?)),
        (List(_), List(_)) | (Tuple(_), Tuple(_)) => {
            let a = left.items()?;
            let b = right.items()?;
            for (a, b) in a.iter().zip(&b) {
                if !equal(a, b)? {
                    return compare(a, b);
                }
            }
            Ok(a.len().cmp(&b.len()))
        }
        _ => left
            .as_float()?
            .partial_cmp(&right.as_float()?)
            .ok_or_else(|| Error::unsupported("the order of NaN")),
    }
}

pub(super) fn contains(container: &Object, wanted: &Object) -> Result<bool> {
    match container {
        Object::Text(text) => Ok(text.contains(wanted.as_text()?)),
        Object::Dict(entries) => Ok(entries.get(wanted.as_key()?).is_some()),
        _ => {
            let mut cursor = Cursor::over(container)?;
            while let Some(item) = cursor.advance()? {
                if equal(&item, wanted)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
    }
}

pub(super) fn position(items: &[Object], wanted: &Object) -> Result<Option<usize>> {
    for (index, item) in items.iter().enumerate() {
        if equal(item, wanted)? {
            return Ok(Some(index));
        }
    }
    Ok(None)
}
