//! Prints any value in the layout that Salt calls `nested`.

use anstyle::{AnsiColor, Style};
use saltern_common::{Value, python};

use crate::output::plain_with_tabs;

pub(super) const GREEN: Style = AnsiColor::Green.on_default();
pub(super) const RED: Style = AnsiColor::Red.on_default();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default();
pub(super) const CYAN: Style = AnsiColor::Cyan.on_default();
pub(super) const RULE: &str = "----------";

/// Returns one line. The text may be a minion's, so it is escaped.
pub(super) fn line(indent: usize, style: Style, text: &str) -> String {
    format!("{:indent$}{style}{}{style:#}", "", plain_with_tabs(text))
}

pub(super) fn lines(value: &Value, indent: usize) -> Vec<String> {
    let mut lines = Vec::new();
    add(value, indent, "", &mut lines);
    lines
}

fn add(value: &Value, indent: usize, bullet: &str, lines: &mut Vec<String>) {
    match value {
        Value::Map(entries) => {
            lines.push(line(indent, CYAN, RULE));
            let mut entries = Vec::from_iter(entries.iter());
            entries.sort_by_cached_key(|(key, _)| (key.as_int::<i128>(), python::str(key)));
            for (key, inner) in entries {
                lines.push(line(indent, CYAN, &python::str(key)) + ":");
                add(inner, indent + 4, "", lines);
            }
        }
        Value::List(items) => {
            for item in items {
                if matches!(item, Value::Map(_) | Value::List(_)) {
                    lines.push(line(indent, GREEN, "|_"));
                    add(item, indent + 2, "", lines);
                } else {
                    add(item, indent, "- ", lines);
                }
            }
        }
        Value::Text(text) => add_text(text, indent, bullet, lines),
        scalar => lines.push(line(indent, YELLOW, &format!("{bullet}{}", python::str(scalar)))),
    }
}

fn add_text(text: &str, indent: usize, bullet: &str, lines: &mut Vec<String>) {
    let is_diff = text.starts_with("--- ") && text.contains("\n@@ ");
    for (number, text) in text.lines().enumerate() {
        let style = match text.chars().next() {
            Some('-') if is_diff => RED,
            Some('+') if is_diff => GREEN,
            _ if is_diff => Style::new(),
            _ => GREEN,
        };
        let start = if number == 0 { bullet } else { "" };
        lines.push(line(indent, style, &format!("{start:0$}{text}", bullet.len())));
    }
}
