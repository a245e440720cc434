//! A real master, simulated minions, two reloads, and the counts of what got through.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use saltern_common::map;
use saltern_config::yaml;
use saltern_master::control::protocol::{self, Outcome, ReloadReport, Site};
use serde_json::json;
use tempfile::TempDir;

use super::reload;
use crate::client::block_on;
use crate::client::control::Control;
use crate::client::publisher::{Job, Publisher};
use crate::output::{BAD, GOOD, NAME, Output, paint};
use crate::swarm::{EDITION_GROUP, Ledger, Plan, Swarm};

const MINIONS: u32 = 50;
const PREFIX: &str = "minion-";
/// How long traffic runs before, between and after the reloads.
const STRETCH: Duration = Duration::from_millis(700);
const DEADLINE: Duration = Duration::from_secs(60);
const KEPT_SWARM_SECONDS: &str = "3600";

/// Unless it is kept, the master ends with this, and then its folder does.
struct Scratch {
    master: Option<Child>,
    dir: TempDir,
}

pub(super) fn run(keep: bool, output: &Output) -> Result<bool> {
    let step = |text: String| output.line(format!("\n{}", paint(NAME, text)));
    let mut scratch = Scratch::start(keep)?;
    let dir = scratch.dir.path().to_owned();
    let mut control = wait_for("the master", || Control::connect(&dir).ok())?;
    let site: Site = control.ask(&protocol::Command::Site {})?;
    output.line(format!("A master is running in {}, on {}.", dir.display(), site.request_address));

    let swarm = Swarm::start(
        &site,
        Plan { minions: MINIONS, prefix: PREFIX.into(), busy: Some(Duration::from_millis(10)) },
    )?;
    wait_for("the minions", || (swarm.tally.started.get() >= MINIONS.into()).then_some(()))?;
    let ledger = Ledger::open(&site);
    output.line(format!(
        "{MINIONS} simulated minions have signed in, and are making requests and running jobs."
    ));
    let before = members_of_web(&site, output)?;

    step("Changing the nodegroup `web`, then: saltern reload".into());
    write_groups(&dir, &groups(2))?;
    let applied = reload_under_traffic(&mut control, output)?;
    swarm.expect_edition(2);
    let after = members_of_web(&site, output)?;

    step("Breaking the file, then: saltern reload".into());
    write_groups(&dir, &(groups(3) + "reactor: [\n"))?;
    let rejected = reload_under_traffic(&mut control, output)?;
    let after_rejection = members_of_web(&site, output)?;
    thread::sleep(STRETCH);

    let (balance, tally) = (ledger.close()?, swarm.stop()?);
    let harms = [
        ("requests failed or connections lost", tally.failures.get()),
        ("returns lost", balance.returns_missing.max(balance.returns_not_stored) as u64),
        ("returns announced twice", balance.returns_repeated as u64),
        ("minions signed in again", tally.sign_ins.get().saturating_sub(MINIONS.into())),
        ("answers from an old generation", tally.stale_answers.get()),
    ];
    step(format!(
        "Measured: {} requests answered, {} jobs, {} returns",
        tally.requests.get(),
        balance.jobs,
        balance.returns_expected
    ));
    harms.iter().for_each(|(harm, count)| {
        output.line(format!("  {} {harm}", paint(if *count == 0 { GOOD } else { BAD }, count)))
    });
    let is_ok = (applied, rejected) == (Outcome::Applied, Outcome::Rejected)
        && (before < after && after == after_rejection)
        && balance.is_whole()
        && harms.iter().all(|(_, count)| *count == 0);

    let pid = keep.then(|| scratch.keep(output)).transpose()?;
    output.document(&json!({ "ok": is_ok, "swarm": &*tally, "jobs": balance, "config_dir": keep.then_some(&dir), "pid": pid }));
    Ok(is_ok)
}

fn groups(edition: u32) -> String {
    format!(
        "nodegroups:\n  web: {PREFIX}[1-{}]\n  {EDITION_GROUP}: edition-{edition}\n",
        3 * edition
    )
}

fn write_groups(dir: &Path, text: &str) -> Result<()> {
    Ok(fs::write(dir.join("master.d/groups.conf"), text)?)
}

fn reload_under_traffic(control: &mut Control, output: &Output) -> Result<Outcome> {
    thread::sleep(STRETCH);
    let report: ReloadReport = control.ask(&protocol::Command::Reload { dry_run: false })?;
    reload::print(&report, output);
    Ok(report.result)
}

fn members_of_web(site: &Site, output: &Output) -> Result<usize> {
    let job = Job {
        kind: "nodegroup",
        target: "web".into(),
        function: "test.ping".into(),
        arguments: Vec::new(),
    };
    let count =
        block_on(async { Publisher::connect(site).await?.publish(job).await })?.minions.len();
    output.line(format!("A job for the nodegroup `web` goes to {count} minions."));
    Ok(count)
}

fn wait_for<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = ready() {
            return Ok(found);
        }
        ensure!(began.elapsed() < DEADLINE, "{what} did not start in {} s", DEADLINE.as_secs());
        thread::sleep(Duration::from_millis(10));
    }
}

impl Scratch {
    fn start(will_be_kept: bool) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("saltern-").tempdir()?;
        let path = |name: &str| dir.path().join(name).to_string_lossy().into_owned();
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let settings = map! {
            "root_dir" => path(""),
            "sock_dir" => "run",
            "interface" => "127.0.0.1",
            "publish_port" => free[0].local_addr()?.port(),
            "ret_port" => free[1].local_addr()?.port(),
            "auto_accept" => true,
            "log_level" => "quiet",
            "log_level_logfile" => "info",
            "file_roots" => map! { "base" => vec![saltern_common::Value::from(path("states"))] },
            "pillar_roots" => map! { "base" => vec![saltern_common::Value::from(path("pillar"))] },
        };
        drop(free);
        ["master.d", "states", "pillar"].iter().try_for_each(|name| fs::create_dir(path(name)))?;
        fs::write(path("master"), yaml::emit(&settings.into()))?;
        fs::write(path("pillar/top.sls"), "base:\n  '*': [greeting]\n")?;
        fs::write(path("pillar/greeting.sls"), "greeting: Hello, {{ grains['id'] }}\n")?;
        write_groups(dir.path(), &groups(1))?;

        let mut command = saltern(dir.path())?;
        // One that is to be kept must not hold on to this terminal or pipe.
        if will_be_kept {
            command.process_group(0).stderr(Stdio::null());
        }
        Ok(Self { master: Some(command.arg("master").spawn()?), dir })
    }

    /// Gives the master's process id.
    fn keep(&mut self, output: &Output) -> Result<u32> {
        let dir = self.dir.path().to_owned();
        write_groups(&dir, &groups(2))?;
        let mut swarm = saltern(&dir)?;
        swarm.args([
            "swarm",
            "--prefix",
            PREFIX,
            "--minions",
            &MINIONS.to_string(),
            "--duration",
            KEPT_SWARM_SECONDS,
        ]);
        let swarm = swarm.process_group(0).stderr(Stdio::null()).spawn()?.id();
        let mut control = Control::connect(&dir)?;
        let mut connected = || {
            control
                .ask::<protocol::Status>(&protocol::Command::Status {})
                .ok()
                .map(|status| status.minions_connected)
        };
        wait_for("the minions", || connected().filter(|count| *count >= MINIONS as usize))?;
        let master = self.master.take().map_or(0, |master| master.id());
        self.dir.disable_cleanup(true);

        let [program, dir] = [env::current_exe()?, dir].map(|path| shell_word(&path));
        output.line("\nThe file is mended, the master is still running, and so are the minions for an hour. Try:\n");
        for command in
            ["status", "run -N web pillar.items", "reload --dry-run", "reload", "config history"]
        {
            if command == "reload --dry-run" {
                output.line(format!("  ${{EDITOR:-vi}} {dir}/master.d/groups.conf"));
            }
            output.line(format!("  {program} -c {dir} {command}"));
        }
        output.line(format!("\nTo end it:\n\n  kill {master} {swarm} && rm -r {dir}"));
        Ok(master)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(mut master) = self.master.take() {
            let _ = master.kill().and_then(|()| master.wait());
        }
    }
}

fn saltern(dir: &Path) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg("-c")
        .arg(dir)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    Ok(command)
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
