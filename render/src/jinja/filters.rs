//! Jinja's and Salt's filters on single values. Those on collections are in `collections`.

use saltern_common::crypto::{self, HashType};

use super::arguments::{Arguments, flag, given, text_or};
use super::budget::check_size;
use super::format::{self, JsonOptions};
use super::object::Object;
use super::regexes::{self, Anchor};
use super::{addresses, collections, dates, methods, salt, text, yaml};
use crate::documents;
use crate::error::{Error, Result, unsupported};
use crate::parse_cache::Sameness;

pub(super) fn apply(input: &Object, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let text_method = |arguments| methods::call(&Object::Text(input.to_text()?), arguments);

    Ok(match name.as_str() {
        "default" | "d" => {
            let [default, also_if_false] = arguments.optional(["default_value", "boolean"])?;
            let is_missing =
                !input.is_surely_defined()? || (flag(also_if_false)? && !input.truth()?);
            if is_missing { default.unwrap_or_else(|| "".into()) } else { input.clone() }
        }
        "lower" | "upper" | "capitalize" => same_kind(input, text_method(arguments)?.as_text()?),
        "replace" => text_method(arguments)?,
        "trim" => {
            let stripped = text_method(Arguments { callee: "strip".into(), ..arguments })?;
            same_kind(input, stripped.as_text()?)
        }
        "indent" => same_kind(input, &indent(input, arguments)?),
        "format" if arguments.named.is_empty() => {
            format::percent(input.as_text()?, &Object::Tuple(arguments.positional.into()))?.into()
        }
        "int" | "float" => {
            let number = number(input, &name)?;
            let [default] = arguments.optional(["default"])?;
            let zero = if name == "int" { Object::Int(0) } else { Object::Float(0.0) };
            number.or(default).unwrap_or(zero)
        }
        "round" => round(input, arguments)?,
        "json" => {
            let [sort_keys] = arguments.optional(["sort_keys"])?;
            let value = input.to_value()?;
            let sort_keys = sort_keys.map_or(Ok(true), |sort| sort.truth())?;
            let json = format::json(&value, JsonOptions { sort_keys, ensure_ascii: false })?;
            Object::Markup(json.into())
        }
        "yaml" => {
            let [flow_style] = arguments.optional(["flow_style"])?;
            let is_flow = flow_style.map_or(Ok(true), |flow| flow.truth())?;
            let style = if is_flow { yaml::Style::Flow } else { yaml::Style::Block };
            Object::Markup(yaml::dump(input, style)?.into())
        }
        "traverse" => {
            let ([key], [default, delimiter]) =
                arguments.bind(["key"], ["default", "delimiter"])?;
            let found = salt::traverse(input, key.as_text()?, &text_or(delimiter, ":")?)?;
            found.or(default).unwrap_or(Object::None)
        }
        "regex_replace" => regexes::replace(input, arguments)?,
        "regex_search" => regexes::groups(input, arguments, Anchor::Anywhere)?,
        "regex_match" => regexes::groups(input, arguments, Anchor::Start)?,
        "strftime" | "date_format" => dates::strftime(input, arguments)?,
        name if addresses::FILTERS.contains(&name) => addresses::filter(input, arguments)?,
        _ => match apply_without_arguments(input, &name)? {
            Some(output) => {
                arguments.none()?;
                output
            }
            None => collections::filter(input, arguments, apply)?,
        },
    })
}

/// Returns `None` unless `name` is a filter that takes no arguments and is supported for `input`.
fn apply_without_arguments(input: &Object, name: &str) -> Result<Option<Object>> {
    use Object::{Bool, Dict, Float, Int, List, Markup, Text, Tuple};
    let hash = |hash: HashType| match hash.hex(input.as_text()?.as_bytes()) {
        Ok(digest) => Ok(Object::from(digest)),
        Err(_) => unsupported(format!("`{name}` on this system")),
    };

    Ok(Some(match (name, input) {
        ("string", _) => same_kind(input, &input.to_text()?),
        ("title", Text(text)) if text.is_ascii() => title(text).into(),
        ("safe", _) => Markup(input.to_text()?),
        ("abs", Float(float)) => Float(float.abs()),
        ("abs", _) => Int(input.as_int()?.saturating_abs()),
        ("tojson", _) => html_safe_json(input)?.into(),
        ("load_text", Text(_) | Markup(_)) => input.clone(),
        ("load_yaml", Text(text) | Markup(text)) => load("yaml", text)?,
        ("load_json", Text(text) | Markup(text)) => load("json", text)?,
        ("yaml_dquote" | "yaml_encode", Text(text)) => yaml::double_quoted(text).into(),
        ("yaml_encode", Object::None | Bool(_) | Int(_)) => {
            format::json(&input.to_value()?, JsonOptions::default())?.into()
        }
        ("yaml_squote", Text(text)) if yaml::is_printable_ascii(text) => {
            yaml::single_quoted(text).into()
        }
        ("to_bool", Text(text)) => {
            ["yes", "1", "true"].contains(&text.to_lowercase().as_str()).into()
        }
        ("to_bool", Int(int)) => (*int > 0).into(),
        ("to_bool", Object::None | Bool(_) | List(_) | Dict(_)) => input.truth()?.into(),
        ("is_list", List(_)) => true.into(),
        ("is_list", Object::None | Bool(_) | Int(_) | Text(_) | Dict(_)) => false.into(),
        ("sequence", List(_) | Tuple(_) | Dict(_)) => input.clone(),
        ("sequence", Object::None | Bool(_) | Int(_) | Float(_) | Text(_)) => {
            Object::list([input.clone()])
        }
        ("base64_encode", _) => crypto::base64(input.as_text()?.as_bytes()).into(),
        ("md5", _) => hash(HashType::Md5)?,
        ("sha1", _) => hash(HashType::Sha1)?,
        ("sha256", _) => hash(HashType::Sha256)?,
        ("sha512", _) => hash(HashType::Sha512)?,
        _ => return Ok(None),
    }))
}

/// Capitalizes each word of an ASCII text, with Jinja's idea of where a word starts.
fn title(text: &str) -> String {
    let words = text.split_inclusive(|c: char| c.is_whitespace() || "-({[<".contains(c));
    words.map(|word| word[..1].to_uppercase() + &word[1..].to_lowercase()).collect()
}

/// `tojson` escapes the characters that mean something in HTML.
fn html_safe_json(input: &Object) -> Result<String> {
    let mut json = format::json(&input.to_value()?, JsonOptions::default())?;
    for character in ['<', '>', '&', '\''] {
        json = json.replace(character, &format!("\\u{:04x}", u32::from(character)));
    }
    Ok(json)
}

/// Reads `text` as `yaml`, `json` or `text`, for the `load_*` filters and the `import_*` tags.
pub(super) fn load(format: &str, text: &str) -> Result<Object> {
    match format {
        "yaml" => Ok((&documents::parse_yaml(text, Sameness::Unknown)?.value).into()),
        "json" if text.trim().is_empty() => Err(Error::new("the JSON is empty")),
        "json" => Ok((&documents::parse_json(text)?).into()),
        _ => Ok(text.into()),
    }
}

/// Returns `text` as markup if `input` is markup, and otherwise as plain text.
fn same_kind(input: &Object, text: &str) -> Object {
    if matches!(input, Object::Markup(_)) { Object::Markup(text.into()) } else { text.into() }
}

fn indent(input: &Object, arguments: Arguments) -> Result<String> {
    let (Object::Text(text) | Object::Markup(text)) = input else {
        return input.refuse("`indent`");
    };
    let [width, first, blank] = arguments.optional(["width", "first", "blank"])?;
    let width = usize::try_from(width.map_or(Ok(4), |width| width.as_int())?).unwrap_or(0);
    let indents_first = flag(first)?;
    let indents_blank = flag(blank)?;

    // Jinja adds a newline before it splits, so that a final newline is kept.
    let text = format!("{text}\n");
    check_size(width.saturating_mul(text.lines().count()))?;
    let indented = |(index, line): (usize, &str)| {
        let gets_indent =
            if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        " ".repeat(if gets_indent { width } else { 0 }) + line
    };
    Ok(text::lines(&text)?.enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

/// Converts `input` to the `kind` of number, `int` or `float`. Returns `None` where Jinja falls
/// back on the default.
fn number(input: &Object, kind: &str) -> Result<Option<Object>> {
    let float = match input {
        Object::Bool(_) | Object::Int(_) if kind == "int" => {
            return Ok(Some(Object::Int(input.as_int()?)));
        }
        Object::None | Object::List(_) | Object::Dict(_) => return Ok(None),
        Object::Text(text) if !text.is_ascii() || text.contains('_') => {
            return unsupported("a number with underscores, or beyond ASCII");
        }
        Object::Text(text) => match (text.trim().parse(), text.trim().parse()) {
            (Ok(int), _) if kind == "int" => return Ok(Some(Object::Int(int))),
            (_, Ok(float)) => float,
            _ => return Ok(None),
        },
        _ => input.as_float()?,
    };
    match kind {
        "int" if float.abs() < 1e30 => Ok(Some(Object::Int(float as i128))),
        "float" if float.is_finite() => Ok(Some(Object::Float(float))),
        _ => unsupported("a number this large"),
    }
}

fn round(input: &Object, arguments: Arguments) -> Result<Object> {
    let [places, method] = arguments.optional(["precision", "method"])?;
    let places = given(places).map_or(Ok(0), |places| places.as_int())?;
    let Ok(places @ ..16) = u8::try_from(places) else {
        return unsupported("`round` to this precision");
    };
    let value = input.as_float()?;
    let scale = 10f64.powi(places.into());

    // Python rounds up or down through a whole number, which has no negative zero. Adding 0.0
    // clears that sign.
    Ok(match (text_or(method, "common")?.as_str(), input) {
        ("common", Object::Int(_)) => input.clone(),
        ("common", Object::Float(_)) => {
            Object::Float(format!("{value:.*}", places.into()).parse().unwrap_or(value))
        }
        ("ceil", _) => Object::Float((value * scale).ceil() / scale + 0.0),
        ("floor", _) => Object::Float((value * scale).floor() / scale + 0.0),
        _ => return unsupported("this kind of `round`"),
    })
}
