//! Prepares a source for minijinja's parser. Salt's own tags become standard ones, and whatever
//! Jinja and minijinja would read differently is refused.

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::error::{Error, Result};

/// Returns `source` in standard Jinja, with every line at its old number.
pub(crate) fn standardize(source: &str, path: &str, syntax: &SyntaxConfig) -> Result<String> {
    if source.lines().take(2).any(|line| line.starts_with("#jinja2:")) {
        return Err(Error::unsupported("a `#jinja2:` line").at(path, None));
    }
    if !["\\", "load", "import_", "self"].iter().any(|mark| source.contains(mark)) {
        return Ok(source.into());
    }

    let tokens: Vec<_> = tokenize(source, false, syntax.clone())
        .collect::<std::result::Result<_, _>>()
        .map_err(|error| parse_error(&error, path))?;
    let mut rewriter = Rewriter { source, out: String::new(), copied: 0 };
    for (index, (token, span)) in tokens.iter().enumerate() {
        match token {
            Token::String(_) => {
                let written = &source[span.start_offset as usize..span.end_offset as usize];
                let Some(literal) = standardize_escapes(written) else {
                    let error = Error::unsupported("this kind of escape in a string");
                    return Err(error.at(path, Some(span.start_line as usize)));
                };
                rewriter.replace(span, span, &literal);
            }
            Token::Ident(tag) if matches!(tokens[..index].last(), Some((Token::BlockStart, _))) => {
                let rest = &tokens[index + 1..];
                let words = rest.split(|(token, _)| matches!(token, Token::BlockEnd)).next();
                rewriter.standardize_tag(tag, span, words.unwrap_or_default());
            }
            Token::Ident("self") if is_variable(&tokens[..index], &tokens[index + 1..]) => {
                rewriter.replace(span, span, SELF);
            }
            _ => {}
        }
    }
    Ok(rewriter.finish())
}

/// Whether the name between these tokens is a variable, and not an attribute or an argument's name.
fn is_variable(before: &[(Token<'_>, Span)], after: &[(Token<'_>, Span)]) -> bool {
    let is_assigned = matches!(after.first(), Some((Token::Assign, _)));
    match before.last() {
        Some((Token::Dot | Token::Ident("import" | "as"), _)) => false,
        Some((Token::ParenOpen | Token::Comma, _)) => !is_assigned,
        _ => true,
    }
}

/// Copies a source from start to end, and replaces some of its tokens on the way.
struct Rewriter<'a> {
    source: &'a str,
    out: String,
    /// The offset up to which `source` has been copied or replaced.
    copied: usize,
}

impl Rewriter<'_> {
    /// Replaces `tag` if it is one of Salt's. `words` are the tokens between it and `%}`.
    fn standardize_tag(&mut self, tag: &str, span: &Span, words: &[(Token<'_>, Span)]) {
        let words = match words {
            [words @ .., (Token::Ident("with"), _), (Token::Ident("context"), _)]
                if tag.starts_with("import_") =>
            {
                words
            }
            _ => words,
        };

        match (tag.split_once('_'), words) {
            (None, []) if tag == "endload" => self.replace(span, span, "endset"),
            (
                Some(("load", format @ ("yaml" | "json" | "text"))),
                [(Token::Ident("as"), _), (Token::Ident(name), end)],
            ) => self.replace(span, end, &format!("set {name} | load_{format}")),
            (
                Some(("import", format @ ("yaml" | "json" | "text"))),
                [_, .., (Token::Ident("as"), _), (Token::Ident(_), _)],
            ) => self.replace(span, span, &format!("import {IMPORT_MARK}{format} ~")),
            _ => {}
        }
    }

    fn replace(&mut self, first: &Span, last: &Span, replacement: &str) {
        let start = first.start_offset as usize;
        let end = last.end_offset as usize;
        self.out.push_str(&self.source[self.copied..start]);
        self.out.push_str(replacement);
        self.copied = end;

        // Errors name lines, so the replacement must not lose a newline.
        let newlines_kept = replacement.matches('\n').count();
        self.out.extend(self.source[start..end].matches('\n').skip(newlines_kept));
    }

    fn finish(self) -> String {
        self.out + &self.source[self.copied..]
    }
}

/// `import_yaml X as y` becomes `import __format_yaml ~ X as y`, in which the evaluator finds the
/// format again.
pub(super) const IMPORT_MARK: &str = "__format_";

/// Jinja lets a template assign to `self`, and minijinja's parser does not, so it gets this name.
pub(super) const SELF: &str = "__self";

/// Leaves the file to Salt, because the parser cannot tell a mistake from Jinja that it lacks.
pub(super) fn parse_error(error: &minijinja::Error, path: &str) -> Error {
    Error::unsupported(format!(
        "this, which is a mistake or Jinja that it lacks: {}",
        error.detail().unwrap_or("unexpected input")
    ))
    .at(path, error.line())
}

/// Python keeps the backslash of an escape that it does not know, such as `\d`, so this doubles it.
/// Returns `None` for an escape that minijinja cannot read as Python does.
fn standardize_escapes(literal: &str) -> Option<String> {
    const COMMON_ESCAPES: &str = "\\'\"nrtbfux01234567";

    let mut out = String::new();
    let mut characters = literal.chars();
    while let Some(character) = characters.next() {
        out.push(character);
        if character == '\\' {
            match characters.next()? {
                common if COMMON_ESCAPES.contains(common) => out.push(common),
                'a' | 'v' | 'N' | 'U' | '\n' => return None,
                other if other.is_ascii() => out.extend(['\\', other]),
                _ => return None,
            }
        }
    }
    Some(out)
}
