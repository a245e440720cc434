//! `reload --dry-run` with pillars of 300 KB.

use super::{scales, site};
use crate::contender::Contender;
use crate::measure::{milliseconds, timed};

const SETTINGS: &str = "nodegroups: {canaries: 'L@m1,m2'}";

pub(crate) fn run() {
    for minions in scales().into_iter().map(|scale| 1000 * scale) {
        println!("{minions} minions");
        let site = site::of(Contender::Saltern, SETTINGS);
        site::write_pillar(&site, 300_000);
        site::accept_with_data(&site, minions);
        let _master = site.start();
        for (what, change, changed) in [
            ("a nodegroup", "nodegroups: {canaries: 'L@m2,m3'}", 2),
            ("a setting that reaches every pillar", "pillar_merge_lists: true", 0),
        ] {
            site.write("etc/master.d/edit.conf", change);
            let took = timed(|| {
                let impact = site.json(&["reload", "--dry-run"])["impact"].take();
                assert_eq!(impact["pillar"].as_object().unwrap().len(), changed);
                assert_eq!(impact["unknown"], serde_json::json!([]));
            });
            println!(
                "  {what}: {took:.1?}, {:.2} ms for each minion",
                milliseconds(took) / minions as f64
            );
        }
    }
}
