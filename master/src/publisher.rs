//! The one writer of jobs. Minions drop a job whose serial does not rise, so numbering and sending
//! happen in a single step.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use bytes::Bytes;
use saltern_common::crypto::{PrivateKey, SealingKey};
use saltern_common::ipc::Keys;
use saltern_common::{Map, map, msgpack, zmtp};

use crate::members::ConnectionId;
use crate::net::Fanout;
use crate::shared::Shared;

pub(crate) struct Publisher {
    shared: Arc<Shared>,
    master_key: PrivateKey,
    publish_key: RefCell<SealingKey>,
    pub(crate) subscribers: Rc<Fanout>,
}

impl Publisher {
    pub(crate) fn new(shared: &Arc<Shared>, master_key: PrivateKey, keys: &Keys) -> Result<Self> {
        let publish_key = SealingKey::parse(keys.publish_key.expose())?.into();
        Ok(Self { shared: Arc::clone(shared), master_key, publish_key, subscribers: Rc::default() })
    }

    pub(crate) fn rotate(&self, keys: &Keys) -> Result<()> {
        self.publish_key.replace(SealingKey::parse(keys.publish_key.expose())?);
        Ok(())
    }

    pub(crate) fn publish(
        &self,
        mut job: Map,
        topics: Option<&[String]>,
        connections: &[ConnectionId],
    ) -> Result<()> {
        let running = self.shared.running();
        job.set("serial", self.shared.serial.fetch_add(1, Ordering::Relaxed) + 1);
        let sealed = self.publish_key.borrow().seal("", &msgpack::encode_map(&job))?;
        let mut envelope = map! { "enc" => "aes" };
        if running.config().sign_pub_messages {
            let algorithm = running.config().publish_signing_algorithm;
            envelope.extend(map! { "sig" => self.master_key.sign(&sealed, algorithm)?, "sig_algo" => algorithm.name() });
        }
        envelope.set("load", sealed);
        let frame = zmtp::message(&[msgpack::encode_map(&envelope)]);

        let overflowed = match topics
            .map(|topics| topics.iter().map(String::as_bytes).collect::<HashSet<_>>())
        {
            None => self.subscribers.send_to(connections, |_| Some([frame.clone()])),
            Some(topics) => self.subscribers.send_to(connections, |talk| {
                Some([zmtp::leading_frame(first_wanted(&talk.topics, &topics)?), frame.clone()])
            }),
        };
        self.shared.metrics.dropped("job").inc_by(overflowed);
        Ok(())
    }
}

fn first_wanted<'a>(wanted: &[Bytes], topics: &HashSet<&'a [u8]>) -> Option<&'a [u8]> {
    wanted.iter().find_map(|wanted| {
        if wanted.is_empty() { topics.iter().next() } else { topics.get(&wanted[..]) }.copied()
    })
}
