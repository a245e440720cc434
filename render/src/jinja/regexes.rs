//! Salt's filters and tests that take a regular expression.

use saltern_common::regex::Regex;

use super::arguments::{Arguments, flag};
use super::budget::check_size;
use super::object::Object;
use crate::error::{Result, unsupported};

/// Where a match may begin.
#[derive(Clone, Copy)]
pub(super) enum Anchor {
    /// At the start of the text, as in `re.match`.
    Start,
    /// Anywhere in the text, as in `re.search`.
    Anywhere,
}

/// Binds the `required` arguments, and compiles the first of them with Salt's two switches.
pub(super) fn compile<const N: usize>(
    arguments: Arguments,
    required: [&str; N],
    anchor: Anchor,
) -> Result<(Regex, [Object; N])> {
    let (required, [ignore_case, multiline]) =
        arguments.bind(required, ["ignorecase", "multiline"])?;
    let flags = match (flag(ignore_case)?, flag(multiline)?) {
        (false, false) => "",
        (true, false) => "(?i)",
        (false, true) => "(?m)",
        (true, true) => "(?im)",
    };

    let pattern = format!("{flags}{}", required[0].as_text()?);
    let regex = match anchor {
        Anchor::Start => Regex::prefix(&pattern),
        Anchor::Anywhere => Regex::search(&pattern),
    };
    let Ok(regex) = regex else { return unsupported("this regular expression") };
    Ok((regex, required))
}

/// Applies `regex_search` or `regex_match`, which give the groups of the first match.
pub(super) fn groups(input: &Object, arguments: Arguments, anchor: Anchor) -> Result<Object> {
    let name = arguments.callee.clone();
    let (regex, _) = compile(arguments, ["rgx"], anchor)?;
    let found = match regex.engine().captures(input.as_text()?) {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(Object::None),
        Err(_) => return unsupported("a regex this slow"),
    };
    if found.len() == 1 {
        return unsupported(format!(
            "`{name}` without a group, on which Salt's series differ (add one, or use `is match`)"
        ));
    }

    let groups = found.iter().skip(1);
    let groups = groups.map(|group| group.map_or(Object::None, |group| group.as_str().into()));
    Ok(Object::Tuple(groups.collect()))
}

/// Applies `regex_replace`.
pub(super) fn replace(input: &Object, arguments: Arguments) -> Result<Object> {
    let (regex, [_, replacement]) = compile(arguments, ["rgx", "val"], Anchor::Anywhere)?;
    substitute(&regex, input.as_text()?, replacement.as_text()?).map(Object::from)
}

fn substitute(regex: &Regex, text: &str, replacement: &str) -> Result<String> {
    // Python also finds an empty match directly after another, which this engine skips.
    let can_be_empty = regex.matches("");
    let refusal = || unsupported("`regex_replace` with a pattern that can match nothing");
    if can_be_empty && !regex.engine().as_str().starts_with('^') {
        return refusal();
    }

    let mut out = String::new();
    let mut copied = 0;
    for found in regex.engine().captures_iter(text) {
        let found = found.or_else(|_| unsupported("a regex this slow"))?;
        let Some(whole) = found.get(0) else { continue };
        out.push_str(&text[copied..whole.start()]);
        copied = whole.end();
        if can_be_empty && !replacement.is_empty() && whole.start() < copied {
            let next = regex.engine().find_from_pos(text, copied).ok().flatten();
            if next.is_some_and(|next| next.end() == copied) {
                return refusal();
            }
        }

        let group = |number: usize| {
            (number < found.len()).then(|| found.get(number).map_or("", |group| group.as_str()))
        };
        expand(replacement, group, &mut out)?;
    }
    Ok(out + &text[copied..])
}

/// Appends `replacement` with its escapes expanded. `group` gives the text of a group, or `None` if
/// the pattern has no such group.
fn expand<'a>(
    replacement: &str,
    group: impl Fn(usize) -> Option<&'a str>,
    out: &mut String,
) -> Result<()> {
    let refusal = || unsupported("this escape in a replacement");
    let mut characters = replacement.chars().peekable();
    while let Some(character) = characters.next() {
        if character == '\\' {
            let escaped = characters.next();
            let digit_follows = characters.peek().is_some_and(char::is_ascii_digit);
            match escaped {
                Some('\\') => out.push('\\'),
                Some('n') => out.push('\n'),
                Some(digit @ '1'..='9') if !digit_follows => {
                    let number = digit as usize - '0' as usize;
                    let Some(text) = group(number) else { return refusal() };
                    out.push_str(text);
                }
                _ => return refusal(),
            }
        } else {
            out.push(character);
        }
        check_size(out.len())?;
    }
    Ok(())
}
