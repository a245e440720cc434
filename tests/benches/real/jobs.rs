//! `saltern jobs list` on a job cache with a million returns.

use std::fs;
use std::process::Command;
use std::time::{Instant, SystemTime};

use saltern_common::crypto::HashType;
use saltern_common::{Jid, MinionId, map};
use saltern_store::JobCache;
use saltern_tests::{Site, Stock};

use crate::measure::{Sorted, timed};

const JOBS: usize = 1000;
const MINIONS: usize = 1000;
/// Every such job fails on three minions.
const FAILING_EVERY: usize = 10;

pub(crate) fn run() {
    let stock = Stock::V3008;
    let site = stock.site("");
    fill(&site);
    let began = Instant::now();
    let _master = site.start();
    while site.json(&["jobs", "list", "-n", "1"])["complete"] == false {}
    let size = fs::metadata(site.path("cache/saltern/index.db")).unwrap().len() >> 20;
    println!(
        "{JOBS} jobs on {MINIONS} minions: an index of {size} MiB is built in {:.0?}",
        began.elapsed()
    );

    for flags in ["--failed --since 12h", "--failed --since 12h --json", "--failed --minion m2"] {
        let arguments: Vec<_> = ["jobs", "list"].into_iter().chain(flags.split(' ')).collect();
        let list = || {
            assert!(
                site.saltern(&arguments).ok().out.matches("m2").count() >= JOBS / FAILING_EVERY
            );
        };
        let times = Sorted::of((0..20).map(|_| timed(list)));
        println!("  jobs list {flags}: {:.1} ms", times.at(50));
    }
    let time = timed(|| stock.run(&site, "salt-run", &["jobs.list_jobs"]).ok());
    println!("  salt-run jobs.list_jobs, which says nothing of failures: {time:.1?}");
}

/// The returns are links to those of the first two jobs, which spares the disk a million blocks.
fn fill(site: &Site) {
    let cache = JobCache::new(&site.path("cache"), HashType::Sha256);
    let minions: Vec<_> =
        (0..MINIONS).map(|n| MinionId::parse(&format!("m{n}")).unwrap()).collect();
    let now = SystemTime::now().try_into().unwrap();
    let mut jids = saltern_common::JidSequence::default();
    let mut models = Vec::new();
    for number in 0..JOBS {
        let jid = Jid::at(jids.reserve(now, 1));
        let load =
            map! { "fun" => "state.apply", "tgt" => "*", "user" => "root", "jid" => jid.as_str() };
        cache.save_job(&jid, &load, &minions, true).unwrap();
        let dir = cache.job_files(&jid).unwrap()[0].parent().unwrap().to_owned();
        let fails = number % FAILING_EVERY == 0;
        if number >= 2 {
            let model: &std::path::PathBuf = &models[if fails { 0 } else { 1 }];
            saltern_tests::run(Command::new("cp").arg("-rln").arg(model.join(".")).arg(&dir));
            continue;
        }
        for (index, minion) in minions.iter().enumerate() {
            let retcode = if fails && index < 3 { 2 } else { 0 };
            cache
                .save_return(
                    &jid,
                    minion,
                    &map! { "return" => "x".repeat(2000), "retcode" => retcode },
                )
                .unwrap();
        }
        models.push(dir);
    }
}
