//! Seals and signs jobs on a thread of its own, because a signature takes most of a millisecond.

use std::sync::{Arc, OnceLock};
use std::{io, thread};

use anyhow::Result;
use bytes::Bytes;
use crossbeam_channel::Sender;
use saltern_common::crypto::{PrivateKey, SealingKey, Signing};
use saltern_common::{map, msgpack, zmtp};
use tokio::sync::Notify;

pub(super) struct Signer {
    master_key: Arc<PrivateKey>,
    /// This needs no bound of its own, because the publisher's backlog has one.
    jobs: Sender<Arc<Sealing>>,
}

/// One job, and all that it is to be sealed with.
pub(super) struct Sealing {
    pub(super) job: Bytes,
    pub(super) serial: u64,
    pub(super) publish_key: SealingKey,
    /// With `None`, the job is not signed.
    pub(super) algorithm: Option<Signing>,
    /// The job as a ZMTP message, once it is sealed.
    pub(super) frame: OnceLock<Result<Bytes>>,
}

impl Signer {
    /// The thread notifies `sealed` after each job, and ends when the signer is dropped.
    pub(super) fn start(master_key: PrivateKey, sealed: Arc<Notify>) -> io::Result<Self> {
        let master_key = Arc::new(master_key);
        let (jobs, waiting) = crossbeam_channel::unbounded::<Arc<Sealing>>();
        let key = Arc::clone(&master_key);
        thread::Builder::new().name("signer".into()).spawn(move || {
            for sealing in waiting {
                sealing.frame.get_or_init(|| sealing.seal(&key));
                sealed.notify_one();
            }
        })?;
        Ok(Self { master_key, jobs })
    }

    pub(super) fn submit(&self, sealing: Arc<Sealing>) {
        let _ = self.jobs.send(sealing);
    }

    /// Seals a job on the caller's thread, unless the signer has got to it.
    pub(super) fn seal_now(&self, sealing: &Sealing) {
        sealing.frame.get_or_init(|| sealing.seal(&self.master_key));
    }
}

impl Sealing {
    fn seal(&self, master_key: &PrivateKey) -> Result<Bytes> {
        let mut job = msgpack::decode_map(&self.job)?;
        job.set("serial", self.serial);
        let sealed = self.publish_key.seal("", &msgpack::encode_map(&job))?;

        let mut envelope = map! { "enc" => "aes" };
        if let Some(algorithm) = self.algorithm {
            envelope.set("sig", master_key.sign(&sealed, algorithm)?);
            envelope.set("sig_algo", algorithm.name());
        }
        envelope.set("load", sealed);
        Ok(zmtp::message(&[msgpack::encode_map(&envelope)]))
    }
}
