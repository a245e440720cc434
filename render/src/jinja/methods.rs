//! The methods of Python's text, lists and dicts.

use saltern_common::Value;

use super::arguments::{Arguments, flag, given};
use super::budget::{ITEM_BYTES, check_size};
use super::cursor::Cursor;
use super::object::{Dict, List, Object, key_in, set_entry};
use super::{format, operators, sequences};
use crate::error::{Error, Result, outside};

const OF_DICTS: &str =
    "clear copy fromkeys get items keys move_to_end pop popitem setdefault update values";
const OF_LISTS: &str = "append clear copy count extend index insert pop remove reverse sort";
const OF_TEXT: &str = "capitalize casefold center count encode endswith expandtabs find format format_map index isalnum isalpha \
    isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip maketrans \
    partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip \
    swapcase title translate upper zfill";

/// Whether Python has this attribute, implemented here or not.
pub(super) fn exists(holder: &Object, name: &str) -> bool {
    let names = match holder {
        Object::Dict(_) => OF_DICTS,
        Object::List(_) | Object::Tuple(_) => OF_LISTS,
        Object::Text(_) => OF_TEXT,
        Object::Namespace(_) => "cycle changed",
        _ => "",
    };
    name.starts_with("__") || names.split(' ').any(|known| known == name)
}

pub(super) fn may_change(holder: &Object, name: &str) -> bool {
    holder.address().is_some()
        && !matches!(name, "copy" | "count" | "get" | "index" | "items" | "keys" | "values")
}

pub(super) fn call(holder: &Object, arguments: Arguments) -> Result<Object> {
    if matches!(arguments.callee.as_str(), "append" | "insert" | "setdefault") {
        arguments.positional.iter().try_for_each(|stored| stored.measure(Some(holder)))?;
    }
    match holder {
        Object::Text(text) => of_text(text, arguments),
        Object::List(items) => of_list(holder, items, arguments),
        Object::Dict(entries) => of_dict(holder, entries, arguments),
        _ => holder.refuse(&format!("the method `{}`", arguments.callee)),
    }
}

fn of_dict(holder: &Object, entries: &Dict, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let view = |arguments: Arguments, entry: fn(&Value, &Object) -> Object| {
        arguments.none().map(|()| Object::View(entries.clone(), entry))
    };
    match name.as_str() {
        "keys" => view(arguments, |key, _| key.into()),
        "values" => view(arguments, |_, value| value.clone()),
        "items" => view(arguments, Object::pair),
        "copy" => arguments.none().map(|()| Object::dict(entries.borrow().clone())),
        "get" | "pop" | "setdefault" => {
            let ([key], [default]) = arguments.bind([""], [""])?;
            let key = key_in(&entries.borrow(), key.as_key()?);
            let mut entries = entries.borrow_mut();
            match name.as_str() {
                "get" => Ok(entries.get(&key).cloned().or(default).unwrap_or(Object::None)),
                "pop" => entries
                    .shift_remove(&key)
                    .or(default)
                    .ok_or_else(|| Error::new("`pop` of a key that is not there")),
                _ => Ok(entries.entry(key).or_insert(default.unwrap_or(Object::None)).clone()),
            }
        }
        "update" => {
            let store = |key: Value, value: Object| {
                value.measure(Some(holder))?;
                set_entry(&mut entries.borrow_mut(), key, value);
                Ok::<_, Error>(())
            };
            match &arguments.positional[..] {
                [] => {}
                [Object::Dict(other)] => {
                    let new = other.borrow().clone();
                    new.into_iter().try_for_each(|(key, value)| store(key, value))?;
                }
                [pairs] => {
                    let mut pairs = Cursor::over(pairs)?;
                    while let Some(pair) = pairs.advance()? {
                        let Ok([key, value]) = <[_; 2]>::try_from(pair.items()?) else {
                            return outside("a dict made of anything but pairs");
                        };
                        store(key.as_key()?, value)?;
                    }
                }
                _ => return outside("a dict made of several arguments"),
            }
            arguments.named.into_iter().try_for_each(|(key, value)| store(key.into(), value))?;
            Ok(Object::None)
        }
        _ => outside(format!("the dict method `{name}`")),
    }
}

/// Works on a copy, since an argument may be the list itself.
fn of_list(holder: &Object, shared: &List, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    if name == "append" {
        let [item] = arguments.required([""])?;
        shared.borrow_mut().push(item);
        return check_size(holder.shallow_size()).map(|()| Object::None);
    }
    // An iterator sees the items that have been added before it gives its next.
    if let ("extend", [stream @ Object::Stream(_)]) = (&*name, &arguments.positional[..]) {
        let mut new = Cursor::over(stream)?;
        let mut size = holder.shallow_size();
        while let Some(item) = new.advance()? {
            item.measure(Some(holder))?;
            size += ITEM_BYTES + item.shallow_size();
            check_size(size)?;
            shared.borrow_mut().push(item);
        }
        return Ok(Object::None);
    }
    let mut items = shared.borrow().clone();
    let index = |index: &Object, len: usize| {
        index.as_int().map(|index| if index < 0 { index + len as i128 } else { index })
    };
    let mut result = Object::None;
    match name.as_str() {
        "copy" => result = arguments.none().map(|()| Object::list(items.clone()))?,
        "reverse" => arguments.none().map(|()| items.reverse())?,
        "sort" => {
            items = sequences::sorted(
                items,
                |item| Ok(item.clone()),
                true,
                flag(arguments.optional(["reverse"])?[0].take())?,
            )?
        }
        "extend" => {
            let new = arguments.required([""])?[0].items()?;
            new.iter().try_for_each(|item| item.measure(Some(holder)))?;
            items.extend(new);
        }
        "insert" => {
            let [at, item] = arguments.required(["", ""])?;
            items.insert(index(&at, items.len())?.clamp(0, items.len() as i128) as usize, item);
        }
        "pop" => {
            let at = index(
                &arguments.optional([""])?[0].take().unwrap_or(Object::Int(-1)),
                items.len(),
            )?;
            let at = usize::try_from(at).ok().filter(|at| *at < items.len());
            result =
                items.remove(at.ok_or_else(|| Error::new("`pop` of an item that is not there"))?);
        }
        "index" | "remove" => {
            let at = operators::position(&items, &arguments.required([""])?[0])?;
            let at =
                at.ok_or_else(|| Error::new(format!("`{name}` of an item that is not there")))?;
            if name == "index" { result = at.into() } else { drop(items.remove(at)) }
        }
        _ => return outside(format!("the list method `{name}`")),
    }
    *shared.borrow_mut() = items;
    check_size(holder.shallow_size()).map(|()| result)
}

fn of_text(text: &str, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let one_text =
        |arguments: Arguments| Ok::<_, Error>(arguments.required([""])?[0].as_text()?.to_owned());
    let at = |found: Option<usize>| {
        Object::Int(found.map_or(-1, |at| text[..at].chars().count() as i128))
    };
    Ok(match name.as_str() {
        "format" => format::braces(text, &arguments)?.into(),
        "split" | "rsplit" => split(text, arguments)?,
        "strip" | "lstrip" | "rstrip" => {
            let chosen = given(arguments.optional(["chars"])?[0].take())
                .map(|chars| chars.as_text().map(String::from))
                .transpose()?;
            let strips =
                |c: char| chosen.as_ref().map_or_else(|| is_space(c), |chosen| chosen.contains(c));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(strips) };
            if name == "lstrip" { text } else { text.trim_end_matches(strips) }.into()
        }
        "startswith" | "endswith" => {
            let [wanted] = arguments.required([""])?;
            let options =
                if let Object::Tuple(options) = &wanted { options.to_vec() } else { vec![wanted] };
            let has = |option: &str| {
                if name == "startswith" { text.starts_with(option) } else { text.ends_with(option) }
            };
            options
                .iter()
                .map(Object::as_text)
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .any(has)
                .into()
        }
        "replace" => {
            let ([old, new], [count]) = arguments.bind(["old", "new"], ["count"])?;
            let (old, new) = (old.as_text()?, new.as_text()?);
            check_size(text.matches(old).count().saturating_mul(new.len()))?;
            text.replacen(old, new, limit(given(count))?).into()
        }
        "join" => {
            let items = arguments.required([""])?[0].items()?;
            items.iter().try_for_each(|item| item.as_text().map(drop))?;
            sequences::join(&items, text)?
        }
        "partition" | "rpartition" => {
            let separator = one_text(arguments)?;
            let parts = match name.as_str() {
                _ if separator.is_empty() => return Err(Error::new("the separator is empty")),
                "partition" => text
                    .split_once(&separator)
                    .map_or([text, "", ""], |(before, after)| [before, &separator, after]),
                _ => text
                    .rsplit_once(&separator)
                    .map_or(["", "", text], |(before, after)| [before, &separator, after]),
            };
            Object::Tuple(parts.map(Object::from).into())
        }
        "find" => at(text.find(&one_text(arguments)?)),
        "rfind" => at(text.rfind(&one_text(arguments)?)),
        "count" => text.matches(&one_text(arguments)?).count().into(),
        "removeprefix" => text.strip_prefix(&one_text(arguments)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(&one_text(arguments)?).unwrap_or(text).into(),
        "zfill" => format::pad(text, '0', '=', limit(arguments.optional([""])?[0].take())?)?.into(),
        _ => arguments.none().and_then(|()| of_text_alone(text, &name))?,
    })
}

fn of_text_alone(text: &str, name: &str) -> Result<Object> {
    let all = |test: fn(&u8) -> bool| (!text.is_empty() && text.as_bytes().iter().all(test)).into();
    Ok(match name {
        "lower" => text.to_lowercase().into(),
        "upper" => text.to_uppercase().into(),
        "splitlines" => Object::list(lines(text)?.map(Into::into)),
        "capitalize" | "isdigit" | "isalpha" | "isalnum" if !text.is_ascii() => {
            return outside(format!("`{name}` beyond ASCII"));
        }
        "capitalize" => text
            .split_at_checked(1)
            .map_or_else(String::new, |(first, rest)| first.to_uppercase() + &rest.to_lowercase())
            .into(),
        "isdigit" => all(u8::is_ascii_digit),
        "isalpha" => all(u8::is_ascii_alphabetic),
        "isalnum" => all(u8::is_ascii_alphanumeric),
        _ => return outside(format!("the text method `{name}`")),
    })
}

fn split(text: &str, arguments: Arguments) -> Result<Object> {
    let from_right = arguments.callee == "rsplit";
    let [separator, most] = arguments.optional(["sep", "maxsplit"])?;
    let pieces = limit(most)?.saturating_add(1);
    let parts: Vec<_> = match given(separator) {
        None if pieces == usize::MAX => {
            text.split(is_space).filter(|part| !part.is_empty()).collect()
        }
        None => return outside("`split` at white space with a limit"),
        Some(separator) => match separator.as_text()? {
            "" => return Err(Error::new("the separator is empty")),
            separator if from_right => {
                text.rsplitn(pieces, separator).collect::<Vec<_>>().into_iter().rev().collect()
            }
            separator => text.splitn(pieces, separator).collect(),
        },
    };
    Ok(Object::list(parts.into_iter().map(Into::into)))
}

/// Python also ends a line at several control characters.
pub(super) fn lines(text: &str) -> Result<std::str::Lines<'_>> {
    if text
        .contains(['\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'])
    {
        return outside("lines that end in anything but a newline");
    }
    Ok(text.lines())
}

/// A count that is missing or negative sets no limit.
fn limit(count: Option<Object>) -> Result<usize> {
    Ok(count
        .map(|count| count.as_int())
        .transpose()?
        .and_then(|count| usize::try_from(count).ok())
        .unwrap_or(usize::MAX))
}

fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}
