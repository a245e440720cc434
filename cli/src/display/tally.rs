//! Groups the minions whose results are the same, and the states that failed for the same cause.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};

use anstyle::Style;
use indexmap::IndexMap;
use indicatif::HumanCount;
use saltern_common::returns::{State, StateCounts, states};
use saltern_common::text::shortened;
use saltern_common::{Value, python};

use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, a_few, counted, paint};

const MAX_GROUPS_SHOWN: usize = 15;
const MAX_CHARS: usize = 120;
/// Salt gives this as the cause of each state that depends on a failed one.
const CONSEQUENCE: &str = "One or more requisite failed";

#[derive(Default)]
pub(super) struct Tally {
    succeeded: usize,
    pub(super) failed: usize,
    results: Groups,
    failures: Groups,
}

#[derive(Default)]
struct Groups(IndexMap<u64, Group>);

struct Group {
    label: String,
    style: Style,
    minions: Vec<String>,
}

impl Tally {
    /// Returns whether no minion before has had this result.
    pub(super) fn add(&mut self, id: &str, succeeded: bool, result: Option<&Value>) -> bool {
        if succeeded {
            self.succeeded += 1;
        } else {
            self.failed += 1;
        }
        let Some(result) = result else { return true };
        match states(result) {
            Some(states) => self.add_states(id, &states),
            None if succeeded => self.results.add(python::repr(result), id, GOOD, || gist(result)),
            None => self.failures.add(python::repr(result), id, BAD, || gist(result)),
        }
    }

    fn add_states(&mut self, id: &str, states: &[State<'_>]) -> bool {
        let failed: Vec<_> = states.iter().filter(|state| state.has_failed()).collect();
        let is_cause = |state: &&State<'_>| !state.comment().starts_with(CONSEQUENCE);
        let has_cause = failed.iter().any(is_cause);
        for state in failed.into_iter().filter(|state| is_cause(state) || !has_cause) {
            let cause = gist(&state.comment().into());
            let label = || format!("{} {}: {cause}", state.function, state.id);
            // A cause often names the minion.
            self.failures.add((state.id, &state.function, cause.replace(id, "")), id, BAD, label);
        }

        let eventful = states.iter().filter(|state| !state.is_clean());
        let essence: Vec<_> = eventful.map(essence_of).collect();
        let counts = StateCounts::of(states);
        let (style, label) = match counts {
            StateCounts { failed: 1.., .. } => (BAD, counted(counts.failed, "state") + " failed"),
            StateCounts { pending: 1.., .. } => {
                (NOTABLE, counted(counts.pending, "state") + " would change")
            }
            StateCounts { changed: 1.., .. } => {
                (NOTABLE, counted(counts.changed, "state") + " changed")
            }
            _ => (GOOD, "no changes".into()),
        };
        self.results.add(essence, id, style, || label)
    }

    pub(super) fn print(self, jid: &str, silent: usize, has_folded: bool, output: &Output) {
        output.line(format!("\n{}", paint(NAME, format!("Summary of job {jid}"))));
        let is_any_folded =
            self.results.0.len() + self.failures.0.len() < self.succeeded + self.failed;
        self.results.print(output);
        if !self.failures.0.is_empty() {
            output.line(paint(NAME, "Failures"));
            self.failures.print(output);
        }
        if has_folded && is_any_folded {
            let remedy = format!("`saltern jobs show {jid} --full` prints every minion");
            output.line(paint(DIM, format!("Each result was printed once; {remedy}.")));
        }
        let total = counted(self.succeeded + self.failed + silent, "minion");
        let [succeeded, failed, silent] =
            [self.succeeded, self.failed, silent].map(|count| HumanCount(count as u64));
        output.line(format!("{total}: {succeeded} succeeded, {failed} failed, {silent} silent"));
    }
}

/// Returns what happened to a state, without what differs each time that it happens.
fn essence_of(state: &State<'_>) -> String {
    let mut changes = state.changes().clone();
    if let Value::Map(changes) = &mut changes {
        changes.take("pid");
    }
    let State { id, name, function, result, .. } = state;
    format!("{id} {name} {function} {result:?} {} {}", state.comment(), python::repr(&changes))
}

/// Returns the start of a result, or of its first error.
fn gist(result: &Value) -> String {
    let is_one_text = |list: &&[Value]| matches!(list, [Value::Text(_)]);
    let text = python::str(result.as_list().filter(is_one_text).map_or(result, |list| &list[0]));
    let first_line = text.trim().lines().next().unwrap_or_default();
    shortened(first_line, MAX_CHARS)
}

impl Groups {
    /// Returns whether the group is new.
    fn add(
        &mut self,
        key: impl Hash,
        id: &str,
        style: Style,
        label: impl FnOnce() -> String,
    ) -> bool {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let new = || Group { label: label(), style, minions: Vec::new() };
        let group = self.0.entry(hasher.finish()).or_insert_with(new);
        group.minions.push(id.into());
        group.minions.len() == 1
    }

    /// Groups that read the same share a line, though their details differ.
    fn print(self, output: &Output) {
        let mut by_label = Self::default();
        for Group { label, style, minions } in self.0.into_values() {
            for id in minions {
                by_label.add(&label, &id, style, || label.clone());
            }
        }
        let mut groups: Vec<_> = by_label.0.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.minions.len()));
        for Group { label, style, minions } in groups.iter_mut().take(MAX_GROUPS_SHOWN) {
            minions.sort();
            let headline = paint(*style, format!("{}: {label}", counted(minions.len(), "minion")));
            let ids = paint(DIM, format!("({})", a_few(minions, minions.len())));
            output.line(format!("  {headline} {ids}"));
        }
        if let Some(rest) = groups.len().checked_sub(MAX_GROUPS_SHOWN).filter(|rest| *rest > 0) {
            output.line(format!("  and {} more, printed above", HumanCount(rest as u64)));
        }
    }
}
