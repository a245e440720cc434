//! Counts the returns of a job, and prints its closing summary.

use indicatif::HumanCount;
use saltern_common::Value;
use saltern_common::fold::{Fold, GroupOutcome, Groups};

use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, a_few, counted, paint};

const MAX_GROUPS_SHOWN: usize = 15;

#[derive(Default)]
pub(super) struct Tally {
    succeeded: usize,
    pub(super) failed: usize,
    fold: Fold,
    has_repeats: bool,
}

impl Tally {
    /// Returns whether no minion before has had this result.
    pub(super) fn add(&mut self, id: &str, succeeded: bool, result: Option<&Value>) -> bool {
        if succeeded {
            self.succeeded += 1;
        } else {
            self.failed += 1;
        }
        let is_new = result.is_none_or(|result| self.fold.add(id, succeeded, result));
        self.has_repeats |= !is_new;
        is_new
    }

    pub(super) fn print(self, jid: &str, silent: usize, has_folded: bool, output: &Output) {
        output.line(format!("\n{}", paint(NAME, format!("Summary of job {jid}"))));
        print_groups(&self.fold.results, output);
        if !self.fold.failures.is_empty() {
            output.line(paint(NAME, "Failures"));
            print_groups(&self.fold.failures, output);
        }
        if has_folded && self.has_repeats {
            let remedy = format!("`saltern jobs show {jid} --full` prints every minion");
            output.line(paint(DIM, format!("Each result was printed once; {remedy}.")));
        }
        let total = counted(self.succeeded + self.failed + silent, "minion");
        let [succeeded, failed, silent] =
            [self.succeeded, self.failed, silent].map(|count| HumanCount(count as u64));
        output.line(format!("{total}: {succeeded} succeeded, {failed} failed, {silent} silent"));
    }
}

fn print_groups(groups: &Groups, output: &Output) {
    let groups = groups.by_label();
    let groups = groups.sorted();
    for group in groups.iter().take(MAX_GROUPS_SHOWN) {
        let mut ids = Vec::from_iter(&group.minions);
        ids.sort();
        let style = match group.outcome {
            GroupOutcome::Failed => BAD,
            GroupOutcome::Changed => NOTABLE,
            GroupOutcome::Succeeded => GOOD,
        };
        let headline = paint(style, format!("{}: {}", counted(ids.len(), "minion"), group.label));
        output
            .line(format!("  {headline} {}", paint(DIM, format!("({})", a_few(&ids, ids.len())))));
    }
    if let rest @ 1.. = groups.len().saturating_sub(MAX_GROUPS_SHOWN) {
        output.line(format!("  and {} more, printed above", HumanCount(rest as u64)));
    }
}
