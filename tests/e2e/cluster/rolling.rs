//! Each master in turn leaves, is stopped and comes back, on hosts of their own behind haproxy.

use nix::sys::signal::Signal;
use saltern::swarm::{JobTraffic, Plan, Swarm};
use saltern_tests::{Cluster, Site, Stock, from_manual, wait_until};

use super::{connected, roll_out};

const SWARM: u32 = 30;

#[test]
fn no_job_return_or_restart_is_lost_or_doubled_while_each_master_restarts() {
    let Some(cluster) = Cluster::on_hosts(|| Site::new("")) else { return };
    cluster.configure("auto_accept: true\nsaltern: {cluster: {min_alive: 2}}");
    let mut masters: [_; 3] = cluster.start_all();
    let _balancer = cluster.balancer();
    let front = &cluster.front;
    let _minions = [Stock::V3006, Stock::V3008].map(|stock| {
        let id = format!("stock{}", stock.series);
        let settings = from_manual("zmq_monitor").replace("10.0.0.10", "$HOST");
        front.write(&format!("{id}/minion.d/cluster.conf"), &settings);
        stock.minion(front, &id, "")
    });
    let plan = Plan { minions: SWARM, prefix: "sim".into(), busy: None };
    let swarm = Swarm::start_roaming(&masters[0].addresses(), vec![front.request_address()], plan);
    let swarm = swarm.unwrap();
    wait_until("the minions", || connected(&cluster.sites[0]).len() == SWARM as usize + 2);
    let state = |site: &Site, name: &str| site.json(&["rollout", "status", name])["state"].take();

    for index in 0..3 {
        let [site, other] = [index, (index + 1) % 3].map(|index| &cluster.sites[index]);
        let witness = &masters[(index + 1) % 3];
        let events = witness.events();
        let traffic = JobTraffic::start(&witness.addresses());
        // A stock minion's restart lasts until the master is back.
        let restart = front.expand(&format!(
            "echo {index} >> $ROOT/restarts; until [ -e $ROOT/back{index} ]; do sleep 0.1; done"
        ));
        let rollouts = [
            roll_out(site, "stock*", &["cmd.shell", &restart], 2),
            roll_out(site, "sim*", &["test.sleep", "0.5"], 3),
        ];
        wait_until("the restarts", || front.read("restarts").lines().count() == 2 * index + 2);

        // The last master is stopped without warning.
        if index < 2 {
            site.json(&["cluster", "leave", "--reason", "reboot"]);
            other.saltern(&["cluster", "can-leave"]).exits(1);
            wait_until("the minions to go", || masters[index].status().minions_connected == 0);
        }
        assert!(masters[index].daemon.end(Signal::SIGTERM).success());
        assert_eq!(cluster.master((index + 1) % 3, index)["status"], "offline");
        masters[index] = cluster.start(index);
        front.write(&format!("back{index}"), "");

        for name in &rollouts {
            wait_until("the rollout to end", || state(site, name) == "done");
        }
        let jobs = traffic.stop().unwrap();

        assert!(jobs.is_complete(), "m{index}: {jobs:?}");
        let tags = events.tags_until_now();
        let count = |end: &str| tags.iter().filter(|tag| tag.ends_with(end)).count();
        assert_eq!(count("/turn"), SWARM as usize + 2);
        assert_eq!(count("/failed"), 0, "{:?}", tags.iter().find(|tag| tag.ends_with("/failed")));
        cluster.settle(&[0, 1, 2]);
    }
    assert_eq!(front.read("restarts"), "0\n0\n1\n1\n2\n2\n");
    let tally = swarm.stop().unwrap();
    assert_eq!(tally.first_failure(), None);
    assert_eq!([tally.jobs_repeated.get(), tally.returns_given_up.get()], [0, 0]);
}
