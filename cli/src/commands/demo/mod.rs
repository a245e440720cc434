//! `saltern demo`: a real master, simulated minions, two reloads, and a count of what was lost.

mod cluster;
mod console;
mod scratch;

use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};
use saltern_client::block_on;
use saltern_client::control::Control;
use saltern_client::publisher::{Job, Publisher};
use saltern_protocol::{ClientSettings, Command, Outcome, ReloadReport, Status};
use serde_json::json;

use super::reload;
use crate::arguments::DemoArgs;
use crate::output::{BAD, GOOD, NAME, Output, paint};
use crate::swarm::{EDITION_GROUP, JobCounts, JobTraffic, Plan, Swarm, Tally};
use scratch::ScratchMaster;

const MINIONS: u32 = 50;
const PREFIX: &str = "minion-";
const REQUEST_PAUSE: Duration = Duration::from_millis(10);
/// Traffic runs for this long before, between and after the reloads.
const TRAFFIC_TIME: Duration = Duration::from_millis(700);
const START_DEADLINE: Duration = Duration::from_secs(60);
const KEPT_SWARM_TIME: Duration = Duration::from_secs(3600);

/// The demo starts with the first edition of its nodegroups, and reloads to the second. The third
/// is saved with a syntax error.
const FIRST: Edition = Edition { number: 1, web_size: 2 };
const SECOND: Edition = Edition { number: 2, web_size: 4 };
const THIRD: Edition = Edition { number: 3, web_size: 6 };

/// One version of the file of nodegroups.
struct Edition {
    number: u64,
    /// How many minions the nodegroup `web` lists.
    web_size: usize,
}

impl Edition {
    fn to_yaml(&self) -> String {
        let ids: Vec<_> = (1..=self.web_size).map(|number| format!("{PREFIX}{number}")).collect();
        let web = ids.join(",");
        format!("nodegroups:\n  web: L@{web}\n  {EDITION_GROUP}: edition-{}\n", self.number)
    }
}

pub(super) fn run(args: &DemoArgs, output: &Output) -> Result<bool> {
    if args.cluster {
        return cluster::run(output);
    }
    let mut master = ScratchMaster::start(args, &FIRST.to_yaml())?;
    let dir = master.dir().to_owned();
    let mut control = wait_for("the master", || Control::connect(&dir).ok())?;
    let settings: ClientSettings = control.ask(&Command::Site {})?;
    let address = settings.request_address;
    output.line(format!("A master is running in {}, on {address}.", dir.display()));

    let plan = Plan { minions: MINIONS, prefix: PREFIX.into(), busy: Some(REQUEST_PAUSE) };
    let swarm = Swarm::start(&settings, plan)?;
    wait_for("the minions", || (swarm.tally.started.get() >= MINIONS.into()).then_some(()))?;
    let traffic = JobTraffic::start(&settings);
    output.line(format!(
        "{MINIONS} simulated minions have signed in, and are making requests and running jobs."
    ));
    let web_at_start = ping_web(&settings, output)?;

    print_heading("Changing the nodegroup `web`, then: saltern reload", output);
    master.write_nodegroups(&SECOND.to_yaml())?;
    let good_reload = reload_under_traffic(&mut control, output)?;
    swarm.expect_edition(SECOND.number);
    let web_after_change = ping_web(&settings, output)?;

    print_heading("Breaking the file, then: saltern reload", output);
    master.write_nodegroups(&(THIRD.to_yaml() + "reactor: [\n"))?;
    let bad_reload = reload_under_traffic(&mut control, output)?;
    let web_after_rejection = ping_web(&settings, output)?;

    thread::sleep(TRAFFIC_TIME);
    let jobs = traffic.stop()?;
    let tally = swarm.stop()?;
    let nothing_was_lost = report_losses(&jobs, &tally, output);
    let is_ok = nothing_was_lost
        && good_reload == Outcome::Applied
        && bad_reload == Outcome::Rejected
        && web_at_start == FIRST.web_size
        && web_after_change == SECOND.web_size
        && web_after_rejection == SECOND.web_size;

    let (pid, console) = args.keep.then(|| leave_running(&mut master, output)).transpose()?.unzip();
    output.document(&json!({
        "ok": is_ok,
        "swarm": &*tally,
        "jobs": jobs,
        "config_dir": args.keep.then_some(&dir),
        "pid": pid,
        "console": console,
    }));
    Ok(is_ok)
}

fn print_heading(text: &str, output: &Output) {
    output.line(format!("\n{}", paint(NAME, text)));
}

fn reload_under_traffic(control: &mut Control, output: &Output) -> Result<Outcome> {
    thread::sleep(TRAFFIC_TIME);
    let report: ReloadReport = control.ask(&Command::Reload { dry_run: false })?;
    reload::print(&report, output);
    Ok(report.result)
}

/// Sends a job to the nodegroup `web`, and returns the number of minions that it goes to.
fn ping_web(settings: &ClientSettings, output: &Output) -> Result<usize> {
    let job = Job {
        kind: "nodegroup",
        target: "web".into(),
        function: "test.ping".into(),
        arguments: Vec::new(),
    };
    let published = block_on(async { Publisher::connect(settings).await?.publish(job).await })?;
    let count = published.minions.len();
    output.line(format!("A job for the nodegroup `web` goes to {count} minions."));
    Ok(count)
}

/// Prints the counts, and returns whether nothing was lost.
fn report_losses(jobs: &JobCounts, tally: &Tally, output: &Output) -> bool {
    let heading = format!(
        "Measured: {} requests answered, {} jobs, {} returns",
        tally.requests.get(),
        jobs.jobs,
        jobs.returns_expected
    );
    print_heading(&heading, output);

    let losses = [
        ("requests failed or connections lost", tally.failures.get()),
        ("returns lost", jobs.returns_missing.max(jobs.returns_not_stored) as u64),
        ("jobs sent twice", tally.jobs_repeated.get()),
        ("returns announced twice", jobs.returns_repeated as u64),
        ("minions signed in again", tally.sign_ins.get().saturating_sub(MINIONS.into())),
        ("answers from an old generation", tally.stale_answers.get()),
    ];
    for (loss, count) in losses {
        let style = if count == 0 { GOOD } else { BAD };
        output.line(format!("  {} {loss}", paint(style, count)));
    }
    jobs.is_complete() && losses.iter().all(|(_, count)| *count == 0)
}

/// Mends the file, starts minions that outlive this command, and says what to try next. Returns
/// the master's process id, and the address of its console.
fn leave_running(master: &mut ScratchMaster, output: &Output) -> Result<(u32, String)> {
    master.write_nodegroups(&SECOND.to_yaml())?;
    let swarm_pid = spawn_swarm(master)?.id();
    let mut control = Control::connect(master.dir())?;
    wait_for("the minions", || {
        let status: Status = control.ask(&Command::Status {}).ok()?;
        (status.minions_connected >= MINIONS as usize).then_some(())
    })?;
    let url = console::set_scene(master, &mut control)?;
    let master_pid = master.keep();

    let program = shell_word(&env::current_exe()?);
    let dir = shell_word(master.dir());
    output.line(format!(
        "
The file is mended, the master is still running, and so are the minions for an hour. Try:

  {program} -c {dir} status
  {program} -c {dir} run -N web pillar.items
  ${{EDITOR:-vi}} {dir}/master.d/groups.conf
  {program} -c {dir} reload --dry-run
  {program} -c {dir} reload
  {program} -c {dir} config history

Its console, already signed in:
  {url}
To end it:

  kill {master_pid} {swarm_pid} && rm -r {dir}"
    ));
    Ok((master_pid, url))
}

fn spawn_swarm(master: &ScratchMaster) -> Result<Child> {
    let mut command = scratch::saltern_command(master.dir())?;
    command
        .args(["swarm", "--profile", "demo", "--busy", "2000", "--prefix", PREFIX])
        .args(["--minions", &MINIONS.to_string()])
        .args(["--duration", &KEPT_SWARM_TIME.as_secs().to_string()]);
    scratch::detach(&mut command);
    Ok(command.spawn()?)
}

fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = poll() {
            return Ok(found);
        }
        let seconds = START_DEADLINE.as_secs();
        ensure!(began.elapsed() < START_DEADLINE, "{what} did not start in {seconds} s");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Quotes a path for a shell, if it needs that.
fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_safe = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_safe { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
