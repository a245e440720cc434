//! What commands print: text for people, in colour only on a terminal, or one JSON document.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use saltern_common::Value;
use saltern_common::text::printable;
use saltern_config::{Problem, yaml};
use serde::Serialize;

pub(crate) const GOOD: Style = AnsiColor::Green.on_default().bold();
pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();
pub(crate) const NOTABLE: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const NAME: Style = Style::new().bold();
pub(crate) const ASIDE: Style = Style::new().dimmed();

/// Text that may be anyone's, made safe for a terminal and styled.
pub(crate) fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{}{style:#}", printable(&text.to_string()))
}

/// A value on one line.
pub(crate) fn brief(value: &serde_json::Value) -> String {
    printable(&value.as_str().map_or_else(|| value.to_string(), Into::into)).into()
}

/// As many of them as make a readable line.
pub(crate) fn names(all: &[impl Display]) -> String {
    const SHOWN: usize = 20;
    let shown =
        all.iter().take(SHOWN).map(|name| paint(Style::new(), name)).collect::<Vec<_>>().join(", ");
    match all.len().saturating_sub(SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more (--json has all)"),
    }
}

/// A value as indented lines. Text keeps its own lines, since it is often a command's output.
pub(crate) fn indented(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| yaml::emit(value), Into::into);
    let line = |line: &str| {
        format!("    {}", line.split('\t').map(printable).collect::<Vec<_>>().join("\t"))
    };
    text.lines().map(line).collect::<Vec<_>>().join("\n")
}

pub(crate) struct Output {
    pub(crate) is_json: bool,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        Self { is_json }
    }

    /// Printed only without `--json`.
    pub(crate) fn line(&self, line: impl Display) {
        if !self.is_json {
            self.raw(format!("{line}\n").as_bytes());
        }
    }

    /// Printed only with `--json`.
    pub(crate) fn document(&self, document: &impl Serialize) {
        if self.is_json {
            self.raw(
                format!("{}\n", serde_json::to_string(document).unwrap_or_default()).as_bytes(),
            );
        }
    }

    pub(crate) fn raw(&self, bytes: &[u8]) {
        let mut stdout = anstream::stdout().lock();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            // As if by SIGPIPE, which Rust ignores: the reader has what it wanted.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
            Err(error) => {
                self.note(format!("cannot write the output: {error}"));
                std::process::exit(1);
            }
            Ok(()) => {}
        }
    }

    /// On standard error, so with `--json` too.
    pub(crate) fn note(&self, note: impl Display) {
        let _ = writeln!(anstream::stderr(), "{note}");
    }

    pub(crate) fn problems(&self, errors: &[Problem], warnings: &[Problem]) {
        warnings
            .iter()
            .for_each(|warning| self.line(format!("{} {warning}", paint(NOTABLE, "warning:"))));
        errors.iter().for_each(|error| self.line(format!("{} {error}", paint(BAD, "error:"))));
    }

    pub(crate) fn failure(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        message
            .lines()
            .for_each(|line| self.note(format!("{} {}", paint(BAD, "error:"), printable(line))));
        let errors =
            error.downcast_ref::<saltern_config::Report>().map_or(&[][..], |report| &report.errors);
        self.document(&serde_json::json!({ "error": message, "errors": errors }));
    }
}
