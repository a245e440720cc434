//! A master whose `cachedir` is on a disk with no room left.

use std::process::Command;

use nix::sys::signal::Signal;
use saltern_common::{Map, map};
use saltern_tests::{Daemon, Master, Ran, Site, Stock, block_on, has, locate, run, wait_until};

/// A mount table of its own, in which the site's cache is a small file system.
struct SmallDisk<'a> {
    site: &'a Site,
    holder: Daemon,
}

impl<'a> SmallDisk<'a> {
    fn mount(site: &'a Site) -> Self {
        let script = "mkdir $ROOT/cache && mount -t tmpfs -o size=4m,nr_inodes=300,mode=755 \
            tmpfs $ROOT/cache && echo mounted && exec sleep 600";
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &site.expand(script)]);
        let holder = Daemon::start(&mut command, &site.path("mount.out"));
        wait_until("the disk", || holder.output().contains("mounted"));
        Self { site, holder }
    }

    /// Returns a command that does the same as `command`, and sees the disk.
    fn enter(&self, command: &Command) -> Command {
        let mut entered = Command::new(locate("nsenter").unwrap());
        entered.args(["-m", "-t", &self.holder.pid().to_string()]);
        entered.arg(command.get_program()).args(command.get_args()).env_clear();
        entered.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        entered
    }

    fn shell(&self, script: &str) -> Ran {
        let script = self.site.expand(&format!("PATH=/usr/bin:/bin; cd $ROOT/cache; {script}"));
        run(&mut self.enter(Command::new("/bin/sh").args(["-c", &script]))).ok()
    }

    fn saltern(&self, arguments: &[&str]) -> Ran {
        run(&mut self.enter(&self.site.command(arguments)))
    }

    fn start(&self) -> Master<'a> {
        Master::spawn(self.site, &mut self.enter(&self.site.command(&["master"]))).ready()
    }

    /// Fills the disk with a job that is an hour old.
    fn fill(&self) {
        self.shell("mkdir -p jobs/00/old; touch -d '1 hour ago' jobs/00/old/jid");
        self.shell("! cat /dev/zero >> jobs/00/old/return.p");
    }
}

#[test]
fn a_master_starts_and_reloads_on_a_full_disk_and_a_shorter_lifetime_of_jobs_frees_room() {
    if !has(&["root", "unshare", "nsenter"]) {
        return;
    }
    let site = Stock::V3008.plugin_site("ext_pillar: [{cmd_yaml: 'echo k: v'}]");
    let disk = SmallDisk::mount(&site);
    let mut master = disk.start();
    master.minion("web1");
    disk.saltern(&["member", "tag", "web1", "rack=7"]).ok();
    master.daemon.end(Signal::SIGTERM);
    disk.fill();

    let master = disk.start();
    master.wait_for_log("generation 2 is not in the history yet");
    assert_eq!(master.minion("web1").pillar(Map::new()), map! { "k" => "v" }.into());
    disk.saltern(&["members"]).ok().says("rack=7");
    disk.saltern(&["status"]).says("lower `keep_jobs_seconds` and reload");
    disk.saltern(&["run", "web1", "test.ping"]).exits(1).says("No space left");
    wait_until("the probes", || disk.shell("ls health").out.contains("ready"));

    site.configure("keep_jobs_seconds: 1800");
    disk.saltern(&["reload"]).ok().says("applied").says("is not in the history yet");
    wait_until("room", || !master.status().cache_full);
    wait_until("the late record", || {
        disk.saltern(&["config", "history", "--json"]).json()["generations"][1]["generation"] == 3
    });
}

#[test]
fn small_changes_are_stored_on_a_full_disk_for_as_long_as_they_come() {
    if !has(&["root", "unshare", "nsenter"]) {
        return;
    }
    let site = Site::new("saltern: {metrics: '$HOST:24507'}");
    let disk = SmallDisk::mount(&site);
    let mut master = disk.start();
    master.minion("web1");
    disk.saltern(&["member", "tag", "web1", "row=0"]).ok();
    disk.fill();
    assert!(master.metrics(24507).contains("saltern_cache_full 1"));
    // These take more pages of the log than it has.
    for row in 1..=100 {
        disk.saltern(&["member", "tag", "web1", &format!("row={row}")]).ok();
    }
    master.daemon.end(Signal::SIGKILL);

    let _master = disk.start();
    disk.saltern(&["members"]).ok().says("row=100");
}

#[test]
fn serials_rise_and_a_deleted_key_is_shut_out_though_nothing_can_be_stored() {
    if !has(&["root", "unshare", "nsenter"]) {
        return;
    }
    let site = Site::new("");
    let disk = SmallDisk::mount(&site);
    let mut master = disk.start();
    master.minion("leaver");
    // A second start puts the reservation of serials ahead of any clock.
    master.daemon.end(Signal::SIGTERM);
    master = disk.start();
    let mut last_serial = 0;
    for _ in 0..2 {
        master.daemon.end(Signal::SIGTERM);
        disk.fill();
        disk.shell("while touch jobs/00/old/$((n += 1)); do :; done");
        master = disk.start();
        let mut jobs = master.minion("web1").subscribe("");
        let probe = block_on(jobs.socket.receive()).unwrap();
        let serial: u64 = jobs.open(&probe).unwrap().field("serial").as_int().unwrap();
        assert!(serial > last_serial);
        last_serial = serial;
    }

    let publish_key = || master.minion("web1").0.session().unwrap().publish_key.key_string();
    let before = publish_key();
    std::fs::remove_file(site.path("pki/minions/leaver")).unwrap();
    wait_until("a new publish key", || publish_key().expose() != before.expose());
}
