//! saltern's file server and git pillar beside stock Salt's, for the same trees and repositories.

mod links;

use std::fs;
use std::os::unix::fs::symlink;

use indoc::formatdoc;
use saltern_common::{Value, map};
use saltern_tests::{Repository, Site, Stock, block_on, on_both_series};
use serde_json::{Value as Json, json};

on_both_series!(
    roots_are_served_as_salt_serves_them,
    git_remotes_are_served_as_salt_serves_them,
    git_pillar_is_salts
);

const NO_EXTENSION: &str = "saltern: {minion_extension: false}";
const LISTS: [&str; 4] = ["_file_list", "_dir_list", "_file_list_emptydirs", "_symlink_list"];

/// Salt lists a root as `.` in some backends and not in others; minions do not use it.
fn comparable(command: &str, mut answer: Json) -> Json {
    if command != "_file_hash"
        && let Json::Array(paths) = &mut answer
    {
        paths.retain(|path| path != "." && path != "");
        paths.sort_by_key(ToString::to_string);
    }
    answer
}

fn compare(stock: Stock, site: &Site, settings: &[&str], environments: &[&str], paths: &[&str]) {
    let mut requests = vec![("_file_envs", json!({}))];
    for saltenv in environments {
        requests.extend(LISTS.map(|list| (list, json!({ "saltenv": saltenv, "prefix": "" }))));
        requests.push(("_file_list", json!({ "saltenv": saltenv, "prefix": "dir" })));
        for path in paths {
            let load = json!({ "saltenv": saltenv, "path": path, "loc": 1 });
            requests.extend([("_file_hash", load.clone()), ("_serve_file", load)]);
        }
    }
    compare_requests(stock, site, settings, &requests);
}

fn compare_requests(stock: Stock, site: &Site, settings: &[&str], requests: &[(&str, Json)]) {
    let mut questions = Vec::new();
    for (number, settings) in settings.iter().enumerate() {
        site.write(
            &format!("{number}/master"),
            &format!("root_dir: $ROOT/{number}\nid: master\n{settings}"),
        );
        let directory = site.path(&number.to_string());
        questions.push(json!({ "ask": "files", "directory": directory, "requests": requests }));
    }
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut differences = Vec::new();
    for (settings, answers) in settings.iter().zip(stock.ask(&questions)) {
        master.apply(settings);
        for ((command, load), theirs) in requests.iter().zip(answers.as_array().unwrap()) {
            let ours = minion.ask(command, Value::from_json(load).into_map().unwrap()).to_json();
            let [ours, theirs] = [ours, theirs.clone()].map(|answer| comparable(command, answer));
            if ours != theirs {
                differences.push(formatdoc! {"
                    {settings:?} {command} {load}
                      saltern: {ours}
                      Salt:    {theirs}"});
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn roots_are_served_as_salt_serves_them(stock: Stock) {
    let site = Site::new("");
    for path in [
        "one/a.sls",
        "one/dir/b.txt",
        "one/dir/é.swp",
        "two/a.sls",
        "two/only",
        "envs/dev/a.sls",
        "outside/secret",
    ] {
        site.write(path, path);
    }
    fs::create_dir(site.path("one/empty")).unwrap();
    for (link, target) in [("inner", "a.sls"), ("linked", "dir"), ("outer", "$ROOT/outside/secret")]
    {
        symlink(site.expand(target), site.path("one").join(link)).unwrap();
    }
    let roots = "file_roots: {base: [$ROOT/one, $ROOT/two], __env__: [$ROOT/envs/__env__]}\n";
    let settings = [
        "",
        "file_ignore_glob: ['*.swp']\nfile_ignore_regex: ['only$']",
        "fileserver_ignoresymlinks: true\nhash_type: md5\nfile_buffer_size: 4",
    ]
    .map(|more| format!("{roots}{more}\n{NO_EXTENSION}"));
    let paths = [
        "a.sls",
        "only",
        "dir",
        "dir/é.swp",
        "inner",
        "linked/b.txt",
        "outer",
        "../outside/secret",
        "missing",
    ];
    compare(
        stock,
        &site,
        &settings.each_ref().map(String::as_str),
        &["base", "dev", "other"],
        &paths,
    );
}

fn git_remotes_are_served_as_salt_serves_them(stock: Stock) {
    let site = Site::new("");
    site.lend(&["git"]);
    let first = Repository::new(&site, "first", &[("a.sls", "first a"), ("dir/b.txt", "first b")]);
    first.git(&["tag", "v1"]);
    first.commit("dev", &[("a.sls", "dev a"), ("dir/new", "new")]);
    Repository::new(&site, "second", &[("a.sls", "second a"), ("dir/c.txt", "second c")]);
    let settings = [
        "gitfs_remotes: ['file://$ROOT/first', 'file://$ROOT/second']",
        "gitfs_remotes: ['file://$ROOT/first']\ngitfs_base: dev\ngitfs_saltenv_blacklist: ['v*']",
        "gitfs_remotes: [{'file://$ROOT/first': [{root: dir}, {mountpoint: 'salt://mnt'}]}, \
         'file://$ROOT/second']",
        "gitfs_remotes: [{'file://$ROOT/first': \
         [{saltenv: [{stable: [{ref: v1}, {root: dir}]}]}]}]",
        "gitfs_remotes: ['file://$ROOT/first', {'file://$ROOT/second': [{all_saltenvs: master}]}]",
        "gitfs_remotes: [{'file://$ROOT/first': [{saltenv: [{base: [{ref: dev}]}]}, \
         {ref_types: 'Branch, tag'}]}]",
        "gitfs_remotes: [{'file://$ROOT/first': [{saltenv_blacklist: 'dev,v1'}]}]",
    ]
    .map(|remotes| format!("fileserver_backend: [gitfs]\n{remotes}\n{NO_EXTENSION}"));
    let paths = ["a.sls", "b.txt", "dir/c.txt", "mnt/b.txt", "mnt/new"];
    compare(
        stock,
        &site,
        &settings.each_ref().map(String::as_str),
        &["base", "dev", "v1", "stable"],
        &paths,
    );
}

fn git_pillar_is_salts(stock: Stock) {
    let site = Site::new("");
    site.lend(&["git"]);
    site.write("pillar/top.sls", "base: {'*': [local]}");
    site.write("pillar/local.sls", "who: local\nkept: {a: 1}");
    let files = [
        ("top.sls", "'{{ saltenv }}': {'*': [a]}"),
        ("a.sls", "who: git {{ grains.id }}\nkept: {b: 2}"),
        ("sub/top.sls", "base: {'*': [lent.b]}"),
    ];
    let first = Repository::new(&site, "first", &files);
    first.commit("dev", &[("a.sls", "who: dev\nfrom_dev: true")]);
    first.commit("topic/one", &[("a.sls", "who: topic")]);
    let second =
        Repository::new(&site, "second", &[("b.sls", "lent: true"), ("in/b.sls", "inner: true")]);
    second.commit("top_only", &[("top.sls", "'{{ saltenv }}': {'*': [a]}")]);
    let cases = [
        ("['master file://$ROOT/first']", None),
        ("['master file://$ROOT/first', 'dev file://$ROOT/first']", None),
        ("['master file://$ROOT/first', 'dev file://$ROOT/first']", Some("dev")),
        ("[{'dev file://$ROOT/first': [{env: base}]}]", None),
        ("['__env__ file://$ROOT/first']", Some("dev")),
        (
            "[{'master file://$ROOT/first': [{root: sub}]}, \
             {'master file://$ROOT/second': [{mountpoint: lent}]}]",
            None,
        ),
        (
            "[{'master file://$ROOT/first': [{root: sub}]}, \
             {'master file://$ROOT/second': [{mountpoint: lent}, {root: in}]}]",
            None,
        ),
        ("['master file://$ROOT/first', {'top_only file://$ROOT/second': [{env: base}]}]", None),
        ("['__env__ file://$ROOT/first']", Some("topic/one")),
        ("['__env__ file://$ROOT/first']", Some("absent")),
        ("[{'__env__ file://$ROOT/first': [{all_saltenvs: master}]}]", Some("dev")),
        ("[{'__env__ file://$ROOT/first': [{base: dev}]}]", None),
        ("[{'__env__ file://$ROOT/first': [{fallback: dev}]}]", Some("absent")),
        ("[{'absent file://$ROOT/first': [{fallback: dev}, {env: base}]}]", None),
    ];
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut ours = Vec::new();
    let mut questions = Vec::new();
    for (number, (remotes, pillarenv)) in cases.into_iter().enumerate() {
        let settings =
            format!("pillar_roots: {{base: [$ROOT/pillar]}}\next_pillar: [{{git: {remotes}}}]");
        site.write(
            &format!("{number}/master"),
            &format!("root_dir: $ROOT/{number}\nid: master\n{settings}"),
        );
        site.configure(&settings);
        assert_eq!(master.reload().errors, []);
        let request = map! { "grains" => map! {}, "ver" => "2", "pillarenv" => pillarenv };
        ours.push(block_on(minion.0.request("_pillar", request)).unwrap().to_json());
        let directory = site.path(&number.to_string());
        questions.push(json!({
            "ask": "pillar",
            "directory": directory,
            "minion": "web1",
            "grains": {},
            "pillarenv": pillarenv,
        }));
    }
    assert_eq!(ours[0], json!({ "who": "git web1", "kept": { "a": 1, "b": 2 } }));
    assert_eq!(ours, stock.ask(&questions));
}
