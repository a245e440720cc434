//! What the master and its workers say to each other. Both are always the same binary.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::crypto::Secret;
use crate::{Jid, Map, MinionId, msgpack};

pub type Generation = u64;
pub type RequestId = u64;

/// Which queue a request waits in, so that a flood of one kind cannot starve the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// A minion discards a result that is not taken within about 15 s.
    Returns,
    SignIns,
    General,
    /// Its payloads are events from the bus, and nobody waits for a reply.
    Reactions,
    /// Where a file is, and its hash. A highstate is mostly these.
    Lookups,
}

/// The threads of one worker that serve some lanes, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadGroup {
    Returns,
    Lookups,
    General,
    SignIns,
}

impl Lane {
    pub const ALL: [Self; 5] =
        [Self::Returns, Self::SignIns, Self::General, Self::Reactions, Self::Lookups];

    pub fn name(self) -> &'static str {
        match self {
            Self::Returns => "returns",
            Self::SignIns => "sign_ins",
            Self::General => "general",
            Self::Reactions => "reactions",
            Self::Lookups => "lookups",
        }
    }

    pub fn thread_group(self) -> ThreadGroup {
        match self {
            Self::Returns => ThreadGroup::Returns,
            Self::Lookups => ThreadGroup::Lookups,
            Self::SignIns => ThreadGroup::SignIns,
            Self::General | Self::Reactions => ThreadGroup::General,
        }
    }
}

impl ThreadGroup {
    /// In the order of declaration, so `group as usize` is a place in it.
    pub const ALL: [Self; 4] = [Self::Returns, Self::Lookups, Self::General, Self::SignIns];

    pub fn threads(self) -> usize {
        if self.takes_batches() { 1 } else { 2 }
    }

    /// Its requests are so quick that waking threads for each would add much.
    pub fn takes_batches(self) -> bool {
        self.batch_size() > 1
    }

    pub fn batch_size(self) -> usize {
        match self {
            Self::Returns | Self::Lookups => 32,
            Self::SignIns => 8,
            Self::General => 1,
        }
    }

    /// The longest that a request waits for a batch to gather, or a response for the next to begin.
    pub fn batch_time(self) -> Duration {
        if self == Self::SignIns { 5 * BATCH_TIME } else { BATCH_TIME }
    }
}

/// So many jids, a microsecond apart, are reserved for the jobs that one event may start.
pub const JOBS_PER_EVENT: u32 = 64;

/// The `user` of the jobs that rollouts send. Their returns go to the master, and nowhere else.
pub const ROLLOUT_USER: &str = "saltern-rollout";

/// The [`ThreadGroup::batch_time`] of requests that need no RSA.
pub const BATCH_TIME: Duration = Duration::from_millis(2);

/// These arrive in the order sent, so a request never overtakes a snapshot. Each is one frame, and the
/// requests in one message are a batch for one [`ThreadGroup`].
#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    Keys(Keys),
    Snapshot(Snapshot),
    Request(Request),
    Ping,
    /// A numbered candidate, to compile and hold.
    Offer(u64, Snapshot),
    /// Serve the candidate that is held.
    Adopt,
    WithdrawOffer,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToMaster {
    Hello,
    Confirmed(Generation),
    Responses(Vec<(RequestId, Response)>),
    Pong,
    /// The worker was sent SIGTERM, and asks to be replaced.
    Retiring,
    /// The worker holds the offer of this number, or else says why it cannot.
    Considered(u64, Option<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub master_pem: Secret,
    pub publish_key: Secret,
    pub session_secret: Secret,
    /// Rises with every rotation.
    pub epoch: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub generation: Generation,
    /// The generation that the plug-in host was made for. Later ones share it until they concern it.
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
    /// Unique, and the same when the request is repeated: the jid of any job that it starts.
    pub stamp: Timestamp,
    /// The master could not look inside, and would like [`Effect::LearnSession`].
    pub session_unknown: bool,
    /// It is from the master itself, and so needs no key.
    pub is_own: bool,
    pub payload: Bytes,
    /// What the plug-in host has said so far, by the topic of the [`Question`].
    pub answers: BTreeMap<String, Answer>,
}

/// A function of the plug-in host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub name: String,
    arguments: Bytes,
}

/// A worker never waits for Python. It gives the request back with a question, and some worker
/// handles it again from the start once the answer is there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    pub topic: String,
    pub call: Call,
    pub errand: CallKind,
    pub host_generation: Generation,
}

/// Each kind of call has slots of its own, so that none can starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallKind {
    Render,
    /// Anyone who can reach the port can cause these.
    Login,
    /// May take hours, and is never repeated.
    Run,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub host_generation: Generation,
    /// As msgpack.
    pub result: Result<Bytes, String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Response {
    /// `None` leaves the request unanswered, so that the minion sends it again.
    pub reply: Option<Bytes>,
    pub effects: Vec<Effect>,
    /// If set, the request is not done, and there is neither a reply nor an effect.
    pub question: Option<Question>,
    /// For the metrics: one of the known command names, or `invalid`.
    pub command: String,
}

/// What only the master may do. It does so once, however often the request was handled.
#[derive(Debug, Serialize, Deserialize)]
pub enum Effect {
    Fire(Bytes),
    /// Fires unless this return has been seen before.
    FireReturn {
        jid: Jid,
        minion: MinionId,
        events: Vec<Bytes>,
        /// For `master_job_cache`.
        record: Option<Bytes>,
    },
    /// A new job, for the external job caches.
    Record(Bytes),
    /// A runner or the like, that nobody waits for.
    Run {
        jid: Jid,
        call: Call,
    },
    Publish(Publication),
    /// A return was put in the job cache, or else why not.
    Stored(Option<String>),
    SignedIn(MinionId),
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
    /// The same from a proxy minion, which may share its connection with others.
    IdentifyProxy {
        minion: MinionId,
        nonce: String,
        clock: i64,
    },
    /// The minion's key is the one with this digest. What follows must not meet the jobs of an earlier key.
    KeySeen {
        minion: MinionId,
        digest: String,
    },
    Leave {
        minion: MinionId,
        notice: Notice,
        clock: i64,
    },
    LearnSession {
        minion: MinionId,
        key: Secret,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Publication {
    /// As msgpack, without a serial.
    pub job: Bytes,
    /// For `zmq_filtering`.
    pub topics: Option<Vec<String>>,
    pub expected: Vec<MinionId>,
    /// Others that may find that they match.
    pub possible: Vec<MinionId>,
    /// How long to hold it for those expected who are away.
    pub queue: Option<Duration>,
    /// Whether the reply is to say who was not sent it.
    pub wants_report: bool,
}

/// That a member, or the master, is about to go.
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

    pub fn arguments(&self) -> Result<Map, msgpack::Error> {
        msgpack::decode_map(&self.arguments)
    }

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
