//! `max_minions`.

use saltern::client::minion::SignIn;
use saltern_tests::{Cluster, FakeMinion, Site, Stock, identity, on_both_series};

on_both_series!(a_stock_minion_is_turned_away_until_a_reload_makes_room);

#[test]
fn exactly_so_many_sign_in_and_one_that_goes_frees_its_place() {
    let site = Site::new("max_minions: 2");
    let master = site.start();
    let events = master.events();
    let (mut first, connection) = master.member("a");
    let _second = master.member("b");
    site.write("pki/minions/c", &identity(0).public_pem);
    let mut third = FakeMinion::connect(site.request_address(), "c", 0);
    events.until_now();
    assert_ne!(third.sign_in(), SignIn::Accepted);
    let acts =
        Vec::from_iter(events.until_now().iter().map(|event| event.data.field("act").to_json()));
    assert_eq!(acts, ["full"]);
    assert_eq!(first.sign_in(), SignIn::Accepted);

    drop(connection);
    saltern_tests::wait_until("the free place", || third.sign_in() == SignIn::Accepted);
    assert_ne!(first.sign_in(), SignIn::Accepted, "one that has signed in holds its place");
}

fn a_stock_minion_is_turned_away_until_a_reload_makes_room(stock: Stock) {
    let site = stock.site("auto_accept: true\nmax_minions: 1");
    let master = site.start();
    let _first = master.member("a");
    let events = master.events();
    let _turned_away = stock.minion(&site, "web", "");
    assert_eq!(events.next("salt/auth").data.text("act"), Some("full"));
    assert_eq!(master.presence("web"), "none");
    site.saltern(&["member", "show", "web"]).says("`max_minions`");

    master.apply("auto_accept: true\nmax_minions: 2");
    master.wait_for_presence("web", "alive");
}

#[test]
fn a_cluster_counts_the_minions_of_all_its_masters() {
    let Some(cluster) = Cluster::new(2, || Site::new("")) else { return };
    cluster.configure("max_minions: 1\nauto_accept: true");
    let [m0, m1] = cluster.start_all();
    let (_first, connection) = m0.member("a");
    m1.wait_for_presence("a", "alive");
    let signs_in = |id| {
        FakeMinion::connect(cluster.sites[1].request_address(), id, 0).sign_in() == SignIn::Accepted
    };
    assert!(!signs_in("b"));

    drop(connection);
    saltern_tests::wait_until("the free place", || signs_in("b"));
}
