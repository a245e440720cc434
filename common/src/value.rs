//! The data that Salt passes around: what msgpack, YAML and Python have in common.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Map),
    /// A msgpack extension, carried untouched.
    Ext(i8, Box<[u8]>),
}

/// A map that keeps insertion order, and takes any value as a key. Equality ignores the order.
///
/// Keys of different types are different here. [`dict_get`](crate::python::dict_get) looks one up
/// as Python does.
///
/// Clones share their entries until one of them is changed, so a copy of a large pillar is free.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Map(Arc<IndexMap<Value, Value>>);

/// Builds a [`Map`] from `key => value` pairs.
#[macro_export]
macro_rules! map {
    ($($key:expr => $value:expr),* $(,)?) => {
        $crate::Map::from_iter([$(($crate::Value::from($key), $crate::Value::from($value))),*])
    };
}

impl Value {
    /// Makes text of `raw` if it is valid UTF-8, as Salt does, and otherwise bytes.
    pub fn from_raw(raw: &[u8]) -> Self {
        str::from_utf8(raw).map_or_else(|_| Self::Bytes(raw.to_vec()), Self::from)
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Returns the bytes of binary data or of text, because the wire does not keep the two apart.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { self.as_str().map(str::as_bytes) }
    }

    pub fn as_int<T: TryFrom<i128>>(&self) -> Option<T> {
        if let Self::Int(number) = self { T::try_from(*number).ok() } else { None }
    }

    pub fn as_list(&self) -> Option<&[Value]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub fn as_map(&self) -> Option<&Map> {
        if let Self::Map(map) = self { Some(map) } else { None }
    }

    pub fn into_map(self) -> Option<Map> {
        if let Self::Map(map) = self { Some(map) } else { None }
    }

    /// Returns the entry `key` of a map, or nil if there is none or this is not a map.
    pub fn field(&self, key: &str) -> &Value {
        self.as_map().map_or(&Value::Nil, |map| map.field(key))
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil)
    }

    /// Python's `bool()`.
    pub fn is_truthy(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Text(text) => !text.is_empty(),
            Self::Bytes(bytes) => !bytes.is_empty(),
            Self::List(items) => !items.is_empty(),
            Self::Map(map) => !map.is_empty(),
            Self::Ext(..) => true,
        }
    }

    /// Names the type for a message, without showing a value that may be secret.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Nil => "nothing",
            Self::Bool(_) => "true or false",
            Self::Int(_) => "a whole number",
            Self::Float(_) => "a fraction",
            Self::Text(_) => "text",
            Self::Bytes(_) | Self::Ext(..) => "binary data",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        }
    }
}

impl Map {
    pub(crate) fn of(entries: IndexMap<Value, Value>) -> Self {
        Self(Arc::new(entries))
    }

    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the entry `key`, or nil if there is none.
    pub fn field(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Nil)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.field(key).as_str()
    }

    pub fn set(&mut self, key: impl Into<Value>, value: impl Into<Value>) {
        self.insert(key.into(), value.into());
    }

    /// Removes and returns the entry `key`, or nil if there is none. The rest keep their order.
    pub fn take(&mut self, key: &str) -> Value {
        self.shift_remove(key).unwrap_or_default()
    }

    /// Returns a copy that has only these keys.
    pub fn pick(&self, keys: &[&str]) -> Map {
        keys.iter().filter_map(|key| Some(((*key).into(), self.get(*key)?.clone()))).collect()
    }
}

impl Deref for Map {
    type Target = IndexMap<Value, Value>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Map {
    fn deref_mut(&mut self) -> &mut Self::Target {
        Arc::make_mut(&mut self.0)
    }
}

impl FromIterator<(Value, Value)> for Map {
    fn from_iter<I: IntoIterator<Item = (Value, Value)>>(entries: I) -> Self {
        Self(Arc::new(entries.into_iter().collect()))
    }
}

impl IntoIterator for Map {
    type Item = (Value, Value);
    type IntoIter = indexmap::map::IntoIter<Value, Value>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::Bytes(a), Self::Bytes(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Map(a), Self::Map(b)) => a == b,
            (Self::Ext(kind_a, a), Self::Ext(kind_b, b)) => kind_a == kind_b && a == b,
            _ => false,
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            // Text hashes exactly as `str` does, so that a `&str` can look up a key.
            Self::Text(text) => text.hash(state),
            Self::Nil => {}
            Self::Bool(flag) => flag.hash(state),
            Self::Int(number) => number.hash(state),
            Self::Float(number) => number.to_bits().hash(state),
            Self::Bytes(bytes) => bytes.hash(state),
            Self::Ext(_, bytes) => bytes.hash(state),
            Self::List(items) => items.hash(state),
            Self::Map(map) => map.len().hash(state),
        }
    }
}

impl Equivalent<Value> for str {
    fn equivalent(&self, key: &Value) -> bool {
        key.as_str() == Some(self)
    }
}

macro_rules! convert {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

convert!(bool => Bool, i32 => Int, i64 => Int, u16 => Int, u32 => Int, u64 => Int, f64 => Float);
convert!(&str => Text, &String => Text, String => Text, Vec<u8> => Bytes);
convert!(Vec<Value> => List, Map => Map);

impl From<&Value> for Value {
    fn from(value: &Value) -> Self {
        value.clone()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::Nil, Into::into)
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
