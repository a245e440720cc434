//! Two services on four members, through random failures, leaves, edits and crashes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_common::MinionId;
use saltern_config::availability::Portion;
use saltern_config::services::Policy;

use super::machine::{Question, Report, Rollout, World};
use crate::members::availability::Group;

const MIN_ALIVE: usize = 2;

/// One service on one minion.
#[derive(Clone, Default)]
struct Instance {
    started_with: u32,
    /// The token and revision of the turn that it is in the middle of.
    working: Option<(u64, u32)>,
    answered: Option<(u64, Report)>,
    is_crashed: bool,
    restarts: BTreeMap<u32, u32>,
}

struct Fleet {
    ids: Vec<MinionId>,
    is_up: [bool; 4],
    /// By service. An odd one does not start.
    revisions: [u32; 2],
    instances: [[Instance; 4]; 2],
    rollouts: [Rollout; 2],
    mail: Vec<(usize, usize, u64, Report)>,
    policy: Policy,
    now: Timestamp,
    draws: Cell<u64>,
}

impl Fleet {
    fn new(policy: Policy) -> Self {
        Self {
            ids: ["a", "b", "c", "d"].map(|id| MinionId::parse(id).unwrap()).into(),
            policy,
            is_up: [true; 4],
            revisions: [0; 2],
            instances: Default::default(),
            rollouts: Default::default(),
            mail: Vec::new(),
            now: Timestamp::UNIX_EPOCH,
            draws: Cell::new(0),
        }
    }

    fn go_round(&mut self) {
        self.tick_within_availability();
        (0..8).for_each(|place| self.finish(place % 2, place / 2));
        self.deliver();
    }

    /// Of the first service.
    fn restarts(&self) -> [u32; 4] {
        self.instances[0].each_ref().map(|instance| instance.restarts.values().sum())
    }

    fn is_down(&self, service: usize, who: usize) -> bool {
        self.instances[service][who].working.is_some() || self.instances[service][who].is_crashed
    }

    fn serves(&self, who: usize) -> bool {
        self.is_up[who] && !self.is_down(0, who) && !self.is_down(1, who)
    }

    fn tick(&mut self) {
        self.now += Duration::from_secs(5);
        for service in 0..2 {
            let groups =
                [Group { name: "all".into(), min_alive: MIN_ALIVE, members: self.ids.clone() }];
            let index = |id: &MinionId| self.ids.binary_search(id).unwrap();
            let elsewhere = self.rollouts[1 - service]
                .down()
                .map(|(id, in_turn)| (id.clone(), in_turn))
                .collect();
            let (is_up, draw) = (
                |id: &MinionId| self.is_up[index(id)],
                || self.draws.replace(self.draws.get() + 1),
            );
            let drift_check = Some(Duration::from_secs(600));
            let world = World {
                now: self.now,
                policy: self.policy,
                drift_check,
                is_unsettled: false,
                groups: &groups,
                is_up: &is_up,
                elsewhere: &elsewhere,
                draw: &draw,
            };
            self.rollouts[service].retarget(&self.ids);
            let questions: Vec<_> = self.rollouts[service]
                .advance(&world)
                .into_iter()
                .map(|(id, question)| (index(&id), question))
                .collect();
            questions
                .into_iter()
                .filter(|(who, _)| self.is_up[*who])
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|(who, question)| self.ask(service, who, question));
        }
    }

    fn ask(&mut self, service: usize, who: usize, question: Question) {
        let (wanted, served) = (self.revisions[service], self.serves(who));
        let instance = &mut self.instances[service][who];
        let revision = wanted.to_string();
        let answer = match question {
            Question::Check { ticket }
                if instance.started_with == wanted && !instance.is_crashed =>
            {
                (ticket, Report::Current { revision })
            }
            Question::Check { ticket } => {
                (ticket, Report::Owed { revision, reason: String::new() })
            }
            Question::Turn { .. } if instance.working.is_some() => return,
            Question::Turn { token, .. }
                if instance.answered.as_ref().is_some_and(|(known, _)| *known == token) =>
            {
                instance.answered.clone().unwrap()
            }
            Question::Turn { token, revision: checked, .. } if checked != revision => {
                (token, Report::Stale)
            }
            Question::Turn { token, .. } => {
                instance.working = Some((token, wanted));
                let down =
                    (0..4).filter(|who| self.is_up[*who] && self.is_down(service, *who)).count();
                assert!(!served || down <= self.policy.max_parallel.at_most(4), "{down} are down");
                return;
            }
        };
        self.mail.push((service, who, answer.0, answer.1));
    }

    fn finish(&mut self, service: usize, who: usize) {
        let instance = &mut self.instances[service][who];
        let Some((token, revision)) = instance.working.take() else { return };
        *instance.restarts.entry(revision).or_default() += 1;
        instance.is_crashed = revision % 2 == 1 && !self.policy.auto_revert;
        let report = if revision % 2 == 0 {
            assert_ne!(
                std::mem::replace(&mut instance.started_with, revision),
                revision,
                "it restarted twice"
            );
            Report::Healthy(String::new())
        } else {
            Report::Failed { reason: String::new(), is_down: instance.is_crashed }
        };
        instance.answered = Some((token, report.clone()));
        self.mail.push((service, who, token, report));
    }

    fn deliver(&mut self) {
        for (service, who, ticket, report) in std::mem::take(&mut self.mail) {
            self.rollouts[service].hear(&self.ids[who], ticket, report, self.now);
        }
    }

    fn edit(&mut self, service: usize, is_bad: bool) {
        self.revisions[service] = self.revisions[service] / 2 * 2 + 2 + u32::from(is_bad);
        self.rollouts[service].recheck_all();
    }

    fn tick_within_availability(&mut self) {
        let in_turn = |fleet: &Self| {
            fleet
                .rollouts
                .iter()
                .flat_map(Rollout::down)
                .map(|(id, _)| id.clone())
                .collect::<Vec<_>>()
        };
        let before = in_turn(self);
        self.tick();
        if in_turn(self).iter().any(|id| !before.contains(id)) {
            assert!((0..4).filter(|who| self.serves(*who)).count() >= MIN_ALIVE);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_budget_holds_and_every_owed_restart_happens_once_faults_stop(
        steps in prop::collection::vec((0..16u8, 0..2usize, 0..4usize), 0..150),
        (slots, canary, auto_revert) in (1..3usize, 0..2usize, any::<bool>()),
    ) {
        let minute = Duration::from_secs(60);
        let policy = Policy { max_parallel: Portion::Count(slots), canary, min_healthy_time: Duration::ZERO, healthy_deadline: minute, splay: minute, auto_revert };
        let mut fleet = Fleet::new(policy);
        for (step, service, who) in steps {
            match step {
                0 => fleet.edit(service, who == 0),
                1 => fleet.is_up[who] ^= true,
                2 => fleet.mail.clear(),
                3 => fleet.rollouts = serde_json::from_value(serde_json::json!(fleet.rollouts)).unwrap(),
                4..=7 => fleet.finish(service, who),
                8..=10 => fleet.deliver(),
                _ => fleet.tick_within_availability(),
            }
            for instances in &fleet.instances {
                let tried = |revision: &u32| instances.iter().filter(|instance| instance.restarts.contains_key(revision)).count();
                let mut bad = instances.iter().flat_map(|instance| instance.restarts.keys()).filter(|revision| *revision % 2 == 1);
                let first = if canary == 0 { slots } else { canary };
                prop_assert!(bad.all(|revision| tried(revision) <= first));
            }
        }

        fleet.is_up = [true; 4];
        (0..2).for_each(|service| if fleet.revisions[service] % 2 == 1 { fleet.edit(service, false) });
        (0..100).for_each(|_| fleet.go_round());
        for (instances, revision) in fleet.instances.iter().zip(fleet.revisions) {
            prop_assert!(instances.iter().all(|instance| instance.started_with == revision && !instance.is_crashed));
        }
    }
}

/// `a` has failed its turn on revision 1, which `b` is owed too. `c` is away.
fn after_a_failure() -> Fleet {
    let mut fleet = Fleet::new(Policy { splay: Duration::ZERO, ..Policy::default() });
    fleet.go_round();
    fleet.is_up[2] = false;
    fleet.edit(0, true);
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
    fleet
}

#[test]
fn a_failure_stands_though_the_revert_has_left_the_member_nothing_to_do() {
    let mut fleet = after_a_failure();
    fleet.instances[0][0].started_with = fleet.revisions[0];
    fleet.rollouts[0].recheck_all();
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_member_that_returns_does_not_undo_an_abort() {
    let mut fleet = after_a_failure();
    fleet.rollouts[0].abort();
    fleet.is_up[2] = true;
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_member_that_had_seen_older_files_does_not_undo_an_abort() {
    let mut fleet = after_a_failure();
    fleet.rollouts[0].abort();
    fleet.is_up[2] = true;
    fleet.tick();
    let late = fleet.mail.iter_mut().find(|(service, member, ..)| (*service, *member) == (0, 2));
    late.unwrap().3 = Report::Current { revision: "older".into() };
    fleet.go_round();
    fleet.rollouts[0].doubt(&fleet.ids[2]);
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);
}

#[test]
fn a_broken_member_that_goes_away_is_skipped() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.edit(0, false);
    fleet.tick();
    fleet.mail[2].3 = Report::Broken("no".into());
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [0; 4]);
    fleet.is_up[2] = false;
    (0..8).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 1, 0, 1]);
}

#[test]
fn a_member_that_never_answers_its_check_is_not_taken_for_current() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.go_round();
    fleet.edit(0, false);
    for _ in 0..60 {
        fleet.tick();
        (0..4).for_each(|who| fleet.finish(0, who));
        fleet.mail.retain(|(_, who, ..)| *who != 3);
        fleet.deliver();
    }
    assert_eq!(fleet.restarts(), [1, 1, 1, 0]);
    let last = fleet.rollouts[0].steps.last().unwrap();
    assert_eq!((last.name, last.reason.as_str()), ("done", "1 skipped"));
}

#[test]
fn an_abort_holds_though_no_member_has_yet_said_that_it_is_owed() {
    let mut fleet = Fleet::new(Policy::default());
    fleet.go_round();
    fleet.edit(0, false);
    fleet.rollouts[0].abort();
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [0; 4]);
}

#[test]
fn members_that_the_target_has_lost_keep_their_progress_for_a_while() {
    let mut fleet = after_a_failure();
    fleet.rollouts[0].reselect(&[], fleet.now);
    (0..3).for_each(|_| fleet.go_round());
    assert_eq!(fleet.restarts(), [1, 0, 0, 0]);

    fleet.rollouts[0].reselect(&[], fleet.now);
    fleet.rollouts[0].reselect(&[], fleet.now + super::targeting::GRACE);
    assert!(fleet.rollouts[0].members.is_empty());
}

#[test]
fn a_turn_that_touched_nothing_leaves_a_member_as_down_as_it_was() {
    let mut fleet = Fleet::new(Policy { auto_revert: false, ..Policy::default() });
    fleet.edit(0, true);
    (0..3).for_each(|_| fleet.go_round());
    fleet.edit(0, false);
    fleet.go_round();
    fleet.tick();
    let token = fleet.instances[0][0].working.unwrap().0;
    assert!(fleet.rollouts[0].hear(&fleet.ids[0], token, Report::Refused("no".into()), fleet.now));
    assert_eq!(Vec::from_iter(fleet.rollouts[0].down()), [(&fleet.ids[0], false)]);
}
