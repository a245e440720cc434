//! Generated layouts of links, listed by saltern and by Salt.

use std::fs;
use std::os::unix::fs::symlink;

use saltern_common::map;
use saltern_tests::{Dice, Repository, Site, Stock, on_both_series};
use serde_json::json;

use super::{LISTS, NO_EXTENSION, compare_requests};

on_both_series!(any_layout_of_links_is_listed_as_salt_lists_it);

/// `SALTERN_LINK_LAYOUTS` asks for more.
const LAYOUTS: u64 = 24;
const DIRS: [&str; 6] = ["root/a/b", "root/..c", "root/empty", "second/a", "out/d", "out/empty"];
const FILES: [&str; 5] = ["root/f", "root/a/f", "root/a/b/f", "out/f", "out/d/f"];
const PLACES: [&str; 7] = ["root", "root/a", "root/a/b", "root/..c", "second", "second/a", "out/d"];

/// Makes a layout under `envs/SEED`.
fn generate(site: &Site, seed: u64) {
    let mut dice = Dice(seed);
    let top = site.path(&format!("envs/{seed}"));
    for dir in DIRS {
        fs::create_dir_all(top.join(dir)).unwrap();
    }
    for file in FILES {
        fs::write(top.join(file), file).unwrap();
    }
    symlink("root", top.join("current")).unwrap();
    let links: Vec<_> = (0..5).map(|number| format!("{}/l{number}", dice.pick(&PLACES))).collect();
    // Salt never finishes a layout with two loops, so at most one link leads to a directory that
    // has links.
    let looping = dice.below(links.len());
    for (number, link) in links.iter().enumerate() {
        let others = links.iter().enumerate().filter(|(other, _)| *other != looping);
        let mut destinations: Vec<&str> = others.map(|(_, link)| link.as_str()).collect();
        destinations.extend(FILES);
        destinations.extend(["root/empty", "out/empty", "root/none", "out/none/x", "current/f"]);
        let destination =
            if number == looping { dice.pick(&PLACES) } else { dice.pick(&destinations) };
        let dir = link.rsplit_once('/').unwrap().0;
        let target = match dice.below(4) {
            0 => top.join(destination).to_str().unwrap().into(),
            1 => format!("{}{destination}", "../".repeat(dir.split('/').count())),
            2 => format!("./{}", relative_path(dir, destination)),
            _ => relative_path(dir, destination),
        };
        symlink(target, top.join(link)).unwrap();
    }
}

fn relative_path(from: &str, to: &str) -> String {
    let shared = from.split('/').zip(to.split('/')).take_while(|(a, b)| a == b).count();
    let up = from.split('/').skip(shared).map(|_| "..");
    let steps: Vec<_> = up.chain(to.split('/').skip(shared)).collect();
    if steps.is_empty() { ".".into() } else { steps.join("/") }
}

fn any_layout_of_links_is_listed_as_salt_lists_it(stock: Stock) {
    let site = Site::new("");
    site.lend(&["git"]);
    let layouts =
        std::env::var("SALTERN_LINK_LAYOUTS").map_or(LAYOUTS, |count| count.parse().unwrap());
    let mut requests = Vec::new();
    let mut environments: Vec<_> = (0..layouts).map(|seed| seed.to_string()).collect();
    for seed in 0..layouts {
        generate(&site, seed);
    }
    // The same layouts go into git, with a submodule beside them.
    let repository = Repository::new(&site, "envs", &[]);
    let submodule = format!("160000,{},vendor/module", "1".repeat(40));
    repository.git(&["update-index", "--add", "--cacheinfo", &submodule]);
    repository.git(&["commit", "--message=submodule"]);
    environments.push("base".into());
    for saltenv in &environments {
        requests.extend(LISTS.map(|list| (list, json!({ "saltenv": saltenv, "prefix": "" }))));
    }

    let roots = |first: &str| {
        format!("file_roots: {{__env__: [$ROOT/envs/__env__/{first}, $ROOT/envs/__env__/second]}}")
    };
    let mut settings = Vec::new();
    for (follows, ignores) in [(true, false), (true, true), (false, false), (false, true)] {
        let links =
            format!("fileserver_followsymlinks: {follows}\nfileserver_ignoresymlinks: {ignores}");
        settings.push(format!("{}\n{links}", roots("root")));
    }
    // In these, the root is itself a link, and git comes before or after the roots.
    let git = "gitfs_remotes: ['file://$ROOT/envs']";
    settings.push(format!("{}\n{git}\nfileserver_backend: [gitfs, roots]", roots("current")));
    let last = "fileserver_backend: [roots, gitfs]\nfileserver_ignoresymlinks: true";
    settings.push(format!("{}\n{git}\n{last}", roots("current")));
    let settings: Vec<_> = settings.iter().map(|one| format!("{one}\n{NO_EXTENSION}")).collect();
    compare_requests(stock, &site, &Vec::from_iter(settings.iter().map(String::as_str)), &requests);
}

#[test]
fn loops_that_salt_would_never_finish_are_left_out() {
    let site = Site::new(NO_EXTENSION);
    site.write("states/f", "");
    for link in ["states/one", "states/two"] {
        symlink(".", site.path(link)).unwrap();
    }
    let master = site.start();
    let files = master.minion("web1").ask("_file_list", map! { "saltenv" => "base" });
    assert_eq!(files.to_json(), json!(["f"]));
    master.wait_for_log("too many loops of links");
}
