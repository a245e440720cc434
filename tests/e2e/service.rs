//! As a system service: the shipped unit on a real systemd, and the Debian package.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use indoc::formatdoc;
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use saltern::client::minion::SignIn;
use saltern_common::{Map, map};
use saltern_tests::{
    FakeMinion, Master, PATIENCE, Site, Stock, Systemd, binary, has, repository, run, signal,
    wait_until,
};
use serde_json::Value as Json;

/// A logrotate rule that sends no signal, like the one in Salt's packages.
const SALTS_RULE: &str = "/var/log/salt/master {\n rotate 7\n compress\n missingok\n}\n";

fn control_file(package: &str) -> String {
    format!(
        "Package: {package}\nVersion: 0.1.0\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    )
}

fn status(systemd: &Systemd<'_>) -> Json {
    systemd.shell("saltern status --json").ok().json()
}

#[test]
fn systemctl_reload_blocks_and_fails_on_a_bad_file_while_the_service_stays_up() {
    if !has(Systemd::NEEDS) {
        return;
    }
    let site = Site::new("");
    let systemd = Systemd::start(&site);
    systemd.install("");
    systemd.write("/etc/salt/master.d/user.conf", "user: nobody");
    systemd.shell("systemctl start saltern").ok();
    let started = status(&systemd);
    let workers = started["workers"].as_array().unwrap();
    assert!(workers.iter().map(|worker| &worker["state"]).eq(["serving"; 2]));
    let mut minion = FakeMinion::connect(site.request_address(), "web1", 0);
    assert_eq!(minion.sign_in(), SignIn::Pending);

    for generation in 2..12 {
        systemd.write(
            "/etc/salt/master.d/site.conf",
            &format!("auto_accept: true\ntimeout: {generation}"),
        );
        let reloaded = systemd.shell("systemctl reload saltern && saltern status --json").ok();
        assert_eq!(reloaded.json()["generation"], generation);
    }
    systemd.write("/etc/salt/master.d/site.conf", "reactor: [");
    systemd.shell("systemctl reload saltern").exits(1);
    assert_eq!(
        [systemd.property("ActiveState"), systemd.property("MainPID")],
        ["active".into(), started["pid"].to_string()]
    );
    wait_until("the status text", || {
        systemd.property("StatusText").contains(
            "generation 11 with 2 workers; last reload rejected: /etc/salt/master.d/site.conf:1",
        )
    });
    assert_eq!(minion.sign_in(), SignIn::Accepted);

    systemd.write("/etc/salt/master.d/site.conf", "");
    systemd.shell("systemctl reload saltern && systemctl stop saltern").ok();
    assert_eq!([systemd.property("Result"), systemd.property("ExecMainStatus")], ["success", "0"]);
}

#[test]
fn a_reload_that_systemd_swallows_during_the_start_is_not_lost() {
    if !has(Systemd::NEEDS) {
        return;
    }
    let site = Site::new("");
    let systemd = Systemd::start(&site);
    systemd.install("");
    // The master has read its files by the time that it opens this, and then waits for a writer.
    systemd
        .shell(
            "mkdir -p /etc/salt/pki/master && mkfifo /etc/salt/pki/master/master.pem \
             && systemctl start --no-block saltern",
        )
        .ok();
    wait_until("the master to be under way", || {
        systemd.shell("test -e /var/log/salt/master").code == 0
    });
    systemd.write("/etc/salt/master.d/late.conf", "timeout: 77");
    assert_eq!(systemd.property("ActiveState"), "activating");
    systemd
        .shell(
            "systemctl reload --no-block saltern \
             && cat $ROOT/pki/master.pem >/etc/salt/pki/master/master.pem",
        )
        .ok();
    wait_until("the edit to be applied", || {
        systemd.shell("saltern config show").out.contains("timeout: 77")
    });
}

#[test]
fn the_watchdog_is_fed_while_the_loop_runs_and_restarts_a_master_that_hangs() {
    if !has(Systemd::NEEDS) {
        return;
    }
    let site = Site::new("");
    let systemd = Systemd::start(&site);
    systemd.install("WatchdogSec=3\nWatchdogSignal=SIGKILL");
    systemd.shell("systemctl start saltern").ok();
    let pid = systemd.property("MainPID");
    let mut feeds = std::collections::HashSet::new();
    wait_until("more than a whole period of feeding", || {
        feeds.insert(systemd.property("WatchdogTimestampMonotonic")) && feeds.len() > 5
    });
    assert_eq!(systemd.property("NRestarts"), "0");

    // Only the thread that runs the loop is halted; the others would be free to feed.
    let loop_thread = nix::unistd::Pid::from_raw(pid.parse().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            nix::sys::ptrace::seize(loop_thread, nix::sys::ptrace::Options::empty()).unwrap();
            nix::sys::ptrace::interrupt(loop_thread).unwrap();
            wait_until("the master to be killed", || {
                !saltern_tests::is_alive(loop_thread.as_raw())
            });
        });
    });
    wait_until("the restart", || {
        systemd.property("NRestarts") == "1" && systemd.property("ActiveState") == "active"
    });
}

#[test]
fn a_connection_to_an_activated_socket_starts_the_master_and_is_answered() {
    if !has(Systemd::NEEDS) {
        return;
    }
    let site = Site::new("");
    let systemd = Systemd::start(&site);
    let addresses = format!(
        "[Socket]\nListenStream=\nListenStream={}\nListenStream={}",
        site.request_address(),
        site.publish_address()
    );
    systemd.write("/run/units/saltern.socket.d/test.conf", &addresses);
    systemd.write("/etc/salt/master.d/site.conf", "auto_accept: true");
    systemd.install("");
    systemd.shell("systemctl start saltern.socket").ok();
    assert_eq!(systemd.property("ActiveState"), "inactive");

    let mut minion = FakeMinion::connect(site.request_address(), "web1", 0);
    assert_eq!(minion.sign_in(), SignIn::Accepted);
    let _jobs = minion.subscribe("");
    systemd.write("/etc/salt/master.d/more.conf", "timeout: 1");
    systemd.shell("systemctl start saltern && systemctl reload saltern").ok();
    assert_eq!(status(&systemd)["minions_connected"], 1);
}

/// `Type=notify-reload` waits for these notices, but this machine's systemd may be too old for it.
#[test]
fn sighup_gives_reloading_with_the_time_and_then_ready_whatever_the_verdict() {
    let site = Site::new("");
    let notices = UnixDatagram::bind(site.path("notify")).unwrap();
    notices.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut notice = [0; 4096];
        let len = notices.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..len]).into_owned()
    };
    let master =
        Master::spawn(&site, site.command(&["master"]).env("NOTIFY_SOCKET", site.path("notify")));
    assert_eq!(next(), "READY=1\nSTATUS=Serving generation 1 with 2 workers\n");
    assert!(master.status().workers.iter().map(|worker| worker.generation).eq([Some(1); 2]));
    // The master looks at its files once more after READY. A dry run waits behind that look.
    site.json(&["reload", "--dry-run"]);

    for (text, verdict) in [
        ("timeout: 1", "generation 2 with 2 workers\n"),
        ("timeout: 1", "generation 2"),
        ("reactor: [", "rejected"),
    ] {
        site.write("etc/master.d/edit.conf", text);
        let before =
            std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()).as_micros();
        signal(master.pid(), Signal::SIGHUP);
        let notice = next();
        let time = notice.strip_prefix("RELOADING=1\nMONOTONIC_USEC=").unwrap();
        assert!(time.trim().parse::<u128>().unwrap() >= before);
        assert!(next().strip_prefix("READY=1\n").unwrap().contains(verdict));
    }
    signal(master.pid(), Signal::SIGTERM);
    assert!(next().starts_with("STOPPING=1\n"));
}

#[test]
fn an_abstract_notify_socket_gets_ready() {
    let site = Site::new("");
    let name = site.expand("$ROOT/notify");
    let notices = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    notices.set_read_timeout(Some(PATIENCE)).unwrap();
    let _master =
        Master::spawn(&site, site.command(&["master"]).env("NOTIFY_SOCKET", format!("@{name}")));
    let mut notice = [0; 4096];
    notices.recv(&mut notice).unwrap();
    assert!(notice.starts_with(b"READY=1\nSTATUS=Serving"));
}

#[test]
fn an_ordinary_site_works_under_the_unit_as_shipped() {
    if !has(&[Systemd::NEEDS, &["gpg"]].concat()) {
        return;
    }
    let site = Site::new("");
    let systemd = Systemd::start(&site);
    systemd.install(&format!(
        "Environment=PYTHONPATH={}",
        repository().join("tests/oracle").display()
    ));
    let python = Stock::V3008.bin().join("python");
    systemd.write(
        "/etc/salt/master.d/site.conf",
        &formatdoc! {"
            id: master
            auto_accept: true
            enable_fqdns_grains: false
            saltern: {{python: {}}}
            file_roots: {{base: [$ROOT/states]}}
            reactor: [app/edit: [salt://edit.sls]]",
            python.display(),
        },
    );
    site.write("states/top.sls", "");
    site.write(
        "states/edit.sls",
        "x: {wheel.config.update_config: [args: [file_name: edit, yaml_contents: {timeout: 7}]]}",
    );
    // The machine keeps nothing of these either.
    systemd
        .shell("mount -t tmpfs scratch /srv && mount -t tmpfs scratch /home && mkdir -p /run/user")
        .ok();
    let gpg = "gpg --homedir /etc/salt/gpgkeys --batch";
    let sealed = systemd.shell(&format!(
        "mkdir -m 700 /etc/salt/gpgkeys \
         && {gpg} --passphrase= --quick-generate-key master future-default \
         && printf hunter2 | {gpg} --armor --recipient=master --encrypt \
         && gpgconf --homedir /etc/salt/gpgkeys --kill all"
    ));
    systemd.write(
        "/srv/pillar/secret.sls",
        &format!("#!yaml|gpg\nsecret: {}", Json::from(sealed.ok().out)),
    );
    systemd.write("/srv/pillar/top.sls", "base: {'*': [secret, writer]}");
    systemd.write(
        "/srv/pillar/writer.sls",
        concat!(
            "#!py\n",
            "import os\n",
            "def run():\n",
            "    places = '/etc/salt/roster.d /etc/pki/ca /home/git/.ssh /run/user/0 /srv/salt ",
            "/usr/local/etc/salt /usr/lib/new'\n",
            "    return {'read_only': [place for place in places.split() ",
            "if os.system('mkdir -p ' + place)]}",
        ),
    );
    systemd
        .shell(&format!(
            "PYTHONPATH={} saltern check && systemctl start saltern",
            repository().join("tests/oracle").display()
        ))
        .ok();

    let mut minion = FakeMinion::connect(site.request_address(), "web1", 0);
    assert_eq!(minion.sign_in(), SignIn::Accepted);
    let expected = map! {
        "secret" => "hunter2",
        "read_only" => vec![saltern_common::Value::from("/usr/lib/new")],
    };
    assert_eq!(minion.pillar(Map::new()), expected.into());
    minion.fire("app/edit", Map::new());
    wait_until("wheel's edit", || {
        systemd.shell("grep 'timeout: 7' /etc/salt/master.d/edit.conf").code == 0
    });
    systemd.shell("systemctl stop saltern").ok();
    assert_eq!(systemd.property("Result"), "success");
}

#[test]
fn the_debian_package_installs_runs_rotates_its_log_upgrades_and_goes() {
    if !has(&[Systemd::NEEDS, &["dpkg-shlibdeps", "logrotate", "man"]].concat()) {
        return;
    }
    let site = Site::new("");
    let mut build = Command::new(repository().join("packaging/build-deb"));
    run(build.arg(site.path("built")).arg(binary())).ok();
    let systemd = Systemd::start(&site);
    // The first release kept its rule in logrotate.d, where an operator may have edited it.
    site.write("old/etc/logrotate.d/saltern", "");
    site.write("old/DEBIAN/conffiles", "/etc/logrotate.d/saltern\n");
    site.write("old/DEBIAN/control", &control_file("saltern"));
    systemd
        .shell(
            "rm -f /etc/logrotate.d/* && dpkg-deb --build $ROOT/old $ROOT/old.deb \
             && dpkg --install $ROOT/old.deb",
        )
        .ok();
    let rule = std::fs::read_to_string(repository().join("packaging/logrotate")).unwrap();
    systemd.write("/etc/logrotate.d/saltern", &rule.replace("rotate 7", "rotate 99"));
    // logrotate reads neither of these.
    systemd.shell("mkdir /etc/logrotate.d/salt").ok();
    for unread in ["salt/salt-common.logrotate", "salt-common.ucf-old"] {
        systemd.write(&format!("/etc/logrotate.d/{unread}"), SALTS_RULE);
    }
    systemd
        .shell(
            "dpkg --path-include='*' --install $ROOT/built/saltern_*.deb \
             && cp /lib/systemd/system/saltern.* /run/units/",
        )
        .ok();
    systemd
        .shell("test ! -e /etc/logrotate.d/saltern && grep 'rotate 99' /etc/logrotate.d/00-saltern")
        .ok();
    if std::env::var_os("OPENSSL_NO_VENDOR").is_some() {
        systemd.shell("dpkg --status saltern").ok().says("libssl");
    }
    systemd.shell("man 8 saltern").ok().says("saltern config rollback");
    systemd.write("/etc/salt/master.d/site.conf", "auto_accept: true\nlog_level: info");
    systemd.load_units("");
    systemd.shell("systemctl start saltern").ok();
    assert_eq!(FakeMinion::connect(site.request_address(), "db1", 0).sign_in(), SignIn::Accepted);
    wait_until("a line in the log", || {
        systemd.shell("grep 'sign-in of db1' /var/log/salt/master").code == 0
    });

    // An edit that has not been reloaded must not be applied by the rotation.
    systemd.write("/etc/salt/master.d/draft.conf", "timeout: 77");
    let rotate = |next_minion: &str| {
        systemd.shell("logrotate --force /etc/logrotate.d").ok();
        FakeMinion::connect(site.request_address(), next_minion, 0).sign_in();
        wait_until("a line in the new log", || {
            let search = format!("grep 'sign-in of {next_minion}' /var/log/salt/master");
            systemd.shell(&search).code == 0
        });
    };
    rotate("web1");
    systemd.shell("grep 'sign-in of db1' /var/log/salt/master.1").ok();
    // Beside a rule that was put there by hand, ours stands.
    systemd.write("/etc/logrotate.d/salt-common", SALTS_RULE);
    rotate("web2");
    // A rule that a package brings takes the place of ours, until the package goes.
    site.write("salt/etc/logrotate.d/salt-common", SALTS_RULE);
    site.write("salt/DEBIAN/control", &control_file("rule"));
    systemd
        .shell(
            "dpkg-deb --build $ROOT/salt $ROOT/rule.deb && dpkg --install $ROOT/rule.deb \
             && test ! -e /etc/logrotate.d/00-saltern",
        )
        .ok();
    rotate("web3");
    systemd.shell("zgrep 'sign-in of web2' /var/log/salt/master.1.gz").ok();
    systemd.shell("dpkg --purge rule && test -e /etc/logrotate.d/00-saltern").ok();
    // A file of that name, which is no link, is the operator's.
    let own = "/etc/logrotate.d/00-saltern";
    let reconfigure = "/var/lib/dpkg/info/saltern.postinst triggered /etc/logrotate.d";
    let package = "DPKG_MAINTSCRIPT_NAME=postinst DPKG_MAINTSCRIPT_PACKAGE=saltern";
    systemd.shell(&format!("rm {own} && echo '# off' >{own} && {package} {reconfigure}")).ok();
    systemd.shell(&format!("grep -x '# off' {own} && rm {own} && {package} {reconfigure}")).ok();
    assert_eq!(status(&systemd)["generation"], 1);

    let pid = systemd.property("MainPID");
    let mut minion = FakeMinion::connect(site.request_address(), "web1", 0);
    minion.sign_in();
    systemd.shell("dpkg --install $ROOT/built/saltern_*.deb").ok().says("upgraded");
    systemd.shell(&format!("test /proc/{pid}/exe -ef /usr/bin/saltern")).ok();
    assert_eq!(minion.ask("_mine_flush", Map::new()), true.into());
    assert_eq!(
        ["MainPID", "NRestarts", "ActiveState"].map(|name| systemd.property(name)),
        [pid.as_str(), "0", "active"]
    );
    systemd.shell("systemctl reload saltern").ok();

    systemd
        .shell(
            "dpkg --purge saltern && test ! -e /usr/bin/saltern \
             && test ! -L /etc/logrotate.d/00-saltern \
             && test -e /etc/salt/pki/master/minions/web1",
        )
        .ok();
    assert_eq!(systemd.property("ActiveState"), "inactive");
}

#[test]
fn salt_masters_flags_work_and_outlast_a_reload() {
    let site = Site::new("log_level: error");
    site.write("etc/master.d/broken.conf", "{");
    site.saltern(&["master", "-d"]).exits(1).says("broken.conf:1");
    site.write("etc/master.d/broken.conf", "");

    let mut flags = vec![
        "master",
        "-d",
        "-l",
        "info",
        "--pid-file",
        "$ROOT/own.pid",
        "--log-file",
        "$ROOT/logs/own.log",
    ];
    let switches_user = has(&["root"]);
    if switches_user {
        run(Command::new("chown").args(["-R", "nobody"]).arg(site.path("pki"))).ok();
        flags.extend(["-u", "nobody"]);
    }
    site.saltern(&flags).ok();
    let pid: i32 = site.read("own.pid").parse().unwrap();
    // The master is a daemon, so it must be stopped below even if an assertion fails.
    let ended = std::panic::catch_unwind(|| {
        let status = site.json(&["status"]);
        assert_eq!(status["pid"], pid);
        if switches_user {
            for process in [&status["pid"], &status["workers"][0]["pid"]] {
                let mut ps = Command::new("ps");
                run(ps.args(["-o", "user=", "-p", &process.to_string()])).ok().says("nobody");
            }
        }
        site.configure("log_level: error\ntimeout: 1");
        assert_eq!(site.json(&["reload"])["changes"].as_array().unwrap().len(), 1);
        wait_until("the log", || {
            site.read("logs/own.log").contains("applied as generation 2: timeout")
        });
        site.saltern(&["config", "show"])
            .ok()
            .says("log_level: info  # (command line)")
            .says("overrides error at");
    });
    signal(pid, Signal::SIGTERM);
    wait_until("the master to end", || !saltern_tests::is_alive(pid));
    ended.unwrap();
}
