use std::fs;

use saltern_common::target::ParseOptions;
use saltern_common::{Map, Series, map};
use saltern_store::{KeyState, MinionData};

use super::*;

fn id(name: &str) -> MinionId {
    MinionId::parse(name).unwrap()
}

fn select(fleet: &Fleet, config: &Config, text: &str) -> Arc<Selection> {
    let options = ParseOptions::new(&config.nodegroups);
    fleet.select(config, &Target::parse("compound", &text.into(), options).unwrap()).unwrap()
}

#[test]
fn a_remembered_selection_follows_every_kind_of_change_in_both_layouts() {
    for series in [Series::V3006, Series::V3008] {
        let dir = tempfile::tempdir().unwrap();
        let mut config = crate::test_config(dir.path());
        config.saltern.salt_version = series;
        fs::create_dir_all(&config.cachedir).unwrap();
        let keys = KeyStore::new(&config.pki_dir);
        let store = MinionData::new(&config.cachedir, series);
        let fleet = Fleet::default();
        let web = || {
            let selection = select(&fleet, &config, "G@role:web");
            Vec::from_iter(selection.ids.iter().map(MinionId::as_str)).join(" ")
        };
        let set_role = |name, role| {
            store.save(&id(name), &map! { "role" => role }, &Map::new()).unwrap();
        };

        for name in ["a", "b", "c"] {
            keys.add(KeyState::Accepted, &id(name), "key").unwrap();
        }
        assert_eq!(web(), "");
        set_role("b", "web");
        assert_eq!(web(), "b");
        set_role("a", "web");
        set_role("c", "db");
        set_role("d", "web");
        assert_eq!(web(), "a b");
        keys.add(KeyState::Accepted, &id("d"), "key").unwrap();
        set_role("b", "db");
        assert_eq!(web(), "a d");
        keys.remove(KeyState::Accepted, &id("a")).unwrap();
        assert_eq!(web(), "d");
        store.forget(&id("d")).unwrap();
        assert_eq!(web(), "");

        set_role("c", "web");
        assert_eq!(web(), "c");
        fs::rename(&config.cachedir, dir.path().join("old")).unwrap();
        assert_eq!(web(), "");
        set_role("b", "web");
        assert_eq!(web(), "b");
    }
}

#[test]
fn a_change_of_one_minion_has_no_other_minions_file_read_again() {
    let dir = tempfile::tempdir().unwrap();
    let config = crate::test_config(dir.path());
    let store = MinionData::new(&config.cachedir, config.saltern.salt_version);
    for name in ["a", "b"] {
        KeyStore::new(&config.pki_dir).add(KeyState::Accepted, &id(name), "key").unwrap();
        store.save(&id(name), &map! { "role" => "web", "other" => 1 }, &Map::new()).unwrap();
    }
    let fleet = Fleet::default();
    let first = select(&fleet, &config, "G@role:web");
    let role = DataKeys::These(["role".into()].into());
    let excerpt = |name| fleet.excerpt(&config, &id(name), Kind::Grains, &role);
    let before = ["a", "b"].map(excerpt);
    assert_eq!(before[0].value, map! { "role" => "web" }.into());

    store.save(&id("b"), &map! { "role" => "web", "other" => 2 }, &Map::new()).unwrap();
    assert!(Arc::ptr_eq(&select(&fleet, &config, "G@role:web"), &first));
    assert!(Arc::ptr_eq(&excerpt("a"), &before[0]));
    assert!(!Arc::ptr_eq(&excerpt("b"), &before[1]));
}
