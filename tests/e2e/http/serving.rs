//! The address and the certificate, which a reload changes.

use std::process::Command;

use saltern_tests::{Site, has, run, wait_until};

use super::{Client, PORT, new_token, settings};

fn make_certificate(site: &Site, name: &str) {
    let arguments = site.expand(&format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:$HOST -keyout $ROOT/{name}.key -out $ROOT/{name}.pem"
    ));
    run(Command::new("openssl").args(arguments.split(' '))).ok();
}

#[test]
fn the_address_and_the_certificate_follow_a_reload_and_a_bad_one_changes_nothing() {
    if !has(&["curl", "openssl"]) {
        return;
    }
    let site = Site::new("");
    let master = site.start_installed();
    let plain = Client::stranger(&site).bearing(&new_token(&site, "ann", "viewer"));
    assert_eq!(plain.get("/").status, 0);
    master.apply(&settings(""));
    let mut stream = plain.follow(&site, "");

    site.configure(&format!("saltern: {{http: {{listen: '0.0.0.0:{PORT}'}}}}"));
    site.saltern(&["reload"]).exits(1).says("is not on loopback, so it needs `tls");
    let install = |cert: &str, key: &str| {
        site.write("cert", &site.read(&format!("{cert}.pem")));
        site.write("key", &site.read(&format!("{key}.key")));
    };
    for name in ["old", "new"] {
        make_certificate(&site, name);
    }
    install("old", "old");
    let port = PORT + 1;
    master.apply(&format!(
        "saltern: {{http: {{listen: '$HOST:{port}', tls: {{cert: $ROOT/cert, key: $ROOT/key}}}}}}"
    ));
    stream.wait();
    wait_until("the old address to close", || plain.get("/").status == 0);

    let secure = Client { url: format!("https://{}:{port}", site.host), ..plain };
    let trusting = |name| secure.with(&["--cacert", &site.expand(&format!("$ROOT/{name}.pem"))]);
    let statuses = || ["old", "new"].map(|name| trusting(name).get("/v1/status").status);
    assert_eq!(statuses(), [200, 0]);
    install("new", "old");
    site.saltern(&["reload"]).exits(1).says("is not the key of");
    assert_eq!(statuses(), [200, 0]);
    install("new", "new");
    site.saltern(&["reload"]).ok();
    assert_eq!(statuses(), [0, 200]);
    master.upgrade();
    assert_eq!(statuses(), [0, 200]);
}
