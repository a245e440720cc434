//! The cluster's records in etcd.
//!
//! Each value is msgpack, sealed together with its name. So whoever can read etcd learns only
//! names, and whoever can write there cannot forge a record or pass one off as another.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use saltern_common::crypto::SealingKey;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::etcd::{Watch, wire};
use crate::{ClusterSecret, Etcd, LeaseId, Revision, Unavailable};

/// The version of the records' layout, which is part of each key.
const VERSION: &str = "v1/";
const PAGE_SIZE: i64 = 500;
/// By default, etcd takes 128 operations and 1.5 MiB at once.
const MAX_OPERATIONS: usize = 100;
const MAX_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Records {
    pub etcd: Etcd,
    prefix: Arc<str>,
    key: SealingKey,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub name: String,
    /// The revision of its last change.
    pub revision: Revision,
    pub lease: LeaseId,
    /// This is `None` if the record was not sealed with this cluster's secret.
    pub value: Option<Bytes>,
}

/// Changes that are made all together, if all their conditions hold.
#[derive(Default)]
pub struct Transaction {
    conditions: Vec<Condition>,
    operations: Vec<Operation>,
    bytes: usize,
}

enum Condition {
    At(String, Revision),
    Exists(String),
    UnchangedSince(String, Revision),
}

enum Operation {
    Put(String, Vec<u8>, LeaseId),
    Delete(String),
    DeleteUnder(String),
}

impl Record {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        let name = &self.name;
        let value = self.value.as_ref().with_context(|| {
            format!("the record `{name}` in etcd is sealed with another secret, or is damaged")
        })?;
        rmp_serde::from_slice(value)
            .ok()
            .with_context(|| format!("the record `{name}` in etcd is from a much newer saltern"))
    }
}

impl Transaction {
    /// The record must be at this revision, which is 0 for one that does not exist.
    pub fn if_at(&mut self, name: &str, revision: Revision) -> &mut Self {
        self.conditions.push(Condition::At(name.into(), revision));
        self
    }

    pub fn if_exists(&mut self, name: &str) -> &mut Self {
        self.conditions.push(Condition::Exists(name.into()));
        self
    }

    /// No record under `prefix` may have been written after `revision`.
    pub fn if_unchanged_since(&mut self, prefix: &str, revision: Revision) -> &mut Self {
        self.conditions.push(Condition::UnchangedSince(prefix.into(), revision));
        self
    }

    pub fn put(&mut self, name: &str, value: &impl Serialize) -> &mut Self {
        self.put_leased(name, value, 0)
    }

    /// The record is deleted when the lease ends.
    pub fn put_leased(&mut self, name: &str, value: &impl Serialize, lease: LeaseId) -> &mut Self {
        let value = rmp_serde::to_vec_named(value).expect("records always serialize");
        self.bytes += value.len();
        self.operations.push(Operation::Put(name.into(), value, lease));
        self
    }

    pub fn delete(&mut self, name: &str) -> &mut Self {
        self.operations.push(Operation::Delete(name.into()));
        self
    }

    pub fn delete_under(&mut self, prefix: &str) -> &mut Self {
        self.operations.push(Operation::DeleteUnder(prefix.into()));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Whether further changes belong in another transaction.
    pub fn is_full(&self) -> bool {
        self.operations.len() >= MAX_OPERATIONS || self.bytes >= MAX_BYTES
    }
}

impl Records {
    pub fn new(etcd: Etcd, prefix: &str, secret: &ClusterSecret) -> Result<Self> {
        Ok(Self { etcd, prefix: format!("{prefix}{VERSION}").into(), key: secret.records_key()? })
    }

    pub async fn get(&self, name: &str) -> Result<Option<Record>, Unavailable> {
        let request = wire::RangeRequest { key: self.key_of(name), ..Default::default() };
        Ok(self.etcd.range(request).await?.kvs.first().map(|stored| self.open(stored)))
    }

    /// Returns the records under `prefix` in the order of their names, as they were at the revision
    /// that it returns too.
    pub async fn list(&self, prefix: &str) -> Result<(Vec<Record>, Revision), Unavailable> {
        let mut request = wire::RangeRequest {
            key: self.key_of(prefix),
            range_end: self.end_of(prefix),
            limit: PAGE_SIZE,
            revision: 0,
        };
        let mut records = Vec::new();
        loop {
            let page = self.etcd.range(request.clone()).await?;
            if request.revision == 0 {
                request.revision = page.header.unwrap_or_default().revision;
            }
            records.extend(page.kvs.iter().map(|stored| self.open(stored)));
            match page.kvs.last() {
                Some(last) if page.more => request.key = [&last.key[..], b"\0"].concat().into(),
                _ => return Ok((records, request.revision)),
            }
        }
    }

    /// Returns the revision of the changes, or `None` if a condition does not hold.
    pub async fn commit(&self, transaction: &Transaction) -> Result<Option<Revision>, Unavailable> {
        let compare = transaction.conditions.iter().map(|each| self.compare(each)).collect();
        let success = transaction.operations.iter().map(|each| self.operation(each));
        let request = wire::TxnRequest { compare, success: success.collect::<Result<_, _>>()? };
        let response = self.etcd.txn(request).await?;
        Ok(response.succeeded.then(|| response.header.unwrap_or_default().revision))
    }

    pub(crate) async fn watch_after(&self, revision: Revision) -> Result<Watch, Unavailable> {
        let all = wire::WatchCreateRequest {
            key: self.key_of(""),
            range_end: self.end_of(""),
            start_revision: revision + 1,
        };
        self.etcd.watch(all).await
    }

    pub(crate) fn open(&self, stored: &wire::KeyValue) -> Record {
        let name = stored.key.get(self.prefix.len()..).unwrap_or_default();
        let name = String::from_utf8_lossy(name).into_owned();
        Record {
            value: self.key.open(&binding(&name), &stored.value).ok().map(Bytes::from),
            name,
            revision: stored.mod_revision,
            lease: stored.lease,
        }
    }

    fn compare(&self, condition: &Condition) -> wire::Compare {
        let (name, range_end, result, revision) = match condition {
            Condition::At(name, revision) => (name, Bytes::new(), wire::EQUAL, *revision),
            Condition::Exists(name) => (name, Bytes::new(), wire::GREATER, 0),
            Condition::UnchangedSince(prefix, revision) => {
                (prefix, self.end_of(prefix), wire::LESS, revision + 1)
            }
        };
        wire::Compare {
            result,
            target: wire::MOD_REVISION,
            key: self.key_of(name),
            mod_revision: Some(revision),
            range_end,
        }
    }

    fn operation(&self, operation: &Operation) -> Result<wire::RequestOp, Unavailable> {
        let delete = |name, range_end| wire::RequestOp {
            put: None,
            delete_range: Some(wire::DeleteRangeRequest { key: self.key_of(name), range_end }),
        };
        Ok(match operation {
            Operation::Delete(name) => delete(name, Bytes::new()),
            Operation::DeleteUnder(prefix) => delete(prefix, self.end_of(prefix)),
            Operation::Put(name, value, lease) => {
                let sealed = self.key.seal(&binding(name), value);
                let value = sealed.map_err(|error| Unavailable(error.to_string()))?.into();
                let put = wire::PutRequest { key: self.key_of(name), value, lease: *lease };
                wire::RequestOp { put: Some(put), delete_range: None }
            }
        })
    }

    fn key_of(&self, name: &str) -> Bytes {
        format!("{}{name}", self.prefix).into()
    }

    /// No text in UTF-8 has the byte 0xff, so this key follows all that begin with `prefix`.
    fn end_of(&self, prefix: &str) -> Bytes {
        [&self.key_of(prefix)[..], b"\xff"].concat().into()
    }
}

/// The end mark keeps a record from opening under a shorter name.
fn binding(name: &str) -> String {
    format!("{name}\0")
}
