use std::fs;

use saltern_common::Map;
use saltern_protocol::ReloadReport;

use super::*;
use crate::git::Remotes;
use crate::hub;

/// The steps before `prepare` need no other part, so the hub's inbox is dropped.
#[test]
fn a_reload_that_is_rejected_or_changes_nothing_keeps_the_generation() {
    let root = tempfile::tempdir().unwrap();
    let write = |settings: &str| {
        let text = format!("root_dir: {}\n{settings}\n", root.path().display());
        fs::write(root.path().join("master"), text).unwrap();
    };
    write("timeout: 9");
    let source = ConfigSource { dir: root.path().into(), overrides: Map::new() };
    let first = FirstReading::read(&source, false).unwrap().adopt(root.path()).unwrap();
    let live = LiveConfig::new(first.running);
    let (senders, _) = hub::channels();
    let git = Fetcher::new(Remotes::default(), live.clone(), senders.events);
    let listeners = Listeners::default();
    let mut reloader =
        Reloader::new(source, live.clone(), senders.hub, git, listeners, &first.seen);
    let mut reload = |kind| {
        let findings =
            Findings { report: ReloadReport::new("test", None), rehearsed_settings: None };
        reloader.reload(kind, findings, None).map(|findings| findings.report.result)
    };

    assert_eq!(reload(ReloadKind::IfEdited), None);
    write("# A comment.\ntimeout: 9");
    assert_eq!(reload(ReloadKind::IfEdited), Some(Outcome::Unchanged));
    write("timeout: [");
    assert_eq!(reload(ReloadKind::IfEdited), Some(Outcome::Rejected));
    assert_eq!(reload(ReloadKind::IfEdited), None);
    assert_eq!(reload(ReloadKind::Reload), Some(Outcome::Rejected));
    write("timeout: 9\ncachedir: /elsewhere");
    assert_eq!(reload(ReloadKind::Reload), Some(Outcome::Rejected));

    assert_eq!(live.running().generation(), 1);
    assert_eq!(live.running().config().timeout.0.as_secs(), 9);
}
