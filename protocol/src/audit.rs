//! The answer to a request for the audit log.

use saltern_common::audit::{AuditEntry, AuditFilter};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntries {
    /// The oldest is first.
    pub entries: Vec<AuditEntry>,
    /// Whether older entries match too.
    pub more: bool,
    /// The other masters that could not be asked. What they did while this one was away is missing.
    pub unasked: Vec<String>,
}

impl AuditEntries {
    /// Keeps the newest of `entries`, up to the filter's limit, and each only once.
    pub fn newest(mut entries: Vec<AuditEntry>, filter: &AuditFilter) -> Self {
        entries.sort_by(|a, b| (a.time, &a.id).cmp(&(b.time, &b.id)));
        entries.dedup_by(|a, b| a.id == b.id);
        let surplus = entries.len().saturating_sub(filter.limit());
        Self { entries: entries.split_off(surplus), more: surplus > 0, unasked: Vec::new() }
    }
}
