use super::testing::{members, workers_of};
use super::*;
use crate::events::testing::recorded_bus;
use crate::jobs::testing::jobs;
use crate::shared::CommandError;
use crate::shared::testing::{live_config, on_hub_thread};

const SETTINGS: &str = "
nodegroups: {web: 'web*'}
saltern: {probes: false, availability: {web: {min_alive: 1}}}";
const FLEET: &[&str] = &["web1", "web2"];

fn id(name: &str) -> MinionId {
    MinionId::parse(name).unwrap()
}

#[test]
fn a_leave_counts_on_no_member_that_a_rollout_has_down_and_outlives_a_restart() {
    on_hub_thread(async {
        let (live, _root) = live_config(SETTINGS);
        let (bus, recorder) = recorded_bus(&live);
        let jobs = jobs(&live, &bus);
        let before = members(&live, &bus, &jobs, workers_of(FLEET));
        before.signed_in(&id("web1"));
        before.signed_in(&id("web2"));

        let leave = || LeaveRequest::IfAllowed(Notice::default());
        before.availability.borrow_mut().take_down(&id("web2"), "app");
        let verdict = before.ask_leave("web1", leave()).await.unwrap();
        assert_eq!(
            verdict.reason,
            "web must keep 1 alive, and would have 0 (the rollout app holds web2)"
        );
        before.availability.borrow_mut().give_back(&id("web2"), true);
        assert!(before.ask_leave("web1", leave()).await.unwrap().allowed);
        assert_eq!(recorder.0.borrow().last().unwrap().0, "saltern/member/web1/leaving");

        drop(before);
        let after = members(&live, &bus, &jobs, workers_of(FLEET));
        after.load(&[(id("web1"), None)].into()).unwrap();
        assert_eq!(after.describe(&id("web1")).status, Presence::Leaving);
        assert_eq!(after.describe(&id("web2")).status, Presence::None);
    });
}

#[test]
fn each_refusal_has_its_kind() {
    on_hub_thread(async {
        let (live, root) = live_config(SETTINGS);
        let (bus, _) = recorded_bus(&live);
        let members = members(&live, &bus, &jobs(&live, &bus), workers_of(FLEET));
        let tag = |name: &str| [(name.to_owned(), "7".to_owned())].into();

        assert!(matches!(members.tag("db1", tag("rack")).await, Err(CommandError::NotFound(_))));
        assert!(matches!(members.tag("web1", tag("")).await, Err(CommandError::Invalid(_))));
        let record = live.running().config().cachedir.join("saltern/state.db");
        assert!(record.starts_with(root.path()));
        std::fs::create_dir(record).unwrap();
        assert!(matches!(members.tag("web1", tag("rack")).await, Err(CommandError::NotStored(_))));
    });
}

#[test]
fn a_leave_of_more_seconds_than_a_duration_holds_is_the_longest_leave() {
    on_hub_thread(async {
        let (live, _root) = live_config(SETTINGS);
        let (bus, _) = recorded_bus(&live);
        let members = members(&live, &bus, &jobs(&live, &bus), workers_of(FLEET));

        let notice = Notice { seconds: Some(1e300), ..Notice::default() };
        let verdict = members.ask_leave("web1", LeaveRequest::Forced(notice)).await;
        let back = verdict.unwrap().member.expected_back.unwrap();
        assert_eq!(back.duration_since(jiff::Timestamp::now()).as_hours() / 24, 365);
    });
}
