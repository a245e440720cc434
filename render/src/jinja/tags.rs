//! Readies a source for minijinja's parser: Salt's own tags become standard ones, and what the two
//! parsers would read differently is refused.

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::error::{Error, Result};

pub(crate) fn standardize(source: &str, path: &str, syntax: &SyntaxConfig) -> Result<String> {
    if source.lines().take(2).any(|line| line.starts_with("#jinja2:")) {
        return Err(Error::outside("a `#jinja2:` line").at(path, None));
    }
    if !["\\", "load", "import_"].iter().any(|mark| source.contains(mark)) {
        return Ok(source.into());
    }
    let tokens: Vec<_> = tokenize(source, false, syntax.clone())
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| unparsed(&error, path))?;
    let text = |span: &Span| &source[span.start_offset as usize..span.end_offset as usize];
    let (mut out, mut copied) = (String::new(), 0);
    let mut replace = |from: &Span, to: &Span, replacement: String| {
        let replaced = &source[from.start_offset as usize..to.end_offset as usize];
        out.extend([&source[copied..from.start_offset as usize], &replacement]);
        // Line numbers must stay true.
        out.extend(replaced.matches('\n').skip(replacement.matches('\n').count()));
        copied = to.end_offset as usize;
    };
    for (index, (token, span)) in tokens.iter().enumerate() {
        let refuse =
            |what: &str| Err(Error::outside(what).at(path, Some(span.start_line as usize)));
        match token {
            Token::String(_) => match spell_escapes(text(span)) {
                Some(literal) => replace(span, span, literal),
                None => return refuse("this kind of escape in a string"),
            },
            Token::Ident(tag) if matches!(tokens[..index].last(), Some((Token::BlockStart, _))) => {
                let words = tokens[index + 1..]
                    .split(|(token, _)| matches!(token, Token::BlockEnd))
                    .next()
                    .unwrap_or_default();
                let words = match words {
                    [words @ .., (Token::Ident("with"), _), (Token::Ident("context"), _)]
                        if tag.starts_with("import_") =>
                    {
                        words
                    }
                    _ => words,
                };
                match (tag.split_once('_'), words) {
                    (None, []) if *tag == "endload" => replace(span, span, "endset".into()),
                    (
                        Some(("load", format @ ("yaml" | "json" | "text"))),
                        [(Token::Ident("as"), _), (Token::Ident(name), end)],
                    ) => {
                        replace(span, end, format!("set {name} | load_{format}"));
                    }
                    (
                        Some(("import", "yaml" | "json" | "text")),
                        [_, .., (Token::Ident("as"), _), (Token::Ident(_), _)],
                    ) => {
                        // The evaluator finds the format again in this mark.
                        replace(
                            span,
                            span,
                            format!("import {IMPORT_MARK}{} ~", &tag["import_".len()..]),
                        );
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
    Ok(out + &source[copied..])
}

/// `import_yaml X as y` becomes `import __format_yaml ~ X as y`.
pub(super) const IMPORT_MARK: &str = "__format_";

/// The parser cannot tell a mistake from Jinja that it lacks.
pub(super) fn unparsed(error: &minijinja::Error, path: &str) -> Error {
    Error::outside(format!(
        "this, which is a mistake or Jinja that it lacks: {}",
        error.detail().unwrap_or("unexpected input")
    ))
    .at(path, error.line())
}

/// Python keeps the backslash of an escape that it does not know, such as `\d`.
fn spell_escapes(literal: &str) -> Option<String> {
    let mut out = String::new();
    let mut characters = literal.chars();
    while let Some(character) = characters.next() {
        out.push(character);
        if character == '\\' {
            match characters.next()? {
                shared @ ('\\'
                | '\''
                | '"'
                | 'n'
                | 'r'
                | 't'
                | 'b'
                | 'f'
                | 'u'
                | 'x'
                | '0'..='7') => out.push(shared),
                'a' | 'v' | 'N' | 'U' | '\n' => return None,
                other if other.is_ascii() => out.extend(['\\', other]),
                _ => return None,
            }
        }
    }
    Some(out)
}
