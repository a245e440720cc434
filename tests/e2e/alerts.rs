//! The shipped alert rules and dashboard, evaluated by Prometheus on the metrics of a real master.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use saltern_common::map;
use saltern_tests::{Cluster, FakeMinion, Repository, Site, has, repository, run, wait_until};
use serde_json::{Value as Json, json};

use crate::rollouts::scripted::Scripted;

const PORT: u16 = 24519;
const SETTINGS: &str = "
fileserver_backend: [roots, gitfs]
gitfs_remotes: ['file://$ROOT/repo']
saltern: {metrics: '$HOST:24519', services: {app: {target: app, command: start}}}";

/// Returns the value of each series, which has the labels that a scrape would add.
fn series(page: &str) -> BTreeMap<String, String> {
    let samples = page.lines().filter(|line| line.starts_with("saltern_"));
    let labelled = samples.map(|line| {
        let (name, value) = line.rsplit_once(' ').unwrap();
        let (name, labels) = name.split_once('{').unwrap_or((name, "}"));
        (format!("{name}{{job=\"saltern\",instance=\"m\",{labels}"), value.into())
    });
    labelled.collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let all = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    all.filter(|word| word.starts_with("saltern_"))
}

/// Has `promtool` evaluate `queries` on an hour of each page.
fn evaluate(site: &Site, pages: [&str; 2], queries: Vec<Json>) {
    let [before, after] = pages.map(series);
    let input = after.iter().map(|(name, value)| {
        let earlier = before.get(name).map_or("0", String::as_str);
        json!({ "series": name, "values": format!("{earlier}+0x59 {value}+0x60") })
    });
    let input = Vec::from_iter(input);
    let test = json!({ "interval": "1m", "input_series": input, "promql_expr_test": queries });
    let rules = repository().join("packaging/prometheus-alerts.yml");
    site.write("test.yml", &json!({ "rule_files": [rules], "tests": [test] }).to_string());
    run(Command::new("promtool").args(["test", "rules"]).arg(site.path("test.yml"))).ok();
}

fn firing(minute: u32, alerts: &[&str]) -> Json {
    let sample =
        |name: &&str| json!({ "labels": format!("{{alertname=\"Saltern{name}\"}}"), "value": 1 });
    json!({
        "expr": "group by (alertname) (ALERTS{alertstate=\"firing\"})",
        "eval_time": format!("{minute}m"),
        "exp_samples": Vec::from_iter(alerts.iter().map(sample)),
    })
}

#[test]
fn a_healthy_master_fires_no_alert_each_fault_fires_its_own_and_every_panel_has_data() {
    let cluster = Cluster::new(1, || Site::new(""));
    let Some(cluster) = cluster.filter(|_| has(&["promtool", "git"])) else { return };
    let site = &cluster.sites[0];
    site.lend(&["git"]);
    Repository::new(site, "repo", &[("a", "a")]);
    cluster.configure(SETTINGS);
    let master = cluster.start(0);
    cluster.settle(&[0]);
    let (mut web, mut jobs) = master.member("web");
    web.pillar(map! { "os" => "Debian" });
    site.saltern(&["git", "update"]).ok();
    site.saltern(&["health"]).ok();
    let healthy = master.metrics(PORT);

    master.ping("web");
    web.answer(&mut jobs, false, 1);
    site.write("pillar/top.sls", "base: {'*': [missing]}");
    web.pillar(map! { "os" => "Debian" });
    let mut app = Scripted::join(&master, "app");
    app.answer_check("owed", "1");
    app.answer_turn("failed");
    drop(jobs);
    for id in ["web", "new"] {
        FakeMinion::connect(site.request_address(), id, 1).sign_in();
    }
    fs::remove_dir_all(site.path("repo")).unwrap();
    site.saltern(&["git", "update"]).exits(1);
    site.write("etc/master.d/broken.conf", "reactor: [");
    site.saltern(&["reload"]).exits(1);
    master.wait_for_presence("web", "failed");
    assert_eq!(
        site.saltern(&["health", "--json"]).exits(1).json()["problems"].as_array().unwrap().len(),
        5
    );
    let broken = master.metrics(PORT);

    let shipped = |name| fs::read_to_string(repository().join("packaging").join(name)).unwrap();
    let known: BTreeSet<_> = words(&broken).collect();
    for name in words(&shipped("prometheus-alerts.yml")) {
        assert!(known.contains(name), "no master has the metric {name}");
    }
    let faults = [
        "GitFetchFailing",
        "JobsFailed",
        "KeysDenied",
        "KeysPending",
        "MemberFailed",
        "PillarsFailing",
        "ReloadRejected",
        "RolloutFailed",
    ];
    let mut queries = vec![firing(59, &[]), firing(100, &faults)];
    let dashboard: Json = serde_json::from_str(&shipped("grafana-dashboard.json")).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap())
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$__rate_interval", "5m");
        let has_data = json!([{ "labels": "{}", "value": 1 }]);
        let query = format!("group({query})");
        queries.push(json!({ "expr": query, "eval_time": "62m", "exp_samples": has_data }));
    }
    evaluate(site, [&healthy, &broken], queries);

    cluster.kill_etcd(0);
    wait_until("etcd to be missed", || {
        ["etcd_up", "leader"]
            .iter()
            .all(|it| master.metric(PORT, &format!("saltern_cluster_{it}")) == 0.0)
    });
    let faults = [&faults[..7], &["EtcdAway", "NoLeader"]].concat();
    evaluate(site, [&healthy, &master.metrics(PORT)], vec![firing(100, &faults)]);
}
