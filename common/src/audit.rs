//! The entries of the audit log.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::shortened;
use crate::{Map, Value, crypto, glob, python};

/// Each entry is also an event, whose tag is this and the action.
pub const TAG_PREFIX: &str = "saltern/audit/";
/// The user of an entry if nobody has proved who they are.
pub const UNKNOWN_USER: &str = "unknown";
const MAX_USER_CHARS: usize = 320;
const MAX_TEXT_CHARS: usize = 2001;
const MAX_ITEMS: usize = 64;

/// One thing that someone did, or was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// The account, and in brackets the person behind it: `root (alice)`.
    pub user: String,
    pub action: String,
    /// This always has a `result`.
    pub details: serde_json::Value,
    /// In a cluster, the master on which it happened.
    #[serde(default)]
    pub master: Option<String>,
    /// No other entry has this.
    pub id: String,
}

/// Which entries to list. The newest that match are listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditFilter {
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Only entries from before this time.
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    /// An account, or a person behind one.
    pub user: Option<String>,
    /// A glob.
    pub action: Option<String>,
    pub refused: bool,
    pub limit: Option<usize>,
}

impl AuditEntry {
    /// The caller has masked the secrets in `details`. Their `result` is `done`, unless they say
    /// otherwise.
    pub fn new(user: &str, action: &str, mut details: Map) -> Self {
        details.entry("result".into()).or_insert_with(|| "done".into());
        let time = Timestamp::now();
        Self {
            time,
            user: shortened(user, MAX_USER_CHARS),
            action: action.into(),
            details: bounded(&details.into()).to_json(),
            master: None,
            id: crypto::nonce().unwrap_or_else(|_| time.as_nanosecond().to_string()),
        }
    }

    pub fn refusal(user: &str, action: &str, mut details: Map, cause: impl ToString) -> Self {
        details.set("result", "refused");
        details.set("cause", cause.to_string());
        Self::new(user, action, details)
    }

    pub fn is_refusal(&self) -> bool {
        self.details["result"] == "refused"
    }
}

fn bounded(value: &Value) -> Value {
    match value {
        Value::Text(text) => shortened(text, MAX_TEXT_CHARS).into(),
        Value::List(items) => {
            let cut = (items.len() > MAX_ITEMS).then(|| "…".into());
            items.iter().take(MAX_ITEMS).map(bounded).chain(cut).collect()
        }
        Value::Map(map) => {
            let entry = |(key, value)| (bounded(&python::str(key).into()), bounded(value));
            Value::Map(map.iter().take(MAX_ITEMS).map(entry).collect())
        }
        _ => value.clone(),
    }
}

impl AuditFilter {
    pub const USUAL_LIMIT: usize = 1000;
    pub const MAX_LIMIT: usize = 100_000;

    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(Self::USUAL_LIMIT).min(Self::MAX_LIMIT)
    }

    pub fn matches(&self, entry: &AuditEntry) -> bool {
        let is_user = |name: &String| {
            let parts = entry.user.strip_suffix(')').and_then(|user| user.split_once(" ("));
            entry.user == *name
                || parts.is_some_and(|(account, who)| name == account || name == who)
        };
        self.since.is_none_or(|since| entry.time >= since)
            && self.until.is_none_or(|until| entry.time < until)
            && self.user.as_ref().is_none_or(is_user)
            && self.action.as_ref().is_none_or(|action| glob::matches(action, &entry.action))
            && (!self.refused || entry.is_refusal())
    }
}

/// Words the user of a job as the log has users. Salt names root under sudo `sudo_alice`.
pub fn user_of_job(user: &str) -> String {
    user.strip_prefix("sudo_").map_or_else(|| user.into(), |person| format!("root ({person})"))
}
