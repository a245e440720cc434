//! Stock commands, a stock minion with a list of masters, and Salt's own plug-ins.

use indoc::indoc;
use saltern_tests::{Cluster, Stock, on_both_series, wait_until};

use super::wait_for_key;

on_both_series!(stock_commands_and_a_minion_with_a_list_see_one_master);

fn stock_commands_and_a_minion_with_a_list_see_one_master(stock: Stock) {
    let Some(cluster) = Cluster::new(2, || stock.site("")) else { return };
    let [m0, m1] = cluster.start_all();
    let [first, second] = &cluster.sites[..] else { unreachable!() };
    let events = m0.events();
    first.write("web/minion.d/list.conf", &format!("master: [{}, {}]", first.host, second.host));
    let _minion = stock.minion(first, "web", "mine_functions: {test.ping: []}");
    wait_for_key(&cluster, &[0, 1], "web", Some("minions_pre"));
    stock.run(second, "salt-key", &["-y", "-a", "web"]).ok();
    wait_until("both connections", || {
        [&m0, &m1].iter().all(|master| master.status().minions_connected == 1)
    });
    m0.wait_for_presence("web", "alive");

    for site in [first, second] {
        let command = first.expand("echo ran >> $ROOT/ran");
        assert_eq!(stock.salt(site, &["-G", "id:web", "cmd.shell", &command])["web"], "");
    }
    assert_eq!(first.read("ran"), "ran\nran\n");
    let jid = m1.publish("glob", "web", "event.send", vec!["deploy".into()]).jid;
    events.next(&format!("salt/job/{jid}/ret/web"));
    let found = stock.run(first, "salt-run", &["--out=json", "jobs.lookup_jid", &jid]).ok().json();
    assert_eq!(found["web"], true);

    let events = m1.events();
    for tag in ["once", "last"] {
        stock.salt(first, &["web", "event.send", tag]);
    }
    let tags = std::iter::repeat_with(|| events.next("*").tag).take_while(|tag| tag != "last");
    assert_eq!(tags.filter(|tag| tag == "once").count(), 1);

    stock.run(first, "salt-key", &["-y", "-d", "web"]).ok();
    wait_until("the key to go", || !second.path("pki/minions/web").exists());
}

#[test]
fn engines_and_the_schedule_follow_the_leader_and_each_event_is_returned_once() {
    let Some(cluster) = Cluster::new(2, || Stock::V3008.plugin_site("")) else { return };
    cluster.configure(indoc! {"
        engines: [idle: {}]
        schedule: {tick: {function: test.arg, seconds: 3600}}
        event_return: tags
        event_return_whitelist: [news/*]
    "});
    let returner = cluster.front.expand(indoc! {"
        def event_return(events):
            with open('$ROOT/returned', 'a') as file:
                file.write(''.join(event['tag'] + '\\n' for event in events))
    "});
    for site in &cluster.sites {
        site.write("modules/engines/idle.py", "import time\ndef start():\n    time.sleep(3600)\n");
        site.write("modules/returners/tags.py", &returner);
    }
    let masters: [_; 2] = cluster.start_all();
    let running = || masters.each_ref().map(|master| master.status().python.services.len());
    wait_until("the leader's services", || running() == [2, 0]);
    cluster.sites[0].json(&["cluster", "step-down"]);
    wait_until("the next leader's services", || running() == [0, 2]);

    super::accept(&cluster, &[0, 1], "web");
    for (round, master) in masters.iter().cycle().take(4).enumerate() {
        master.minion("web").fire(&format!("news/{round}"), saltern_common::Map::new());
        wait_until("the record", || {
            cluster.front.read("returned").contains(&format!("news/{round}"))
        });
    }
    assert_eq!(cluster.front.read("returned"), "news/0\nnews/1\nnews/2\nnews/3\n");
}
