use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::format::v2::MemberRecord;
use crate::state::Change;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[test]
fn a_crowd_has_longer_to_answer_its_probes() {
    for (crowd, seconds) in [(1, 15), (3000, 30)] {
        let mut delivery = Delivery::default();
        let start = Timestamp::UNIX_EPOCH;
        for _ in 0..crowd {
            let connection = delivery.opened("s".into(), start);
            delivery.subscribed(connection, start);
        }
        let probed = [0, seconds - 1, seconds].map(|after| {
            std::iter::from_fn(|| delivery.next_probe(start + Duration::from_secs(after))).count()
        });
        assert_eq!(probed, [crowd, 0, crowd]);
    }
}

fn id(name: &str) -> MinionId {
    MinionId::parse(name).unwrap()
}

fn publication(job: &str, expected: &[&str], is_queued: bool) -> Publication {
    Publication {
        job: job.to_owned().into(),
        topics: None,
        expected: expected.iter().copied().map(id).collect(),
        possible: vec![],
        queue: is_queued.then_some(TIME_TO_IDENTIFY),
        wants_report: false,
    }
}

fn connect(delivery: &mut Delivery, name: &str, is_proxy: bool) -> ConnectionId {
    let connection = delivery.opened("s".into(), NOW);
    assert_eq!(delivery.identify(&id(name), &format!("probe-{connection}-s"), is_proxy), Some(NOW));
    connection
}

#[test]
fn a_queued_job_whose_connection_closes_during_the_save_waits_on_and_can_expire() {
    let mut delivery = Delivery::default();
    delivery.route(&publication("job", &["a"], true), NOW);
    assert_eq!(writes(&mut delivery), ["job"]);
    let connection = connect(&mut delivery, "a", false);
    assert!(delivery.begin_release());
    assert_eq!(writes(&mut delivery), ["released"]);
    delivery.closed(connection);
    assert_eq!(delivery.finish_release(true), []);
    assert_eq!(writes(&mut delivery), ["waits again"]);
    assert_eq!(delivery.expire(NOW + 2 * TIME_TO_IDENTIFY).len(), 1);
    assert_eq!(writes(&mut delivery), ["job gone"]);
}

#[test]
fn a_minion_that_is_back_costs_one_small_record_however_many_others_wait() {
    let mut delivery = Delivery::default();
    let names: Vec<_> = (0..5000).map(|number| format!("m{number}")).collect();
    delivery
        .route(&publication("job", &Vec::from_iter(names.iter().map(|name| &**name)), true), NOW);
    assert_eq!(writes(&mut delivery), ["job"]);

    let connection = connect(&mut delivery, "m7", false);
    assert!(delivery.begin_release());
    assert_eq!(delivery.finish_release(true), [("job".into(), vec![connection])]);
    assert_eq!(writes(&mut delivery), ["released"]);
    assert!(!delivery.begin_release() && delivery.back.is_empty());
}

/// Says what a save would write now.
fn writes(delivery: &mut Delivery) -> Vec<&'static str> {
    let mut changes = Vec::new();
    while delivery.held.take_changes(&mut changes) {}
    let describe = |change| match change {
        Change::Put(_, MemberRecord::QueuedJob { .. }) => "job",
        Change::Put(..) => "released",
        Change::Delete(_) => "waits again",
        Change::DeleteFamily(_) | Change::DeleteAll => "job gone",
    };
    changes.into_iter().map(describe).collect()
}

#[test]
fn a_deltaproxy_gets_each_job_once_however_many_of_its_minions_have_answered() {
    let mut delivery = Delivery::default();
    let sent = |delivery: &mut Delivery, expected: &[&str]| {
        delivery.route(&publication("job", expected, false), NOW).unwrap().connections
    };
    delivery.route(&publication("queued", &["a", "b"], true), NOW);
    let plain = connect(&mut delivery, "web", false);
    let proxy = connect(&mut delivery, "a", true);
    assert_eq!(sent(&mut delivery, &["b"]), [proxy]);
    assert_eq!(sent(&mut delivery, &["web"]), [plain]);
    assert!(delivery.begin_release());
    assert_eq!(delivery.finish_release(true), [("queued".into(), vec![proxy])]);

    assert_eq!(delivery.identify(&id("b"), &format!("probe-{plain}-s"), true), None);
    assert_eq!(delivery.identify(&id("b"), &format!("probe-{proxy}-wrong"), true), None);
    assert_eq!(delivery.identify(&id("b"), &format!("probe-{proxy}-s"), true), Some(NOW));
    assert!(!delivery.begin_release());
    assert_eq!(sent(&mut delivery, &["a", "b"]), [proxy]);
    delivery.forget(&id("a"), "other", NOW);
    assert_eq!(delivery.closed(proxy), [id("b")]);
}

#[test]
fn the_proxies_that_were_sent_a_held_job_count_towards_its_size() {
    let mut delivery = Delivery::default();
    let names: Vec<_> = (0..100).map(|number| format!("proxy{number}")).collect();
    let mut expected = vec!["absent"];
    for name in &names {
        connect(&mut delivery, name, true);
        expected.push(name);
    }
    delivery.route(&publication("job", &expected, true), NOW);
    assert!(delivery.held.get(0).unwrap().size() > names.len() * size_of::<ConnectionId>());
}

/// The second of the two minions is a proxy.
const MINIONS: [&str; 2] = ["a", "b"];

/// A number is the index of a minion.
#[derive(Clone, Copy, Debug)]
enum Step {
    SignIn(usize),
    Connect(usize),
    AnswerProbe(usize),
    Disconnect(usize),
    Publish { is_queued: bool },
    ReleaseUnqueued,
    BeginRelease,
    FinishRelease { is_saved: bool },
}

fn any_step() -> impl Strategy<Value = Step> {
    let minion = || 0..MINIONS.len();
    prop_oneof![
        1 => minion().prop_map(Step::SignIn),
        1 => minion().prop_map(Step::Connect),
        1 => minion().prop_map(Step::AnswerProbe),
        1 => minion().prop_map(Step::Disconnect),
        2 => any::<bool>().prop_map(|is_queued| Step::Publish { is_queued }),
        1 => Just(Step::ReleaseUnqueued),
        1 => Just(Step::BeginRelease),
        1 => any::<bool>().prop_map(|is_saved| Step::FinishRelease { is_saved }),
    ]
}

#[derive(Default)]
struct Fleet {
    delivery: Delivery,
    connections: [Option<ConnectionId>; MINIONS.len()],
    jobs_published: usize,
    queued: Vec<bytes::Bytes>,
}

impl Fleet {
    /// Returns the jobs that the step sends.
    fn take(&mut self, step: Step) -> Vec<ReleasedJob> {
        let delivery = &mut self.delivery;
        match step {
            Step::SignIn(who) if self.connections[who].is_none() => {
                delivery.signed_in(id(MINIONS[who]), NOW);
            }
            Step::Connect(who) if self.connections[who].is_none() => {
                self.connections[who] = Some(delivery.opened("s".into(), NOW));
            }
            Step::SignIn(_) | Step::Connect(_) => {}
            Step::AnswerProbe(who) => {
                if let Some(connection) = self.connections[who] {
                    let nonce = format!("probe-{connection}-s");
                    delivery.identify(&id(MINIONS[who]), &nonce, who == 1);
                }
            }
            Step::Disconnect(who) => {
                if let Some(connection) = self.connections[who].take() {
                    delivery.closed(connection);
                }
            }
            Step::Publish { is_queued } => {
                self.jobs_published += 1;
                let job = publication(&self.jobs_published.to_string(), &MINIONS, is_queued);
                if is_queued {
                    self.queued.push(job.job.clone());
                }
                let route = delivery.route(&job, NOW).unwrap();
                return vec![(job.job, route.connections)];
            }
            Step::ReleaseUnqueued => return delivery.release_unqueued(),
            Step::BeginRelease => {
                delivery.begin_release();
            }
            Step::FinishRelease { is_saved } => return delivery.finish_release(is_saved),
        }
        Vec::new()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        cases: 2000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_job_reaches_a_minion_twice_and_a_queued_one_reaches_it_once(
        steps in prop::collection::vec(any_step(), 0..40)
    ) {
        let everyone_returns = [
            Step::Connect(0),
            Step::Connect(1),
            Step::AnswerProbe(0),
            Step::AnswerProbe(1),
            Step::BeginRelease,
            Step::FinishRelease { is_saved: true },
        ];
        let mut fleet = Fleet::default();
        let mut received = BTreeSet::new();
        for step in steps.into_iter().chain(everyone_returns) {
            for (job, connections) in fleet.take(step) {
                for (minion, own) in MINIONS.into_iter().zip(fleet.connections) {
                    let is_sent = own.is_some_and(|own| connections.contains(&own));
                    prop_assert!(!is_sent || received.insert((minion, job.clone())));
                }
            }
        }
        for job in fleet.queued {
            prop_assert!(MINIONS.iter().all(|minion| received.contains(&(*minion, job.clone()))));
        }
    }
}
