//! A stock minion of each series, and every kind of work that a master can have in progress.

use std::fs;

use saltern_common::{Map, map};
use saltern_tests::{Daemon, Events, Master, Site, Stock, block_on, wait_until};
use serde_json::{Value as Json, json};

use super::support::{RETURNER, document, saltern};

const MINIONS: [(&str, Stock); 2] = [("web1", Stock::V3006), ("web2", Stock::V3008)];

/// The service's restart. It notes the content of the file, and lasts while `hold-restart` exists.
const RESTART: &str = "echo {{ grains.id }} $(cat $ROOT/{{ grains.id }}.conf) >> $ROOT/restarts; \
    while [ -e $ROOT/hold-restart ]; do sleep 0.1; done";

/// The first step lasts while `hold-orchestration` exists, and the second runs on the minions.
const ORCHESTRATION: &str = "
wait:
  cmd.run:
    - name: echo $PPID > $ROOT/pid; while [ -e $ROOT/hold-orchestration ]; do sleep 0.1; done
    - shell: /bin/sh
cmd.shell:
  salt.function:
    - tgt: web*
    - arg: [echo {{ pillar.name }} >> $ROOT/orchestrated]
    - timeout: 60
    - require: [wait]
";

const REACTION: &str = "
orchestrate:
  runner.state.orchestrate:
    - args:
        - mods: orchestration
        - pillar: {name: {{ data.data.name | json }} }
";

pub(super) fn site() -> Site {
    let app = json!({
        "target": "web*",
        "templates": [{ "source": "salt://app.conf", "destination": "$ROOT/{{ grains.id }}.conf" }],
        "command": RESTART,
        "update": { "min_healthy_time": 0 },
    });
    let settings = json!({
        "auto_accept": true,
        "event_return": "own",
        "event_return_whitelist": ["backlog/*"],
        "reactor": [{ "app/orchestrate": ["$ROOT/reaction.sls"] }],
        "saltern": { "services": { "app": app } },
    });
    let site = Stock::V3008.plugin_site(&settings.to_string());
    site.write("modules/returners/own.py", RETURNER);
    site.write("reaction.sls", REACTION);
    site.write("states/orchestration.sls", ORCHESTRATION);
    site
}

pub(super) struct Fleet {
    _minions: [Daemon; 2],
}

impl Fleet {
    pub(super) fn start(site: &Site, master: &Master<'_>) -> Self {
        // The service is left alone until the first piece of work changes its file.
        site.write("states/app.conf", "first");
        saltern(site, &["rollout", "pause", "app"]).ok();

        let minions = MINIONS.map(|(id, stock)| {
            // A minion of an established fleet has the release's extension when it starts.
            stock.configure_minion(site, id, "");
            stock.call(site, id, &["saltutil.sync_modules"]);
            stock.start_minion(site, id, &[])
        });
        for (id, _) in MINIONS {
            master.wait_for_presence(id, "alive");
        }
        Self { _minions: minions }
    }

    /// Returns how often each minion has signed in, by the log that all of a site's masters share.
    pub(super) fn sign_ins(&self, master: &Master<'_>) -> [usize; 2] {
        let log = master.daemon.output();
        let counts = MINIONS.map(|(id, _)| log.matches(&format!("sign-in of {id}:")).count());
        assert!(!counts.contains(&0), "the log names no sign-in");
        counts
    }
}

/// Work that one binary begins and another must finish.
pub(super) struct Work<'a> {
    site: &'a Site,
    /// Marks all that belongs to this work, so that an earlier one's results cannot pass for it.
    name: &'a str,
    /// The member that is on leave, as the first binary described it.
    absent_member: Json,
}

impl<'a> Work<'a> {
    pub(super) fn begin(site: &'a Site, master: &Master<'_>, name: &'a str) -> Self {
        saltern(site, &["member", "tag", "web1", &format!("work={name}")]).ok();

        let connections = master.member("db1");
        master.wait_for_presence("db1", "alive");
        saltern(site, &["member", "leave", "db1", "--for", "1h", "--reason", name]).ok();
        drop(connections);
        master.wait_for_presence("db1", "offline");
        saltern(site, &["run", "--queue", "1h", "db1", "test.echo", name]).ok().says("queued");

        let work = Self { site, name, absent_member: member(site, "db1") };
        work.build_a_backlog(master);
        work.begin_the_orchestration(master);
        work.pause_in_the_first_turn();
        work
    }

    fn build_a_backlog(&self, master: &Master<'_>) {
        self.remove_if_there("store-is-up");
        self.remove_if_there("stored");
        let mut sender = master.minion("sender");
        for tag in self.backlog() {
            sender.fire(&tag, Map::new());
        }
        wait_until("the backlog", || {
            let returners = master.status().python.returners;
            returners.iter().any(|returner| returner.waiting == 3 && returner.error.is_some())
        });
    }

    pub(super) fn backlog(&self) -> [String; 3] {
        [1, 2, 3].map(|number| format!("backlog/{}/{number}", self.name))
    }

    pub(super) fn begin_the_orchestration(&self, master: &Master<'_>) {
        self.remove_if_there("pid");
        self.remove_if_there("orchestrated");
        self.site.write("hold-orchestration", "");
        master.minion("sender").fire("app/orchestrate", map! { "name" => self.name });
        wait_until("the orchestration to begin", || self.site.read("pid").ends_with('\n'));
    }

    pub(super) fn orchestration_pid(&self) -> i32 {
        self.site.read("pid").trim().parse().unwrap()
    }

    /// Leaves `web1` in the middle of its restart, and `web2` owed one.
    fn pause_in_the_first_turn(&self) {
        self.remove_if_there("restarts");
        self.site.write("hold-restart", "");
        self.site.write("states/app.conf", self.name);
        saltern(self.site, &["rollout", "resume", "app"]).ok();
        wait_until("the first restart", || self.site.read("restarts").ends_with('\n'));
        saltern(self.site, &["rollout", "pause", "app"]).ok();
    }

    /// Checks the tags and the leave, and that both stock minions answer a job.
    pub(super) fn check_members(&self, master: &Master<'_>) {
        assert_eq!(member(self.site, "web1")["tags"], json!({ "work": self.name }));
        let absent = member(self.site, "db1");
        // A release says less of a member than this build does.
        for field in ["id", "status", "since", "reason", "expected_back", "connected", "tags"] {
            assert_eq!(absent[field], self.absent_member[field], "{field}");
        }

        for (id, _) in MINIONS {
            wait_until("the minion to connect", || member(self.site, id)["connected"] == true);
            assert_eq!(master.presence(id), "alive");
        }
        let returns = document(self.site, &["run", "--timeout", "60", "web*", "test.ping"]);
        assert_eq!(returns, json!({ "web1": true, "web2": true }));
    }

    pub(super) fn deliver_the_queued_job(&self, master: &Master<'_>) {
        let (_minion, mut jobs) = master.member("db1");
        let queued = block_on(jobs.next_job()).unwrap();
        assert_eq!(queued.field("arg").to_json(), json!([self.name]));

        // No copy follows, down this connection or down the next one.
        let (_minion, next_jobs) = master.member("db1");
        let ping = master.ping("db1").jid;
        for mut jobs in [jobs, next_jobs] {
            assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(ping.as_str()));
        }
    }

    pub(super) fn finish_the_rollout(&self) {
        let name = self.name;
        self.wait_for_rollout("paused", ["updating", "owed"]);
        fs::remove_file(self.site.path("hold-restart")).unwrap();
        self.wait_for_rollout("paused", ["current", "owed"]);
        assert_eq!(self.site.read("restarts"), format!("web1 {name}\n"));

        saltern(self.site, &["rollout", "resume", "app"]).ok();
        self.wait_for_rollout("done", ["current", "current"]);
        assert_eq!(self.site.read("restarts"), format!("web1 {name}\nweb2 {name}\n"));
    }

    #[track_caller]
    fn wait_for_rollout(&self, state: &str, members: [&str; 2]) {
        wait_until(&format!("the rollout to be {state}, with members {members:?}"), || {
            let rollout = document(self.site, &["rollout", "status", "app"]);
            let states = rollout["members"].as_array().unwrap().iter().map(|each| &each["state"]);
            rollout["state"] == state && states.eq(&members)
        });
    }

    pub(super) fn finish_the_orchestration(&self, events: &Events) {
        fs::remove_file(self.site.path("hold-orchestration")).unwrap();
        let result = events.next("salt/run/*/ret").data.to_json();
        assert_eq!(result["return"]["retcode"], 0, "{result}");
        assert_eq!(self.site.read("orchestrated"), format!("{0}\n{0}\n", self.name));
    }

    /// Brings the returner's store up, and returns the tags of the events that had waited for it.
    pub(super) fn store_the_backlog(&self, master: &Master<'_>) -> Vec<String> {
        const END: &str = "backlog/end";
        self.site.write("store-is-up", "");
        master.minion("sender").fire(END, Map::new());
        wait_until("the returner to catch up", || self.site.read("stored").contains(END));
        self.site.read("stored").lines().filter(|tag| *tag != END).map(String::from).collect()
    }

    fn remove_if_there(&self, file: &str) {
        saltern_store::disk::remove(&self.site.path(file)).unwrap();
    }
}

fn member(site: &Site, id: &str) -> Json {
    document(site, &["members", id])["members"][0].take()
}
