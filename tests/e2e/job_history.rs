//! `saltern jobs`: how past jobs went, and the jobs that are queued.

use std::fs;

use nix::sys::signal::Signal;
use saltern_common::{Value, map};
use saltern_tests::{Site, Stock, block_on, on_both_series, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(jobs_that_salt_master_has_stored_are_listed_beside_new_ones);

fn listed(site: &Site, filter: &[&str]) -> Vec<Json> {
    let list = site.json(&[&["jobs", "list"], filter].concat());
    list["jobs"].as_array().unwrap().clone()
}

fn functions(site: &Site, filter: &[&str]) -> Vec<String> {
    listed(site, filter).iter().map(|job| job["function"].as_str().unwrap().into()).collect()
}

#[test]
fn failures_are_found_by_each_filter_and_again_after_the_index_is_lost() {
    let site = Site::new("");
    let mut master = site.start();
    let (mut web, mut web_jobs) = master.member("web");
    let (mut db, mut db_jobs) = master.member("db");
    master.minion("mute");
    let secret = map! { "__kwarg__" => true, "pillar" => map! { "a" => "s3cret" } };
    let jid = master.publish("glob", "*", "state.apply", vec![secret.into()]).jid;
    web.answer(&mut web_jobs, "fine", 0);
    let state =
        map! { "result" => false, "comment" => "no such package", "changes" => map! { "a" => 1 } };
    db.answer(&mut db_jobs, map! { "pkg_|-a_|-a_|-installed" => state }, 2);
    master.ping("web");
    web.answer(&mut web_jobs, true, 0);
    master.publish("glob", "web", "saltutil.find_job", vec![Value::from(&jid)]);

    let check = || {
        let [job] = &listed(&site, &["--failed", "--since", "12h"])[..] else { panic!("not one") };
        let outcome =
            json!([job["jid"], job["target"], job["succeeded"], job["failed"], job["silent"]]);
        assert_eq!(outcome, json!([jid, "*", ["web"], ["db"], ["mute"]]));
        assert!(!job.to_string().contains("s3cret"));
        assert_eq!(functions(&site, &[]), ["test.ping", "state.apply"]);
        assert_eq!(functions(&site, &["--function", "test.*"]), ["test.ping"]);
        assert_eq!(functions(&site, &["--minion", "mute", "--silent"]), ["state.apply"]);
        for filter in [["--minion=web", "--failed"], ["--user", "nobody"], ["--until", "1h"]] {
            assert_eq!(functions(&site, &filter), [""; 0]);
        }
        let shown = site.saltern(&["member", "show", "db"]).ok();
        shown.says("failed at").says("1 state, 1 changed, 1 failed").says(&jid);
    };
    check();
    site.saltern(&["jobs", "list", "-n", "1"]).ok().says("Older jobs match too");
    let shown = site.json(&["jobs", "show", &jid, "--full"]);
    assert_eq!(shown["returns"]["web"], json!({ "return": "fine", "retcode": 0, "success": true }));
    site.saltern(&["jobs", "show", &jid, "--failed", "--out=highstate"])
        .ok()
        .says("no such package");
    site.saltern(&["jobs", "show", "1"]).exits(1).says("may have expired");

    fs::remove_file(site.path("cache/saltern/index.db")).unwrap();
    check();
    master.daemon.end(Signal::SIGKILL);
    fs::remove_file(site.path("cache/saltern/index.db-wal")).unwrap();
    site.write("cache/saltern/index.db", &"This is no database. ".repeat(300));
    let mut master = site.start();
    check();

    master.daemon.end(Signal::SIGTERM);
    fs::remove_dir_all(site.path("cache/jobs")).unwrap();
    let _master = site.start();
    assert_eq!(functions(&site, &[]), [""; 0]);
}

#[test]
fn a_cancelled_job_is_never_sent_even_after_a_crash() {
    let site = Site::new("");
    let mut master = site.start();
    site.write("pki/minions/web", &saltern_tests::identity(0).public_pem);
    let queue = |word| site.json(&["run", "--async", "--queue=1h", "web", "test.echo", word]);
    let jid = queue("cancelled")["jid"].as_str().unwrap().to_owned();
    queue("kept");
    site.saltern(&["jobs", "queued"]).ok().says(&format!("{jid}  test.echo cancelled"));
    assert_eq!(site.json(&["jobs", "cancel", &jid])["minions"], json!(["web"]));
    site.saltern(&["jobs", "cancel", &jid]).exits(1).says("no job with the jid");

    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    let (_web, mut jobs) = master.member("web");
    assert_eq!(block_on(jobs.next_job()).unwrap().field("arg").to_json(), json!(["kept"]));
    assert_eq!(site.json(&["jobs", "queued"])["jobs"], json!([]));
}

fn jobs_that_salt_master_has_stored_are_listed_beside_new_ones(stock: Stock) {
    let site = stock.site("auto_accept: true");
    fs::remove_dir_all(site.path("pki")).unwrap();
    let mut salt_master = stock.master(&site);
    let _minion = stock.minion(&site, "web", "");
    wait_until("a ping", || stock.run(&site, "salt", &["web", "test.ping"]).out.contains("True"));
    stock.run(&site, "salt", &["--timeout=60", "web", "cmd.run", "false"]).exits(1);
    site.saltern(&["members"]).exits(3).says("salt-master is running");
    salt_master.end(Signal::SIGTERM);

    let _master = site.start();
    stock.run(&site, "salt-run", &["test.raw_arg", "a"]).ok();
    stock.run(&site, "salt-run", &["error.error", "name=SaltRunnerError", "message=no"]);
    wait_until("the runner", || {
        functions(&site, &["--failed"]) == ["runner.error.error", "cmd.run"]
    });
    assert_eq!(listed(&site, &["--function", "cmd.run"])[0]["failed"], json!(["web"]));
    let runner = &listed(&site, &["--function", "runner.test.*"])[0];
    assert_eq!(runner["counts"], json!({ "succeeded": 1, "failed": 0, "silent": 0 }));
}
