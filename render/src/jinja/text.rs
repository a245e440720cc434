//! The methods of Python's `str`.

use super::arguments::{Arguments, given};
use super::budget::check_size;
use super::format::{self, Align};
use super::object::Object;
use super::sequences;
use crate::error::{Error, Result, unsupported};

pub(super) fn call(text: &str, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    Ok(match name.as_str() {
        "format" => format::braces(text, &arguments)?.into(),
        "split" | "rsplit" => split(text, arguments)?,
        "strip" | "lstrip" | "rstrip" => strip(text, &name, arguments)?.into(),
        "startswith" => any_affix(arguments, |prefix| text.starts_with(prefix))?.into(),
        "endswith" => any_affix(arguments, |suffix| text.ends_with(suffix))?.into(),
        "replace" => {
            let ([old, new], [count]) = arguments.bind(["old", "new"], ["count"])?;
            let old = old.as_text()?;
            let new = new.as_text()?;
            check_size(text.matches(old).count().saturating_mul(new.len()))?;
            text.replacen(old, new, limit(given(count))?).into()
        }
        "join" => {
            let [items] = arguments.required([""])?;
            let items = items.items()?;
            // Unlike the filter, the method joins nothing but text.
            for item in &items {
                item.as_text()?;
            }
            sequences::join(&items, text)?
        }
        "partition" | "rpartition" => partition(text, &name, &text_argument(arguments)?)?,
        "find" => character_index(text, text.find(&text_argument(arguments)?)),
        "rfind" => character_index(text, text.rfind(&text_argument(arguments)?)),
        "count" => text.matches(&text_argument(arguments)?).count().into(),
        "removeprefix" => text.strip_prefix(&text_argument(arguments)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(&text_argument(arguments)?).unwrap_or(text).into(),
        "zfill" => {
            let [width] = arguments.optional([""])?;
            format::pad(text, '0', Align::AfterSign, limit(width)?)?.into()
        }
        _ => {
            arguments.none()?;
            call_without_arguments(text, &name)?
        }
    })
}

fn text_argument(arguments: Arguments) -> Result<String> {
    let [argument] = arguments.required([""])?;
    argument.as_text().map(String::from)
}

/// Python counts in characters, and gives -1 for what is not found.
fn character_index(text: &str, byte_offset: Option<usize>) -> Object {
    match byte_offset {
        Some(offset) => text[..offset].chars().count().into(),
        None => Object::Int(-1),
    }
}

fn strip<'a>(text: &'a str, name: &str, arguments: Arguments) -> Result<&'a str> {
    let [characters] = arguments.optional(["chars"])?;
    let characters = given(characters);
    let characters = characters.as_ref().map(Object::as_text).transpose()?;
    let is_stripped = |character: char| match characters {
        Some(characters) => characters.contains(character),
        None => is_space(character),
    };

    Ok(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

/// The argument of `startswith` or `endswith` is one text, or a tuple of texts.
fn any_affix(arguments: Arguments, is_present: impl Fn(&str) -> bool) -> Result<bool> {
    let [argument] = arguments.required([""])?;
    let affixes = match &argument {
        Object::Tuple(affixes) => &affixes[..],
        affix => std::slice::from_ref(affix),
    };
    let affixes = affixes.iter().map(Object::as_text).collect::<Result<Vec<_>>>()?;
    Ok(affixes.into_iter().any(is_present))
}

fn partition(text: &str, name: &str, separator: &str) -> Result<Object> {
    if separator.is_empty() {
        return Err(Error::new("the separator is empty"));
    }

    let from_right = name == "rpartition";
    let halves = if from_right { text.rsplit_once(separator) } else { text.split_once(separator) };
    let parts = match halves {
        Some((before, after)) => [before, separator, after],
        None if from_right => ["", "", text],
        None => [text, "", ""],
    };
    Ok(Object::Tuple(parts.map(Object::from).into()))
}

fn call_without_arguments(text: &str, name: &str) -> Result<Object> {
    let all = |test: fn(&u8) -> bool| (!text.is_empty() && text.as_bytes().iter().all(test)).into();
    Ok(match name {
        "lower" => text.to_lowercase().into(),
        "upper" => text.to_uppercase().into(),
        "splitlines" => Object::list(lines(text)?.map(Into::into)),
        "capitalize" | "isdigit" | "isalpha" | "isalnum" if !text.is_ascii() => {
            return unsupported(format!("`{name}` beyond ASCII"));
        }
        "capitalize" => match text.split_at_checked(1) {
            Some((first, rest)) => (first.to_uppercase() + &rest.to_lowercase()).into(),
            None => "".into(),
        },
        "isdigit" => all(u8::is_ascii_digit),
        "isalpha" => all(u8::is_ascii_alphabetic),
        "isalnum" => all(u8::is_ascii_alphanumeric),
        _ => return unsupported(format!("the text method `{name}`")),
    })
}

fn split(text: &str, arguments: Arguments) -> Result<Object> {
    let from_right = arguments.callee == "rsplit";
    let [separator, max_splits] = arguments.optional(["sep", "maxsplit"])?;
    let pieces = limit(max_splits)?.saturating_add(1);
    let parts: Vec<_> = match given(separator) {
        None if pieces == usize::MAX => {
            text.split(is_space).filter(|part| !part.is_empty()).collect()
        }
        None => return unsupported("`split` at white space with a limit"),
        Some(separator) => match separator.as_text()? {
            "" => return Err(Error::new("the separator is empty")),
            separator if from_right => {
                let mut parts: Vec<_> = text.rsplitn(pieces, separator).collect();
                parts.reverse();
                parts
            }
            separator => text.splitn(pieces, separator).collect(),
        },
    };
    Ok(Object::list(parts.into_iter().map(Into::into)))
}

/// Refuses text with any of the other characters at which Python ends a line.
pub(super) fn lines(text: &str) -> Result<std::str::Lines<'_>> {
    const OTHER_LINE_ENDS: [char; 9] =
        ['\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

    if text.contains(OTHER_LINE_ENDS) {
        return unsupported("lines that end in anything but a newline");
    }
    Ok(text.lines())
}

/// A count that is missing or negative sets no limit.
fn limit(count: Option<Object>) -> Result<usize> {
    let Some(count) = count else { return Ok(usize::MAX) };
    Ok(usize::try_from(count.as_int()?).unwrap_or(usize::MAX))
}

/// Python also counts the four ASCII separators as white space.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}
