//! The values of a template. As in Python, lists and dicts are shared and can be changed.

mod cursor;
mod dict;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use saltern_common::{Map, Value, python};

pub(super) use cursor::{Cursor, Stage};
pub(super) use dict::{Entries, set_entry};

use super::ScopeId;
use super::budget::{self, ITEM_BYTES, MAX_DEPTH};
use crate::error::{Error, Result, unsupported};

pub(super) type List = Rc<RefCell<Vec<Object>>>;
pub(super) type Dict = Rc<Entries>;

#[derive(Clone)]
pub(crate) enum Object {
    /// An undefined value, with its description. Any use but a test or `default` fails.
    Undefined(Rc<str>),
    /// The value of `a if false`. It is undefined, but prints as nothing.
    Blank,
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(Rc<str>),
    /// The output of a serializing filter. Python would HTML-escape any other text that is joined
    /// to it.
    Markup(Rc<str>),
    List(List),
    Tuple(Rc<[Object]>),
    Dict(Dict),
    Range(Rc<[Object]>),
    /// A dict's keys, values or items, as they are when they are read.
    View(Dict, fn(&Value, &Object) -> Object),
    /// A generator, which can be read once.
    Generator(Rc<Cell<Option<Cursor>>>),
    /// `namespace()` or `loop`.
    Namespace(Dict),
    /// Bytes and the like, which can only be passed along.
    Opaque(Rc<Value>),
    /// An index into the evaluator's macros.
    Macro(usize),
    Module(ScopeId),
    /// One of Jinja's global functions, such as `range`.
    Function(&'static str),
    /// `salt`, or the part of a function's name that has been looked up in it.
    Salt(Rc<str>),
    /// `opts`, whose settings are looked up one at a time.
    Opts,
}

/// What [`Object::repr`] does with a dict.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dicts {
    Print,
    Refuse,
}

impl Object {
    pub(super) fn list(items: impl IntoIterator<Item = Object>) -> Self {
        Self::List(Rc::new(RefCell::new(items.into_iter().collect())))
    }

    pub(super) fn dict(entries: impl IntoIterator<Item = (Value, Object)>) -> Self {
        Self::Dict(Rc::new(Entries::new(entries)))
    }

    pub(super) fn generator(cursor: Cursor) -> Self {
        Self::Generator(Rc::new(Cell::new(Some(cursor))))
    }

    /// Makes the tuple that `dict.items()` gives for one entry.
    pub(super) fn pair(key: &Value, value: &Object) -> Self {
        Self::Tuple([key.into(), value.clone()].into())
    }

    pub(super) fn is_defined(&self) -> bool {
        !matches!(self, Self::Undefined(_) | Self::Blank)
    }

    /// Does as [`is_defined`](Self::is_defined), but only Python knows which functions Salt has.
    pub(super) fn is_surely_defined(&self) -> Result<bool> {
        match self {
            Self::Salt(name) if !name.is_empty() => {
                unsupported("a test of whether a function exists")
            }
            _ => Ok(self.is_defined()),
        }
    }

    /// Returns the error for using this value to do `what`.
    pub(super) fn refuse<T>(&self, what: &str) -> Result<T> {
        let kind = match self {
            Self::Undefined(name) => return Err(Error::new(format!("{name} is undefined"))),
            Self::Blank => "an `if` without `else`",
            Self::None => "None",
            Self::Bool(_) => "a bool",
            Self::Int(_) | Self::Float(_) => "a number",
            Self::Text(_) => "text",
            Self::Markup(_) => "the output of a serializing filter",
            Self::List(_) | Self::Tuple(_) => "a list",
            Self::Dict(_) => "a dict",
            Self::Range(_) | Self::View(..) | Self::Generator(_) => "an iterator (add `| list`)",
            Self::Opaque(_) => "binary data",
            Self::Namespace(_) | Self::Module(_) | Self::Opts | Self::Salt(_) => "an object",
            Self::Macro(_) | Self::Function(_) => "a function",
        };
        unsupported(format!("{what} with {kind}"))
    }

    /// Returns Python's `bool()` of this value.
    pub(super) fn truth(&self) -> Result<bool> {
        match self {
            Self::Blank | Self::None => Ok(false),
            Self::Bool(flag) => Ok(*flag),
            Self::Int(int) => Ok(*int != 0),
            Self::Float(float) => Ok(*float != 0.0),
            Self::Text(text) | Self::Markup(text) => Ok(!text.is_empty()),
            Self::Generator(_) | Self::Namespace(_) | Self::Macro(_) | Self::Module(_) => Ok(true),
            _ => Ok(self.len()? > 0),
        }
    }

    pub(super) fn len(&self) -> Result<usize> {
        match self {
            Self::Text(text) | Self::Markup(text) => Ok(text.chars().count()),
            Self::List(items) => Ok(items.borrow().len()),
            Self::Tuple(items) | Self::Range(items) => Ok(items.len()),
            Self::Dict(entries) | Self::View(entries, _) => Ok(entries.len()),
            _ => self.refuse("a length or a truth test"),
        }
    }

    /// Returns the memory that this value takes, without what its items refer to.
    pub(super) fn shallow_size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Markup(text) => text.len(),
            Self::List(_) | Self::Tuple(_) | Self::Range(_) | Self::View(..) | Self::Dict(_) => {
                self.len().unwrap_or(0) * ITEM_BYTES
            }
            _ => 0,
        }
    }

    /// Returns what a loop over this value would give.
    pub(super) fn items(&self) -> Result<Vec<Object>> {
        match self {
            Self::Text(text) => {
                budget::check_size(text.len() * ITEM_BYTES)?;
                Ok(text.chars().map(|c| c.to_string().into()).collect())
            }
            Self::List(items) => Ok(items.borrow().clone()),
            Self::Tuple(items) | Self::Range(items) => Ok(items.to_vec()),
            Self::View(entries, entry) => {
                Ok(entries.borrow().iter().map(|(key, value)| entry(key, value)).collect())
            }
            Self::Dict(entries) => Ok(entries.borrow().keys().map(Into::into).collect()),
            Self::Generator(_) => Cursor::over(self)?.drain(),
            _ => self.refuse("a loop"),
        }
    }

    pub(super) fn as_text(&self) -> Result<&str> {
        if let Self::Text(text) = self { Ok(text) } else { self.refuse("an operation on text") }
    }

    pub(super) fn as_int(&self) -> Result<i128> {
        match self {
            Self::Int(int) => Ok(*int),
            Self::Bool(flag) => Ok((*flag).into()),
            _ => self.refuse("an operation on whole numbers"),
        }
    }

    pub(super) fn as_float(&self) -> Result<f64> {
        match self {
            Self::Float(float) => Ok(*float),
            _ if self.as_int()?.unsigned_abs() > 1 << 53 => {
                unsupported("a fraction made from a number beyond 53 bits")
            }
            _ => Ok(self.as_int()? as f64),
        }
    }

    pub(super) fn as_dict(&self) -> Result<&Dict> {
        if let Self::Dict(entries) = self {
            Ok(entries)
        } else {
            self.refuse("an operation on dicts")
        }
    }

    /// Returns this value as a dict key. Python would take `1.0` as the key `1`, but floats are
    /// refused.
    pub(super) fn as_key(&self) -> Result<Value> {
        match self {
            Self::Text(_) | Self::Markup(_) | Self::Int(_) | Self::None | Self::Bool(_) => {
                self.to_value()
            }
            _ => self.refuse("a dict key"),
        }
    }

    /// Returns Python's `str()`. A dict is refused, because its text depends on which class of dict
    /// Salt happened to use.
    pub(super) fn to_text(&self) -> Result<Rc<str>> {
        match self {
            Self::Text(text) | Self::Markup(text) => Ok(text.clone()),
            Self::Blank => Ok("".into()),
            _ => self.repr(Dicts::Refuse).map(Into::into),
        }
    }

    /// Returns what `{{ }}` prints.
    pub(super) fn printed(&self) -> Result<Rc<str>> {
        if matches!(self, Self::List(_) | Self::Tuple(_) | Self::Dict(_)) {
            self.repr(Dicts::Print).map(Into::into)
        } else {
            self.to_text()
        }
    }

    /// Returns Python's `repr()`.
    fn repr(&self, dicts: Dicts) -> Result<String> {
        self.check_limits()?;
        self.repr_unchecked(dicts)
    }

    fn repr_unchecked(&self, dicts: Dicts) -> Result<String> {
        let join = |items: &[Object]| -> Result<String> {
            let items = items.iter().map(|item| item.repr_unchecked(dicts));
            Ok(items.collect::<Result<Vec<_>>>()?.join(", "))
        };
        let entry = |(key, value): (&Value, &Object)| {
            let shown = value.repr_unchecked(dicts)?;
            if matches!(value, Self::Text(_)) && shown.contains('\\') {
                return unsupported(
                    "the printing of a dict whose text needs escapes (add `| json`)",
                );
            }
            Ok(format!("{}: {shown}", python::repr(key)))
        };

        match self {
            Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::Text(_) => {
                Ok(python::repr(&self.to_value_unchecked()?))
            }
            Self::List(items) => Ok(format!("[{}]", join(&items.borrow())?)),
            Self::Tuple(items) if items.len() == 1 => Ok(format!("({},)", join(items)?)),
            Self::Tuple(items) => Ok(format!("({})", join(items)?)),
            Self::Dict(entries) if dicts == Dicts::Print => {
                let entries = entries.borrow().iter().map(entry).collect::<Result<Vec<_>>>()?;
                Ok(format!("{{{}}}", entries.join(", ")))
            }
            Self::Undefined(_) if dicts == Dicts::Print => {
                unsupported("the printing of a list or dict that holds something undefined")
            }
            _ => self.refuse("printing"),
        }
    }

    pub(super) fn to_value(&self) -> Result<Value> {
        self.check_limits()?;
        self.to_value_unchecked()
    }

    /// Returns the data of a dict that nothing has looked into.
    pub(super) fn unopened(&self) -> Option<&Map> {
        if let Self::Dict(entries) = self { entries.unopened() } else { None }
    }

    fn to_value_unchecked(&self) -> Result<Value> {
        if let Some(data) = self.unopened() {
            return Ok(data.clone().into());
        }
        let list = |items: &[Object]| {
            items.iter().map(Self::to_value_unchecked).collect::<Result<_>>().map(Value::List)
        };
        match self {
            Self::None => Ok(Value::Nil),
            Self::Bool(flag) => Ok((*flag).into()),
            Self::Int(int) => Ok(Value::Int(*int)),
            Self::Float(float) => Ok((*float).into()),
            Self::Text(text) | Self::Markup(text) => Ok(text.as_ref().into()),
            Self::Opaque(value) => Ok(value.as_ref().clone()),
            Self::List(items) => list(&items.borrow()),
            Self::Tuple(items) => list(items),
            Self::Dict(entries) => entries
                .borrow()
                .iter()
                .map(|(key, value)| Ok((key.clone(), value.to_value_unchecked()?)))
                .collect::<Result<_>>()
                .map(Value::Map),
            _ => self.refuse("making plain data"),
        }
    }

    /// Refuses a value that is too deep or too large to walk. The `_unchecked` functions recurse
    /// with no limit of their own, so they rely on this check.
    pub(super) fn check_limits(&self) -> Result<()> {
        self.walk(None, 0, &mut 0)
    }

    /// Checks the limits, and refuses a value that holds `container`: storing it there would make a
    /// cycle.
    pub(super) fn check_storable_in(&self, container: &Object) -> Result<()> {
        self.walk(container.address(), 0, &mut 0)
    }

    fn walk(&self, container: Option<*const ()>, depth: usize, bytes: &mut usize) -> Result<()> {
        if let Some(data) = self.unopened() {
            return budget::check_map(data, depth, bytes);
        }
        *bytes += self.shallow_size();
        budget::check_size(*bytes)?;
        let is_cycle = container.is_some() && container == self.address();
        if depth > MAX_DEPTH || is_cycle {
            return budget::too_deep();
        }

        match self {
            Self::List(items) => {
                for item in items.borrow().iter() {
                    item.walk(container, depth + 1, bytes)?;
                }
            }
            Self::Tuple(items) => {
                for item in items.iter() {
                    item.walk(container, depth + 1, bytes)?;
                }
            }
            Self::Dict(entries) | Self::Namespace(entries) | Self::View(entries, _) => {
                for item in entries.borrow().values() {
                    item.walk(container, depth + 1, bytes)?;
                }
            }
            Self::Generator(_) if container.is_some() => return self.refuse("storing"),
            _ => {}
        }
        Ok(())
    }

    /// Returns the values directly inside a list, a tuple or a dict.
    pub(super) fn children(&self) -> Vec<Object> {
        match self {
            Self::List(items) => items.borrow().clone(),
            Self::Tuple(items) => items.to_vec(),
            Self::Dict(entries) => entries.borrow().values().cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// Returns this value and all values inside it, each as often as it occurs.
    pub(super) fn descendants(&self) -> Result<Vec<Object>> {
        self.check_limits()?;
        let mut found = Vec::new();
        let mut waiting = vec![self.clone()];
        while let Some(value) = waiting.pop() {
            waiting.extend(value.children());
            found.push(value);
        }
        Ok(found)
    }

    /// Copies as Python's `deepcopy` does: what occurs twice in this value is one value in the copy
    /// too.
    pub(super) fn deep_copy(&self) -> Result<Object> {
        self.check_limits()?;
        self.deep_copy_unchecked(&mut HashMap::new())
    }

    fn deep_copy_unchecked(&self, copies: &mut HashMap<*const (), Object>) -> Result<Object> {
        match self {
            Self::List(_) | Self::Tuple(_) | Self::Dict(_) => {}
            Self::View(..) | Self::Generator(_) | Self::Namespace(_) => {
                return self.refuse("a copy");
            }
            _ => return Ok(self.clone()),
        }
        if let Some(copy) = self.address().and_then(|address| copies.get(&address)) {
            return Ok(copy.clone());
        }

        let copy = match self.unopened() {
            Some(data) => Self::Dict(Rc::new(Entries::of_data(data.clone()))),
            None => self.copy_with_children(copies)?,
        };
        if let Some(address) = self.address() {
            copies.insert(address, copy.clone());
        }
        Ok(copy)
    }

    fn copy_with_children(&self, copies: &mut HashMap<*const (), Object>) -> Result<Object> {
        let children = self.children().into_iter().map(|child| child.deep_copy_unchecked(copies));
        let children = children.collect::<Result<Vec<_>>>()?;
        Ok(match self {
            Self::Dict(entries) => Self::dict(entries.borrow().keys().cloned().zip(children)),
            Self::Tuple(_) => Self::Tuple(children.into()),
            _ => Self::list(children),
        })
    }

    /// Returns the identity of a value that can be changed, as Python's `id()` does.
    pub(super) fn address(&self) -> Option<*const ()> {
        match self {
            Self::List(items) => Some(Rc::as_ptr(items).cast()),
            Self::Dict(entries) | Self::Namespace(entries) | Self::View(entries, _) => {
                Some(Rc::as_ptr(entries).cast())
            }
            _ => None,
        }
    }
}

impl From<&Value> for Object {
    fn from(value: &Value) -> Self {
        match value {
            Value::Nil => Self::None,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Int(int) => Self::Int(*int),
            Value::Float(float) => Self::Float(*float),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => Self::list(items.iter().map(Into::into)),
            Value::Map(map) => Self::Dict(Rc::new(Entries::of_data(map.clone()))),
            Value::Bytes(_) | Value::Ext(..) => Self::Opaque(Rc::new(value.clone())),
        }
    }
}

impl From<&str> for Object {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Object {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<bool> for Object {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<usize> for Object {
    fn from(count: usize) -> Self {
        Self::Int(count as i128)
    }
}
