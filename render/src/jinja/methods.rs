//! Method calls, and the methods of Python's lists and dicts. Those of text are in `text`.

use saltern_common::{Value, python};

use super::arguments::Arguments;
use super::budget::{ITEM_BYTES, check_size};
use super::object::{Cursor, Dict, List, Object, set_entry};
use super::sequences::{self, Case, Direction};
use super::{lookup, operators, text};
use crate::error::{Error, Result, unsupported};

/// Whether the method `name` may change `holder`.
pub(super) fn may_change(holder: &Object, name: &str) -> bool {
    holder.address().is_some()
        && !matches!(name, "copy" | "count" | "get" | "index" | "items" | "keys" | "values")
}

pub(super) fn call(holder: &Object, arguments: Arguments) -> Result<Object> {
    if matches!(arguments.callee.as_str(), "append" | "insert" | "setdefault") {
        for stored in &arguments.positional {
            stored.check_storable_in(holder)?;
        }
    }
    match holder {
        Object::Text(subject) => text::call(subject, arguments),
        Object::List(items) => list_method(holder, items, arguments),
        Object::Dict(entries) => dict_method(holder, entries, arguments),
        _ => holder.refuse(&format!("the method `{}`", arguments.callee)),
    }
}

fn dict_method(holder: &Object, entries: &Dict, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let view = |arguments: Arguments, entry: fn(&Value, &Object) -> Object| {
        arguments.none().map(|()| Object::View(entries.clone(), entry))
    };
    match name.as_str() {
        "keys" => view(arguments, |key, _| key.into()),
        "values" => view(arguments, |_, value| value.clone()),
        "items" => view(arguments, Object::pair),
        "copy" => arguments.none().map(|()| Object::dict(entries.borrow().clone())),
        "get" => {
            let ([key], [default]) = arguments.bind([""], [""])?;
            Ok(entries.get(key.as_key()?).or(default).unwrap_or(Object::None))
        }
        "pop" | "setdefault" => {
            let ([key], [default]) = arguments.bind([""], [""])?;
            let key = python::dict_key(&entries.borrow(), key.as_key()?);
            let mut entries = entries.borrow_mut();
            match name.as_str() {
                "pop" => {
                    let popped = entries.shift_remove(&key).or(default);
                    popped.ok_or_else(|| Error::new("`pop` of a key that is not there"))
                }
                _ => Ok(entries.entry(key).or_insert(default.unwrap_or(Object::None)).clone()),
            }
        }
        "update" => {
            update(holder, entries, arguments)?;
            Ok(Object::None)
        }
        _ => unsupported(format!("the dict method `{name}`")),
    }
}

fn update(holder: &Object, entries: &Dict, arguments: Arguments) -> Result<()> {
    let store = |key: Value, value: Object| -> Result<()> {
        value.check_storable_in(holder)?;
        set_entry(&mut entries.borrow_mut(), key, value);
        Ok(())
    };

    match &arguments.positional[..] {
        [] => {}
        [Object::Dict(other)] => {
            // The argument may be the dict itself, so it must not stay borrowed.
            let new = other.borrow().clone();
            for (key, value) in new {
                store(key, value)?;
            }
        }
        [pairs] => {
            let mut pairs = Cursor::over(pairs)?;
            while let Some(pair) = pairs.advance()? {
                let Ok([key, value]) = <[_; 2]>::try_from(pair.items()?) else {
                    return unsupported("a dict made of anything but pairs");
                };
                store(key.as_key()?, value)?;
            }
        }
        _ => return unsupported("a dict made of several arguments"),
    }

    for (key, value) in arguments.named {
        store(key.into(), value)?;
    }
    Ok(())
}

fn list_method(holder: &Object, list: &List, arguments: Arguments) -> Result<Object> {
    let result = match (arguments.callee.as_str(), &arguments.positional[..]) {
        ("append", _) => {
            let [item] = arguments.required([""])?;
            list.borrow_mut().push(item);
            Object::None
        }
        ("extend", [generator @ Object::Generator(_)]) => {
            extend_from_generator(holder, list, generator)?;
            return Ok(Object::None);
        }
        _ => list_method_on_copy(holder, list, arguments)?,
    };
    check_size(holder.shallow_size())?;
    Ok(result)
}

/// A generator over the list itself sees each item that is added before it gives its next.
fn extend_from_generator(holder: &Object, list: &List, generator: &Object) -> Result<()> {
    let mut cursor = Cursor::over(generator)?;
    let mut size = holder.shallow_size();
    while let Some(item) = cursor.advance()? {
        item.check_storable_in(holder)?;
        size += ITEM_BYTES + item.shallow_size();
        check_size(size)?;
        list.borrow_mut().push(item);
    }
    Ok(())
}

/// Works on a copy and then stores it, because an argument may be the list itself.
fn list_method_on_copy(holder: &Object, list: &List, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let mut items = list.borrow().clone();
    let mut result = Object::None;

    match name.as_str() {
        "copy" => {
            arguments.none()?;
            result = Object::list(items.clone());
        }
        "reverse" => {
            arguments.none()?;
            items.reverse();
        }
        "sort" => {
            let [reverse] = arguments.optional(["reverse"])?;
            let direction = Direction::from_argument(reverse)?;
            items = sequences::sorted(items, |item| Ok(item.clone()), Case::Sensitive, direction)?;
        }
        "extend" => {
            let [new] = arguments.required([""])?;
            for item in new.items()? {
                item.check_storable_in(holder)?;
                items.push(item);
            }
        }
        "insert" => {
            let [index, item] = arguments.required(["", ""])?;
            let index = lookup::from_start(index.as_int()?, items.len());
            items.insert(index.clamp(0, items.len() as i128) as usize, item);
        }
        "pop" => {
            let [index] = arguments.optional([""])?;
            let index = index.map_or(Ok(-1), |index| index.as_int())?;
            result = match usize::try_from(lookup::from_start(index, items.len())) {
                Ok(index) if index < items.len() => items.remove(index),
                _ => return Err(Error::new("`pop` of an item that is not there")),
            };
        }
        "index" | "remove" => {
            let [wanted] = arguments.required([""])?;
            let Some(index) = operators::position(&items, &wanted)? else {
                return Err(Error::new(format!("`{name}` of an item that is not there")));
            };
            if name == "index" {
                result = index.into();
            } else {
                items.remove(index);
            }
        }
        _ => return unsupported(format!("the list method `{name}`")),
    }

    *list.borrow_mut() = items;
    Ok(result)
}
