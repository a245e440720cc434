//! This master's standing in etcd, and the writes that only a leader may make.

use std::cell::{Cell, RefCell};

use saltern_cluster::{LeaseId, Records, Revision, Transaction};
use tokio::sync::watch;

use crate::format::v1::cluster::records::LEADER;
use crate::shared::{CommandError, Lead};

pub(crate) struct Agreement {
    pub(crate) records: Records,
    pub(crate) lead: Lead,
    pub(crate) lease: Cell<Option<LeaseId>>,
    /// Whether this master has been entered as alive since its start, which ends its leave.
    pub(crate) has_enlisted: Cell<bool>,
    /// Why the records cannot be followed, if they cannot.
    pub(crate) error: RefCell<Option<String>>,
    /// This master has taken up every change up to this revision.
    pub(crate) followed: Cell<Revision>,
    /// The revision of this master's latest write.
    pub(crate) written: Cell<Revision>,
    /// Until the first listing after an upgrade: the members' records that hold nothing new.
    pub(crate) members_known: Cell<Revision>,
    /// The term in which this master acts as the leader, if it does.
    pub(crate) acting: watch::Sender<Option<Revision>>,
}

impl Agreement {
    pub(super) fn new(records: Records, lead: Lead) -> Self {
        lead.give_up();
        Self {
            records,
            lead,
            lease: Cell::new(None),
            has_enlisted: Cell::new(false),
            error: Some("it has not answered yet".to_owned()).into(),
            followed: Cell::new(0),
            written: Cell::new(0),
            members_known: Cell::new(0),
            acting: watch::Sender::new(None),
        }
    }

    /// Returns the term, if this master leads just now.
    pub(crate) fn term(&self) -> Option<Revision> {
        self.acting.borrow().filter(|_| self.lead.is_held())
    }

    pub(crate) fn end_term(&self) {
        self.lead.give_up();
        self.acting.send_if_modified(|term| term.take().is_some());
    }

    pub(crate) fn require_etcd(&self) -> Result<(), CommandError> {
        self.error.borrow().as_ref().map_or(Ok(()), |cause| Err(CommandError::no_etcd(cause)))
    }

    /// Returns the revision of the changes, or `None` if a condition does not hold.
    pub(crate) async fn commit(
        &self,
        transaction: &Transaction,
    ) -> Result<Option<Revision>, CommandError> {
        self.require_etcd()?;
        let revision = self.records.commit(transaction).await.map_err(|cause| {
            CommandError::TimedOut(format!("etcd has not confirmed the change ({cause})"))
        })?;
        self.written.update(|written| written.max(revision.unwrap_or(0)));
        Ok(revision)
    }

    /// Makes the changes only if the term still stands in etcd. Any failure ends the term, because
    /// a write that has timed out may yet land, and only a new term shuts it out.
    pub(crate) async fn commit_as_leader(
        &self,
        term: Revision,
        mut transaction: Transaction,
    ) -> Result<(), CommandError> {
        let failure = match self.commit(transaction.if_at(LEADER, term)).await {
            Ok(Some(_)) => return Ok(()),
            Ok(None) => CommandError::Refused("another master has become the leader".into()),
            Err(error) => error,
        };
        if *self.acting.borrow() == Some(term) {
            self.end_term();
        }
        Err(failure)
    }
}
