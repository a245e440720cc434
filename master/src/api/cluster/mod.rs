//! The commands that involve other masters, and this master's answers to theirs.

mod reload;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use saltern_common::{Map, crypto, msgpack, python};
use saltern_protocol::{
    ClusterMembers, ClusterRemotes, Command, MasterRemotes, Presence, RemoteStatus, Remotes,
};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::handlers::Result;
use super::{Answer, Handlers};
use crate::cluster::Cluster;
use crate::format::v1::cluster::messages::{Answered, Description, Request};
use crate::members::LeaveRequest;
use crate::peers::Responder;
use crate::shared::CommandError;
use crate::sys::turns;

/// A command waits this long for there to be a leader, which covers an election.
const LEADER_DEADLINE: Duration = Duration::from_secs(8);
const RETRY_DELAY: Duration = Duration::from_millis(20);
const COMMAND_DEADLINE: Duration = Duration::from_secs(300);
const DESCRIPTION_DEADLINE: Duration = Duration::from_secs(1);
/// These are expected to differ between machines.
const OWN_SETTINGS: &str = "cachedir conf_file config_dir id interface log_file pidfile pki_dir \
    root_dir sock_dir sqlite_queue_dir saltern.cluster.advertise saltern.cluster.etcd \
    saltern.cluster.listen saltern.cluster.name saltern.cluster.secret_file saltern.cluster.tls \
    saltern.http saltern.metrics";

/// Whether only the leader of a cluster can carry the command out.
pub(super) fn needs_leader(command: &Command) -> bool {
    matches!(
        command,
        Command::MemberCanLeave { .. }
            | Command::MemberLeave { .. }
            | Command::MemberReturn { .. }
            | Command::MemberTag { .. }
            | Command::RolloutList {}
            | Command::RolloutStatus { .. }
            | Command::RolloutStart { .. }
            | Command::RolloutPause { .. }
            | Command::RolloutResume { .. }
            | Command::RolloutAbort { .. }
            | Command::RolloutRun { .. }
            | Command::RolloutPromote { .. }
            | Command::RolloutHistory { .. }
            | Command::ClusterStepDown {}
    )
}

/// Answers the other masters. This ends when the master does.
pub(super) async fn serve(
    handlers: Rc<Handlers>,
    mut requests: mpsc::Receiver<(Request, Responder)>,
) {
    while let Some((request, responder)) = requests.recv().await {
        let handlers = Rc::clone(&handlers);
        spawn_local(async move {
            match request {
                Request::Describe => responder.reply(handlers.describe_self().await),
                Request::Command { line, user } => {
                    responder.reply(handlers.run_for_other(&user, &line).await);
                }
                Request::Standings => responder.reply(Ok(handlers.rollouts.standings().await)),
                Request::PrepareReload { id, user } => {
                    let vote = handlers.prepare_reload(id, user, &responder.asker).await;
                    responder.reply(vote.and_then(|report| to_json(&report)));
                }
                Request::FinishReload { id, commits } => {
                    let report = handlers.finish_reload(&id, commits).await;
                    responder.reply(report.and_then(|report| to_json(&report)));
                }
                // The cluster answers these itself.
                Request::LetGo(_) | Request::List { .. } | Request::Fetch(_) => {}
            }
        });
    }
}

impl Handlers {
    pub(super) fn cluster(&self) -> Result<&Rc<Cluster>> {
        let remedy = "this master is in no cluster; `saltern.cluster` makes it one of several";
        self.cluster.as_ref().ok_or_else(|| CommandError::Refused(remedy.into()))
    }

    fn master_named(&self, name: Option<String>) -> Result<(&Cluster, String)> {
        let cluster = self.cluster()?;
        Ok((cluster, name.unwrap_or_else(|| cluster.peers.name.clone())))
    }

    pub(super) async fn ask_master_leave(
        &self,
        name: Option<String>,
        request: LeaveRequest,
    ) -> Result<Answer> {
        let (cluster, name) = self.master_named(name)?;
        cluster.ask_leave(&name, request).await.map(Answer::MasterLeave)
    }

    pub(super) async fn return_master(&self, name: Option<String>) -> Result<Answer> {
        let (cluster, name) = self.master_named(name)?;
        cluster.cancel_leave(&name).await.map(Answer::Master)
    }

    pub(super) async fn tag_master(
        &self,
        name: Option<String>,
        tags: BTreeMap<String, String>,
    ) -> Result<Answer> {
        let (cluster, name) = self.master_named(name)?;
        cluster.tag(&name, tags).await.map(Answer::Master)
    }

    /// Has the leader carry the command out, whichever master that is or is about to be.
    pub(super) async fn run_on_leader(
        &self,
        cluster: &Cluster,
        user: &str,
        command: &Command,
    ) -> Result<Answer> {
        let line = to_json(command)?;
        let deadline = Instant::now() + LEADER_DEADLINE;
        loop {
            let leader = cluster.leader();
            let answered = match &leader {
                _ if cluster.peers.agreement.term().is_some() => {
                    self.run_as_leader(user, &line).await
                }
                Some(name) if cluster.peers.heartbeat_of(name).is_some() => {
                    self.forward(cluster, name, user, command).await.map(Answer::Forwarded)
                }
                Some(_) => Err(CommandError::NotLeader),
                None => cluster.peers.agreement.require_etcd().and(Err(CommandError::NotLeader)),
            };
            match answered {
                Err(CommandError::NotLeader) if Instant::now() < deadline => {
                    sleep(RETRY_DELAY).await;
                }
                Err(CommandError::NotLeader) => {
                    let cause = match leader {
                        Some(name) => format!("the leader, {name}, cannot be reached"),
                        None => "the cluster has no leader".into(),
                    };
                    return Err(CommandError::Refused(format!("{cause}; see `saltern status`")));
                }
                answered => return answered,
            }
        }
    }

    /// What a command finds after its term has ended says nothing about the cluster.
    async fn run_as_leader(&self, user: &str, line: &str) -> Result<Answer> {
        let command = parse(line)?;
        let agreement = &self.cluster()?.peers.agreement;
        let term = agreement.term().ok_or(CommandError::NotLeader)?;
        let is_repeatable = command.is_repeatable();
        let answer = self.run_here(user, command, None).await;
        if is_repeatable && agreement.term() != Some(term) {
            return Err(CommandError::NotLeader);
        }
        answer
    }

    /// Returns once this master's own answers would show what the command has changed.
    pub(super) async fn forward<T: DeserializeOwned + Send + 'static>(
        &self,
        cluster: &Cluster,
        name: &str,
        user: &str,
        command: &Command,
    ) -> Result<T> {
        let request = Request::Command { line: to_json(command)?, user: user.into() };
        let answered: Answered = match cluster.peers.ask(name, &request, COMMAND_DEADLINE).await {
            Err(CommandError::TimedOut(_)) if needs_leader(command) && command.is_repeatable() => {
                return Err(CommandError::NotLeader);
            }
            Err(CommandError::TimedOut(cause)) => {
                return Err(CommandError::TimedOut(format!(
                    "{cause}; see whether this took effect"
                )));
            }
            answered => answered?,
        };
        if cluster.peers.agreement.require_etcd().is_ok() {
            cluster.has_followed(answered.revision).await;
        }
        turns::aside(move || from_json(&answered.json)).await
    }

    async fn run_for_other(&self, user: &str, line: &str) -> Result<Answered> {
        let answer = match parse(line)? {
            command if needs_leader(&command) => self.run_as_leader(user, line).await?,
            command @ (Command::GitUpdate {} | Command::Reload { dry_run: true }) => {
                self.run_here(user, command, None).await?
            }
            Command::Audit { filter } => Answer::Audit(self.own_audit_entries(filter).await?),
            _ => return Err(CommandError::Denied("no master may ask that of another".into())),
        };
        let revision = self.cluster()?.peers.agreement.written.get();
        Ok(Answered { json: turns::aside(move || to_json(&answer)).await?, revision })
    }

    pub(super) async fn list_masters(&self) -> Result<ClusterMembers> {
        let cluster = self.cluster()?;
        let names = cluster.names();
        let describe = async |name: &String| {
            if *name == cluster.peers.name {
                return self.describe_self().await.ok();
            }
            cluster.peers.ask(name, &Request::Describe, DESCRIPTION_DEADLINE).await.ok()
        };
        let descriptions: Vec<Option<Description>> = join_all(names.iter().map(describe)).await;
        let mut masters = Vec::new();
        for (name, description) in names.iter().zip(&descriptions) {
            let mut master = cluster.describe(name);
            if let Some(description) = description {
                master.generation = Some(description.generation);
                master.release = Some(description.release.clone());
                master.minions = Some(description.minions);
            }
            masters.push(master);
        }
        Ok(ClusterMembers {
            leader: cluster.leader(),
            masters,
            differing_settings: differing_settings(&Vec::from_iter(descriptions.iter().flatten())),
            etcd_error: cluster.peers.agreement.error.borrow().clone(),
        })
    }

    async fn describe_self(&self) -> Result<Description> {
        let running = self.live.running();
        let mut settings = Vec::new();
        add_digests("", &running.loaded.resolved, &mut settings);
        Ok(Description {
            generation: running.generation(),
            release: env!("CARGO_PKG_VERSION").into(),
            minions: self.hub.status().await?.minions_connected,
            settings,
        })
    }

    /// A master that is away on leave is left out, because it fetches when it starts.
    pub(super) async fn update_git_everywhere(&self, cluster: &Cluster) -> Result<Answer> {
        let update = async |name: String| {
            let fetched: Result<Remotes> =
                self.forward(cluster, &name, "", &Command::GitUpdate {}).await;
            let error = fetched.as_ref().err().map(ToString::to_string);
            let remotes: Vec<RemoteStatus> = fetched.map(|found| found.remotes).unwrap_or_default();
            MasterRemotes { name, remotes, error }
        };
        let others = expected_others(cluster).into_iter().map(update);
        let (own, masters) = tokio::join!(self.fetch_remotes(), join_all(others));
        Ok(Answer::AllRemotes(ClusterRemotes { remotes: own?, masters }))
    }
}

/// Returns the other masters that have not said that they are away.
fn expected_others(cluster: &Cluster) -> Vec<String> {
    let is_away = |name: &String| {
        matches!(cluster.describe(name).status, Presence::Offline | Presence::Left | Presence::None)
    };
    cluster
        .names()
        .into_iter()
        .filter(|name| *name != cluster.peers.name && !is_away(name))
        .collect()
}

/// Only digests leave the master, because a setting may be secret.
fn add_digests(prefix: &str, settings: &Map, digests: &mut Vec<(String, Bytes)>) {
    for (key, value) in settings.iter() {
        let path = format!("{prefix}{}", python::str(key));
        match value.as_map() {
            _ if OWN_SETTINGS.split_whitespace().any(|own| own == path) => {}
            Some(inner) if matches!(path.as_str(), "saltern" | "saltern.cluster") => {
                add_digests(&format!("{path}."), inner, digests);
            }
            _ => digests.push((path, crypto::sha256(&msgpack::encode(value)).to_vec().into())),
        }
    }
}

fn differing_settings(masters: &[&Description]) -> Vec<String> {
    let mut digests = BTreeMap::<_, Vec<_>>::new();
    for (path, digest) in masters.iter().flat_map(|master| &master.settings) {
        digests.entry(path).or_default().push(digest);
    }
    digests.retain(|_, all| all.len() < masters.len() || all.iter().any(|each| *each != all[0]));
    digests.into_keys().cloned().collect()
}

fn parse(line: &str) -> Result<Command> {
    saltern_protocol::parse(line.as_bytes()).map_err(|_| {
        CommandError::Invalid("the leader runs a saltern that is too old for this command".into())
    })
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(CommandError::failed)
}

fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(CommandError::failed)
}
