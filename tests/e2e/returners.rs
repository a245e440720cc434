//! Events and jobs in a real PostgreSQL, which goes down and comes back.

use indoc::indoc;
use saltern_common::map;
use saltern_tests::{Postgres, Stock, block_on, has, on_both_series, wait_until};
use serde_json::json;

on_both_series!(events_and_jobs_wait_for_a_database_that_is_down);

const TABLES: &str = "create table jids (jid text primary key, load jsonb);\
    create table salt_returns (fun text, jid text, return jsonb, id text, success text, \
    full_ret jsonb, alter_time timestamptz);\
    create table salt_events (tag text, data jsonb, master_id text, alter_time timestamptz)";

fn events_and_jobs_wait_for_a_database_that_is_down(stock: Stock) {
    if !has(&["pg_ctlcluster"]) {
        return;
    }
    let base = indoc! {"
        returner.pgjsonb.host: $ROOT/pg
        returner.pgjsonb.db: postgres
        auto_accept: true
        saltern: {returner_backlog: 10}
    "};
    let site = stock.plugin_site(&format!(
        "{base}master_job_cache: pgjsonb\nevent_return: pgjsonb\nevent_return_whitelist: [app/*]"
    ));
    let mut postgres = Postgres::new(&site);
    postgres.query(TABLES).ok();
    let master = site.start();
    let _swarm = master.swarm(1, None);
    let mut web = master.minion("web1");
    let wait_for_rows = |postgres: &Postgres<'_>, rows: &str, count: u32| {
        wait_until(rows, || {
            postgres.query(&format!("select count(*) from {rows}")).out.trim() == count.to_string()
        });
    };

    assert_eq!(stock.salt(&site, &["m1", "test.echo", "first"]), json!({ "m1": "first" }));
    wait_for_rows(&postgres, "salt_returns where fun = 'test.echo'", 1);
    let jid = postgres.query("select jid from salt_returns where fun = 'test.echo'").out;
    assert_eq!(
        stock.run(&site, "salt-run", &["--out=json", "jobs.lookup_jid", jid.trim()]).ok().json(),
        json!({ "m1": "first" })
    );
    // PostgreSQL takes no NUL in JSON. That one event is lost, and holds up no other.
    for text in ["\0", "fine"] {
        web.fire("app/first", map! { "text" => text });
    }
    wait_for_rows(&postgres, "salt_events", 1);
    wait_until("the spools to empty", || {
        master.status().python.returners.iter().all(|spool| spool.waiting == 0)
    });

    postgres.stop();
    for number in 0..15 {
        web.fire("app/later", map! { "n" => number });
    }
    assert_eq!(site.json(&["run", "m1", "test.echo", "second"]), json!({ "m1": "second" }));
    let spools = || {
        let returners = master.status().python.returners;
        returners
            .into_iter()
            .map(|spool| (spool.content, spool.waiting, spool.dropped, spool.error.is_some()))
    };
    wait_until("both to be reported", || {
        spools().eq([("events".into(), 10, 6, true), ("jobs".into(), 2, 0, true)])
    });
    postgres.start();
    wait_for_rows(&postgres, "salt_events where tag = 'app/later'", 10);
    wait_for_rows(&postgres, "salt_returns where fun = 'test.echo'", 2);

    master.apply(&format!("{base}ext_job_cache: pgjsonb"));
    let mut jobs = web.subscribe("");
    let jid = master.ping("web1").jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("ret"), Some("pgjsonb"));
    wait_for_rows(&postgres, &format!("jids where jid = '{jid}'"), 1);
}
