//! The packages that `packaging/build` makes.

use std::process::Command;

use saltern_tests::{Site, binary, has, repository, run};

/// With `SALTERN_TEST_SYSROOT`, the real packages are built, and run on the C library in that
/// directory. That takes many minutes, so otherwise the test's own binary is packaged.
#[test]
fn each_package_matches_its_checksum_and_holds_a_master_that_runs() {
    if !has(&["dpkg-shlibdeps", "rpmbuild", "rpm2cpio", "cpio"]) {
        return;
    }
    let site = Site::new("");
    let sysroot = std::env::var("SALTERN_TEST_SYSROOT").ok();
    let mut build = Command::new(repository().join("packaging/build"));
    run(build.arg(site.path("dist")).args(sysroot.is_none().then(binary))).ok();
    let shell = |script: &str| {
        run(Command::new("sh").arg("-ec").arg(script).current_dir(site.path("dist")))
    };
    assert_eq!(shell("sha256sum --check SHA256SUMS").ok().out.lines().count(), 3);
    shell("rpm --dbpath $PWD/db -qp --scripts *.rpm").ok().says("saltern upgrade");

    for (kind, unpack) in [
        ("deb", "dpkg-deb --extract ../*.deb ."),
        ("rpm", "rpm2cpio ../*.rpm | cpio --quiet -id"),
        ("tar", "tar --strip-components=1 -xf ../*.tar.gz"),
    ] {
        shell(&format!("mkdir {kind}; cd {kind}; {unpack}")).ok();
        shell(&format!("find {kind} -name saltern.service -o -name prometheus-alerts.yml"))
            .ok()
            .says("systemd/system")
            .says("alerts");
        if let Some(sysroot) = &sysroot {
            let libraries = format!("{sysroot}/lib64");
            shell(&format!(
                "patchelf --set-interpreter {libraries}/ld-linux-x86-64.so.2 --force-rpath \
                 --set-rpath {libraries} {kind}/usr/bin/saltern"
            ))
            .ok();
        }
        shell(&format!("{kind}/usr/bin/saltern demo")).ok().says("0 returns lost");
    }
}

#[test]
fn only_an_old_systemd_loses_the_filter_that_it_would_misread() {
    let site = Site::new("");
    let script = std::fs::read_to_string(repository().join("packaging/fit-unit")).unwrap();
    for (version, is_dropped) in [("219", true), ("252 (252.39)", false)] {
        let script = format!(
            "systemctl() {{ echo 'systemd {version}'; }}\n{}",
            script.replace("/etc/", "$ROOT/")
        );
        run(Command::new("sh").arg("-c").arg(site.expand(&script))).ok();
        let drop_in = site.read("systemd/system/saltern.service.d/00-old-systemd.conf");
        assert_eq!(drop_in.contains("SystemCallFilter=\n"), is_dropped);
    }
}
