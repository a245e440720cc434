//! Two services on four members, through random failures, leaves, edits and crashes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_common::MinionId;
use saltern_config::availability::Portion;
use saltern_config::services::Policy;
use saltern_config::strategy::Strategy;

use super::events::RolloutStep;
use super::index::GRACE_PERIOD;
use super::{Conditions, Count, DownFor, Instruction, MemberReport, Rollout};
use crate::format::v1::rollouts as v1;
use crate::members::availability::Availability;
use crate::workers::Matches;

const SERVICES: usize = 2;
const MEMBERS: usize = 4;
const MIN_ALIVE: usize = 2;

/// One service on one minion.
#[derive(Clone, Default)]
struct Instance {
    started_with: u32,
    /// The ticket and the revision of the turn that is under way.
    working: Option<(u64, u32)>,
    /// The ticket and the report of the last turn, to be repeated if that turn is sent again.
    answered: Option<(u64, MemberReport)>,
    is_crashed: bool,
    /// The number of restarts on each revision.
    restarts: BTreeMap<u32, u32>,
}

/// A report on its way to the master.
struct Message {
    service: usize,
    member: usize,
    ticket: u64,
    report: MemberReport,
}

enum Edit {
    Good,
    Bad,
}

/// Whether a service fails to start on this revision.
fn is_bad(revision: u32) -> bool {
    revision % 2 == 1
}

struct Fleet {
    ids: Vec<MinionId>,
    is_up: [bool; MEMBERS],
    revisions: [u32; SERVICES],
    instances: [[Instance; MEMBERS]; SERVICES],
    rollouts: [Rollout; SERVICES],
    in_flight: Vec<Message>,
    policy: Policy,
    now: Timestamp,
    next_random: Cell<u64>,
    /// What was up, and what the rollouts had down, when they were last told.
    told: [(bool, [Option<DownFor>; SERVICES]); MEMBERS],
}

impl Fleet {
    fn new(policy: Policy) -> Self {
        Self {
            ids: ["a", "b", "c", "d"].map(|id| MinionId::parse(id).unwrap()).into(),
            policy,
            is_up: [true; MEMBERS],
            revisions: [0; SERVICES],
            instances: Default::default(),
            rollouts: Default::default(),
            in_flight: Vec::new(),
            now: Timestamp::UNIX_EPOCH,
            next_random: Cell::new(0),
            told: Default::default(),
        }
    }

    /// In each round the rollouts advance, every turn finishes, and every report arrives.
    fn run_rounds(&mut self, rounds: usize) {
        for _ in 0..rounds {
            self.tick_within_availability();
            for member in 0..MEMBERS {
                for service in 0..SERVICES {
                    self.finish_turn(service, member);
                }
            }
            self.deliver();
        }
    }

    /// Returns how often each member has restarted the first service.
    fn restarts(&self) -> [u32; MEMBERS] {
        self.instances[0].each_ref().map(|instance| instance.restarts.values().sum())
    }

    fn is_down(&self, service: usize, member: usize) -> bool {
        let instance = &self.instances[service][member];
        instance.working.is_some() || instance.is_crashed
    }

    fn is_serving(&self, member: usize) -> bool {
        self.is_up[member] && !self.is_down(0, member) && !self.is_down(1, member)
    }

    fn tick(&mut self) {
        self.now += Duration::from_secs(5);
        for service in 0..SERVICES {
            for (id, instruction) in self.advance(service) {
                let member = self.ids.binary_search(&id).unwrap();
                if self.is_up[member] {
                    self.instruct(service, member, instruction);
                }
            }
        }
    }

    fn advance(&mut self, service: usize) -> Vec<(MinionId, Instruction)> {
        self.set_matches(service, self.ids.clone());
        self.with_conditions(service, |rollout, conditions| {
            rollout.advance(conditions).instructions
        })
    }

    fn set_matches(&mut self, service: usize, ids: Vec<MinionId>) {
        let rollout = &mut self.rollouts[service];
        rollout.refresh_matches(rollout.matches().replaced_by(ids));
    }

    /// Tells the rollouts only of the members that have changed, as the master does, and has one of
    /// them catch up before `action`.
    fn with_conditions<T>(
        &mut self,
        service: usize,
        action: impl FnOnce(&mut Rollout, &Conditions<'_>) -> T,
    ) -> T {
        let mut availability = Availability::default();
        let all = Matches::default().replaced_by(self.ids.clone());
        availability.set_groups(vec![("all".into(), MIN_ALIVE, all)]);
        for (member, id) in self.ids.iter().enumerate() {
            let down = self.rollouts.each_ref().map(|rollout| rollout.members.get(id)?.down_for());
            availability.set_up(id, self.is_up[member] && down == [None; SERVICES]);
            let state = (self.is_up[member], down);
            if std::mem::replace(&mut self.told[member], state) != state {
                for rollout in &mut self.rollouts {
                    rollout.backlog.observe([id.clone()]);
                }
            }
        }

        let [rollout, other] = self.rollouts.get_disjoint_mut([service, 1 - service]).unwrap();
        let is_up = |id: &MinionId| self.is_up[self.ids.binary_search(id).unwrap()];
        let conditions = Conditions {
            name: "app",
            strategy: &Strategy::default(),
            now: self.now,
            policy: self.policy,
            drift_check: Some(Duration::from_secs(600)),
            is_unsettled: false,
            availability: &RefCell::new(availability),
            is_up: &is_up,
            is_expected: &is_up,
            down_elsewhere: &|id| other.members.get(id)?.down_for(),
            random: &|| self.next_random.replace(self.next_random.get() + 1),
        };
        while !rollout.catch_up(&conditions, &mut 1) {}
        action(rollout, &conditions)
    }

    /// Does what the minion extension does with an instruction.
    fn instruct(&mut self, service: usize, member: usize, instruction: Instruction) {
        let ticket = instruction.ticket();
        let wanted = self.revisions[service];
        let revision = wanted.to_string();
        let instance = &self.instances[service][member];
        let is_current = instance.started_with == wanted && !instance.is_crashed;

        let report = match (instruction, &instance.answered) {
            (Instruction::Check { .. }, _) if is_current => MemberReport::Current { revision },
            (Instruction::Check { .. }, _) => {
                MemberReport::Owed { revision, reason: String::new() }
            }
            _ if instance.working.is_some() => return,
            (_, Some((answered, report))) if *answered == ticket => report.clone(),
            (Instruction::Turn { revision: checked, .. }, _) if checked != revision => {
                MemberReport::Stale
            }
            (Instruction::Turn { .. }, _) => return self.start_turn(service, member, ticket),
        };
        self.in_flight.push(Message { service, member, ticket, report });
    }

    fn start_turn(&mut self, service: usize, member: usize, ticket: u64) {
        let was_serving = self.is_serving(member);
        self.instances[service][member].working = Some((ticket, self.revisions[service]));

        let is_down = |member: &usize| self.is_up[*member] && self.is_down(service, *member);
        let down = (0..MEMBERS).filter(is_down).count();
        let slots = self.policy.max_parallel.at_most(MEMBERS);
        assert!(!was_serving || down <= slots, "{down} are down");
    }

    fn finish_turn(&mut self, service: usize, member: usize) {
        let instance = &mut self.instances[service][member];
        let Some((ticket, revision)) = instance.working.take() else { return };
        *instance.restarts.entry(revision).or_default() += 1;
        instance.is_crashed = is_bad(revision) && !self.policy.auto_revert;

        let report = if is_bad(revision) {
            MemberReport::Failed { reason: String::new(), is_down: instance.is_crashed }
        } else {
            assert_ne!(instance.started_with, revision, "it restarted twice");
            instance.started_with = revision;
            MemberReport::Healthy(String::new())
        };
        instance.answered = Some((ticket, report.clone()));
        self.in_flight.push(Message { service, member, ticket, report });
    }

    fn deliver(&mut self) {
        for Message { service, member, ticket, report } in std::mem::take(&mut self.in_flight) {
            self.rollouts[service].apply_report(&self.ids[member], ticket, report, self.now);
        }
    }

    fn edit(&mut self, service: usize, edit: Edit) {
        let next_even = self.revisions[service] / 2 * 2 + 2;
        self.revisions[service] = match edit {
            Edit::Good => next_even,
            Edit::Bad => next_even + 1,
        };
        self.rollouts[service].recheck_all();
    }

    /// Keeps only what is stored.
    fn restart_master(&mut self) {
        for service in 0..SERVICES {
            self.with_conditions(service, |rollout, _| {
                *rollout = Rollout::restore(v1::Rollout::from(&*rollout), true);
            });
        }
    }

    fn down_ids(&self) -> Vec<MinionId> {
        self.rollouts.iter().flat_map(|rollout| rollout.members.down()).cloned().collect()
    }

    /// Ticks, and asserts that no member was taken down that could not be spared.
    fn tick_within_availability(&mut self) {
        let before = self.down_ids();
        self.tick();
        if self.down_ids().iter().any(|id| !before.contains(id)) {
            assert!((0..MEMBERS).filter(|member| self.is_serving(*member)).count() >= MIN_ALIVE);
        }
    }

    /// Returns the greatest number of members that have tried one and the same bad revision.
    fn widest_failure(&self, service: usize) -> usize {
        let instances = &self.instances[service];
        let tried_by = |revision: &u32| {
            instances.iter().filter(|instance| instance.restarts.contains_key(revision)).count()
        };
        let tried = instances.iter().flat_map(|instance| instance.restarts.keys());
        tried.filter(|revision| is_bad(**revision)).map(tried_by).max().unwrap_or(0)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        cases: 1000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_budget_holds_and_every_owed_restart_happens_once_faults_stop(
        actions in prop::collection::vec((0..16u8, 0..SERVICES, 0..MEMBERS), 0..150),
        (slots, canary, auto_revert) in (1..3usize, 0..2usize, any::<bool>()),
    ) {
        let mut fleet = Fleet::new(Policy {
            max_parallel: Portion::Count(slots),
            canary,
            min_healthy_time: Duration::ZERO,
            healthy_deadline: Duration::from_secs(60),
            splay: Duration::from_secs(60),
            auto_revert,
        });
        let first_wave = if canary == 0 { slots } else { canary };

        for (action, service, member) in actions {
            match action {
                0 if member == 0 => fleet.edit(service, Edit::Bad),
                0 => fleet.edit(service, Edit::Good),
                1 => fleet.is_up[member] = !fleet.is_up[member],
                2 => fleet.in_flight.clear(),
                3 => fleet.restart_master(),
                4..=7 => fleet.finish_turn(service, member),
                8..=10 => fleet.deliver(),
                _ => fleet.tick_within_availability(),
            }
            for service in 0..SERVICES {
                prop_assert!(fleet.widest_failure(service) <= first_wave);
            }
        }

        fleet.is_up = [true; MEMBERS];
        for service in 0..SERVICES {
            if is_bad(fleet.revisions[service]) {
                fleet.edit(service, Edit::Good);
            }
        }
        fleet.run_rounds(100);

        for (instances, revision) in fleet.instances.iter().zip(fleet.revisions) {
            for instance in instances {
                prop_assert_eq!(instance.started_with, revision);
                prop_assert!(!instance.is_crashed);
            }
        }
    }
}

/// Makes a fleet in which `a` has failed on a revision that `b` is owed too, while `c` is away.
fn after_a_failure() -> Fleet {
    let mut fleet = Fleet::new(Policy { splay: Duration::ZERO, ..Policy::default() });
    fleet.run_rounds(1);
    fleet.is_up[2] = false;
    fleet.edit(0, Edit::Bad);
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
    fleet
}

#[test]
fn a_failure_stands_though_the_revert_has_left_the_member_nothing_to_do() {
    let mut fleet = after_a_failure();
    fleet.instances[0][0].started_with = fleet.revisions[0];
    fleet.rollouts[0].recheck_all();
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_member_that_returns_does_not_undo_a_promotion() {
    let mut fleet = Fleet::new(Policy { splay: Duration::ZERO, ..Policy::default() });
    fleet.run_rounds(1);
    fleet.is_up[2] = false;
    fleet.edit(0, Edit::Good);
    fleet.run_rounds(2);
    fleet.rollouts[0].promote();
    fleet.is_up[2] = true;
    fleet.run_rounds(1);
    assert!(fleet.rollouts[0].is_promoted);
}

#[test]
fn a_member_that_returns_does_not_undo_an_abort() {
    let mut fleet = after_a_failure();
    fleet.rollouts[0].abort();
    fleet.is_up[2] = true;
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_member_that_had_seen_older_files_does_not_undo_an_abort() {
    let mut fleet = after_a_failure();
    fleet.rollouts[0].abort();
    fleet.is_up[2] = true;
    fleet.tick();
    let late = fleet.in_flight.iter_mut().find(|sent| sent.service == 0 && sent.member == 2);
    late.unwrap().report = MemberReport::Current { revision: "older".into() };
    fleet.run_rounds(1);
    fleet.rollouts[0].recheck_outdated(&fleet.ids[2]);
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_broken_member_that_goes_away_is_skipped() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.edit(0, Edit::Good);
    fleet.tick();
    fleet.in_flight[2].report = MemberReport::Broken("no".into());
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [0; 4]);
    fleet.is_up[2] = false;
    fleet.run_rounds(8);
    assert_eq!(fleet.restarts(), [1, 1, 0, 1]);
}

#[test]
fn a_member_that_never_answers_its_check_is_not_taken_for_current() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.run_rounds(1);
    fleet.edit(0, Edit::Good);
    for _ in 0..60 {
        fleet.tick();
        for member in 0..MEMBERS {
            fleet.finish_turn(0, member);
        }
        fleet.in_flight.retain(|sent| sent.member != 3);
        fleet.deliver();
    }
    assert_eq!(fleet.restarts(), [1, 1, 1, 0]);
    let last = fleet.rollouts[0].events.last().unwrap();
    assert_eq!(last.step, RolloutStep::Done);
    assert_eq!(last.reason, "1 skipped");
}

#[test]
fn an_abort_holds_though_no_member_has_yet_said_that_it_is_owed() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.run_rounds(1);
    fleet.edit(0, Edit::Good);
    fleet.rollouts[0].abort();
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [0; 4]);
}

#[test]
fn an_abort_outlasts_a_restart_after_which_no_member_is_connected_yet() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.run_rounds(1);
    fleet.edit(0, Edit::Good);
    fleet.rollouts[0].abort();

    fleet.restart_master();
    fleet.is_up = [false; MEMBERS];
    fleet.run_rounds(1);
    fleet.is_up = [true; MEMBERS];
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [0; 4]);
}

#[test]
fn members_that_the_target_has_lost_keep_their_progress_for_a_while() {
    let mut fleet = after_a_failure();
    let count_without_matches = |fleet: &mut Fleet| {
        fleet.set_matches(0, Vec::new());
        fleet.with_conditions(0, |rollout, _| rollout.members.len())
    };
    assert_eq!(count_without_matches(&mut fleet), 3);
    fleet.run_rounds(3);
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);

    assert_eq!(count_without_matches(&mut fleet), 3);
    fleet.now += GRACE_PERIOD;
    assert_eq!(count_without_matches(&mut fleet), 0);
}

#[test]
fn a_turn_that_touched_nothing_leaves_a_member_as_down_as_it_was() {
    let mut fleet = Fleet::new(Policy { auto_revert: false, ..Policy::default() });
    fleet.edit(0, Edit::Bad);
    fleet.run_rounds(3);
    fleet.edit(0, Edit::Good);
    fleet.run_rounds(1);
    fleet.tick();

    let ticket = fleet.instances[0][0].working.unwrap().0;
    let refusal = MemberReport::Refused("no".into());
    assert!(fleet.rollouts[0].apply_report(&fleet.ids[0], ticket, refusal, fleet.now));
    assert_eq!(fleet.down_ids(), [fleet.ids[0].clone()]);
    assert_eq!(fleet.rollouts[0].members.count(Count::InTurn), 0);
}

#[test]
fn a_rollout_that_is_held_back_by_availability_looks_at_no_member_until_one_can_go() {
    const SIZE: usize = 3000;
    let ids =
        Vec::from_iter((0..SIZE).map(|number| MinionId::parse(&format!("m{number:04}")).unwrap()));
    let mut availability = Availability::default();
    availability.set_groups(vec![(
        "all".into(),
        SIZE * 9 / 10,
        Matches::default().replaced_by(ids.clone()),
    )]);
    for id in &ids {
        availability.set_up(id, true);
    }
    let looks = Cell::new(0);
    let conditions = Conditions {
        name: "app",
        strategy: &Strategy::default(),
        now: Timestamp::UNIX_EPOCH,
        policy: Policy { max_parallel: Portion::Percent(25), canary: 0, ..Policy::default() },
        drift_check: None,
        is_unsettled: false,
        availability: &RefCell::new(availability),
        is_up: &|_| true,
        is_expected: &|_| true,
        down_elsewhere: &|_| {
            looks.update(|looks| looks + 1);
            None
        },
        random: &|| 7,
    };
    let mut rollout = Rollout::for_job(ids.clone());
    let settle = |rollout: &mut Rollout| {
        while !rollout.catch_up(&conditions, &mut 1) || rollout.advance(&conditions).has_more {}
        looks.take()
    };

    settle(&mut rollout);
    assert_eq!(rollout.members.count(Count::InTurn), SIZE / 10);
    assert_eq!(settle(&mut rollout), 0);

    rollout.apply_report(&ids[0], 7, MemberReport::Healthy(String::new()), conditions.now);
    conditions.availability.borrow_mut().give_back(&ids[0], true);
    assert_eq!(settle(&mut rollout), 2);
    assert_eq!(rollout.members.down().last(), Some(&ids[SIZE / 10]));
}
