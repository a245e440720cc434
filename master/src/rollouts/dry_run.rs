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
use crate::sys::turns::{self, SLICE};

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
        let (answers, asked) = self.gather_checks(&summary).await;
        summary.state = RolloutState::Preview;
        summary.reason = String::new();
        let show = move || {
            for (index, member) in summary.members.iter_mut().enumerate() {
                show_answer(member, answers.get(&member.id).unwrap_or(&Value::Nil));
                if index >= asked {
                    member.reason = "the dry run's time was up before it was asked".into();
                }
            }
            summary
        };
        turns::aside(show).await
    }

    fn takes_part(&self, name: &str, id: &MinionId) -> bool {
        let state = self.state.borrow();
        let member = state.rollouts.get(name).and_then(|rollout| rollout.members.get(id));
        member.is_some_and(|member| member.is_targeted()) && self.members.is_up(id)
    }

    /// Checks the members that are up. Returns the answers that arrive in time, and how many of the
    /// members it got to.
    async fn gather_checks(&self, summary: &Summary) -> (BTreeMap<MinionId, Value>, usize) {
        let name = summary.name.as_str();
        let ticket = random();
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let dry_run = DryRun { service: name.into(), awaited: BTreeSet::new(), answers: sender };
        self.dry_runs.borrow_mut().insert(ticket, dry_run);

        let mut answers = BTreeMap::new();
        let mut asked = 0;
        let gather = async {
            let mut sent = 0;
            for MemberSummary { id, .. } in &summary.members {
                if self.takes_part(name, id) {
                    if sent >= MAX_OPEN_CHECKS {
                        answers.extend(receiver.recv().await);
                    }
                    if let Some(dry_run) = self.dry_runs.borrow_mut().get_mut(&ticket) {
                        dry_run.awaited.insert(id.clone());
                    }
                    self.send_instruction(name, id, ticket);
                    sent += 1;
                }
                asked += 1;
                if asked % SLICE == 0 {
                    tokio::task::yield_now().await;
                }
            }
            while answers.len() < sent {
                answers.extend(receiver.recv().await);
            }
        };
        let _ = timeout(DEADLINE, gather).await;

        self.dry_runs.borrow_mut().remove(&ticket);
        (answers, asked)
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
