//! A stock minion as a service of a real systemd: its drop-in, and rollouts to units.

use indoc::{formatdoc, indoc};
use saltern_tests::{Site, Stock, Systemd, has, on_both_series, repository, wait_until};

on_both_series!(a_minion_reloads_restarts_units_once_and_announces_its_stop);

fn write_app(site: &Site, edition: u32) {
    let script = indoc! {"
        trap 'echo reloaded >> $ROOT/trace' HUP
        trap 'echo signalled >> $ROOT/trace' USR1
        while :; do sleep 0.1; done"};
    site.write(
        "states/app.sh",
        &format!("#!/bin/sh\necho binary {edition} unit $1 >> $ROOT/trace\n{script}"),
    );
    let unit = formatdoc! {"
        [Service]
        ExecStart=/usr/bin/app {edition}
        ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
        [Install]
        WantedBy=default.target
    "};
    site.write("states/app.service", &unit);
}

#[expect(clippy::too_many_lines, reason = "one long scenario")]
fn a_minion_reloads_restarts_units_once_and_announces_its_stop(stock: Stock) {
    if !has(Systemd::NEEDS) {
        return;
    }
    let site = stock.site("auto_accept: true\nlog_level: info");
    let configure = |mode: &str| {
        let app = format!(
            "{{target: '*', state: app, unit: app.service, watch: [/usr/bin/app], \
             change_mode: {mode}, change_signal: SIGUSR1, \
             templates: [{{source: 'salt://conf', destination: /etc/app.conf, user: 0, \
             group: root, mode: '0644'}}], update: {{min_healthy_time: 0.3s}}}}"
        );
        site.write(
            "etc/master.d/series.conf",
            &format!("saltern: {{salt_version: {}, services: {{app: {app}}}}}", stock.series),
        );
    };
    site.write("states/conf", "first\n");
    site.write(
        "states/app.sls",
        indoc! {"
            /usr/bin/app: {file.managed: [source: 'salt://app.sh', mode: 755]}
            /run/units/app.service: {file.managed: [source: 'salt://app.service']}
            /etc/app.d: {file.recurse: [source: 'salt://app.d']}"},
    );
    site.write("states/app.d/first", "");
    write_app(&site, 1);
    let master = site.start();
    let systemd = Systemd::start(&site);
    let events = master.events();
    systemd
        .shell(
            "install $ROOT/states/app.sh /usr/bin/app && cp $ROOT/states/app.service /run/units/ \
             && cp $ROOT/states/conf /etc/app.conf && cp -r $ROOT/states/app.d /etc/",
        )
        .ok();

    stock.configure_minion(
        &site,
        "web1",
        "systemd.scope: false\nproviders: {service: systemd_service}",
    );
    let salt = |program: &str| {
        format!(
            "env PYTHONPATH={} {} -c $ROOT/web1",
            repository().join("tests/oracle").display(),
            stock.bin().join(program).display()
        )
    };
    systemd.write("/usr/bin/salt-call", &format!("#!/bin/sh\nexec {} \"$@\"", salt("salt-call")));
    let unit = formatdoc! {"
        [Service]
        Environment=PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/bin
        ExecStart=/usr/bin/{}
        StandardOutput=append:/run/saltern.out
        TimeoutStopSec=30",
        salt("salt-minion"),
    };
    systemd.write("/run/units/salt-minion.service", &unit);
    systemd.write(
        "/run/units/salt-minion.service.d/saltern.conf",
        include_str!("../../packaging/salt-minion.conf"),
    );
    systemd
        .shell(
            "chmod +x /usr/bin/salt-call && systemctl daemon-reload \
             && systemctl start app salt-minion",
        )
        .ok();
    master.wait_for_presence("web1", "alive");
    site.json(&["run", "web1", "saltutil.sync_all"]);

    configure("restart");
    master.reload();
    site.saltern(&["rollout", "status", "app", "--watch"]).ok();
    assert_eq!(site.read("trace"), "binary 1 unit 1\n", "it runs on these files already");
    write_app(&site, 2);
    events.next("saltern/rollout/app/done");
    assert_eq!(site.read("trace"), "binary 1 unit 1\nbinary 2 unit 2\n");
    assert!(systemd.shell("systemctl is-enabled app").ok().out.contains("enabled"));

    for mode in ["reload", "signal", "noop"] {
        configure(mode);
        master.reload();
        site.write("states/conf", mode);
        events.next("saltern/rollout/app/done");
    }
    assert_eq!(systemd.shell("cat /etc/app.conf").out, "noop");
    assert!(
        site.read("trace").ends_with("unit 2\nreloaded\nsignalled\n"),
        "{}",
        site.read("trace")
    );

    site.saltern(&["rollout", "status", "app", "--watch"]).ok();
    site.write("states/app.d/second", "new");
    site.saltern(&["rollout", "status", "app", "--watch"]).ok();
    assert_eq!(systemd.shell("cat /etc/app.d/second").out, "new");

    site.write("web1/minion.d/a.conf", "grains: {word: new}");
    systemd.shell("systemctl reload salt-minion").ok();
    assert_eq!(site.json(&["run", "web1", "grains.get", "word"])["web1"], "new");
    site.write("web1/minion.d/a.conf", "grains: [");
    systemd.shell("systemctl reload salt-minion").exits(1);
    site.write("web1/minion.d/a.conf", "");
    systemd.shell("systemctl is-active salt-minion && systemctl stop salt-minion").ok();
    wait_until("it to go", || master.presence("web1") != "leaving");
    assert_eq!(master.presence("web1"), "offline");
}
