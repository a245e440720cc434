//! Python's regular expressions, translated where the engine underneath spells things differently.

use fancy_regex::{Expr, RegexBuilder};

use crate::glob;

const BACKTRACK_LIMIT: usize = 1_000_000;

#[derive(Clone, Debug, thiserror::Error)]
#[error("`{pattern}` is not a regular expression that saltern can use: {cause}")]
pub struct Error {
    pattern: String,
    cause: String,
}

#[derive(Clone, Debug)]
pub struct Regex(fancy_regex::Regex);

impl Regex {
    /// Matches anywhere, as `re.search` does.
    pub fn search(pattern: &str) -> Result<Self, Error> {
        Self::build(pattern, "", "")
    }

    /// Matches at the start, as `re.match` does.
    pub fn prefix(pattern: &str) -> Result<Self, Error> {
        Self::build(pattern, r"\A(?:", ")")
    }

    fn build(pattern: &str, before: &str, after: &str) -> Result<Self, Error> {
        let error = |cause: String| Error { pattern: pattern.into(), cause };
        let translated = translate(pattern).map_err(|cause| error(cause.into()))?;
        let mut builder = RegexBuilder::new(&format!("{before}{translated}{after}"));
        builder
            .backtrack_limit(BACKTRACK_LIMIT)
            .build()
            .map(Self)
            .map_err(|cause| error(cause.to_string()))
    }

    /// Returns whether `text` matches, and false if that takes too long to decide. Rules that grant
    /// use this.
    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text).unwrap_or(false)
    }

    /// Returns whether `text` matches, and true if that takes too long to decide. Rules that deny
    /// use this.
    pub fn may_match(&self, text: &str) -> bool {
        self.0.is_match(text).unwrap_or(true)
    }

    pub fn engine(&self) -> &fancy_regex::Regex {
        &self.0
    }
}

/// A line of a Salt allow or deny list, which counts both as a glob and as a regex.
///
/// As in Salt, every branch of the regex must match from the start, and only the last to the end.
#[derive(Clone, Debug)]
pub struct NamePattern {
    glob: String,
    regex: Option<Regex>,
}

impl NamePattern {
    pub fn new(pattern: &str) -> Self {
        let is_plain = !pattern.contains(|c| r".^$*+?{[(|\".contains(c));
        let regex = if is_plain { None } else { Regex::build(pattern, r"\A(?:", r"\z)").ok() };
        Self { glob: pattern.into(), regex }
    }

    pub fn as_str(&self) -> &str {
        &self.glob
    }

    /// Matches for a rule that grants; see [`Regex::matches`].
    pub fn matches(&self, name: &str) -> bool {
        glob::matches(&self.glob, name)
            || self.regex.as_ref().is_some_and(|regex| regex.matches(name))
    }

    /// Matches for a rule that denies; see [`Regex::may_match`].
    pub fn may_match(&self, name: &str) -> bool {
        glob::matches(&self.glob, name)
            || self.regex.as_ref().is_some_and(|regex| regex.may_match(name))
    }
}

/// Estimates how many bytes `pattern` would take once it is compiled, which can be far more than
/// its length suggests.
pub(crate) fn compiled_size(pattern: &str) -> usize {
    const PLAIN: usize = 256;
    /// `\w` is an automaton over all of Unicode.
    const CLASS: usize = 64 << 10;
    fn size(expression: &Expr) -> usize {
        let inside = expression.children_iter().map(size).fold(PLAIN, usize::saturating_add);
        match expression {
            Expr::Delegate { .. } => CLASS,
            Expr::Any { .. } => 4 * PLAIN,
            Expr::Repeat { lo, hi: usize::MAX, .. } => inside.saturating_mul(*lo.max(&1)),
            Expr::Repeat { hi, .. } => inside.saturating_mul(*hi.max(&1)),
            Expr::SubroutineCall(_) | Expr::AstNode(..) => usize::MAX,
            _ => inside,
        }
    }
    // The pattern is put in a group, as when it is compiled: some parse only that way.
    let tree = translate(pattern)
        .ok()
        .and_then(|pattern| Expr::parse_tree(&format!("(?:{pattern})")).ok());
    tree.map_or(0, |tree| size(&tree.expr)).saturating_add(CLASS + pattern.len() * PLAIN)
}

/// Rewrites a pattern of Python's so that `fancy_regex` gives it the same meaning.
fn translate(pattern: &str) -> Result<String, &'static str> {
    let flags = pattern
        .strip_prefix("(?")
        .and_then(|rest| rest.split_once(')'))
        .map_or("", |(flags, _)| flags);
    let multiline = flags.contains('m') && flags.chars().all(|c| c.is_ascii_alphabetic());
    let mut out = String::new();
    let mut characters = pattern.chars().peekable();
    let mut in_class = false;
    let mut open_groups = 0usize;

    while let Some(character) = characters.next() {
        match character {
            '\\' => match characters.next().ok_or("it ends in a backslash")? {
                'Z' => out.push_str(r"\z"),
                known if known.is_ascii_digit() || "AbBdDsSwWafnrtvxuU".contains(known) => {
                    out.extend(['\\', known]);
                }
                unknown if unknown.is_ascii_alphabetic() => {
                    return Err("it has an escape that Python lacks");
                }
                literal => out.push_str(&format!(r"\x{{{:x}}}", u32::from(literal))),
            },
            // These are plain characters in a Python class, but set operators in `fancy_regex`.
            '[' | '&' | '~' if in_class => out.extend(['\\', character]),
            '-' if in_class && out.ends_with('-') => out.push_str(r"\x2d"),
            ']' if in_class => {
                in_class = false;
                out.push(']');
            }
            _ if in_class => out.push(character),
            '[' => {
                in_class = true;
                out.push('[');
                out.extend(characters.next_if_eq(&'^'));
                out.extend(characters.next_if_eq(&']').map(|_| r"\]"));
            }
            '$' if !multiline => out.push_str(r"(?=\n?\z)"),
            '(' => {
                open_groups += 1;
                out.push('(');
            }
            // A stray `)` would close the group that anchors the pattern.
            ')' => {
                open_groups =
                    open_groups.checked_sub(1).ok_or("it has a `)` that nothing opened")?;
                out.push(')');
            }
            _ => out.push(character),
        }
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_patterns_as_python_does() {
        let cases = [
            (r"web\d$", "web1\n", true),
            (r"web\d\Z", "web1\n", false),
            (r"\<a", "<a", true),
            (r"[[a]+$", "[a", true),
            (r"[a&&b]", "&", true),
            (r"eb", "web", false),
            (r"(?!db)(\w)\1", "ww", true),
            (r"(?i)WEB|db", "web", true),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(Regex::prefix(pattern).unwrap().matches(text), expected, "{pattern}");
        }
        assert!(Regex::prefix("a)|(b").is_err());
    }

    #[test]
    fn a_name_pattern_is_a_glob_or_a_whole_regex() {
        assert!(NamePattern::new("*.example").matches("web.example"));
        assert!(NamePattern::new(r"web\d+").matches("web12"));
        assert!(!NamePattern::new(r"web\d+").matches("web12.evil"));
        let either = NamePattern::new("web1|web2");
        let names = ["web1", "web2", "evil-web2", "web2.evil", "web10"];
        assert_eq!(names.map(|name| either.matches(name)), [true, true, false, false, true]);
    }
}
