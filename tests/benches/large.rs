//! saltern with very many files, nodegroups, returns and reloads, and with one very large file.

use std::fs::{self, File};
use std::time::Duration;

use saltern::client::publisher::Job;
use saltern_common::map;
use saltern_tests::{Master, Site, block_on, descriptors_of, resident_bytes};

use crate::contender::Contender;
use crate::measure::{Latencies, Sorted, memory_of, milliseconds, timed};

/// Fills `dir` with hard links, which are quicker to make than files and cost the master the same.
fn fill(site: &Site, original: &str, dir: &str, names: impl Iterator<Item = String>) {
    site.write(original, "content");
    for path in names.map(|name| site.path(dir).join(name)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::hard_link(site.path(original), path).unwrap();
    }
}

fn many_files(site: &Site, master: &Master<'_>) {
    for part in 0..10 {
        let names = (0..10_000).map(|number| format!("{}/{number}.sls", number / 100));
        fill(site, &format!("file{part}"), &format!("states/{part}"), names);
    }
    // The master caches no listing of files that have only just changed.
    std::thread::sleep(Duration::from_secs(4));
    let mut minion = master.minion("lister");
    let mut list = || {
        timed(|| {
            let files = minion.ask("_file_list", map! { "saltenv" => "base" });
            assert!(files.as_list().unwrap().len() > 100_000);
        })
    };
    let first = milliseconds(list());
    let later = Sorted::of((0..20).map(|_| list())).at(50);
    println!("a list of 100,000 files: {first:.0} ms at first, then {later:.0} ms");
}

fn large_file(site: &Site, master: &Master<'_>) {
    File::create(site.path("states/large")).unwrap().set_len(1 << 30).unwrap();
    let peak = || {
        master.workers().into_iter().chain([master.pid()]).map(resident_bytes).sum::<u64>() >> 20
    };
    let mut minion = master.minion("fetcher");
    let before = peak();
    let mut offset = 0;
    let took = timed(|| {
        while offset < 1 << 30 {
            let chunk = minion.ask(
                "_serve_file",
                map! { "path" => "large", "saltenv" => "base", "loc" => offset as u64 },
            );
            offset += chunk.field("data").as_bytes().filter(|data| !data.is_empty()).unwrap().len();
        }
    });
    println!(
        "a sparse file of 1 GiB: {:.1} s, and the peak memory of all processes rises by {} MiB",
        took.as_secs_f64(),
        peak() - before
    );
}

fn many_nodegroups(site: &Site, master: &Master<'_>) {
    let reloads = (0..10).map(|edition| {
        let groups: String = (0..5000)
            .map(|number| format!("  group{number}: 'G@role:r{number} and web{edition}*'\n"))
            .collect();
        site.write("etc/master.d/groups.conf", &format!("nodegroups:\n{groups}"));
        timed(|| assert!(master.reload().errors.is_empty()))
    });
    let reload = Sorted::of(reloads).at(50);
    let job = || Job {
        kind: "nodegroup",
        target: "group4999".into(),
        function: "test.ping".into(),
        arguments: Vec::new(),
    };
    let mut publisher = master.publisher();
    let publishes = (0..20).map(|_| timed(|| block_on(publisher.publish(job())).unwrap()));
    println!(
        "5,000 nodegroups: a reload that changes all {reload:.0} ms, a publish to one {:.1} ms",
        Sorted::of(publishes).at(50)
    );
}

pub(crate) fn expiry(site: &Site, master: &Master<'_>) {
    for job in 0..100 {
        let names = (0..10_000).map(|minion| format!("m{minion}/return.p"));
        fill(site, &format!("return{job}"), &format!("cache/jobs/00/{job}"), names);
    }
    let latencies = Latencies::watch(site.request_address());
    site.write("etc/master.d/expiry.conf", "keep_jobs_seconds: 1");
    master.reload();
    let took = timed(|| {
        while site.path("cache/jobs/00").read_dir().is_ok_and(|mut jobs| jobs.next().is_some()) {
            std::thread::sleep(Duration::from_millis(200));
        }
    });
    let requests = Sorted::of(latencies.finish().into_iter().map(|request| request.took));
    println!(
        "a million returns expire in {:.0} s; requests meanwhile: p99 {:.1} ms, \
         the longest {:.0} ms",
        took.as_secs_f64(),
        requests.at(99),
        requests.at(100)
    );
}

pub(crate) fn soak(site: &Site, master: &Master<'_>) {
    for edition in 1..=10_000 {
        site.write("etc/master.d/edit.conf", &format!("nodegroups: {{edition: e{edition}}}"));
        assert_eq!(master.reload().generation, edition + 1);
        if [1000, 5000, 10_000].contains(&edition) {
            // This lets the clean-up that follows a reload finish.
            std::thread::sleep(Duration::from_secs(1));
            let descriptors: usize =
                master.workers().into_iter().chain([master.pid()]).map(descriptors_of).sum();
            println!(
                "after {edition} reloads: {:.1} MiB, {descriptors} descriptors",
                memory_of(master.pid())
            );
        }
    }
}

pub(crate) fn on_new_master(part: fn(&Site, &Master<'_>)) {
    let site = Contender::Saltern.site("");
    part(&site, &site.start());
}

pub(crate) fn run() {
    on_new_master(many_files);
    on_new_master(large_file);
    on_new_master(many_nodegroups);
}
