//! The life of one simulated minion.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use saltern_client::minion::{SignIn, Subscription};
use saltern_common::returns::{State, states};
use saltern_common::target::{MinionView, Nodegroups, ParseOptions, Target};
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, map, probe, python};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::highstate::FileCache;
use super::simulated::SimulatedMinion;
use super::tally::EDITION_GROUP;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const REMEMBERED_JIDS: usize = 1000;
/// A pillar costs RSA on both sides, so only one request in this many asks for it.
const REQUESTS_PER_PILLAR: u32 = 16;
/// A minion that has this many jobs to do stops reading more.
const MAX_WAITING_JOBS: usize = 1000;

/// The state that a minion has for as long as one connection lasts.
pub(super) struct Connected<'a> {
    pub(super) minion: &'a SimulatedMinion,
    pub(super) channel: Channel<'a>,
    pub(super) grains: Value,
    /// How many turns of a rollout it has taken.
    pub(super) turns: u32,
    pub(super) pillar: Value,
    pub(super) files: FileCache,
    recent_jids: VecDeque<Value>,
}

impl SimulatedMinion {
    /// Serves until `stop` is cancelled, and reconnects after each failure.
    pub(super) async fn run(self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            if let Err(error) = self.connect_and_serve(&stop).await {
                self.tally.failures.increment();
                self.tally.first_failure.get_or_init(|| format!("{}: {error:#}", self.id));
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    async fn connect_and_serve(&self, stop: &CancellationToken) -> Result<()> {
        let mut connected = self.connect().await?;
        while connected.channel.sign_in().await? == SignIn::Pending {
            if stop.is_cancelled() {
                return Ok(());
            }
            sleep(RETRY_INTERVAL).await;
        }

        let mut jobs = connected.channel.client.subscribe("").await?;
        connected.refresh_pillar().await?;
        let tag = format!("salt/minion/{}/start", self.id);
        connected
            .channel
            .request("_minion_event", map! { "tag" => tag, "data" => "started" })
            .await?;
        self.tally.started.increment();

        // Each minion counts from its own number, so that they do not all ask for a pillar at once.
        for round in self.number.. {
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                frame = jobs.socket.receive() => match frame {
                    Err(_) if self.roams => connected.subscribe_elsewhere(&mut jobs).await?,
                    frame => connected.handle_jobs(&mut jobs, frame?.into()).await?,
                },
                // Salt 3008 pings an idle connection, and hangs up unless this reading answers.
                unasked = connected.channel.client.socket.receive() => match unasked {
                    Err(_) if self.roams => connected.channel.reconnect().await?,
                    unasked => drop(unasked?),
                },
                () = self.next_request_is_due() => connected.make_request(round).await?,
            }
        }
        Ok(())
    }

    async fn connect(&self) -> Result<Connected<'_>> {
        Ok(Connected {
            minion: self,
            channel: Channel::connect(self).await?,
            grains: self.profile.grains(&self.id, self.number).into(),
            turns: 0,
            pillar: Value::Nil,
            files: FileCache::default(),
            recent_jids: VecDeque::new(),
        })
    }

    async fn next_request_is_due(&self) {
        match self.request_pause {
            Some(pause) => sleep(pause).await,
            None => std::future::pending().await,
        }
    }
}

impl Connected<'_> {
    async fn subscribe_elsewhere(&self, jobs: &mut Subscription) -> Result<()> {
        let port = self.channel.client.session()?.publish_port;
        jobs.socket = self.minion.move_on(Some(port), SocketType::Sub).await?;
        jobs.socket.send(&zmtp::subscribe(b"")).await
    }

    async fn make_request(&mut self, round: u32) -> Result<()> {
        if round.is_multiple_of(REQUESTS_PER_PILLAR) {
            self.refresh_pillar().await.map(drop)
        } else {
            self.check_edition().await
        }
    }

    async fn check_edition(&mut self) -> Result<()> {
        // This is read before the request is sent, because a request that is in flight during a
        // reload may rightly be answered by the old edition.
        let expected = self.minion.tally.expected_edition.load(Ordering::SeqCst);
        let options = self.channel.request("_master_opts", Map::new()).await?;
        if edition_of(&options).unwrap_or(0) < expected {
            self.minion.tally.stale_answers.increment();
        }
        Ok(())
    }

    /// Runs this job, and those that come meanwhile. Reading on also answers the master's pings.
    async fn handle_jobs(&mut self, jobs: &mut Subscription, first: Vec<u8>) -> Result<()> {
        let mut frames = VecDeque::from([first]);
        let roams = self.minion.roams;
        let mut is_open = true;
        while let Some(frame) = frames.pop_front() {
            let job = self.open_job(jobs, &frame).await?;
            let mut running = pin!(self.run_job(&job));
            loop {
                tokio::select! {
                    biased;
                    result = &mut running => break result?,
                    frame = jobs.socket.receive(),
                        if is_open && frames.len() < MAX_WAITING_JOBS =>
                    {
                        is_open = frame.is_ok() || !roams;
                        if is_open {
                            frames.push_back(frame?.into());
                        }
                    }
                }
            }
        }
        Ok(())
    }

    async fn run_job(&mut self, job: &Map) -> Result<()> {
        if !self.is_targeted_by(job) {
            return Ok(());
        }

        // A probe is the master's own job, so it is answered but not counted.
        let is_counted = !probe::is_probe(job);
        let tally = &self.minion.tally;
        if is_counted {
            tally.jobs.increment();
        }
        if self.minion.roams && !self.is_new(job) {
            tally.jobs_repeated.increment();
        }
        let result = self.execute(job.text("fun").unwrap_or_default(), job.field("arg")).await?;
        let is_acknowledged = self.channel.send_return(return_fields(job, result)).await?;
        if is_counted {
            let count = if is_acknowledged { &tally.returns } else { &tally.returns_given_up };
            count.increment();
        }
        Ok(())
    }

    fn is_new(&mut self, job: &Map) -> bool {
        let jid = job.field("jid");
        let is_new = !self.recent_jids.contains(jid);
        self.recent_jids.truncate(REMEMBERED_JIDS);
        self.recent_jids.push_front(jid.clone());
        is_new
    }

    async fn open_job(&mut self, jobs: &mut Subscription, frame: &[u8]) -> Result<Map> {
        if let Ok(job) = jobs.open(frame) {
            return Ok(job);
        }
        // The publish key has been rotated, and a sign-in brings the new one.
        self.channel.sign_in().await?;
        jobs.renew(self.channel.client.session()?);
        jobs.open(frame)
    }

    fn is_targeted_by(&self, job: &Map) -> bool {
        let nodegroups = Nodegroups::default();
        let delimiter = job.text("delimiter").unwrap_or(":");
        let options = ParseOptions { delimiter, ..ParseOptions::new(&nodegroups) };
        let kind = job.text("tgt_type").unwrap_or("glob");
        Target::parse(kind, job.field("tgt"), options).is_ok_and(|target| target.matches(self))
    }
}

impl MinionView for Connected<'_> {
    fn id(&self) -> &str {
        &self.minion.id
    }

    fn grains(&self) -> &Value {
        &self.grains
    }

    fn pillar(&self) -> &Value {
        &self.pillar
    }
}

/// Returns the N of `edition-N` in the master's options.
fn edition_of(options: &Value) -> Option<u64> {
    let group = options.field("nodegroups").field(EDITION_GROUP);
    // A nodegroup is either text or a list.
    let id = group.as_list().and_then(<[Value]>::first).unwrap_or(group);
    id.as_str()?.strip_prefix("edition-")?.parse().ok()
}

fn return_fields(job: &Map, result: Option<Value>) -> Map {
    let success = result.is_some();
    let result = result.unwrap_or_else(|| lacks(&python::str(job.field("fun"))).into());
    let has_failed_state = states(&result).is_some_and(|all| all.iter().any(State::has_failed));
    let success = success && !has_failed_state;
    let mut fields = map! {
        "success" => success,
        "retcode" => if success { 0 } else { 1 },
        "fun_args" => job.field("arg"),
        "return" => result,
    };
    fields.extend(job.pick(&["jid", "fun", "user", "metadata"]));
    fields
}

pub(super) fn lacks(function: &str) -> String {
    format!("a simulated minion has no {function}")
}
