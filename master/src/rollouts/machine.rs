//! One service's rollout, as a state machine: reports and the time go in, questions come out.
//!
//! It remembers no "changes". Each member is asked what it should have against what it last started
//! with, and is owed a turn until it says that the two agree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_config::services::Policy;
use serde::{Deserialize, Serialize};

use super::member::{Check, Member, Phase, Turn, Urgency};
use crate::members::availability::{self, Group};

const CHECKS_AT_ONCE: usize = 32;
/// A member that has not answered its check by then is passed over, and asked again.
const CHECK_DEADLINE: Duration = Duration::from_secs(120);
const RETRY_BROKEN: Duration = Duration::from_secs(60);
/// An answer may have been lost. Asking again does nothing twice.
const REMINDER: Duration = Duration::from_secs(15);
/// For a member's own verdict on its deadline to arrive.
const MARGIN: Duration = Duration::from_secs(5);
const MAX_STALE_TURNS: u8 = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Rollout {
    /// Rises with each change that supersedes the one before.
    pub(super) number: u64,
    pub(super) hold: Option<Hold>,
    pub(super) members: BTreeMap<MinionId, Member>,
    pub(super) is_under_way: bool,
    /// In this rollout. The first so many are the canaries.
    successes: usize,
    /// The file and pillar roots that it has seen, and so misses when they go.
    #[serde(default)]
    pub(super) roots: BTreeSet<String>,
    #[serde(skip)]
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Hold {
    Paused,
    /// Until there is a newer change.
    Aborted,
}

/// A member's answer to a check or to a turn.
#[derive(Clone, Debug)]
pub(super) enum Report {
    Current {
        revision: String,
    },
    Owed {
        revision: String,
        reason: String,
    },
    Broken(String),
    Healthy(String),
    Failed {
        reason: String,
        is_down: bool,
    },
    /// Its turn has failed without touching the service, which is as up or as down as before.
    Refused(String),
    /// Its files are no longer those that were checked, and it touched nothing.
    Stale,
}

#[derive(Debug)]
pub(super) enum Question {
    Check { ticket: u64 },
    Turn { token: u64, revision: String, delay: Duration },
}

impl Question {
    pub(super) fn ticket(&self) -> u64 {
        match *self {
            Self::Check { ticket } => ticket,
            Self::Turn { token, .. } => token,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub(super) name: &'static str,
    pub(super) member: Option<MinionId>,
    pub(super) reason: String,
}

/// All that lies outside this rollout.
pub(super) struct World<'a> {
    pub(super) now: Timestamp,
    pub(super) policy: Policy,
    /// `None` for a job, which is checked by nobody.
    pub(super) drift_check: Option<Duration>,
    /// Its sources are being edited.
    pub(super) is_unsettled: bool,
    pub(super) groups: &'a [Group],
    pub(super) is_up: &'a dyn Fn(&MinionId) -> bool,
    /// Those that other rollouts have down, each with whether that is for a turn.
    pub(super) elsewhere: &'a BTreeMap<MinionId, bool>,
    /// Never the same twice, and evenly spread.
    pub(super) draw: &'a dyn Fn() -> u64,
}

impl World<'_> {
    pub(super) fn takes_part(&self, id: &MinionId, member: &Member) -> bool {
        member.is_targeted() && (self.is_up)(id)
    }

    /// Whether turns wait for this member's check.
    fn awaits(&self, id: &MinionId, member: &Member) -> bool {
        self.drift_check.is_some()
            && member.check.is_pending()
            && member.turn().is_none()
            && self.takes_part(id, member)
    }
}

impl Rollout {
    /// For a job: everyone is owed it.
    pub(super) fn owing(ids: &[MinionId]) -> Self {
        let member = Member { phase: Phase::Owed, ..Member::default() };
        Self {
            members: ids.iter().map(|id| (id.clone(), member.clone())).collect(),
            ..Self::default()
        }
    }

    /// An answer to an earlier check no longer counts.
    pub(super) fn recheck_all(&mut self) {
        self.members.values_mut().for_each(|member| member.check = Check::Due);
    }

    /// Checks and turns fetch the pillar themselves, and must not set each other off.
    pub(super) fn recheck(&mut self, id: &MinionId) {
        if let Some(member) =
            self.members.get_mut(id).filter(|member| matches!(member.check, Check::Done(_)))
        {
            member.check = Check::Due;
        }
    }

    /// Its answer was about other files than ours. If ours were aborted, the next answer is no news.
    pub(super) fn doubt(&mut self, id: &MinionId) {
        if self.hold == Some(Hold::Aborted) {
            self.members.get_mut(id).into_iter().for_each(|member| member.revision.clear());
        }
        self.recheck(id);
    }

    /// Whether it was waited for.
    pub(super) fn hear(
        &mut self,
        id: &MinionId,
        ticket: u64,
        report: Report,
        now: Timestamp,
    ) -> bool {
        let Some(member) = self.members.get_mut(id) else { return false };
        if member.open_question(ticket).is_none() {
            return false;
        }
        let turn_of = member.turn().filter(|turn| turn.token == ticket).map(|turn| turn.rollout);
        let (before, mut supersedes) = (member.phase.clone(), false);
        let step = match (report, turn_of) {
            (Report::Current { .. }, None) if before == Phase::Failed => {
                (member.is_reverted, member.is_down) = (true, false);
                None
            }
            (Report::Current { revision }, None) => {
                let reason =
                    if before == Phase::Current { member.reason.clone() } else { String::new() };
                *member = Member { was_up: member.was_up, revision, reason, ..Member::default() };
                None
            }
            (Report::Owed { revision, reason }, None) => {
                let is_new = std::mem::take(&mut member.is_reverted) || revision != member.revision;
                // One that has only just joined brings no news.
                supersedes = is_new
                    && (!member.revision.is_empty() || !self.is_under_way && self.hold.is_none());
                if is_new || before != Phase::Failed {
                    (member.phase, member.revision, member.reason) =
                        (Phase::Owed, revision, reason);
                }
                None
            }
            // Its failure must outlast that, or the same files would be tried again.
            (Report::Broken(_), None) if before == Phase::Failed => None,
            (Report::Broken(reason), None) => {
                member.phase = Phase::Broken;
                Some(("broken", reason))
                    .filter(|(_, reason)| before != Phase::Broken || *reason != member.reason)
            }
            (Report::Healthy(reason), Some(number)) => {
                (member.phase, member.is_down, member.has_failed, member.stale_turns) =
                    (Phase::Current, false, false, 0);
                self.successes += usize::from(number == self.number && self.is_under_way);
                Some(("healthy", reason))
            }
            (Report::Failed { reason, is_down }, Some(_)) => {
                (member.phase, member.is_down, member.has_failed) = (Phase::Failed, is_down, true);
                Some(("failed", reason))
            }
            (Report::Refused(reason), Some(_)) => {
                member.phase = Phase::Failed;
                member.has_failed = true;
                Some(("failed", reason))
            }
            (Report::Stale, Some(_)) if member.stale_turns >= MAX_STALE_TURNS => {
                (member.phase, member.stale_turns) = (Phase::Broken, 0);
                Some(("broken", "its files render differently each time".into()))
            }
            (Report::Stale, Some(_)) => {
                (member.phase, member.stale_turns, member.check) =
                    (Phase::Owed, member.stale_turns + 1, Check::Due);
                None
            }
            _ => return false,
        };
        if turn_of.is_none() {
            member.check = Check::Done(now);
        }
        if let Some((name, reason)) = step {
            member.reason.clone_from(&reason);
            self.steps.push(Step { name, member: Some(id.clone()), reason });
        }
        if supersedes {
            self.begin_anew();
        }
        true
    }

    pub(super) fn pause(&mut self) {
        self.hold = Some(Hold::Paused);
        self.note("paused", "by an operator");
    }

    /// Those that failed are tried again, and one that has vanished gives up its slot.
    pub(super) fn resume(&mut self) {
        self.release();
        self.hold = None;
        self.recheck_all();
        self.note("resumed", "by an operator");
    }

    /// Turns that are under way finish. The rest stay owed.
    pub(super) fn abort(&mut self) {
        self.release();
        // What these say next may be only the change that is aborted.
        let is_unheard = |member: &&mut Member| {
            member.turn().is_none() && !matches!(member.check, Check::Done(_))
        };
        self.members.values_mut().filter(is_unheard).for_each(|member| member.revision.clear());
        (self.hold, self.is_under_way) = (Some(Hold::Aborted), false);
        self.note("aborted", "by an operator");
    }

    /// The first member that stops the rollout, and is not about to give another answer.
    pub(super) fn standing_obstacle(&self, world: &World<'_>) -> Option<(&MinionId, &Member)> {
        let awaits_any = self.awaited(world).next().is_some();
        self.members.iter().find(|(id, member)| {
            let may_be_forgiven = member.is_reverted && awaits_any;
            member.is_obstacle() && !world.awaits(id, member) && !may_be_forgiven
        })
    }

    /// Whether an answer that is awaited could bring a change newer than the one that was aborted.
    pub(super) fn may_be_superseded(&self, world: &World<'_>) -> bool {
        self.awaited(world).any(|member| !member.revision.is_empty())
    }

    fn awaited(&self, world: &World<'_>) -> impl Iterator<Item = &Member> {
        let awaited = self.members.iter().filter(|(id, member)| world.awaits(id, member));
        awaited.map(|(_, member)| member)
    }

    /// Those that it has down, each with whether that is for a turn.
    pub(super) fn down(&self) -> impl Iterator<Item = (&MinionId, bool)> {
        self.members
            .iter()
            .filter(|(_, member)| member.is_down || member.turn().is_some())
            .map(|(id, member)| (id, member.turn().is_some()))
    }

    /// Whether nothing more will happen, unless one comes that is not expected.
    pub(super) fn is_over(&self, is_expected: impl Fn(&MinionId) -> bool) -> bool {
        self.members.iter().all(|(id, member)| match member.phase {
            Phase::Current => true,
            Phase::Owed => {
                self.hold == Some(Hold::Aborted) || !member.is_targeted() || !is_expected(id)
            }
            _ => false,
        })
    }

    /// In the order of their turns.
    pub(super) fn in_order(&self) -> Vec<&MinionId> {
        let mut all: Vec<_> = self.members.iter().collect();
        all.sort_by_key(|(_, member)| (!member.is_down, !member.has_failed));
        all.into_iter().map(|(id, _)| id).collect()
    }

    /// Why it must wait for its turn, if availability says so.
    pub(super) fn objection(&self, id: &MinionId, world: &World<'_>) -> Option<String> {
        let serves = |other: &MinionId| {
            let is_ours = self
                .members
                .get(other)
                .is_some_and(|member| member.is_down || member.turn().is_some());
            (world.is_up)(other)
                && !is_ours
                && (other == id || !world.elsewhere.contains_key(other))
        };
        match world.elsewhere.get(id) {
            Some(true) => Some("it has a turn in another rollout".into()),
            Some(false) => None,
            None => availability::objection(world.groups, id, serves),
        }
    }

    pub(super) fn advance(&mut self, world: &World<'_>) -> Vec<(MinionId, Question)> {
        self.drop_spent_holds(world);
        let mut questions = self.check_members(world);
        let is_clear = self.hold.is_none()
            && !self.members.values().any(Member::is_obstacle)
            && !world.is_unsettled
            && self.awaited(world).next().is_none();
        if is_clear {
            self.start_turns(world);
        }
        for (id, member) in &mut self.members {
            let Phase::Turn(turn) = &mut member.phase else { continue };
            if world.now > turn.deadline && !std::mem::replace(&mut turn.is_overdue, true) {
                member.reason = "it has not reported by its deadline, and holds its slot".into();
                self.steps.push(Step {
                    name: "overdue",
                    member: Some(id.clone()),
                    reason: member.reason.clone(),
                });
            }
            if turn.asked.is_none_or(|asked| world.now >= asked + REMINDER) {
                turn.asked = Some(world.now);
                questions.extend(member.turn_question().map(|question| (id.clone(), question)));
            }
        }
        let is_left = |(id, member): (&MinionId, &Member)| {
            member.turn().is_some() || (member.phase == Phase::Owed && world.takes_part(id, member))
        };
        if is_clear && self.is_under_way && !self.members.iter().any(is_left) {
            self.is_under_way = false;
            self.note("done", &self.shortfall(world));
        }
        questions
    }

    /// The member was not sent its turn after all, so the next `advance` asks again.
    pub(super) fn withhold_turn(&mut self, id: &MinionId) {
        if let Some(Member { phase: Phase::Turn(turn), .. }) = self.members.get_mut(id) {
            turn.asked = None;
        }
    }

    /// What a rollout that is done has not reached. Empty if every member is known to be current.
    pub(super) fn shortfall(&self, world: &World<'_>) -> String {
        let is_skipped = |member: &&Member| {
            let is_unheard = member.check.is_pending() || member.check.is_late();
            member.phase == Phase::Owed || (world.drift_check.is_some() && is_unheard)
        };
        match self.members.values().filter(is_skipped).count() {
            0 if self.members.is_empty() => "its target matches no accepted minion".into(),
            0 => String::new(),
            skipped => format!("{skipped} skipped"),
        }
    }

    /// Ends the failures and the abort that have nothing left to hold back.
    pub(super) fn drop_spent_holds(&mut self, world: &World<'_>) {
        self.forgive();
        let is_current = |(id, member): (&MinionId, &Member)| {
            member.phase == Phase::Current && !world.awaits(id, member)
        };
        if self.members.iter().all(is_current) {
            self.hold.take_if(|hold| *hold == Hold::Aborted);
        }
    }

    /// A failure stands for as long as another member may be owed the same.
    fn forgive(&mut self) {
        if self.members.values().all(|member| member.phase != Phase::Owed) {
            self.members.values_mut().filter(|member| member.is_reverted).for_each(|member| {
                *member = Member {
                    was_up: member.was_up,
                    check: member.check,
                    revision: member.revision.clone(),
                    ..Member::default()
                }
            });
        }
    }

    fn check_members(&mut self, world: &World<'_>) -> Vec<(MinionId, Question)> {
        let (now, mut questions) = (world.now, Vec::new());
        let open = self.members.values().filter(|member| matches!(member.check, Check::Asked { at, .. } if now < at + CHECK_DEADLINE)).count();
        for (id, member) in &mut self.members {
            let is_up = world.takes_part(id, member);
            if is_up != std::mem::replace(&mut member.was_up, is_up) {
                member.check = Check::Due;
                if let Phase::Turn(turn) = &mut member.phase {
                    turn.asked = None;
                }
            }
            if !is_up && member.phase == Phase::Broken {
                member.phase = Phase::Owed;
            }
            let Some(drift_check) = world
                .drift_check
                .filter(|_| is_up && member.turn().is_none() && !world.is_unsettled)
            else {
                continue;
            };
            let interval = match member.phase {
                Phase::Broken => RETRY_BROKEN.min(drift_check),
                _ => drift_check,
            };
            let urgency = match member.check {
                Check::Due => Urgency::Awaited,
                Check::Asked { at, urgency, .. } if now >= at + CHECK_DEADLINE => match urgency {
                    Urgency::Awaited | Urgency::Late => Urgency::Late,
                    Urgency::Routine => Urgency::Routine,
                },
                Check::Done(at) if now >= at + interval => Urgency::Routine,
                _ => continue,
            };
            if open + questions.len() < CHECKS_AT_ONCE {
                let ticket = (world.draw)();
                member.check = Check::Asked { ticket, at: now, urgency };
                questions.push((id.clone(), Question::Check { ticket }));
            }
        }
        questions
    }

    fn start_turns(&mut self, world: &World<'_>) {
        let policy = world.policy;
        let slots = policy.max_parallel.at_most(self.members.len()).max(1);
        let slots = if self.successes < policy.canary {
            slots.min(policy.canary - self.successes)
        } else {
            slots
        };
        let is_ready = |id: &&MinionId| {
            let member = &self.members[*id];
            member.phase == Phase::Owed
                && world.takes_part(id, member)
                && (world.drift_check.is_none() || matches!(member.check, Check::Done(_)))
        };
        let in_turn = self.members.values().filter(|member| member.turn().is_some()).count();
        if in_turn >= slots {
            return;
        }
        let takes_slot = |(id, member): &(&MinionId, &Member)| {
            member.turn().is_some()
                || (member.is_down && (world.is_up)(id))
                || world.elsewhere.get(*id) == Some(&true)
        };
        let (mut taken, mut in_turn) = (self.members.iter().filter(takes_slot).count(), in_turn);
        for id in self.in_order().into_iter().filter(is_ready).cloned().collect::<Vec<_>>() {
            let needs_slot = !self.members[&id].is_down;
            if in_turn >= slots || (needs_slot && taken >= slots) {
                return;
            }
            if self.objection(&id, world).is_some() {
                continue;
            }
            if !std::mem::replace(&mut self.is_under_way, true) {
                self.number += 1;
                self.note("started", "");
            }
            (taken, in_turn) = (taken + usize::from(needs_slot), in_turn + 1);
            let delay = policy.splay.mul_f64((world.draw)() as f64 / u64::MAX as f64);
            let deadline = world.now + delay + policy.healthy_deadline + MARGIN;
            let turn = Turn {
                token: (world.draw)(),
                delay,
                is_overdue: false,
                rollout: self.number,
                deadline,
                asked: None,
            };
            if let Some(member) = self.members.get_mut(&id) {
                member.phase = Phase::Turn(turn);
                self.steps.push(Step {
                    name: "turn",
                    reason: member.reason.clone(),
                    member: Some(id),
                });
            }
        }
    }

    fn begin_anew(&mut self) {
        self.hold.take_if(|hold| *hold == Hold::Aborted);
        self.successes = 0;
        if std::mem::take(&mut self.is_under_way) {
            self.note("superseded", "");
        }
    }

    fn release(&mut self) {
        for member in self.members.values_mut() {
            match member.phase {
                Phase::Turn(Turn { is_overdue: true, .. }) => {
                    (member.phase, member.is_down, member.has_failed) = (Phase::Owed, true, true)
                }
                Phase::Failed if std::mem::take(&mut member.is_reverted) => {
                    member.phase = Phase::Current
                }
                Phase::Failed => member.phase = Phase::Owed,
                _ => {}
            }
        }
    }

    fn note(&mut self, name: &'static str, reason: &str) {
        self.steps.push(Step { name, member: None, reason: reason.into() });
    }
}
