//! What commands print: text for people, in colour only on a terminal, or one JSON document.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use indicatif::HumanCount;
use saltern_common::Value;
use saltern_common::text::printable;
use saltern_config::{Problem, Report, yaml};
use serde::Serialize;
use serde_json::json;

pub(crate) const GOOD: Style = AnsiColor::Green.on_default().bold();
pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(crate) const NOTABLE: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const NAME: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();

/// The exit status that a shell shows for a process that SIGPIPE has killed.
const BROKEN_PIPE: i32 = 141;

/// Escapes control characters, since the text may come from a minion and go to a terminal.
pub(crate) fn plain(text: impl Display) -> String {
    printable(&text.to_string()).into()
}

/// Escapes text as [`plain`] does, and gives it a style.
pub(crate) fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{}{style:#}", plain(text))
}

/// Formats a value on one line: text without quotes, and anything else as JSON.
pub(crate) fn one_line(value: &serde_json::Value) -> String {
    match value.as_str() {
        Some(text) => plain(text),
        None => plain(value),
    }
}

/// Joins as many names as make a readable line, and counts the rest.
pub(crate) fn short_list(names: &[impl Display]) -> String {
    const MAX_SHOWN: usize = 20;
    let shown: Vec<_> = names.iter().take(MAX_SHOWN).map(plain).collect();
    let shown = shown.join(", ");
    match names.len().saturating_sub(MAX_SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more (--json has all)"),
    }
}

/// Writes a count of things, such as `1 minion` or `2,987 minions`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", HumanCount(count as u64))
}

/// Names the first few of `total` minions.
pub(crate) fn a_few(ids: &[impl Display], total: usize) -> String {
    const MAX_SHOWN: usize = 5;

    let shown: Vec<_> = ids.iter().take(MAX_SHOWN).map(plain).collect();
    let rest = if total > shown.len() { ", …" } else { "" };
    shown.join(", ") + rest
}

/// Escapes one line as [`plain`] does, but keeps its tabs, since it is often a command's output.
pub(crate) fn plain_with_tabs(line: &str) -> String {
    Vec::from_iter(line.split('\t').map(printable)).join("\t")
}

/// Formats a value as indented lines. Text keeps its own lines and tabs, since it is often the
/// output of a command.
pub(crate) fn indented(value: &Value) -> String {
    let text = match value.as_str() {
        Some(text) => text.into(),
        None => yaml::emit(value),
    };
    let indent = |line| format!("    {}", plain_with_tabs(line));
    let lines: Vec<_> = text.lines().map(indent).collect();
    lines.join("\n")
}

/// A command gives its result both as lines and as a document, and this prints one of the two.
pub(crate) struct Output {
    pub(crate) is_json: bool,
}

impl Output {
    /// Prints a line, unless `--json` was given.
    pub(crate) fn line(&self, line: impl Display) {
        if !self.is_json {
            self.write_line(line);
        }
    }

    /// Prints a document, if `--json` was given.
    pub(crate) fn document(&self, document: &impl Serialize) {
        if self.is_json {
            self.write_line(serde_json::to_string(document).unwrap_or_default());
        }
    }

    /// Prints a line on standard error, with or without `--json`.
    pub(crate) fn note(&self, note: impl Display) {
        let _ = writeln!(anstream::stderr(), "{note}");
    }

    pub(crate) fn note_warning(&self, warning: impl Display) {
        self.note(format!("{} {}", paint(NOTABLE, "warning:"), plain(warning)));
    }

    pub(crate) fn note_error(&self, error: impl Display) {
        self.note(format!("{} {}", paint(BAD, "error:"), plain(error)));
    }

    /// Prints the problems of a configuration, as part of a command's result.
    pub(crate) fn problems(&self, errors: &[Problem], warnings: &[Problem]) {
        for warning in warnings {
            self.line(format!("{} {warning}", paint(NOTABLE, "warning:")));
        }
        for error in errors {
            self.line(format!("{} {error}", paint(BAD, "error:")));
        }
    }

    /// Prints the error that ended a command.
    pub(crate) fn failure(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        for line in message.lines() {
            self.note_error(line);
        }

        let errors: &[Problem] = match error.downcast_ref::<Report>() {
            Some(report) => &report.errors,
            None => &[],
        };
        self.document(&json!({ "error": message, "errors": errors }));
    }

    fn write_line(&self, line: impl Display) {
        let line = format!("{line}\n");
        let mut stdout = anstream::stdout().lock();
        match stdout.write_all(line.as_bytes()).and_then(|()| stdout.flush()) {
            Ok(()) => {}
            // A reader such as `head` has all that it wants. Rust ignores SIGPIPE, which would
            // otherwise end the process here.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(BROKEN_PIPE),
            Err(error) => {
                self.note(format!("cannot write the output: {error}"));
                std::process::exit(1);
            }
        }
    }
}
