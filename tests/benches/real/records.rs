//! What the master writes for queued jobs, for a member that flaps, and for a rollout's returns.

use std::thread::sleep;
use std::time::{Duration, Instant};

use saltern::client::publisher::Job;
use saltern_tests::{Master, block_on};

use super::{fleet_sizes, scales, site, turns};
use crate::contender::Contender;
use crate::fleet::start_swarm;
use crate::measure::{disk_writes_of, idle_cpu_of};

const JOBS: usize = 100;
const RETURN_BYTES: usize = 20_000;
const WATCH_TIME: Duration = Duration::from_secs(10);

/// Returns the megabytes that the master's first process writes during `work`.
fn written_by(master: &Master<'_>, work: impl FnOnce()) -> f64 {
    let before = disk_writes_of(master.pid());
    work();
    (disk_writes_of(master.pid()) - before) as f64 / 1e6
}

/// Has one member come and go twice a second, and returns the kilobytes written in a second.
pub(super) fn cost_of_flapping(master: &Master<'_>) -> f64 {
    let flap = || {
        let began = Instant::now();
        while began.elapsed() < WATCH_TIME {
            drop(master.member("flapper"));
            sleep(Duration::from_millis(500));
        }
    };
    written_by(master, flap) * 1000.0 / WATCH_TIME.as_secs_f64()
}

fn queued_jobs(absent: usize) {
    let site = site::of(Contender::Saltern, "");
    site::accept(&site, absent);
    let master = site.start();
    site.saltern(&["member", "tag", "m1", "first=save"]).ok();
    let mut publisher = master.publisher();
    let queue_all = || {
        for _ in 0..JOBS {
            let job = Job {
                kind: "glob",
                target: "m*".into(),
                function: "test.ping".into(),
                arguments: Vec::new(),
            };
            let queued = block_on(publisher.publish_or_queue(job, Some(Duration::from_secs(3600))));
            assert_eq!(queued.unwrap().unsent.len(), absent);
        }
    };
    let (turns, written) = turns::longest_during(&master, || written_by(&master, queue_all));
    println!("  {JOBS} jobs for {absent} absent members: {written:.0} MB written; {turns}");
    let idle = idle_cpu_of(master.pid(), WATCH_TIME);
    println!(
        "  then idle {idle:.2}% of a core, and {:.0} KB/s while one member flaps",
        cost_of_flapping(&master)
    );
}

fn rollout(members: usize) {
    let site = site::of(Contender::Saltern, "");
    let master = site.start();
    let _swarm = start_swarm(&site, &master, members, "real");
    site.saltern(&["member", "tag", "m1", "first=save"]).ok();
    let size = RETURN_BYTES.to_string();
    let written =
        written_by(&master, || drop(site.json(&["rollout", "run", "m*", "test.rand_str", &size])));
    let ratio = written * 1e6 / (members * RETURN_BYTES) as f64;
    println!(
        "  a rollout over {members} members: {written:.0} MB written, {ratio:.1} times its returns"
    );
}

pub(crate) fn run() {
    for (scale, members) in scales().into_iter().zip(fleet_sizes(200)) {
        queued_jobs(5000 * scale);
        rollout(members);
    }
}
