//! Real nginx under a real systemd, on a minion of each series: `check_cmd`, `check` and signals.

use indoc::formatdoc;
use nix::sys::signal::Signal;
use saltern_tests::{Site, Stock, Systemd, has, repository, run, signal, wait_for, wait_until};
use serde_json::{Value as Json, json};

use super::served;

const MEMBERS: [(&str, Stock); 2] = [("web1", Stock::V3006), ("web2", Stock::V3008)];

fn edit(site: &Site, directive: &str) {
    let server = format!("server {{ listen $HOST:2460{{{{ grains.id[-1] }}}}; {directive}; }}");
    site.write(
        "states/nginx.conf.j2",
        &format!(
            "pid $ROOT/{{{{ grains.id }}}}.pid;\nevents {{}}\nhttp {{ access_log off; {server} }}\n"
        ),
    );
}

/// Starts a member whose minion has the first release's extension, and whose nginx is its own copy.
fn install_member(site: &Site, systemd: &Systemd<'_>, id: &str, stock: Stock) {
    let settings =
        "systemd.scope: false\nproviders: {service: systemd_service}\nextension_modules: extmods";
    stock.configure_minion(site, id, settings);
    let modules = format!("{id}/extmods/modules");
    let old = include_str!("../../cases/formats/1/saltern_service.py.txt");
    site.write(&format!("{modules}/saltern_service.py"), old);
    site.write(
        &format!("{modules}/saltern_diff.py"),
        include_str!("../../../python/minion/diffs.py"),
    );
    let minion = formatdoc! {"
        [Service]
        Environment=PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/bin PYTHONPATH={}
        ExecStartPre=/bin/rm -rf $ROOT/{id}/var/run
        ExecStart={} -c $ROOT/{id} --disable-keepalive
        StandardOutput=append:/run/saltern.out
        KillMode=process",
        repository().join("tests/oracle").display(),
        stock.bin().join("salt-minion").display(),
    };
    systemd.write(&format!("/run/units/minion-{id}.service"), &minion);
    let nginx = format!(
        "[Service]\nExecStart=$ROOT/{id}/nginx -c $ROOT/{id}/nginx.conf -g 'daemon off;'\n"
    );
    systemd.write(&format!("/run/units/nginx-{id}.service"), &nginx);
    let start = format!(
        "cp /usr/sbin/nginx $ROOT/{id}/ && systemctl daemon-reload && systemctl start minion-{id}"
    );
    systemd.shell(&start).ok();
}

#[test]
#[expect(clippy::too_many_lines, reason = "one long scenario")]
fn a_file_that_nginx_refuses_is_never_left_installed_and_a_signal_that_cannot_do_is_a_restart() {
    if !has(&[Systemd::NEEDS, &["nginx"]].concat()) {
        return;
    }
    let site = Site::new("auto_accept: true");
    site.write("pillar/top.sls", "base: {'*': [db]}");
    site.write("pillar/db.sls", "db: {password: correct horse}");
    edit(&site, "return 200 one");
    let master = site.start();
    let systemd = Systemd::start(&site);
    for (id, stock) in MEMBERS {
        install_member(&site, &systemd, id, stock);
    }
    for (id, _) in MEMBERS {
        master.wait_for_presence(id, "alive");
    }
    let configure = |services: Json| {
        let settings = json!({ "auto_accept": true, "saltern": { "services": services } });
        master.apply(&settings.to_string());
    };
    let watch = |name: &str| site.saltern(&["rollout", "status", name, "--watch"]);
    let serve = |word: &str| {
        wait_until(word, || [1, 2].iter().all(|n| served(&site, *n).as_deref() == Some(word)));
    };
    let pids = || MEMBERS.map(|(id, _)| site.read(&format!("{id}.pid")));
    let is_synced = |id: &str| {
        site.read(&format!("{id}/extmods/modules/saltern_service.py")).contains("check_v2")
    };

    let mut nginx = json!({
        "target": "web*",
        "templates": [{
            "source": "salt://nginx.conf.j2",
             "destination": "$ROOT/{{ grains.id }}/nginx.conf",
        }],
        "watch": ["$ROOT/{{ grains.id }}/nginx"],
        "unit": "nginx-{{ grains.id }}.service",
        "change_mode": "signal",
        "health": { "http": "http://$HOST:2460{{ grains.id[-1] }}/" },
        "update": { "min_healthy_time": 0, "max_parallel": 2, "auto_revert": false },
    });
    configure(json!({ "nginx": nginx }));
    watch("nginx").ok();
    serve("one");
    assert!(!is_synced("web1") && !is_synced("web2"));
    let first_pids = pids();

    site.saltern(&["rollout", "pause", "nginx"]).ok();
    nginx["templates"][0]["check_cmd"] = "nginx -t -c\n".into();
    nginx["check"] = "nginx -t -c $ROOT/{{ grains.id }}/nginx.conf".into();
    edit(&site, "\x1b[2J{{ pillar.db.password }}");
    configure(json!({ "nginx": nginx }));
    site.saltern(&["rollout", "resume", "nginx"]).ok();
    let words = site.expand(r#"unknown directive "\u{1b}[2J********" in $ROOT/web"#);
    let refused = watch("nginx").exits(1).says(&words);
    assert!(!refused.out.contains(['\x1b']) && !refused.out.contains("correct"));
    wait_until("both to refuse it", || {
        site.saltern(&["rollout", "status", "nginx"]).out.matches(&words).count() == 3
    });
    for (id, _) in MEMBERS {
        assert!(site.read(&format!("{id}/nginx.conf")).contains("return 200 one") && is_synced(id));
    }
    assert!(!master.daemon.output().contains("correct"));

    edit(&site, "return 200 two");
    watch("nginx").ok().says("signalled");
    serve("two");
    assert_eq!(pids(), first_pids);

    // A highstate may install the same broken file before the turn does. Then only `check_cmd` is
    // left to find it.
    nginx.as_object_mut().unwrap().remove("check");
    configure(json!({ "nginx": nginx }));
    watch("nginx").ok();
    site.saltern(&["rollout", "pause", "nginx"]).ok();
    edit(&site, "retrun 200 two");
    for (id, _) in MEMBERS {
        let path = format!("{id}/nginx.conf");
        site.write(&path, &site.read(&path).replace("return", "retrun"));
    }
    site.saltern(&["rollout", "resume", "nginx"]).ok();
    watch("nginx").exits(1).says(r#"unknown directive "retrun""#);
    wait_until("both to refuse it", || {
        site.saltern(&["rollout", "status", "nginx"]).out.matches("retrun").count() == 3
    });
    edit(&site, "return 200 three");
    watch("nginx").ok();
    serve("three");

    systemd.write("/run/units/nginx-web1.service.d/more.conf", "[Service]\nLimitNOFILE=999\n");
    let replace_program = "cd $ROOT/web2 && cp nginx new && echo >>new && mv new nginx \
        && systemctl daemon-reload";
    systemd.shell(replace_program).ok();
    site.saltern(&["rollout", "start", "nginx"]).ok();
    watch("nginx").ok();
    assert!(pids().iter().zip(&first_pids).all(|(pid, first)| pid != first));

    // Both minions die while a first installation is being checked. The guard process of web1
    // outlives its minion, and that of web2 does not.
    let check = "cd $ROOT/{{ grains.id }}; echo $PPID >job; \
        while [ -e $ROOT/hold ]; do sleep 0.1; done; nginx -t -c $PWD/new.conf";
    let template = |name: &str| {
        let destination = format!("$ROOT/{{{{ grains.id }}}}/{name}");
        json!({ "source": "salt://broken", "destination": destination })
    };
    site.write("states/broken", "nonsense on;");
    site.write("hold", "");
    for (id, _) in MEMBERS {
        site.write(&format!("{id}/target.conf"), "earlier");
        std::os::unix::fs::symlink("target.conf", site.path(&format!("{id}/link.conf"))).unwrap();
    }
    configure(json!({ "fresh": {
        "target": "web*",
        "templates": [template("new.conf"), template("link.conf")],
        "check": check,
        "change_mode": "noop",
        "update": nginx["update"],
    } }));
    let jobs = MEMBERS
        .map(|(id, _)| wait_for("a check", || site.read(&format!("{id}/job")).trim().parse().ok()));
    let is_as_before = |id: &str| {
        !site.path(&format!("{id}/new.conf")).exists()
            && site.path(&format!("{id}/link.conf")).is_symlink()
            && site.read(&format!("{id}/target.conf")) == "earlier"
    };
    assert!(!is_as_before("web1"));
    systemd.shell("systemctl kill --signal=KILL --kill-who=main minion-web1").ok();
    signal(jobs[0], Signal::SIGKILL);
    wait_until("the guard to undo it", || is_as_before("web1"));
    systemd.shell("systemctl kill --signal=KILL minion-web2").ok();
    master.wait_for_presence("web2", "failed");
    std::fs::remove_file(site.path("hold")).unwrap();
    systemd.shell("systemctl restart minion-web2").ok();
    watch("fresh")
        .exits(1)
        .says("web2: check exited with 1.")
        .says(r#"unknown directive "nonsense""#);
    assert!(is_as_before("web2"));
}

#[test]
fn the_extension_calls_nothing_a_success_that_has_not_happened_and_masks_what_a_program_quotes() {
    for (_, stock) in MEMBERS {
        let script = repository().join("tests/oracle/extension.py");
        run(stock.command("python").arg(script)).ok().says("all hold");
    }
}
