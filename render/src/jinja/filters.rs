//! Jinja's and Salt's filters on single values. Those on collections are in `sequences`.

use saltern_common::crypto::{self, HashType};
use saltern_common::regex::Regex;

use super::arguments::{Arguments, flag, given, text_or};
use super::budget::check_size;
use super::object::Object;
use super::{format, methods, operators, salt, sequences, yaml};
use crate::error::{Error, Result, outside};
use crate::sls;

pub(super) fn apply(input: &Object, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let text = || input.to_text().map(Object::Text);
    Ok(match name.as_str() {
        "default" | "d" => {
            let [default, also_if_false] = arguments.optional(["default_value", "boolean"])?;
            let is_missing = !input.is_defined() || (flag(also_if_false)? && !input.truth()?);
            if is_missing { default.unwrap_or_else(|| "".into()) } else { input.clone() }
        }
        "lower" | "upper" | "capitalize" => {
            same_kind(input, methods::call(&text()?, arguments)?.as_text()?)
        }
        "replace" => methods::call(&text()?, arguments)?,
        "trim" => same_kind(
            input,
            methods::call(&text()?, Arguments { callee: "strip".into(), ..arguments })?
                .as_text()?,
        ),
        "indent" => same_kind(input, &indent(input, arguments)?),
        "format" if arguments.named.is_empty() => {
            format::percent(input.as_text()?, &Object::Tuple(arguments.positional.into()))?.into()
        }
        "int" | "float" => number(input, &name)?
            .or(arguments.optional(["default"])?[0].take())
            .unwrap_or(if name == "int" { Object::Int(0) } else { Object::Float(0.0) }),
        "round" => round(input, arguments)?,
        "json" => {
            let [sort_keys] = arguments.optional(["sort_keys"])?;
            Object::Markup(
                format::json(
                    &input.to_value()?,
                    sort_keys.map_or(Ok(true), |sort| sort.truth())?,
                    false,
                )?
                .into(),
            )
        }
        "yaml" => {
            let [flow_style] = arguments.optional(["flow_style"])?;
            Object::Markup(
                yaml::dump(input, flow_style.map_or(Ok(true), |flow| flow.truth())?)?.into(),
            )
        }
        "traverse" => {
            let ([key], [default, delimiter]) =
                arguments.bind(["key"], ["default", "delimiter"])?;
            salt::traverse(input, key.as_text()?, &text_or(delimiter, ":")?)?
                .or(default)
                .unwrap_or(Object::None)
        }
        "regex_replace" => {
            let (regex, [_, replacement]) = regex(arguments, ["rgx", "val"], false)?;
            substitute(&regex, input.as_text()?, replacement.as_text()?)?.into()
        }
        "regex_search" | "regex_match" => {
            let (regex, _) = regex(arguments, ["rgx"], name == "regex_match")?;
            let Some(found) = regex
                .engine()
                .captures(input.as_text()?)
                .or_else(|_| outside("a regex this slow"))?
            else {
                return Ok(Object::None);
            };
            if found.len() == 1 {
                return outside(format!(
                    "`{name}` without a group, on which Salt's series differ (add one, or use `is match`)"
                ));
            }
            Object::Tuple(
                found
                    .iter()
                    .skip(1)
                    .map(|group| group.map_or(Object::None, |group| group.as_str().into()))
                    .collect(),
            )
        }
        _ => match plain(input, &name)? {
            Some(output) => arguments.none().map(|()| output)?,
            None => sequences::filter(input, arguments)?,
        },
    })
}

/// The filters that take no arguments.
fn plain(input: &Object, name: &str) -> Result<Option<Object>> {
    let hash = |hash: HashType| {
        hash.hex(input.as_text()?.as_bytes())
            .map(Object::from)
            .or_else(|_| outside(format!("`{name}` on this system")))
    };
    Ok(Some(match (name, input) {
        ("string", _) => same_kind(input, &input.to_text()?),
        ("title", Object::Text(text)) if text.is_ascii() => {
            let word = |word: &str| word[..1].to_uppercase() + &word[1..].to_lowercase();
            text.split_inclusive(|c: char| c.is_whitespace() || "-({[<".contains(c))
                .map(word)
                .collect::<String>()
                .into()
        }
        ("safe", _) => Object::Markup(input.to_text()?),
        ("abs", Object::Float(float)) => Object::Float(float.abs()),
        ("abs", _) => Object::Int(input.as_int()?.saturating_abs()),
        ("tojson", _) => {
            let json = format::json(&input.to_value()?, false, true)?;
            Object::Text(
                ['<', '>', '&', '\'']
                    .iter()
                    .fold(json, |json, c| json.replace(*c, &format!("\\u{:04x}", u32::from(*c))))
                    .into(),
            )
        }
        ("load_text", Object::Text(_) | Object::Markup(_)) => input.clone(),
        ("load_yaml" | "load_json", Object::Text(text) | Object::Markup(text)) => {
            load(&name["load_".len()..], text)?
        }
        ("yaml_dquote" | "yaml_encode", Object::Text(text)) => {
            super::yaml::double_quoted(text).into()
        }
        ("yaml_encode", Object::None | Object::Bool(_) | Object::Int(_)) => {
            format::json(&input.to_value()?, false, true)?.into()
        }
        ("yaml_squote", Object::Text(text))
            if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) =>
        {
            format!("'{}'", text.replace('\'', "''")).into()
        }
        ("to_bool", Object::Text(text)) => {
            ["yes", "1", "true"].contains(&text.to_lowercase().as_str()).into()
        }
        ("to_bool", Object::Int(int)) => (*int > 0).into(),
        ("to_bool", Object::None | Object::Bool(_) | Object::List(_) | Object::Dict(_)) => {
            input.truth()?.into()
        }
        (
            "is_list",
            Object::None
            | Object::Bool(_)
            | Object::Int(_)
            | Object::Text(_)
            | Object::List(_)
            | Object::Dict(_),
        ) => matches!(input, Object::List(_)).into(),
        ("sequence", Object::List(_) | Object::Tuple(_) | Object::Dict(_)) => input.clone(),
        (
            "sequence",
            Object::None | Object::Bool(_) | Object::Int(_) | Object::Float(_) | Object::Text(_),
        ) => Object::list([input.clone()]),
        ("base64_encode", _) => crypto::base64(input.as_text()?.as_bytes()).into(),
        ("md5", _) => hash(HashType::Md5)?,
        ("sha1", _) => hash(HashType::Sha1)?,
        ("sha256", _) => hash(HashType::Sha256)?,
        ("sha512", _) => hash(HashType::Sha512)?,
        _ => return Ok(None),
    }))
}

pub(super) fn load(format: &str, text: &str) -> Result<Object> {
    match format {
        "yaml" => Ok((&sls::parse_yaml(text)?).into()),
        "json" if text.trim().is_empty() => Err(Error::new("the JSON is empty")),
        "json" => Ok((&sls::parse_json(text)?).into()),
        _ => Ok(text.into()),
    }
}

/// Compiles the first of the `required` arguments, with Salt's two switches.
pub(super) fn regex<const N: usize>(
    arguments: Arguments,
    required: [&str; N],
    at_start: bool,
) -> Result<(Regex, [Object; N])> {
    let (required, [ignore_case, multiline]) =
        arguments.bind(required, ["ignorecase", "multiline"])?;
    let flags = format!(
        "{}{}",
        if flag(ignore_case)? { "i" } else { "" },
        if flag(multiline)? { "m" } else { "" }
    );
    let pattern = if flags.is_empty() {
        required[0].as_text()?.into()
    } else {
        format!("(?{flags}){}", required[0].as_text()?)
    };
    let regex = if at_start { Regex::prefix(&pattern) } else { Regex::search(&pattern) };
    Ok((regex.or_else(|_| outside("this regular expression"))?, required))
}

fn substitute(regex: &Regex, text: &str, replacement: &str) -> Result<String> {
    let (mut out, mut copied) = (String::new(), 0);
    // Python also finds an empty match directly after another, which this engine skips.
    let can_be_empty = regex.matches("");
    let refusal = || outside("`regex_replace` with a pattern that can match nothing");
    if can_be_empty && !regex.engine().as_str().starts_with('^') {
        return refusal();
    }
    for found in regex.engine().captures_iter(text) {
        let found = found.or_else(|_| outside("a regex this slow"))?;
        let Some(whole) = found.get(0) else { continue };
        out.push_str(&text[copied..whole.start()]);
        copied = whole.end();
        if can_be_empty && !replacement.is_empty() && whole.start() < copied {
            let next = regex.engine().find_from_pos(text, copied).ok().flatten();
            if next.is_some_and(|next| next.end() == copied) {
                return refusal();
            }
        }
        let mut characters = replacement.chars().peekable();
        while let Some(character) = characters.next() {
            match (character, characters.next_if(|_| character == '\\')) {
                ('\\', Some('\\')) => out.push('\\'),
                ('\\', Some('n')) => out.push('\n'),
                ('\\', Some(digit @ '1'..='9'))
                    if (digit as usize - '0' as usize) < found.len()
                        && !characters.peek().is_some_and(char::is_ascii_digit) =>
                {
                    out.push_str(
                        found.get(digit as usize - '0' as usize).map_or("", |group| group.as_str()),
                    );
                }
                ('\\', _) => return outside("this escape in a replacement"),
                _ => out.push(character),
            }
            check_size(out.len())?;
        }
    }
    Ok(out + &text[copied..])
}

fn same_kind(input: &Object, text: &str) -> Object {
    if matches!(input, Object::Markup(_)) { Object::Markup(text.into()) } else { text.into() }
}

fn indent(input: &Object, arguments: Arguments) -> Result<String> {
    let (Object::Text(text) | Object::Markup(text)) = input else {
        return input.refuse("`indent`");
    };
    let [width, first, blank] = arguments.optional(["width", "first", "blank"])?;
    let width = usize::try_from(width.map_or(Ok(4), |width| width.as_int())?).unwrap_or(0);
    let (first, blank, text) = (flag(first)?, flag(blank)?, format!("{text}\n"));
    check_size(width.saturating_mul(text.lines().count()))?;
    let indented = |(index, line): (usize, &str)| {
        let gets_indent = if index == 0 { first } else { blank || !line.is_empty() };
        " ".repeat(if gets_indent { width } else { 0 }) + line
    };
    Ok(methods::lines(&text)?.enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

/// `None` where Jinja falls back on the default.
fn number(input: &Object, kind: &str) -> Result<Option<Object>> {
    let float = match input {
        Object::Bool(_) | Object::Int(_) if kind == "int" => {
            return Ok(Some(Object::Int(input.as_int()?)));
        }
        Object::None | Object::List(_) | Object::Dict(_) => return Ok(None),
        Object::Text(text) if !text.is_ascii() || text.contains('_') => {
            return outside("a number with underscores, or beyond ASCII");
        }
        Object::Text(text) => match (text.trim().parse(), text.trim().parse()) {
            (Ok(int), _) if kind == "int" => return Ok(Some(Object::Int(int))),
            (_, Ok(float)) => float,
            _ => return Ok(None),
        },
        _ => operators::as_float(input)?,
    };
    match kind {
        "int" if float.abs() < 1e30 => Ok(Some(Object::Int(float as i128))),
        "float" if float.is_finite() => Ok(Some(Object::Float(float))),
        _ => outside("a number this large"),
    }
}

fn round(input: &Object, arguments: Arguments) -> Result<Object> {
    let [places, method] = arguments.optional(["precision", "method"])?;
    let places = given(places).map_or(Ok(0), |places| places.as_int())?;
    let places = u8::try_from(places)
        .ok()
        .filter(|places| *places < 16)
        .ok_or_else(|| Error::outside("`round` to this precision"))?;
    let (value, scale) = (operators::as_float(input)?, 10f64.powi(places.into()));
    // Python rounds up or down through a whole number, which has no negative zero.
    Ok(match (text_or(method, "common")?.as_str(), input) {
        ("common", Object::Int(_)) => input.clone(),
        ("common", Object::Float(_)) => {
            Object::Float(format!("{value:.*}", places.into()).parse().unwrap_or(value))
        }
        ("ceil", _) => Object::Float((value * scale).ceil() / scale + 0.0),
        ("floor", _) => Object::Float((value * scale).floor() / scale + 0.0),
        _ => return outside("this kind of `round`"),
    })
}
