//! The pool against simulated workers that answer, stall and die in any order.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use saltern_common::MinionId;

use super::*;

#[derive(Debug)]
enum Message {
    Start,
    Snapshot(Generation),
    Offer(u64),
    Request(RequestId),
    Ping,
}

#[derive(Default)]
struct SimulatedWorker {
    inbox: VecDeque<Message>,
    generation: Generation,
    is_stopped: bool,
}

/// What a worker does with the offer of this number.
type OfferHandler = fn(&mut Simulation, WorkerId, u64);

struct Simulation {
    pool: Pool,
    now: Instant,
    workers: BTreeMap<WorkerId, SimulatedWorker>,
    generation: Generation,
    confirmed: Generation,
    /// For each request, the generation that had been committed when it came.
    submitted: Vec<Generation>,
    answered: Vec<RequestId>,
    given_up: BTreeSet<RequestId>,
    /// A request that crashes each worker that reads it.
    poison: Option<RequestId>,
    spawned: usize,
    /// What the workers do with an offer, if they do not simply hold it.
    bad_offer: Option<OfferHandler>,
    verdicts: Vec<Result<(), String>>,
}

impl Simulation {
    fn new(size: usize) -> Self {
        let now = Instant::now();
        Self {
            pool: Pool::new(1, size, now),
            now,
            workers: BTreeMap::new(),
            generation: 1,
            confirmed: 0,
            submitted: vec![],
            answered: vec![],
            given_up: BTreeSet::new(),
            poison: None,
            spawned: 0,
            bad_offer: None,
            verdicts: vec![],
        }
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        for action in self.pool.advance(self.now) {
            let (id, messages) = match action {
                Action::Spawn(id) => {
                    self.spawned += 1;
                    self.workers.insert(id, SimulatedWorker::default());
                    (id, vec![Message::Start])
                }
                Action::SendSnapshot(id) | Action::AdoptOffer(id) => {
                    (id, vec![Message::Snapshot(self.generation)])
                }
                Action::SendOffer(id, number) => (id, vec![Message::Offer(number)]),
                Action::Send(id, batch) => (id, batch.into_iter().map(Message::Request).collect()),
                Action::Ping(id) => (id, vec![Message::Ping]),
                other => {
                    self.observe(&other);
                    continue;
                }
            };
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.inbox.extend(messages);
            }
        }
    }

    fn observe(&mut self, action: &Action) {
        match *action {
            Action::Kill(id, _) => _ = self.workers.remove(&id),
            Action::GiveUp(request) => assert!(self.given_up.insert(request)),
            Action::Verdict(ref verdict) => self.verdicts.push(verdict.clone()),
            Action::Confirmed(generation) => {
                assert!(self.pool.count(WorkerState::Serving) > 0);
                for worker in self.pool.workers() {
                    assert!(worker.generation.is_none_or(|confirmed| confirmed == generation));
                }
                self.confirmed = generation;
            }
            _ => {}
        }
    }

    /// Submits a request. Every third one is a mine update of the same minion, and so is ordered.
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
        let in_order_for = (lane == Lane::General).then(|| MinionId::parse("web").unwrap());
        self.pool.submit(Ticket::new(id, lane, size, in_order_for, self.now));
    }

    fn submit_returns(&mut self, count: usize) {
        for _ in 0..count {
            self.submit_in(Lane::Returns);
        }
        self.advance(Duration::ZERO);
    }

    /// Returns how many requests each worker has, most first.
    fn loads(&self) -> Vec<usize> {
        let mut loads: Vec<_> = self.workers.values().map(|worker| worker.inbox.len()).collect();
        loads.sort_by_key(|load| std::cmp::Reverse(*load));
        loads
    }

    /// Lets a worker handle one message.
    fn work(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id).filter(|worker| !worker.is_stopped) else {
            return;
        };
        match worker.inbox.pop_front() {
            Some(Message::Start) => self.pool.greeted(id, self.now),
            Some(Message::Ping) => self.pool.ponged(id, self.now),
            Some(Message::Snapshot(generation)) => {
                worker.generation = generation;
                self.pool.confirmed(id, generation, self.now);
            }
            Some(Message::Offer(number)) => match self.bad_offer {
                Some(handler) => handler(self, id, number),
                None => self.pool.offer_answered(id, number, None, self.now),
            },
            Some(Message::Request(request)) if self.poison == Some(request) => {
                self.kill(id, Death::Crashed);
            }
            Some(Message::Request(request)) => {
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

    /// Lets every worker work for 30 seconds.
    fn settle(&mut self) {
        for _ in 0..1500 {
            self.advance(Duration::from_millis(20));
            let ids: Vec<_> = self.workers.keys().copied().collect();
            for id in ids {
                self.work(id);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 100,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_once_in_order_and_on_a_current_generation(
        events in prop::collection::vec((0..24, 0..6usize), 0..400),
    ) {
        let mut size = 3;
        let mut sim = Simulation::new(size);
        // No request can have gathered more blame than this.
        let mut blame = 0;

        for (event, choice) in events {
            let worker = sim.workers.keys().copied().cycle().nth(choice).unwrap_or(0);
            match event {
                0 => {
                    sim.generation += 1;
                    size = choice + 1;
                    sim.pool.commit(sim.generation, size, sim.now);
                }
                1 => {
                    blame += 2;
                    sim.kill(worker, Death::Killed);
                }
                2 => {
                    blame += 1;
                    if let Some(worker) = sim.workers.get_mut(&worker) {
                        worker.is_stopped = true;
                    }
                }
                3 => sim.pool.replace(None),
                4 => sim.advance(Duration::from_millis(400 * choice as u64)),
                5..10 => sim.submit(),
                10 => sim.pool.offer(sim.now),
                _ => sim.work(worker),
            }
            sim.advance(Duration::from_millis(1));
        }
        sim.settle();

        let mut ended: Vec<_> = sim.answered.iter().chain(&sim.given_up).copied().collect();
        ended.sort_unstable();
        prop_assert!(ended.into_iter().eq(0..sim.submitted.len() as RequestId));
        prop_assert!(sim.given_up.is_empty() || blame >= u32::from(Queue::FATAL_BLAME));
        prop_assert!(sim.answered.iter().filter(|id| *id % 3 == 0).is_sorted());
        prop_assert_eq!(sim.confirmed, sim.generation);
        prop_assert_eq!(sim.workers.len(), size);
        prop_assert!(!sim.pool.is_replacing());
    }
}

#[test]
fn a_request_that_crashes_two_workers_gets_an_error_and_the_rest_are_answered() {
    let mut sim = Simulation { poison: Some(4), ..Simulation::new(2) };
    for _ in 0..30 {
        sim.submit();
    }
    sim.settle();
    assert_eq!(sim.given_up, [4].into());
    assert_eq!(sim.answered.len(), 29);
    assert_eq!(sim.spawned, 4);
}

#[test]
fn a_restart_never_has_fewer_serving_nor_more_than_one_extra() {
    let mut sim = Simulation::new(3);
    sim.settle();
    sim.pool.replace(None);
    for turn in 0.. {
        sim.advance(Duration::from_millis(1));
        assert!(sim.pool.count(WorkerState::Serving) >= 3 && sim.workers.len() <= 4);
        if !sim.pool.is_replacing() {
            break;
        }
        sim.work(turn % 7);
    }
    assert_eq!(Vec::from_iter(sim.workers.into_keys()), [4, 5, 6]);
}

#[test]
fn workers_that_die_at_birth_are_retried_ever_more_slowly() {
    let mut sim = Simulation::new(1);
    for _ in 0..600 {
        sim.advance(Duration::from_millis(100));
        sim.kill(sim.spawned as WorkerId, Death::Crashed);
    }
    assert!((10..20).contains(&sim.spawned) && sim.pool.crash_loop(sim.now).is_some());
    sim.settle();
    assert!(sim.pool.crash_loop(sim.now).is_none());
}

#[test]
fn a_request_that_hangs_costs_its_worker_and_nothing_else() {
    let mut sim = Simulation::new(1);
    sim.settle();
    sim.submit();
    sim.advance(Duration::ZERO);
    sim.workers.get_mut(&1).unwrap().inbox.clear();
    sim.submit();
    for _ in 0..3 {
        sim.settle();
    }
    assert_eq!(sim.given_up, [0].into());
    assert_eq!(sim.answered, [1]);
    assert_eq!(sim.spawned, 2);
}

#[test]
fn returns_go_in_batches_until_they_turn_out_slow() {
    let mut sim = Simulation::new(3);
    sim.settle();
    sim.submit_returns(66);
    assert_eq!(sim.loads(), [32, 32, 0]);
    sim.settle();
    sim.submit_returns(10);
    assert_eq!(sim.loads(), [1, 1, 1]);
}

#[test]
fn a_batch_gathers_only_while_another_is_out_and_not_late() {
    let mut sim = Simulation::new(3);
    sim.settle();
    sim.submit_returns(1);
    assert_eq!((sim.loads(), sim.pool.next_batch(sim.now)), (vec![1, 0, 0], None));
    sim.submit_returns(3);
    let due = Some(sim.now + ThreadGroup::Returns.batch_time());
    assert_eq!((sim.loads(), sim.pool.next_batch(sim.now)), (vec![1, 0, 0], due));

    for id in 1..=3 {
        sim.work(id);
    }
    sim.submit_returns(1);
    assert_eq!(sim.loads(), [4, 0, 0]);

    sim.submit_returns(2);
    sim.advance(ThreadGroup::Returns.batch_time());
    assert_eq!((sim.loads(), sim.pool.next_batch(sim.now)), (vec![4, 2, 0], None));
}

#[test]
fn a_batch_that_hangs_is_tried_again_one_by_one_and_nothing_joins_those() {
    let mut sim = Simulation::new(1);
    sim.settle();
    sim.submit_returns(4);
    sim.workers.get_mut(&1).unwrap().inbox.clear();
    while sim.pool.workers.get(&2).is_none_or(|worker| worker.open.is_empty()) {
        sim.work(1);
        sim.work(2);
        sim.advance(Duration::from_millis(20));
    }
    sim.submit_returns(4);
    assert_eq!(sim.loads(), [1]);
    sim.settle();
    assert_eq!((sim.given_up.len(), sim.answered.len()), (0, 8));
}

#[test]
fn a_request_is_not_blamed_for_the_time_that_it_waited_in_its_batch() {
    let mut sim = Simulation::new(1);
    sim.settle();
    sim.submit_returns(3);
    for _ in 0..3 {
        for _ in 0..40 {
            sim.advance(Duration::from_secs(1));
            sim.pool.ponged(1, sim.now);
        }
        sim.work(1);
    }
    assert_eq!(sim.answered, [0, 1, 2]);
    assert!(sim.given_up.is_empty());
    assert_eq!(sim.spawned, 1);
}

#[test]
fn a_large_request_neither_joins_a_batch_nor_waits_for_one() {
    let mut sim = Simulation::new(4);
    sim.settle();
    for size in [500, 500, queue::LARGEST_IN_A_BATCH + 1, queue::LARGEST_IN_A_BATCH + 1, 500] {
        sim.submit_sized(Lane::Returns, size);
    }
    sim.advance(Duration::ZERO);
    assert_eq!(sim.loads(), [2, 1, 1, 0]);
}

#[test]
fn a_withdrawn_request_does_not_pass_for_a_quick_one() {
    let mut sim = Simulation::new(1);
    sim.settle();
    sim.submit_returns(1);
    sim.advance(SLOW_FACTOR * ThreadGroup::Returns.batch_time());
    sim.work(1);
    sim.submit_returns(5);
    sim.workers.get_mut(&1).unwrap().inbox.clear();
    sim.pool.withdraw(1, 1, sim.now);
    sim.advance(Duration::ZERO);
    assert_eq!((sim.loads(), sim.pool.queued(Lane::Returns)), (vec![1], 3));
}

#[test]
fn an_offer_that_workers_refuse_die_of_or_never_finish_is_refused_and_costs_no_request() {
    let handlers: [(OfferHandler, &str); 3] = [
        (|sim, id, offer| sim.pool.offer_answered(id, offer, Some("no".into()), sim.now), "no"),
        (|sim, id, _| sim.kill(id, Death::Crashed), "died as they read it"),
        (|_, _, _| {}, "had not read it in 15 s"),
    ];
    for (handler, cause) in handlers {
        let mut sim = Simulation { bad_offer: Some(handler), ..Simulation::new(3) };
        sim.settle();
        sim.pool.offer(sim.now);
        for _ in 0..30 {
            sim.submit();
        }
        sim.settle();
        assert!(matches!(&sim.verdicts[..], [Err(said)] if said.contains(cause)), "{cause}");
        assert_eq!((sim.answered.len(), sim.pool.count(WorkerState::Serving)), (30, 3));
    }
}

#[test]
fn an_offer_is_accepted_once_a_stopped_worker_is_replaced() {
    let mut sim = Simulation::new(2);
    sim.settle();
    sim.workers.get_mut(&1).unwrap().is_stopped = true;
    sim.pool.offer(sim.now);
    sim.settle();
    assert_eq!(sim.verdicts, [Ok(())]);
    assert_eq!(Vec::from_iter(sim.workers.into_keys()), [2, 3]);
}

#[test]
fn a_pool_with_no_worker_confirms_nothing() {
    let mut sim = Simulation::new(1);
    for _ in 0..600 {
        sim.kill(sim.spawned as WorkerId, Death::Crashed);
        sim.advance(Duration::from_millis(100));
    }
    assert_eq!(sim.confirmed, 0);
}
