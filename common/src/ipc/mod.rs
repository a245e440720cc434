//! What the master and its workers say to each other. Both are always the same binary.

mod lanes;
mod pieces;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::audit::AuditEntry;
use crate::crypto::Secret;
use crate::{Jid, Map, MinionId, msgpack};
pub use lanes::{BATCH_TIME, Lane, ThreadGroup, updates_mine};
#[doc(hidden)]
pub use pieces::{Assembler, pieces};

// Callers know this by its path here.
pub use crate::jid::JOBS_PER_EVENT;

/// The number of a configuration. Each reload that is applied raises it.
pub type Generation = u64;
pub type RequestId = u64;

/// A request or a reply of up to this many bytes needs no share of any budget.
pub const SMALL_MESSAGE: usize = 64 << 10;

/// The `user` of the jobs that rollouts send. Their returns go to the master, and nowhere else.
pub const ROLLOUT_USER: &str = "saltern-rollout";

/// The plug-in host's function that does the pieces of one pillar. Its first note is the address at
/// which it waits for a worker, and that is the [`Answer`].
pub const PIECES_CALL: &str = "pillar_pieces";

/// The [`Answer`] of this topic has the rules that the `reactor` runner has made, if it has made
/// any.
#[doc(hidden)]
pub const REACTOR_RULES: &str = "reactor rules";

/// A message from the master to a worker. Messages are sent in lists, and the requests that share a
/// list are a batch for one [`ThreadGroup`].
///
/// Messages arrive in the order sent, so a request never overtakes a snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    Keys(Keys),
    Snapshot(Snapshot),
    Request(Request),
    Ping,
    /// A numbered candidate configuration, which the worker compiles and holds.
    Offer(u64, Snapshot),
    /// Tells the worker to serve the candidate that it holds.
    Adopt,
    /// Tells the worker to drop the candidate that it holds.
    WithdrawOffer,
}

/// A message from a worker to the master.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToMaster {
    Hello,
    /// The worker serves this generation.
    Confirmed(Generation),
    Responses(Vec<(RequestId, Response)>),
    Pong,
    /// The worker was sent SIGTERM, and asks to be replaced.
    Retiring,
    /// The answer to the offer of this number: `None` if the worker holds it, or else why it
    /// cannot.
    Considered(u64, Option<String>),
}

/// The master's secrets that a worker needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub master_pem: Secret,
    pub publish_key: Secret,
    pub session_secret: Secret,
    /// A number that rises with every rotation.
    pub epoch: u64,
}

/// One generation of the configuration, as a worker is sent it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub generation: Generation,
    /// The generation that the plug-in host was started for. Later generations share that host
    /// until one of them changes a setting that it reads.
    pub host_generation: Generation,
    /// The resolved settings, as msgpack.
    pub settings: Bytes,
    /// The secret with which each local user may publish.
    pub user_keys: BTreeMap<String, Secret>,
    /// The users whom no ACL binds: the master's own, and root.
    pub administrators: Vec<String>,
    /// With `master_sign_pubkey`: the signature of the public key, by the name of its algorithm.
    pub key_signatures: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub id: RequestId,
    pub lane: Lane,
    /// The time from which the jid of any job that the request starts is made. It is unique, and
    /// stays the same when the request is repeated.
    pub stamp: Timestamp,
    /// The epoch of the keys when the request arrived. A spooled one may outlast rotations.
    pub epoch: u64,
    /// Whether the master lacks the session key with which to choose a lane, and wants an
    /// [`Effect::LearnSession`].
    pub session_unknown: bool,
    /// Whether the request is from the master itself, and so needs no key.
    pub is_own: bool,
    pub payload: Bytes,
    /// The file that holds the payload in its place, if the master had no memory to spare.
    pub spooled: Option<PathBuf>,
    /// The size of the payload, wherever it is.
    pub size: usize,
    /// What the plug-in host has said so far, by the topic of the [`Question`].
    pub answers: BTreeMap<String, Answer>,
}

/// A call of one of the plug-in host's functions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub name: String,
    arguments: Bytes,
}

/// A call to the plug-in host that a request cannot be finished without.
///
/// A worker does not wait for it. It gives the request back with a question, and some worker
/// handles the request again from the start once the [`Answer`] is there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    /// The key under which the answer is put in [`Request::answers`].
    pub topic: String,
    pub call: Call,
    /// The kind of call, which decides whose slots it waits for.
    pub errand: CallKind,
    pub host_generation: Generation,
}

/// A kind of call to the plug-in host. Each kind has slots of its own, so that none can starve
/// another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallKind {
    /// The rendering of a pillar, a top file or a reaction.
    Render,
    /// The check of a login, which anyone who can reach the port can cause.
    Login,
    /// A runner or wheel function, which may take hours and is never repeated.
    Run,
}

/// What the plug-in host replied to a [`Question`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub host_generation: Generation,
    /// The returned value as msgpack, or the message of the failure.
    pub result: Result<Bytes, String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Response {
    /// `None` leaves the request unanswered, so that the minion sends it again.
    pub reply: Option<Bytes>,
    pub effects: Vec<Effect>,
    /// If set, the request is not done, and there is neither a reply nor an effect.
    pub question: Option<Question>,
    /// The label for the metrics: one of the known command names, or `invalid`.
    pub command: String,
}

/// An action that only the master may take. The master takes it once, however often the request was
/// handled.
#[derive(Debug, Serialize, Deserialize)]
pub enum Effect {
    /// Fires this packed event.
    Fire(Bytes),
    /// Fires the events of a return, unless that return has been seen before.
    FireReturn {
        jid: Jid,
        minion: MinionId,
        events: Vec<Bytes>,
        /// The return as `master_job_cache` is to store it.
        record: Option<Bytes>,
    },
    /// Stores a new job in the external job caches.
    Record(Bytes),
    /// Starts a runner or a similar call that nobody waits for.
    Run {
        jid: Jid,
        call: Call,
    },
    Publish(Publication),
    /// The outcome of putting a return in the job cache: `None`, or else why it failed.
    Stored(Option<String>),
    SignedIn(MinionId),
    /// If `max_minions` leaves no room for this minion, `refusal` is the reply, and the effects
    /// that follow are dropped.
    Admit {
        minion: MinionId,
        refusal: Bytes,
        event: Option<Bytes>,
    },
    /// A minion has fetched another pillar than before, so its services are checked again.
    PillarChanged(MinionId),
    /// The return of one of a rollout's jobs, as msgpack.
    Report {
        minion: MinionId,
        load: Bytes,
    },
    /// The return of a probe. `clock` is the minion's, in seconds.
    Identify {
        minion: MinionId,
        nonce: String,
        clock: i64,
    },
    /// The return of a probe from a proxy minion, which may share its connection with others.
    IdentifyProxy {
        minion: MinionId,
        nonce: String,
        clock: i64,
    },
    /// The minion's accepted key has this digest. The master learns that first, so that the effects
    /// which follow are not mixed up with the jobs of an earlier key.
    KeySeen {
        minion: MinionId,
        digest: String,
    },
    /// The minion has announced a leave. `clock` is its time of doing so, in seconds.
    Leave {
        minion: MinionId,
        notice: Notice,
        clock: i64,
    },
    /// The minion's session key, with which the master chooses lanes for its requests.
    LearnSession {
        minion: MinionId,
        key: Secret,
    },
    /// Adds this to the audit log.
    Audit(Box<AuditEntry>),
    /// A minion has fetched its own pillar, which has failed if there is an error.
    PillarCompiled {
        minion: MinionId,
        error: Option<String>,
    },
    /// A peer that gives this id speaks a protocol that is too old.
    TooOld(MinionId),
    /// The request was not handled, and is to wait in this lane instead.
    Redirect(Lane),
    /// Copies these files of the cache to the other masters of a cluster.
    Share {
        paths: Vec<PathBuf>,
        copies: Copies,
    },
    /// The effects that follow are dropped if another master has had the same request.
    SentToEachMaster {
        minion: MinionId,
        digest: u64,
        /// Whether the request is one of the minion's start events.
        is_start: bool,
    },
}

/// How many of the other masters that are reachable must have a file before its request is
/// answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Copies {
    #[default]
    None,
    One,
    All,
}

/// A job to send out, and the minions that it is for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Publication {
    /// The job as msgpack, without a serial.
    pub job: Bytes,
    /// With `zmq_filtering`, the [topics](crate::topic) to publish under.
    pub topics: Option<Vec<String>>,
    /// The minions that match the target, as far as the master knows.
    pub expected: Vec<MinionId>,
    /// The other minions that may find that they match.
    pub possible: Vec<MinionId>,
    /// How long to hold the job for expected minions that are away.
    pub queue: Option<Duration>,
    /// Whether the reply is to name the minions that were not sent the job.
    pub wants_report: bool,
}

/// The announcement that a member, or the master, is about to leave.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notice {
    pub seconds: Option<f64>,
    pub reason: Option<String>,
    pub permanent: bool,
}

impl Call {
    pub fn new(name: &str, arguments: &Map) -> Self {
        Self { name: name.into(), arguments: msgpack::encode_map(arguments).into() }
    }

    /// Makes a call from arguments that are msgpack already.
    pub fn from_packed(name: String, arguments: Bytes) -> Self {
        Self { name, arguments }
    }

    /// Returns the arguments as msgpack.
    pub fn packed(&self) -> &Bytes {
        &self.arguments
    }

    pub fn arguments(&self) -> Result<Map, msgpack::Error> {
        msgpack::decode_map(&self.arguments)
    }

    /// Returns the size of the packed arguments, in bytes.
    pub fn size(&self) -> usize {
        self.arguments.len()
    }
}

pub fn encode(message: &impl Serialize) -> Bytes {
    rmp_serde::to_vec(message).expect("these types always serialize").into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    rmp_serde::from_slice(bytes)
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use CallKind as Errand;
#[doc(hidden)]
pub use ThreadGroup as Crew;

impl Lane {
    #[doc(hidden)]
    pub fn crew(self) -> ThreadGroup {
        self.thread_group()
    }
}
