//! Backends of the file server that are plug-ins, beside the stock master.

use std::net::TcpStream;

use indoc::indoc;
use saltern_common::{Value, map};
use saltern_tests::{Daemon, FakeMinion, Site, Stock, on_both_series, repository, wait_until};
use serde_json::Value as Json;

on_both_series!(minionfs_and_a_sites_own_are_served_as_salt_serves_them);

const SETTINGS: &str = "auto_accept: true\nfile_recv: true\nfileserver_dirs: \
    [$ROOT/modules/fileserver]\n\
    saltern: {minion_extension: false}\n";
const OWN: &str = indoc! {"
    import os
    FILES = {'both': 'own', 'dir/only': 'é', 'react.sls': 'ping: {local.test.ping: [tgt: web]}'}
    def init():
        open('$ROOT/initialised', 'w').close()
    def envs():
        return ['base', 'extra']
    def find_file(path, saltenv='base', **_):
        if os.path.exists('$ROOT/down'):
            raise OSError('it is down')
        return {'path': path if path in FILES else '', 'rel': path}
    def file_hash(load, found):
        return {'hash_type': 'md5', 'hsum': FILES[found['path']]}
    def serve_file(load, found):
        return {'data': FILES[found['path']].encode()[load['loc']:], 'dest': found['rel']}
    def file_list(load):
        return list(FILES)
    def dir_list(load):
        return ['dir']
    def update():
        open('$ROOT/updated', 'w').close()"};

fn site(stock: Stock, backends: &str) -> Site {
    let site = stock.plugin_site(&format!("{SETTINGS}fileserver_backend: {backends}"));
    site.write("modules/fileserver/own.py", OWN);
    site.write("states/both", "roots");
    site.write("states/dir/native", "roots");
    site
}

fn ask(minion: &mut FakeMinion, command: &str, path: &str) -> Json {
    let load = map! { "path" => path, "prefix" => path, "saltenv" => "base", "loc" => 0 };
    let mut answer = minion.ask(command, load).to_json();
    if let Json::Array(items) = &mut answer {
        items.sort_by_key(ToString::to_string);
    }
    answer
}

fn answers(site: &Site) -> Vec<Json> {
    let mut web = FakeMinion::connect(site.request_address(), "web", 0);
    web.sign_in();
    let path = Value::from_iter(["etc", "motd"]);
    web.ask("_file_recv", map! { "path" => path, "loc" => 0, "data" => b"pushed".to_vec() });
    let mut all = vec![ask(&mut web, "_file_envs", "")];
    for prefix in ["", "dir", "web/etc"] {
        all.extend(["_file_list", "_symlink_list"].map(|command| ask(&mut web, command, prefix)));
    }
    for path in ["both", "dir/only", "dir/native", "web/etc/motd", "none", "dir/../both"] {
        all.extend(["_file_hash", "_serve_file"].map(|command| ask(&mut web, command, path)));
    }
    all
}

fn minionfs_and_a_sites_own_are_served_as_salt_serves_them(stock: Stock) {
    let order = "[own, roots, minion]";
    let theirs = site(stock, order);
    let _stock_master = stock.serving_master(&theirs);
    let ours = site(stock, order);
    let master = ours.start();
    assert_eq!(answers(&ours), answers(&theirs));
    wait_until("the update", || ours.path("updated").exists());

    assert!(ours.path("initialised").exists());

    let mut web = master.minion("web");
    ours.write("down", "");
    assert_eq!(ask(&mut web, "_file_hash", "both"), "", "a later backend must not stand in");
    master.apply(&format!(
        "{SETTINGS}fileserver_backend: [roots, own]\nreactor: [{{hello: ['salt://react.sls']}}]"
    ));
    assert_eq!(ask(&mut web, "_serve_file", "both")["data"], "roots");

    std::fs::remove_file(ours.path("down")).unwrap();
    let events = master.events();
    web.fire("hello", map! { "a" => 1 });
    assert_eq!(events.next("salt/job/*/new").data.text("fun"), Some("test.ping"));
    ours.configure("fileserver_backend: [rots]");
    ours.saltern(&["reload"]).exits(1).says("cannot load `rots.envs`");
}

/// With no key or location, Salt would ask the metadata address of a cloud for them.
const S3: &str = indoc! {"
    fileserver_backend: [roots, s3fs]
    s3fs_update_interval: 1
    s3.service_url: $HOST:24590
    s3.path_style: true
    s3.https_enable: false
    s3.location: here
    s3.keyid: reader
    s3.key: not-for-diffs
    s3.buckets: {base: [states]}
    s3.s3_cache_expire: 1
"};

/// Salt 3008 has no `s3fs`.
#[test]
fn s3fs_is_served_as_salt_serves_it_and_follows_its_bucket() {
    let stock = Stock::V3006;
    let bucket = Site::new("");
    for name in ["both", "dir/only"] {
        bucket.write(&format!("s3/states/{name}"), "from S3, é");
    }
    let mut server = stock.command("python");
    server.arg(repository().join("tests/oracle/s3.py"));
    server.args(bucket.expand("$HOST 24590 $ROOT/s3").split(' '));
    let _server = Daemon::start(&mut server, &bucket.path("s3.out"));
    wait_until("S3", || TcpStream::connect((bucket.host, 24590)).is_ok());

    let settings = format!("{SETTINGS}{}", bucket.expand(S3));
    let theirs = site(stock, "[roots]");
    theirs.configure(&settings);
    let _stock_master = stock.serving_master(&theirs);
    let ours = site(stock, "[roots]");
    let master = ours.start();
    ours.configure(&settings);
    let reloaded = ours.saltern(&["reload"]).ok().says("s3.buckets");
    assert!(!reloaded.out.contains("not-for-diffs"), "{}", reloaded.out);
    assert_eq!(answers(&ours), answers(&theirs));

    let mut web = master.minion("web");
    assert_eq!(ask(&mut web, "_serve_file", "dir/only")["data"], "from S3, é");
    bucket.write("s3/states/later", "new");
    wait_until("the update", || ours.path("cache/s3cache/base/states/later").exists());
    assert_eq!(ask(&mut web, "_serve_file", "later")["data"], "new");
}
