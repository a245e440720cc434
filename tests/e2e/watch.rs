//! `saltern.watch`: every way in which people and machines save a file, each applied once.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use saltern_tests::{Events, Master, Site};

const WATCHING: &str = "saltern: {watch: true}\n";
/// Several times the watcher's quiet period. A test sleeps only to show that nothing happens.
const AMPLE: Duration = Duration::from_millis(1200);

/// The very next reload must be the one that brings `timeout`: none came twice, and none between.
#[track_caller]
fn assert_next_reload_sets(site: &Site, events: &Events, timeout: u32) {
    let event = events.next("saltern/reload/*");
    assert_eq!(event.tag.as_str(), "saltern/reload/applied", "{event:?}");
    assert_eq!(event.data.text("trigger"), Some("watch"), "{event:?}");
    assert_eq!(site.json(&["config", "show"])["settings"]["timeout"], timeout);
}

#[track_caller]
fn assert_nothing_more(events: &Events) {
    std::thread::sleep(AMPLE);
    assert_eq!(events.tags_until_now(), [""; 0]);
}

fn start(site: &Site) -> (Master<'_>, Events) {
    let master = site.start_installed();
    let events = master.events();
    (master, events)
}

#[test]
fn renames_editor_saves_and_a_new_master_d_are_each_picked_up_once() {
    let site = Site::new(WATCHING);
    let (_master, events) = start(&site);
    let master_file = site.path("etc/master");
    let drop_in = site.path("etc/master.d/site.conf");
    let with_timeout = |timeout: u32| {
        site.read("etc/master").split("timeout").next().unwrap().to_owned()
            + &format!("timeout: {timeout}\n")
    };

    site.write("etc/master", &with_timeout(1));
    assert_next_reload_sets(&site, &events, 1);
    fs::write(&master_file, with_timeout(2)).unwrap();
    assert_next_reload_sets(&site, &events, 2);

    // Vim writes a swap file, moves the original aside, writes a new file, and removes the backup.
    let text = with_timeout(3);
    fs::write(site.path("etc/.master.swp"), "swap").unwrap();
    fs::rename(&master_file, site.path("etc/master~")).unwrap();
    fs::write(&master_file, text).unwrap();
    fs::remove_file(site.path("etc/master~")).unwrap();
    assert_next_reload_sets(&site, &events, 3);

    fs::create_dir(site.path("etc/master.d")).unwrap();
    assert_nothing_more(&events);
    fs::write(&drop_in, "timeout: 4").unwrap();
    assert_next_reload_sets(&site, &events, 4);
    fs::remove_dir_all(site.path("etc/master.d")).unwrap();
    site.write("etc/master.d/site.conf", "timeout: 5");
    assert_next_reload_sets(&site, &events, 5);

    fs::write(&drop_in, "reactor: [").unwrap();
    assert_eq!(events.next("saltern/reload/*").tag, "saltern/reload/rejected");
    fs::write(site.path("etc/master.d/notes.txt"), "not configuration").unwrap();
    assert_nothing_more(&events);
    fs::remove_file(&drop_in).unwrap();
    assert_next_reload_sets(&site, &events, 3);
}

#[test]
fn a_kubernetes_volume_swap_is_picked_up_once() {
    let site = Site::new(WATCHING);
    let publish = |edition: u32| {
        site.write(&format!("etc/master.d/..{edition}/site.conf"), &format!("timeout: {edition}"));
        symlink(format!("..{edition}"), site.path("etc/master.d/..data_tmp")).unwrap();
        fs::rename(site.path("etc/master.d/..data_tmp"), site.path("etc/master.d/..data")).unwrap();
        let _ = fs::remove_dir_all(site.path(&format!("etc/master.d/..{}", edition - 1)));
    };
    publish(1);
    symlink("..data/site.conf", site.path("etc/master.d/site.conf")).unwrap();
    let (_master, events) = start(&site);
    for edition in 2..5 {
        publish(edition);
        assert_next_reload_sets(&site, &events, edition);
    }
    assert_nothing_more(&events);
}

#[test]
fn a_file_that_its_writer_still_holds_open_is_not_applied() {
    let site = Site::new(WATCHING);
    site.write("etc/master.d/site.conf", "timeout: 1\n");
    let (master, events) = start(&site);
    let mut writer = File::create(site.path("etc/master.d/site.conf")).unwrap();
    assert_nothing_more(&events);
    // Half of `timeout: 25` is valid too.
    writer.write_all(b"timeout: 2").unwrap();
    assert_nothing_more(&events);
    writer.write_all(b"5\n").unwrap();
    drop(writer);
    assert_next_reload_sets(&site, &events, 25);

    let mut writer = File::create(site.path("etc/master.d/site.conf")).unwrap();
    writer.write_all(b"timeout: 3").unwrap();
    assert!(master.reload().errors[0].message.contains("open for writing"));
    events.next("saltern/reload/rejected");
    drop(writer);
    assert_next_reload_sets(&site, &events, 3);
}

#[test]
fn watching_is_itself_live_and_a_rollback_holds_until_a_new_edit() {
    let site = Site::new("");
    let (master, events) = start(&site);
    site.write("etc/master.d/site.conf", "timeout: 1");
    assert_nothing_more(&events);
    master.apply(WATCHING);
    events.until_now();
    site.write("etc/master.d/site.conf", "timeout: 2");
    assert_next_reload_sets(&site, &events, 2);

    site.json(&["config", "rollback"]);
    master.upgrade();
    events.until_now();
    site.write("etc/master.d/site.conf", "timeout: 2");
    assert_nothing_more(&events);
    assert!(master.status().restored_from.is_some());
    site.write("etc/master.d/site.conf", "timeout: 3");
    assert_next_reload_sets(&site, &events, 3);
}
