use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[test]
fn a_crowd_has_longer_to_answer_its_probes() {
    for (strangers, seconds) in [(1, 15), (3000, 30)] {
        let (mut delivery, start) = (Delivery::default(), Timestamp::UNIX_EPOCH);
        for _ in 0..strangers {
            let connection = delivery.opened("s".into(), start);
            delivery.subscribed(connection, start);
        }
        let probed = [0, seconds - 1, seconds]
            .map(|after| delivery.probes(start + Duration::from_secs(after), usize::MAX).len());
        assert_eq!(probed, [strangers, 0, strangers]);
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
        queue: is_queued.then_some(IDENTIFYING),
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
    let connection = connect(&mut delivery, "a", false);
    assert!(delivery.begin_release() && delivery.queued().is_empty());
    delivery.closed(connection);
    assert_eq!((delivery.finish_release(true), delivery.queued().len()), (vec![], 1));
    assert_eq!(delivery.expire(NOW + 2 * IDENTIFYING).len(), 1);
}

#[test]
fn a_deltaproxy_gets_each_job_once_however_many_of_its_minions_have_answered() {
    let mut delivery = Delivery::default();
    let sent = |delivery: &mut Delivery, expected: &[&str]| {
        delivery.route(&publication("job", expected, false), NOW).unwrap().connections
    };
    delivery.route(&publication("queued", &["a", "b"], true), NOW);
    let (plain, proxy) = (connect(&mut delivery, "web", false), connect(&mut delivery, "a", true));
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
    assert!(delivery.held[0].size() > names.len() * size_of::<ConnectionId>());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_job_reaches_a_minion_twice_and_a_queued_one_reaches_it_once(steps in prop::collection::vec((0..9u8, 0..2usize), 0..40)) {
        let mut delivery = Delivery::default();
        let ids = ["a", "b"].map(id);
        let (mut links, mut got, mut queued) = ([None; 2], [Vec::new(), Vec::new()], Vec::new());
        let ending = [(1, 0), (1, 1), (2, 0), (2, 1), (7, 0), (8, 0)];
        for (number, (step, who)) in steps.into_iter().chain(ending).enumerate() {
            let mut sent = Vec::new();
            match (step, links[who]) {
                (0, None) => delivery.signed_in(ids[who].clone(), NOW),
                (1, None) => links[who] = Some(delivery.opened("s".into(), NOW)),
                (2, Some(link)) => _ = delivery.identify(&ids[who], &format!("probe-{link}-s"), who == 1),
                (3, Some(link)) => (links[who], _) = (None, delivery.closed(link)),
                (4 | 5, _) => {
                    let publication = publication(&number.to_string(), &["a", "b"], step == 5);
                    queued.extend(publication.queue.map(|_| publication.job.clone()));
                    sent.push((publication.job.clone(), delivery.route(&publication, NOW).unwrap().connections));
                }
                (6, _) => sent.extend(delivery.release_unqueued()),
                (7, _) => _ = delivery.begin_release(),
                (8, _) => sent.extend(delivery.finish_release(who == 0)),
                _ => {}
            }
            for (job, connections) in sent {
                for who in (0..2).filter(|who| links[*who].is_some_and(|link| connections.contains(&link))) {
                    prop_assert!(!got[who].contains(&job));
                    got[who].push(job.clone());
                }
            }
        }
        prop_assert!(got.iter().all(|got| queued.iter().all(|job| got.contains(job))));
    }
}
