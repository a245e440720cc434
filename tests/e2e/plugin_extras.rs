//! `ext_processes`, `log_granular_levels` and `minion_publish`.

use indoc::indoc;
use saltern_common::{Value, map};
use saltern_tests::{Master, Stock, on_both_series, wait_until};
use serde_json::json;

on_both_series!(
    a_process_runs_and_one_logger_is_quieter,
    a_peer_gets_the_results_that_it_waits_for
);

fn a_process_runs_and_one_logger_is_quieter(stock: Stock) {
    let site = stock.plugin_site("");
    site.write(
        "python/own.py",
        indoc! {"
            import logging, time
            class Talker:
                def __init__(self, opts):
                    self.word = opts['word']
                def run(self):
                    logging.getLogger('own.chatty.part').warning('chatter')
                    logging.getLogger('own.chatty.part').error('trouble')
                    logging.getLogger('own').warning(self.word)
                    time.sleep(3600)"},
    );
    let master =
        Master::spawn(&site, site.command(&["master"]).env("PYTHONPATH", site.path("python")))
            .ready();
    site.configure("ext_processes: [own.Missing]");
    site.saltern(&["reload"]).exits(1).says("cannot load `own.Missing`");
    site.configure("log_granular_levels: {own: loud}");
    site.saltern(&["reload"]).exits(1).says("log_granular_levels.own");

    master.apply(
        "ext_processes: [own.Talker]\nword: hello\nlog_granular_levels: {own.chatty: error}",
    );
    master.wait_for_log("Salt: hello");
    assert!(
        master.daemon.output().contains("trouble") && !master.daemon.output().contains("chatter")
    );
    master.apply("");
    wait_until("the process to end", || master.status().python.services.is_empty());
}

fn a_peer_gets_the_results_that_it_waits_for(stock: Stock) {
    let site = stock.plugin_site("auto_accept: true\npeer: {web: [test.ping]}");
    let master = site.start();
    let _swarm = master.swarm(2, None);
    let mut web = master.minion("web");
    let mut publish = |function: &str| {
        let none = Value::List(Vec::new());
        let job = map! { "fun" => function, "arg" => none, "tgt" => "m?", "tmo" => 60 };
        web.ask("minion_publish", job).to_json()
    };
    assert_eq!(publish("test.ping"), json!({ "m1": true, "m2": true }));
    assert_eq!(publish("cmd.run"), json!({}));
    assert_eq!(
        site.json(&["audit", "--user", "minion web"])["entries"][0]["details"]["call"],
        "test.ping"
    );
}
