//! The general types of settings: flags, numbers, text, and collections of them.

use std::path::PathBuf;
use std::time::Duration;

use saltern_common::crypto::Secret;
use saltern_common::{Map, Value, python};

use super::{Invalid, Setting};

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounded<const MIN: i64, const MAX: i64>(pub i64);

pub type Port = Bounded<1, 65535>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seconds(pub Duration);

impl<const MIN: i64, const MAX: i64> Bounded<MIN, MAX> {
    /// Returns the number as a count, which is 0 if the number is negative.
    pub fn count(self) -> usize {
        usize::try_from(self.0).unwrap_or(0)
    }
}

impl Port {
    pub fn number(self) -> u16 {
        self.0 as u16
    }
}

impl Seconds {
    /// Returns `None` for 0, which in some settings means "never".
    pub fn unless_zero(self) -> Option<Duration> {
        Some(self.0).filter(|duration| !duration.is_zero())
    }
}

impl Setting for bool {
    fn kind() -> String {
        "true or false".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        match value {
            Value::Bool(_) | Value::Nil | Value::Int(0 | 1) => Ok(value.is_truthy()),
            Value::Text(_) => Err(Invalid::new("must be true or false, without quotes")),
            _ => Err(Self::mismatch(value)),
        }
    }
}

impl<const MIN: i64, const MAX: i64> Setting for Bounded<MIN, MAX> {
    fn kind() -> String {
        format!("a whole number from {MIN} to {MAX}")
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        // Salt takes most numbers in quotes too.
        let number = value.as_int::<i64>().or_else(|| value.as_str()?.trim().parse().ok());
        match number {
            Some(number) if (MIN..=MAX).contains(&number) => Ok(Self(number)),
            _ if number.is_some() || matches!(value, Value::Int(_)) => Err(Self::out_of_range()),
            _ => Err(Self::mismatch(value)),
        }
    }
}

impl Setting for Seconds {
    fn kind() -> String {
        "a number of seconds".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
        let seconds: f64 = python::str(value).trim().parse().map_err(|_| Self::mismatch(value))?;
        if seconds >= 0.0 {
            Ok(Self(Duration::from_secs_f64(seconds.min(CENTURY))))
        } else {
            Err(Self::out_of_range())
        }
    }
}

/// Only saltern's own settings take units. Salt's are read by stock commands too, which know none.
impl Setting for Duration {
    fn kind() -> String {
        "a time, such as 30s or 10m".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        saltern_common::duration::parse(&python::str(value)).map_err(Invalid::new)
    }
}

impl Setting for String {
    fn kind() -> String {
        "text".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        match value {
            Value::Text(text) if text.starts_with("sdb://") => Err(Invalid::new(
                "this `sdb://` value was not found; it needs its profile, and a Python with Salt \
                 in `saltern.python`",
            )),
            Value::Text(_) | Value::Int(_) | Value::Float(_) => Ok(python::str(value)),
            _ => Err(Self::mismatch(value)),
        }
    }
}

impl Setting for Secret {
    fn kind() -> String {
        String::kind()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        String::parse(value).map(Self::new)
    }
}

impl Setting for PathBuf {
    fn kind() -> String {
        "a path".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        match value.as_str() {
            Some(path) if path.is_empty() || path.contains('\0') => Err(Self::out_of_range()),
            Some(_) => String::parse(value).map(Into::into),
            None => Err(Self::mismatch(value)),
        }
    }
}

/// Such a setting is passed on to minions as it stands.
impl Setting for Value {
    fn kind() -> String {
        "as in Salt".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Ok(value.clone())
    }
}

impl Setting for Map {
    fn kind() -> String {
        "a map".into()
    }

    /// Also takes Salt's other spelling, a list of maps.
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let maps = match value {
            Value::Nil => &[],
            Value::List(maps) => &maps[..],
            single => std::slice::from_ref(single),
        };
        let maps: Option<Vec<_>> = maps.iter().map(|map| map.as_map().cloned()).collect();
        Ok(maps.ok_or_else(|| Self::mismatch(value))?.into_iter().flatten().collect())
    }
}

impl<T: Setting> Setting for Option<T> {
    fn kind() -> String {
        T::kind()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let is_unset =
            matches!(value, Value::Nil | Value::Bool(false)) || value.as_str() == Some("");
        if is_unset { Ok(None) } else { T::parse(value).map(Some) }
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn kind() -> String {
        format!("a list, each item {}", T::kind())
    }

    /// One item may stand for a list of it.
    fn parse(value: &Value) -> Result<Self, Invalid> {
        match value {
            Value::List(items) => items.iter().map(T::parse).collect(),
            single => Ok(Option::parse(single)?.into_iter().collect()),
        }
    }
}

/// Parses each entry of a map; an error says under which key it is.
pub(crate) fn entries<T>(
    value: &Value,
    parse: impl Fn(&str, &Value) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    let entry = |(key, value): (Value, Value)| {
        let key = python::str(&key);
        parse(&key, &value).map_err(|invalid| invalid.inside(key))
    };
    Map::parse(value)?.into_iter().map(entry).collect()
}

/// Reads a map that may hold only the `known` keys, so that a misspelt key is an error and not a
/// silent default.
pub(crate) fn fields(value: &Value, known: &[&str]) -> Result<Fields, Invalid> {
    let map = Map::parse(value)?;
    match map.keys().map(python::str).find(|key| !known.contains(&key.as_str())) {
        Some(key) => {
            Err(Invalid::new(format!("means nothing here; the keys are {}", known.join(", ")))
                .inside(key))
        }
        None => Ok(Fields(map)),
    }
}

/// A map whose keys have been checked.
pub(crate) struct Fields(pub(crate) Map);

impl Fields {
    pub(crate) fn get<T: Setting>(&self, key: &str) -> Result<T, Invalid> {
        T::parse(self.0.field(key)).map_err(|invalid| invalid.inside(key))
    }

    pub(crate) fn get_or<T: Setting>(&self, key: &str, default: T) -> Result<T, Invalid> {
        if self.0.field(key).is_nil() { Ok(default) } else { self.get(key) }
    }
}

pub(crate) fn require(holds: bool, complaint: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid::new(complaint)) }
}
