//! Prints the returns of a job as they come, for `run` and `jobs show`.

mod highstate;
mod nested;
mod tally;

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::Result;
use highstate::StateStyle;
use indicatif::{ProgressBar, ProgressStyle};
use saltern_common::returns::has_succeeded;
use saltern_common::{Map, Value, map, python};
use saltern_config::{Files, yaml};
use tally::Tally;

use crate::arguments::{DisplayArgs, Format};
use crate::output::{BAD, GOOD, Output, indented, paint, plain, plain_with_tabs};

/// A job for more minions than this prints each result only for the first minion that has it.
const FOLD_ABOVE: usize = 5;

pub(crate) struct Printer<'a> {
    output: &'a Output,
    /// A script that names no format gets each return as indented YAML.
    format: Option<Format>,
    is_full: bool,
    is_for_a_person: bool,
    style: StateStyle,
    is_state_run: bool,
    expected: usize,
    progress: ProgressBar,
    tally: Tally,
    document: Map,
}

impl<'a> Printer<'a> {
    pub(crate) fn new(
        dir: &Path,
        args: &DisplayArgs,
        function: &str,
        output: &'a Output,
    ) -> Result<Self> {
        let is_terminal = io::stdout().is_terminal();
        let format = match args.out {
            _ if output.is_json => Some(Format::Json),
            None => is_terminal.then_some(Format::Highstate),
            named => named,
        };
        let is_highstate = format == Some(Format::Highstate);
        let is_for_a_person = is_highstate || (is_terminal && format == Some(Format::Nested));
        // These settings belong to the command, as in Salt, so they count without a reload.
        let settings = if is_for_a_person { Files::read(dir).settings } else { Map::new() };
        if settings.field("color") == &false.into() {
            anstream::ColorChoice::Never.write_global();
        }
        Ok(Self {
            output,
            format,
            is_full: args.full,
            is_for_a_person,
            style: StateStyle::new(&settings, args, output)?,
            is_state_run: is_highstate && highstate::runs_states(function),
            expected: 0,
            progress: ProgressBar::hidden(),
            tally: Tally::default(),
            document: Map::new(),
        })
    }

    pub(crate) fn expect(&mut self, minions: usize) {
        self.expected = minions;
    }

    /// Shows a live count on standard error, if that is a terminal.
    pub(crate) fn count_live(&mut self) {
        let style = ProgressStyle::with_template("{human_pos} of {human_len} have returned{msg}");
        if let Ok(style) = style {
            self.progress = ProgressBar::new(self.expected as u64).with_style(style);
            self.progress.tick();
        }
    }

    pub(crate) fn note(&self, note: impl std::fmt::Display) {
        self.progress.suspend(|| self.output.note(note));
    }

    /// `load` has the minion's `return`, `retcode` and `success`.
    pub(crate) fn add(&mut self, id: &str, load: &Value) {
        let result = load.field("return");
        let succeeded = has_succeeded(load);
        let is_new = self.tally.add(id, succeeded, self.is_for_a_person.then_some(result));
        if self.format == Some(Format::Json) {
            self.document.set(id, self.data_of(load));
        } else if is_new || !self.folds() {
            let text = self.text_of(id, load, succeeded);
            self.progress.suspend(|| self.output.line(text));
        }
        if self.tally.failed > 0 {
            self.progress.set_message(format!(", {} failed", self.tally.failed));
        }
        self.progress.inc(1);
    }

    pub(crate) fn count_unprinted_success(&mut self) {
        self.tally.add("", true, None);
    }

    pub(crate) fn has_failure(&self) -> bool {
        self.tally.failed > 0
    }

    /// Takes the live count off the terminal.
    pub(crate) fn end_count(&self) {
        self.progress.finish_and_clear();
    }

    /// Prints the summary, and returns what `--json` says of each minion.
    pub(crate) fn finish(self, jid: &str, silent: usize) -> Map {
        if self.is_for_a_person && (self.expected > 1 || silent > 0) {
            let has_folded = self.folds();
            self.tally.print(jid, silent, has_folded, self.output);
        }
        self.document
    }

    fn folds(&self) -> bool {
        self.is_for_a_person && !self.is_full && self.expected > FOLD_ABOVE
    }

    fn data_of(&self, load: &Value) -> Value {
        if !self.is_full {
            return load.field("return").clone();
        }
        let success = match load.field("success") {
            Value::Nil => has_succeeded(load).into(),
            given => given.clone(),
        };
        Value::Map(map! {
            "return" => load.field("return"),
            "retcode" => load.field("retcode"),
            "success" => success,
        })
    }

    fn text_of(&self, id: &str, load: &Value, succeeded: bool) -> String {
        let result = load.field("return");
        let heading = paint(if succeeded { GOOD } else { BAD }, id);
        let as_nested = || [vec![format!("{heading}:")], nested::lines(result, 4)].concat();
        let lines = match self.format {
            None | Some(Format::Json) => vec![format!("{heading}:\n{}", indented(result))],
            Some(Format::Nested) => as_nested(),
            Some(Format::Highstate) => self
                .style
                .lines(id, result, self.is_state_run && !succeeded)
                .unwrap_or_else(as_nested),
            Some(Format::Yaml) => {
                let text = yaml::emit(&map! { id => self.data_of(load) }.into());
                text.lines().map(plain_with_tabs).collect()
            }
            Some(Format::Txt) => {
                let text = python::str(result);
                let lines = if text.is_empty() { vec![""] } else { text.lines().collect() };
                lines
                    .iter()
                    .map(|line| format!("{}: {}", plain(id), plain_with_tabs(line)))
                    .collect()
            }
        };
        lines.join("\n")
    }
}
