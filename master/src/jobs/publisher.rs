//! The one writer of jobs. Minions drop a job whose serial does not rise, so numbering and sending
//! are a single step.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::Result;
use bytes::Bytes;
use saltern_common::crypto::{PrivateKey, SealingKey};
use saltern_common::ipc::Keys;
use saltern_common::{map, msgpack, zmtp};

use super::rekeying::Outgoing;
use crate::keys::Serials;
use crate::metrics::Metrics;
use crate::net::Fanout;
use crate::shared::LiveConfig;

pub(crate) struct Publisher {
    live: LiveConfig,
    metrics: Metrics,
    serials: Serials,
    master_key: PrivateKey,
    publish_key: RefCell<SealingKey>,
    pub(super) publish_port: Rc<Fanout>,
}

impl Publisher {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        keys: &Keys,
        serials: Serials,
        publish_port: Rc<Fanout>,
    ) -> Result<Self> {
        let master_key = PrivateKey::parse(keys.master_pem.expose().as_bytes(), None)?;
        let publish_key = SealingKey::parse(keys.publish_key.expose())?.into();
        Ok(Self { live, metrics, serials, master_key, publish_key, publish_port })
    }

    pub(super) fn rotate(&self, keys: &Keys) -> Result<()> {
        self.publish_key.replace(SealingKey::parse(keys.publish_key.expose())?);
        Ok(())
    }

    pub(super) fn write(&self, Outgoing { job, topics, connections }: &Outgoing) -> Result<()> {
        if connections.is_empty() {
            return Ok(());
        }
        let frame = self.seal(job)?;
        let overflowed = match topics {
            None => self.publish_port.send_to(connections, |_| Some([frame.clone()])),
            Some(topics) => {
                let topics = topics.iter().map(String::as_bytes).collect();
                self.publish_port.send_to(connections, |subscriber| {
                    let topic = first_wanted(&subscriber.topics, &topics)?;
                    Some([zmtp::leading_frame(topic), frame.clone()])
                })
            }
        };
        self.metrics.dropped("job").inc_by(overflowed);
        Ok(())
    }

    /// Gives the job the next serial, and returns it sealed and signed as a ZMTP message.
    fn seal(&self, job: &[u8]) -> Result<Bytes> {
        let mut job = msgpack::decode_map(job)?;
        job.set("serial", self.serials.next());
        let sealed = self.publish_key.borrow().seal("", &msgpack::encode_map(&job))?;

        let running = self.live.running();
        let mut envelope = map! { "enc" => "aes" };
        if running.config().sign_pub_messages {
            let algorithm = running.config().publish_signing_algorithm;
            envelope.set("sig", self.master_key.sign(&sealed, algorithm)?);
            envelope.set("sig_algo", algorithm.name());
        }
        envelope.set("load", sealed);
        Ok(zmtp::message(&[msgpack::encode_map(&envelope)]))
    }
}

/// Returns the first of a job's `topics` that a subscriber wants. An empty subscription wants all.
fn first_wanted<'a>(wanted: &[Bytes], topics: &HashSet<&'a [u8]>) -> Option<&'a [u8]> {
    wanted.iter().find_map(|wanted| {
        let topic = if wanted.is_empty() { topics.iter().next() } else { topics.get(&wanted[..]) };
        topic.copied()
    })
}
