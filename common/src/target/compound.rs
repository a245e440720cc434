//! Compound expressions: `not` binds tightest, then `and`, then `or`.

use super::{Error, ParseOptions, Target};

const MAX_DEPTH: usize = 100;

/// One target that has no operators, such as `G@os:Debian`.
pub(super) struct Term<'a> {
    /// The name that `tgt_type` has for this kind of target.
    pub(super) kind: &'a str,
    pub(super) delimiter: &'a str,
    pub(super) pattern: &'a str,
}

pub(super) fn is_operator(word: &str) -> bool {
    matches!(word, "and" | "or" | "not" | "(" | ")")
}

/// Parses `words`, whose nodegroups must have been expanded already.
pub(super) fn parse(words: &[String], options: ParseOptions<'_>) -> Result<Target, Error> {
    let mut parser = Parser { words, options };
    let target = parser.or_chain(0)?;
    match parser.words.first() {
        None => Ok(target),
        Some(word) => Err(Error::Syntax(format!("expected `and` or `or` before `{word}`"))),
    }
}

struct Parser<'a> {
    words: &'a [String],
    options: ParseOptions<'a>,
}

impl Parser<'_> {
    fn or_chain(&mut self, depth: usize) -> Result<Target, Error> {
        let mut parts = vec![self.and_chain(depth)?];
        while self.skip("or") {
            parts.push(self.and_chain(depth)?);
        }
        Ok(Target::Any(parts))
    }

    fn and_chain(&mut self, depth: usize) -> Result<Target, Error> {
        let mut parts = vec![self.operand(depth)?];
        // `a not b` is short for `a and not b`.
        while self.skip("and") || self.next_is("not") {
            parts.push(self.operand(depth)?);
        }
        Ok(Target::All(parts))
    }

    fn operand(&mut self, depth: usize) -> Result<Target, Error> {
        let syntax = |message: String| Err(Error::Syntax(message));
        if depth > MAX_DEPTH {
            return syntax(format!("the expression nests deeper than {MAX_DEPTH} levels"));
        }
        match self.words.split_off_first().map(String::as_str) {
            None => syntax("the expression ends where a target should follow".into()),
            Some("not") => Ok(Target::Not(Box::new(self.operand(depth + 1)?))),
            Some("(") => {
                let inner = self.or_chain(depth + 1)?;
                if self.skip(")") {
                    Ok(inner)
                } else {
                    syntax("a `(` is not closed; brackets need spaces around them".into())
                }
            }
            Some(word) if is_operator(word) => syntax(format!("expected a target before `{word}`")),
            Some(word) => self.word(word),
        }
    }

    fn word(&self, word: &str) -> Result<Target, Error> {
        let glob = Term { kind: "glob", delimiter: ":", pattern: word };
        let Term { kind, delimiter, pattern } = split_engine(word).unwrap_or(glob);
        Target::simple(kind, pattern, ParseOptions { delimiter, ..self.options })
    }

    fn next_is(&self, word: &str) -> bool {
        self.words.first().is_some_and(|next| next == word)
    }

    /// Takes the next word if it is `word`, and returns whether it was.
    fn skip(&mut self, word: &str) -> bool {
        self.next_is(word) && self.words.split_off_first().is_some()
    }
}

/// Splits `G@os:Debian`, or `G|@os|Debian` with its own delimiter.
pub(super) fn split_engine(word: &str) -> Option<Term<'_>> {
    let (engine, rest) = word.split_at_checked(1)?;
    let kind = match engine {
        "G" => "grain",
        "P" => "grain_pcre",
        "I" => "pillar",
        "J" => "pillar_pcre",
        "L" => "list",
        "S" => "ipcidr",
        "E" => "pcre",
        "R" => "range",
        "T" => "resource",
        "M" => "managing_minion",
        _ => return None,
    };

    let (delimiter, after_delimiter) = rest.split_at(rest.chars().next()?.len_utf8());
    let takes_delimiter = "GPIJ".contains(engine);
    match after_at(after_delimiter) {
        Some(pattern) if takes_delimiter => Some(Term { kind, delimiter, pattern }),
        _ => Some(Term { kind, delimiter: ":", pattern: after_at(rest)? }),
    }
}

fn after_at(text: &str) -> Option<&str> {
    text.strip_prefix('@').filter(|pattern| !pattern.is_empty())
}
