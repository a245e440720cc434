//! Indexing, slicing, joining and sorting.

use std::cmp::Ordering;

use super::arguments::flag;
use super::budget::check_size;
use super::object::Object;
use super::{lookup, operators};
use crate::error::{Result, unsupported};

/// The most lists or tuples that can be sorted.
const MAX_SORTED_LISTS: usize = 4096;

/// Limits the work that compares each item with every other.
pub(super) fn check_pairwise(count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return unsupported(format!("this filter on more than {limit} items"));
    }
    Ok(())
}

/// Returns the numbers of Python's `range(start, stop, step)`.
pub(super) fn range_numbers(start: i128, stop: i128, step: i128) -> impl Iterator<Item = i128> {
    std::iter::successors(Some(start), move |at| at.checked_add(step))
        .take_while(move |at| if step > 0 { *at < stop } else { *at > stop })
}

pub(super) fn slice(
    subject: &Object,
    start: Option<i128>,
    stop: Option<i128>,
    step: i128,
) -> Result<Object> {
    if step == 0 || !matches!(subject, Object::Text(_) | Object::List(_) | Object::Tuple(_)) {
        return subject.refuse("this slice");
    }

    let items = subject.items()?;
    let len = items.len() as i128;
    let first = if step > 0 { 0 } else { len - 1 };
    let end = if step > 0 { len } else { -1 };
    let clamp =
        |bound: i128| lookup::from_start(bound, items.len()).clamp(first.min(end), first.max(end));
    let indices = range_numbers(start.map_or(first, clamp), stop.map_or(end, clamp), step);
    let picked = indices.map(|index| items[index as usize].clone());

    match subject {
        Object::Text(_) => join(&picked.collect::<Vec<_>>(), ""),
        Object::Tuple(_) => Ok(Object::Tuple(picked.collect())),
        _ => Ok(Object::list(picked)),
    }
}

pub(super) fn join(items: &[Object], separator: &str) -> Result<Object> {
    let texts = items.iter().map(Object::to_text).collect::<Result<Vec<_>>>()?;
    check_size(texts.iter().map(|text| text.len() + separator.len()).sum())?;
    Ok(texts.join(separator).into())
}

/// Whether a sort tells upper case from lower case.
#[derive(Clone, Copy)]
pub(super) enum Case {
    Sensitive,
    Insensitive,
}

impl Case {
    /// Reads the argument `case_sensitive`. Jinja's filters ignore case unless it is given.
    pub(super) fn from_argument(argument: Option<Object>) -> Result<Self> {
        Ok(if flag(argument)? { Self::Sensitive } else { Self::Insensitive })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Ascending,
    Descending,
}

impl Direction {
    /// Reads the argument `reverse`.
    pub(super) fn from_argument(argument: Option<Object>) -> Result<Self> {
        Ok(if flag(argument)? { Self::Descending } else { Self::Ascending })
    }
}

/// Sorts by `key`. As in Python, equal items keep their order in both directions.
pub(super) fn sorted(
    items: Vec<Object>,
    key: impl Fn(&Object) -> Result<Object>,
    case: Case,
    direction: Direction,
) -> Result<Vec<Object>> {
    let fold_case = |key: Object| match (&key, case) {
        (Object::Text(text), Case::Insensitive) => text.to_lowercase().into(),
        _ => key,
    };
    let keyed = items.into_iter().map(|item| Ok((fold_case(key(&item)?), item)));
    let mut keyed = keyed.collect::<Result<Vec<_>>>()?;
    check_comparable(&keyed)?;

    let order = |a: &Object, b: &Object| operators::compare(a, b).unwrap_or(Ordering::Equal);
    keyed.sort_by(|(a, _), (b, _)| match direction {
        Direction::Ascending => order(a, b),
        Direction::Descending => order(b, a),
    });
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

/// Sorting needs an order that cannot fail, so each key must be comparable with every other.
fn check_comparable(keyed: &[(Object, Object)]) -> Result<()> {
    let float = keyed.iter().map(|(key, _)| key).find(|key| matches!(key, Object::Float(_)));
    for (index, (key, _)) in keyed.iter().enumerate() {
        // A large integer compares with other integers, but not with a float.
        if let Some(float) = float {
            operators::compare(key, float)?;
        }

        // For a scalar, one comparison with the first key shows that the types agree.
        let is_scalar = !matches!(key, Object::List(_) | Object::Tuple(_));
        let others = if is_scalar { &keyed[..index.min(1)] } else { &keyed[..index] };
        check_pairwise(others.len(), MAX_SORTED_LISTS)?;
        for (other, _) in others {
            operators::compare(key, other)?;
        }
    }
    Ok(())
}
