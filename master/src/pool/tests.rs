//! The pool against simulated workers that answer, stall and die in any order.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_common::MinionId;

use super::*;

#[derive(Debug)]
enum Mail {
    Start,
    Snapshot(Generation),
    Offer(u64),
    Request(RequestId),
    Ping,
}

#[derive(Default)]
struct Simulated {
    inbox: VecDeque<Mail>,
    generation: Generation,
    is_stopped: bool,
}

type Effect = fn(&mut World, WorkerId, u64);

struct World {
    pool: Pool,
    now: Instant,
    workers: BTreeMap<WorkerId, Simulated>,
    generation: Generation,
    confirmed: Generation,
    /// For each request, the generation that had been committed when it came.
    submitted: Vec<Generation>,
    answered: Vec<RequestId>,
    given_up: BTreeSet<RequestId>,
    poison: Option<RequestId>,
    spawned: usize,
    /// What an offer does to a worker, other than being held.
    bad_offer: Option<Effect>,
    verdicts: Vec<Result<(), String>>,
}

impl World {
    fn new(size: usize) -> Self {
        let now = Instant::now();
        let (workers, given_up) = (BTreeMap::new(), BTreeSet::new());
        let pool = Pool::new(1, size, now);
        Self {
            pool,
            now,
            workers,
            generation: 1,
            confirmed: 0,
            submitted: vec![],
            answered: vec![],
            given_up,
            poison: None,
            spawned: 0,
            bad_offer: None,
            verdicts: vec![],
        }
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        for action in self.pool.advance(self.now) {
            let (id, mail) = match action {
                Action::Spawn(id) => {
                    self.spawned += 1;
                    self.workers.insert(id, Simulated::default());
                    (id, vec![Mail::Start])
                }
                Action::SendSnapshot(id) | Action::AdoptOffer(id) => {
                    (id, vec![Mail::Snapshot(self.generation)])
                }
                Action::SendOffer(id, number) => (id, vec![Mail::Offer(number)]),
                Action::Send(id, batch) => (id, batch.into_iter().map(Mail::Request).collect()),
                Action::Ping(id) => (id, vec![Mail::Ping]),
                other => {
                    self.note(&other);
                    continue;
                }
            };
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.inbox.extend(mail);
            }
        }
    }

    fn note(&mut self, action: &Action) {
        match *action {
            Action::Kill(id, _) => _ = self.workers.remove(&id),
            Action::GiveUp(request) => assert!(self.given_up.insert(request)),
            Action::Verdict(ref verdict) => self.verdicts.push(verdict.clone()),
            Action::Confirmed(generation) => {
                assert!(self.pool.count(WorkerState::Serving) > 0);
                assert!(
                    self.pool.workers().all(|(_, _, has)| has.is_none_or(|has| has == generation))
                );
                self.confirmed = generation;
            }
            _ => {}
        }
    }

    /// Every third request is a mine update of the same minion.
    fn submit(&mut self) {
        let id = self.submitted.len();
        let others = [Lane::Returns, Lane::SignIns, Lane::Lookups, Lane::Lookups];
        self.submit_in(if id.is_multiple_of(3) { Lane::General } else { others[id % 4] });
    }

    fn submit_in(&mut self, lane: Lane) {
        self.submit_sized(lane, 500);
    }

    fn submit_sized(&mut self, lane: Lane, size: usize) {
        let id = self.submitted.len() as RequestId;
        self.submitted.push(self.generation);
        self.pool.submit(Ticket::new(
            id,
            lane,
            size,
            MinionId::parse("web").ok().filter(|_| lane == Lane::General),
        ));
    }

    fn submit_returns(&mut self, count: usize) {
        (0..count).for_each(|_| self.submit_in(Lane::Returns));
        self.advance(Duration::ZERO);
    }

    /// How many requests each worker has, most first.
    fn loads(&self) -> Vec<usize> {
        let mut loads: Vec<_> = self.workers.values().map(|worker| worker.inbox.len()).collect();
        loads.sort_by_key(|load| std::cmp::Reverse(*load));
        loads
    }

    fn work(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id).filter(|worker| !worker.is_stopped) else {
            return;
        };
        match worker.inbox.pop_front() {
            Some(Mail::Start) => self.pool.greeted(id, self.now),
            Some(Mail::Ping) => self.pool.ponged(id, self.now),
            Some(Mail::Snapshot(generation)) => {
                worker.generation = generation;
                self.pool.confirmed(id, generation, self.now);
            }
            Some(Mail::Offer(number)) => match self.bad_offer {
                Some(effect) => effect(self, id, number),
                None => self.pool.considered(id, number, None, self.now),
            },
            Some(Mail::Request(request)) if self.poison == Some(request) => {
                self.kill(id, Death::Crashed)
            }
            Some(Mail::Request(request)) => {
                assert!(
                    worker.generation >= self.submitted[request as usize],
                    "a request met an old generation"
                );
                assert!(self.pool.answered(id, request, self.now));
                self.answered.push(request);
            }
            None => {}
        }
    }

    fn kill(&mut self, id: WorkerId, death: Death) {
        self.workers.remove(&id);
        self.pool.died(id, death, self.now);
    }

    fn settle(&mut self) {
        for _ in 0..1500 {
            self.advance(Duration::from_millis(20));
            self.workers
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.work(id));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn every_request_ends_once_in_order_and_on_a_current_generation(events in prop::collection::vec((0..24, 0..6usize), 0..400)) {
        let (mut world, mut size, mut blame) = (World::new(3), 3, 0);
        for (event, choice) in events {
            let worker = world.workers.keys().copied().cycle().nth(choice).unwrap_or(0);
            match event {
                0 => {
                    (world.generation, size) = (world.generation + 1, choice + 1);
                    world.pool.commit(world.generation, size, world.now);
                }
                1 => {
                    blame += 2;
                    world.kill(worker, Death::Killed);
                }
                2 => {
                    blame += 1;
                    world.workers.get_mut(&worker).into_iter().for_each(|worker| worker.is_stopped = true);
                }
                3 => world.pool.replace(None),
                10 => world.pool.offer(world.now),
                4 => world.advance(Duration::from_millis(400 * choice as u64)),
                5..10 => world.submit(),
                _ => world.work(worker),
            }
            world.advance(Duration::from_millis(1));
        }
        world.settle();
        let mut ended: Vec<_> = world.answered.iter().chain(&world.given_up).copied().collect();
        ended.sort_unstable();
        prop_assert!(ended.into_iter().eq(0..world.submitted.len() as RequestId));
        prop_assert!(world.given_up.is_empty() || blame >= u32::from(Queue::FATAL_BLAME));
        prop_assert!(world.answered.iter().filter(|id| *id % 3 == 0).is_sorted());
        prop_assert_eq!((world.confirmed, world.workers.len(), world.pool.is_replacing()), (world.generation, size, false));
    }
}

#[test]
fn a_request_that_crashes_two_workers_gets_an_error_and_the_rest_are_answered() {
    let mut world = World { poison: Some(4), ..World::new(2) };
    (0..30).for_each(|_| world.submit());
    world.settle();
    assert_eq!(
        (Vec::from_iter(world.given_up), world.answered.len(), world.spawned),
        (vec![4], 29, 4)
    );
}

#[test]
fn a_restart_never_has_fewer_serving_nor_more_than_one_extra() {
    let mut world = World::new(3);
    world.settle();
    world.pool.replace(None);
    for turn in 0.. {
        world.advance(Duration::from_millis(1));
        assert!(world.pool.count(WorkerState::Serving) >= 3 && world.workers.len() <= 4);
        if !world.pool.is_replacing() {
            break;
        }
        world.work(turn % 7);
    }
    assert_eq!(Vec::from_iter(world.workers.into_keys()), [4, 5, 6]);
}

#[test]
fn workers_that_die_at_birth_are_retried_ever_more_slowly() {
    let mut world = World::new(1);
    for _ in 0..600 {
        world.advance(Duration::from_millis(100));
        world.kill(world.spawned as WorkerId, Death::Crashed);
    }
    assert!((10..20).contains(&world.spawned) && world.pool.crash_loop(world.now).is_some());
    world.settle();
    assert!(world.pool.crash_loop(world.now).is_none());
}

#[test]
fn a_request_that_hangs_costs_its_worker_and_nothing_else() {
    let mut world = World::new(1);
    world.settle();
    world.submit();
    world.advance(Duration::ZERO);
    world.workers.get_mut(&1).unwrap().inbox.clear();
    world.submit();
    (0..3).for_each(|_| world.settle());
    assert_eq!(
        (Vec::from_iter(world.given_up), world.answered, world.spawned),
        (vec![0], vec![1], 2)
    );
}

#[test]
fn returns_go_in_batches_until_they_turn_out_slow() {
    let mut world = World::new(3);
    world.settle();
    world.submit_returns(66);
    assert_eq!(world.loads(), [32, 32, 0]);
    world.settle();
    world.submit_returns(10);
    assert_eq!(world.loads(), [1, 1, 1]);
}

#[test]
fn a_batch_gathers_only_while_another_is_out_and_not_late() {
    let mut world = World::new(3);
    world.settle();
    world.submit_returns(1);
    assert_eq!((world.loads(), world.pool.next_batch(world.now)), (vec![1, 0, 0], None));
    world.submit_returns(3);
    let due = Some(world.now + Crew::Returns.batch_time());
    assert_eq!((world.loads(), world.pool.next_batch(world.now)), (vec![1, 0, 0], due));

    (1..=3).for_each(|id| world.work(id));
    world.submit_returns(1);
    assert_eq!(world.loads(), [4, 0, 0]);

    world.submit_returns(2);
    world.advance(Crew::Returns.batch_time());
    assert_eq!((world.loads(), world.pool.next_batch(world.now)), (vec![4, 2, 0], None));
}

#[test]
fn a_batch_that_hangs_is_tried_again_one_by_one_and_nothing_joins_those() {
    let mut world = World::new(1);
    world.settle();
    world.submit_returns(4);
    world.workers.get_mut(&1).unwrap().inbox.clear();
    while world.pool.workers.get(&2).is_none_or(|worker| worker.open.is_empty()) {
        [1, 2].into_iter().for_each(|id| world.work(id));
        world.advance(Duration::from_millis(20));
    }
    world.submit_returns(4);
    assert_eq!(world.loads(), [1]);
    world.settle();
    assert_eq!((world.given_up.len(), world.answered.len()), (0, 8));
}

#[test]
fn a_request_is_not_blamed_for_the_time_that_it_waited_in_its_batch() {
    let mut world = World::new(1);
    world.settle();
    world.submit_returns(3);
    for _ in 0..3 {
        for _ in 0..40 {
            world.advance(Duration::from_secs(1));
            world.pool.ponged(1, world.now);
        }
        world.work(1);
    }
    assert_eq!((world.answered, world.given_up.len(), world.spawned), (vec![0, 1, 2], 0, 1));
}

#[test]
fn a_large_request_neither_joins_a_batch_nor_waits_for_one() {
    let mut world = World::new(4);
    world.settle();
    for size in [500, 500, queue::LARGEST_IN_A_BATCH + 1, queue::LARGEST_IN_A_BATCH + 1, 500] {
        world.submit_sized(Lane::Returns, size);
    }
    world.advance(Duration::ZERO);
    assert_eq!(world.loads(), [2, 1, 1, 0]);
}

#[test]
fn a_withdrawn_request_does_not_pass_for_a_quick_one() {
    let mut world = World::new(1);
    world.settle();
    world.submit_returns(1);
    world.advance(SLOW * Crew::Returns.batch_time());
    world.work(1);
    world.submit_returns(5);
    world.workers.get_mut(&1).unwrap().inbox.clear();
    world.pool.withdraw(1, 1, world.now);
    world.advance(Duration::ZERO);
    assert_eq!((world.loads(), world.pool.queued(Lane::Returns)), (vec![1], 3));
}

#[test]
fn an_offer_that_workers_refuse_die_of_or_never_finish_is_refused_and_costs_no_request() {
    let effects: [(Effect, &str); 3] = [
        (|world, id, offer| world.pool.considered(id, offer, Some("no".into()), world.now), "no"),
        (|world, id, _| world.kill(id, Death::Crashed), "died as they read it"),
        (|_, _, _| {}, "had not read it in 15 s"),
    ];
    for (effect, cause) in effects {
        let mut world = World { bad_offer: Some(effect), ..World::new(3) };
        world.settle();
        world.pool.offer(world.now);
        (0..30).for_each(|_| world.submit());
        world.settle();
        assert!(matches!(&world.verdicts[..], [Err(said)] if said.contains(cause)), "{cause}");
        assert_eq!((world.answered.len(), world.pool.count(WorkerState::Serving)), (30, 3));
    }
}

#[test]
fn an_offer_is_accepted_once_a_stopped_worker_is_replaced() {
    let mut world = World::new(2);
    world.settle();
    world.workers.get_mut(&1).unwrap().is_stopped = true;
    world.pool.offer(world.now);
    world.settle();
    assert_eq!(world.verdicts, [Ok(())]);
    assert_eq!(Vec::from_iter(world.workers.into_keys()), [2, 3]);
}

#[test]
fn a_pool_with_no_worker_confirms_nothing() {
    let mut world = World::new(1);
    for _ in 0..600 {
        world.kill(world.spawned as WorkerId, Death::Crashed);
        world.advance(Duration::from_millis(100));
    }
    assert_eq!(world.confirmed, 0);
}
