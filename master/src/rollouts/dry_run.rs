//! A dry run: every member is checked, and the reports go to the operator instead of the rollout.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use saltern_common::{MinionId, Value, python};
use saltern_protocol::{MemberState, RolloutState};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::machine::{InstructionKind, MemberReport};
use super::returns::parse_report;
use super::status::{MemberSummary, Summary};
use super::{Rollouts, random};

const DEADLINE: Duration = Duration::from_secs(120);
const MAX_OPEN_CHECKS: usize = 32;

/// A dry run that is under way.
pub(super) struct DryRun {
    service: String,
    /// The members that were sent a check, and have yet to answer.
    awaited: BTreeSet<MinionId>,
    answers: mpsc::UnboundedSender<(MinionId, Value)>,
}

impl DryRun {
    pub(super) fn awaits(&self, service: &str, minion: &MinionId) -> bool {
        self.service == service && self.awaited.contains(minion)
    }

    pub(super) fn receive(&mut self, minion: &MinionId, answer: &Value) {
        self.awaited.remove(minion);
        // Sending fails only if the command has stopped waiting.
        let _ = self.answers.send((minion.clone(), answer.clone()));
    }
}

impl Rollouts {
    /// Replaces the states in `summary` with what the members say now.
    pub(super) async fn dry_run(&self, mut summary: Summary) -> Summary {
        let name = &summary.name;
        let takes_part = |id: &MinionId| {
            let state = self.state.borrow();
            let member = state.rollouts.get(name).and_then(|rollout| rollout.members.get(id));
            member.is_some_and(|member| member.is_targeted()) && self.members.is_up(id)
        };
        let ids = summary.members.iter().map(|member| member.id.clone()).filter(takes_part);
        let answers = self.gather_checks(name, ids.collect()).await;

        for member in &mut summary.members {
            show_answer(member, answers.get(&member.id).unwrap_or(&Value::Nil));
        }
        summary.state = RolloutState::Preview;
        summary.reason = String::new();
        summary
    }

    /// Checks these members, and returns the answers that arrive in time.
    async fn gather_checks(&self, name: &str, ids: Vec<MinionId>) -> BTreeMap<MinionId, Value> {
        let ticket = random();
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let dry_run = DryRun { service: name.into(), awaited: BTreeSet::new(), answers: sender };
        self.dry_runs.borrow_mut().insert(ticket, dry_run);

        let mut answers = BTreeMap::new();
        let gather = async {
            for (sent, id) in ids.iter().enumerate() {
                if sent >= MAX_OPEN_CHECKS {
                    answers.extend(receiver.recv().await);
                }
                if let Some(dry_run) = self.dry_runs.borrow_mut().get_mut(&ticket) {
                    dry_run.awaited.insert(id.clone());
                }
                self.send_instruction(name, id, ticket);
            }
            while answers.len() < ids.len() {
                answers.extend(receiver.recv().await);
            }
        };
        let _ = timeout(DEADLINE, gather).await;

        self.dry_runs.borrow_mut().remove(&ticket);
        answers
    }
}

/// Puts the answer to a check in a member's summary. `answer` is nil if there was none.
fn show_answer(member: &mut MemberSummary, answer: &Value) {
    let report = if answer.is_nil() { None } else { parse_report(answer, InstructionKind::Check) };
    let (state, reason) = match report {
        Some(MemberReport::Current { .. }) => (MemberState::Current, String::new()),
        Some(MemberReport::Owed { reason, .. }) => (MemberState::Owed, reason),
        Some(MemberReport::Broken(reason)) => (MemberState::Broken, reason),
        _ => (MemberState::Skipped, "it is away, or does not answer".into()),
    };
    member.state = state;
    member.reason = reason;

    if let Some(diffs) = answer.field("diffs").as_map() {
        member.diffs =
            diffs.iter().map(|(path, diff)| (python::str(path), python::str(diff))).collect();
    }
}
