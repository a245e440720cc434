//! Stock proxy minions are members like any other, alone or many to a connection.

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern_tests::{Daemon, Site, Stock, on_both_series, repository, wait_until};
use serde_json::json;

on_both_series!(proxies_are_alive_get_queued_jobs_once_and_leave_no_probe_behind);

fn start_proxy(stock: Stock, site: &Site, id: &str, settings: &str) -> Daemon {
    // A 3008.4 proxy hangs in its first request for files, on salt-master too, so it reads them
    // from the disk.
    let own_files = indoc! {"
        file_client: local
        use_master_when_local: true
        file_roots: {base: [$ROOT/states]}
        pillar_roots: {base: [$ROOT/pillar]}
    "};
    let own_files = if stock.series == 3008 { own_files } else { "" };
    stock.configure_minion(site, id, &format!("{own_files}{settings}"));
    site.write(&format!("{id}/proxy"), &site.read(&format!("{id}/minion")));
    let mut command = stock.command("python");
    command.arg(repository().join("tests/oracle/proxy.py"));
    command.arg("-c").arg(site.path(id)).args(["--proxyid", id, "--disable-keepalive"]);
    Daemon::start(&mut command, &site.path(&format!("{id}.out")))
}

fn proxies_are_alive_get_queued_jobs_once_and_leave_no_probe_behind(stock: Stock) {
    let site = stock.site("auto_accept: true");
    site.write("pillar/top.sls", "base: {'dev*': [device], delta: [delta]}");
    site.write("pillar/device.sls", "proxy: {proxytype: dummy}");
    site.write("pillar/delta.sls", "proxy: {proxytype: deltaproxy, ids: [dev2, dev3]}");
    let master = site.start();
    let events = master.events();
    let ids = ["delta", "dev1", "dev2", "dev3"];
    let _single = start_proxy(stock, &site, "dev1", "");
    let mut delta = start_proxy(stock, &site, "delta", "metaproxy: deltaproxy");
    for id in ids {
        master.wait_for_presence(id, "alive");
    }
    assert_eq!(
        site.json(&["run", "-t", "60", "dev3", "test.echo", "one"]),
        json!({ "dev3": "one" })
    );

    delta.end(Signal::SIGKILL);
    drop(delta);
    for id in ["delta", "dev2", "dev3"] {
        master.wait_for_presence(id, "failed");
    }
    site.saltern(&["run", "--queue", "10m", "-L", "dev2,dev3", "test.echo", "held"]).ok();
    // A process that was killed may linger as a zombie, which Salt takes for one that runs.
    let _ = std::fs::remove_dir_all(site.path("delta/var/run"));
    let _delta = start_proxy(stock, &site, "delta", "metaproxy: deltaproxy");
    let mut echoes = Vec::new();
    wait_until("the queued job to return", || {
        let returns = events.until_now().into_iter().filter(|event| {
            event.tag.contains("/ret/") && event.data.text("fun") == Some("test.echo")
        });
        echoes.extend(returns.map(|event| event.data.pick(&["id", "return"]).to_json()));
        echoes.len() >= 3
    });
    echoes.sort_by_key(ToString::to_string);
    let echo = |id, word| json!({ "id": id, "return": word });
    assert_eq!(echoes, [echo("dev2", "held"), echo("dev3", "held"), echo("dev3", "one")]);
}
