//! Prints a state run in the layout of `salt`, so that the eyes and the `grep`s of its users work.

use anstyle::Style;
use anyhow::{Result, bail};
use saltern_common::returns::{State, StateCounts, states};
use saltern_common::{Map, Value, python};

use super::nested::{self, CYAN, GREEN, RED, RULE, YELLOW, line};
use crate::arguments::DisplayArgs;
use crate::output::Output;

/// The column in which the value of each field of a state begins.
const VALUE_COLUMN: usize = 14;
const UNSUPPORTED: [&str; 3] = ["state_tabular", "state_output_pct", "state_compress_ids"];
const STATE_RUNS: [&str; 8] =
    ["apply", "highstate", "sls", "sls_id", "single", "top", "test", "high"];

/// What Salt's `state_output` and its kin ask for.
pub(super) struct StateStyle {
    /// The kinds of states that get one line.
    terse: Vec<Kind>,
    hidden: Vec<Kind>,
    names_by_id: bool,
    has_times: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Clean,
    Changed,
    /// A test run would change it.
    Differs,
    Failed,
}

pub(super) fn runs_states(function: &str) -> bool {
    function.strip_prefix("state.").is_some_and(|name| STATE_RUNS.contains(&name))
}

impl Kind {
    fn of(state: &State<'_>) -> Self {
        match state.result {
            Some(true) if state.is_clean() => Self::Clean,
            Some(true) => Self::Changed,
            Some(false) => Self::Failed,
            None => Self::Differs,
        }
    }

    /// Reads results as `state_output_terse` and `state_output_exclude` list them.
    fn listed_in(results: &Value) -> Vec<Self> {
        let results = python::str(results);
        let all = [
            ("True", Self::Clean),
            ("True", Self::Changed),
            ("False", Self::Failed),
            ("None", Self::Differs),
        ];
        let is_listed = |(name, _): &(&str, Self)| results.contains(name);
        all.into_iter().filter(is_listed).map(|(_, kind)| kind).collect()
    }

    fn word_and_style(self) -> (&'static str, Style) {
        match self {
            Self::Clean => ("Clean", GREEN),
            Self::Changed => ("Changed", CYAN),
            Self::Differs => ("Differs", YELLOW),
            Self::Failed => ("Failed", RED),
        }
    }
}

impl StateStyle {
    pub(super) fn new(settings: &Map, args: &DisplayArgs, output: &Output) -> Result<Self> {
        use Kind::{Changed, Clean, Differs, Failed};

        let is_on = |name, default| settings.get(name).map_or(default, Value::is_truthy);
        let listed = |name| settings.get(name).filter(|it| !it.is_nil()).map(Kind::listed_in);
        let mode = args.state_output.as_deref().or(settings.text("state_output"));
        let mode = mode.unwrap_or("full").to_lowercase();
        let mut hidden = Vec::new();
        let terse = match mode.trim_end_matches("_id") {
            "full" => Vec::new(),
            "changes" => vec![Clean],
            "mixed" => vec![Clean, Changed, Differs],
            "terse" => vec![Clean, Changed, Differs, Failed],
            "filter" => {
                let terse = listed("state_output_terse").unwrap_or_default();
                hidden = listed("state_output_exclude").unwrap_or_default();
                hidden.retain(|kind| !terse.contains(kind));
                terse
            }
            _ => bail!("`state_output` must be full, terse, mixed, changes or filter, not {mode}"),
        };
        let is_verbose = is_on("state_verbose", true) && !is_on("state_output_diff", false);
        if !args.state_verbose.unwrap_or(is_verbose) {
            hidden.push(Clean);
        }
        for name in UNSUPPORTED.into_iter().filter(|name| is_on(name, false)) {
            output.note_warning(format!("`{name}` is not supported here; `salt` honours it"));
        }
        let has_times = is_on("state_output_profile", true);
        Ok(Self { terse, hidden, names_by_id: mode.ends_with("_id"), has_times })
    }

    /// Returns `None` if `result` is neither states nor, after `has_failed`, a list of errors.
    pub(super) fn lines(&self, id: &str, result: &Value, has_failed: bool) -> Option<Vec<String>> {
        let heading = |style| vec![line(0, style, &format!("{id}:"))];
        if let Some(errors) = result.as_list().filter(|_| has_failed) {
            let mut lines = heading(RED);
            lines.push(line(4, RED, "Data failed to compile:"));
            for error in errors {
                lines.push(line(0, RED, RULE));
                lines.extend(python::str(error).lines().map(|text| line(4, RED, text)));
            }
            return Some(lines);
        }

        let states = states(result)?;
        let counts = StateCounts::of(&states);
        let mut lines = heading(match counts {
            StateCounts { failed: 1.., .. } => RED,
            StateCounts { pending: 1.., .. } => YELLOW,
            _ => GREEN,
        });
        for state in &states {
            match Kind::of(state) {
                kind if self.hidden.contains(&kind) => {}
                kind if self.terse.contains(&kind) => lines.extend(self.terse_lines(state, kind)),
                kind => lines.extend(self.full_lines(state, kind)),
            }
        }
        lines.extend(self.summary(id, &states, counts));
        Some(lines)
    }

    fn times(&self, state: &State<'_>) -> Option<[String; 2]> {
        let started = state.fields.field("start_time");
        let duration = python::str(state.fields.field("duration")) + " ms";
        (self.has_times && !started.is_nil()).then(|| [python::str(started), duration])
    }

    fn terse_lines(&self, state: &State<'_>, kind: Kind) -> Vec<String> {
        let (word, style) = kind.word_and_style();
        let name = if self.names_by_id { state.id } else { state.name };
        let mut text = format!("Name: {name} - Function: {} - Result: {word}", state.function);
        if let Some([started, duration]) = self.times(state) {
            text += &format!(" - Started: {started} - Duration: {duration}");
        }
        [vec![line(2, style, &text)], warnings(state)].concat()
    }

    fn full_lines(&self, state: &State<'_>, kind: Kind) -> Vec<String> {
        let (_, style) = kind.word_and_style();
        let mut lines = vec![line(0, style, RULE)];
        let mut add = |label, text: &str| lines.extend(field(label, text, style));
        add("ID", state.id);
        add("Function", &state.function);
        if state.name != state.id && !self.names_by_id {
            add("Name", state.name);
        }
        add("Result", &python::str(&state.result.into()));
        add("Comment", state.comment().trim());
        if let Some([started, duration]) = self.times(state) {
            add("Started", &started);
            add("Duration", &duration);
        }
        add("Changes", "");
        if state.changes().is_truthy() {
            lines.extend(nested::lines(state.changes(), VALUE_COLUMN));
        }
        lines.extend(warnings(state));
        lines
    }

    fn summary(&self, id: &str, states: &[State<'_>], counts: StateCounts) -> Vec<String> {
        let StateCounts { total, changed, failed, pending } = counts;
        let warned = states.iter().filter(|state| !warnings(state).is_empty()).count();
        let largest = [total - failed - pending, failed, pending, warned].into_iter().max();
        let digits = largest.unwrap_or_default().to_string().len();
        let rule = line(0, CYAN, &"-".repeat(digits + 11));
        let count = |label: &str, count: usize| format!("{label:11}{count:digits$}");

        let mut notes = Vec::new();
        notes.extend((pending > 0).then(|| format!("unchanged={pending}")));
        notes.extend((changed > 0).then(|| format!("changed={changed}")));
        let mut succeeded = count("Succeeded:", total - failed);
        if !notes.is_empty() {
            succeeded += &format!(" ({})", notes.join(", "));
        }
        let mut lines = vec![
            String::new(),
            line(0, CYAN, &format!("Summary for {id}")),
            rule.clone(),
            line(0, GREEN, &succeeded),
            line(0, if failed > 0 { RED } else { CYAN }, &count("Failed:", failed)),
        ];
        lines.extend((warned > 0).then(|| line(0, RED, &count("Warnings:", warned))));
        lines.push(rule);
        lines.push(line(0, CYAN, &format!("Total states run: {total:0$}", digits + 4)));
        if self.has_times {
            let millis = run_time(states);
            let (time, unit) = if millis > 999.0 { (millis / 1000.0, "s") } else { (millis, "ms") };
            lines.push(line(0, CYAN, &format!("Total run time: {time:0$.3} {unit}", digits + 6)));
        }
        lines
    }
}

fn field(label: &str, text: &str, style: Style) -> Vec<String> {
    let mut lines = text.lines();
    let first = format!("{label:>0$}: {1}", VALUE_COLUMN - 2, lines.next().unwrap_or_default());
    let rest = lines.map(|text| line(VALUE_COLUMN, style, text));
    [line(0, style, first.trim_end())].into_iter().chain(rest).collect()
}

fn warnings(state: &State<'_>) -> Vec<String> {
    let all = state.fields.field("warnings").as_list().unwrap_or_default();
    all.iter().flat_map(|warning| field("Warnings", &python::str(warning), RED)).collect()
}

/// Returns the milliseconds that the states took. Those that ran in parallel count as the longest.
fn run_time(states: &[State<'_>]) -> f64 {
    let mut in_turn = 0.0;
    let mut longest_parallel = 0.0_f64;
    for state in states {
        let written = python::str(state.fields.field("duration"));
        let millis = written.trim_end_matches(" ms").parse().unwrap_or(0.0);
        if state.fields.field("__parallel__").is_nil() {
            in_turn += millis;
        } else {
            longest_parallel = longest_parallel.max(millis);
        }
    }
    in_turn + longest_parallel
}
