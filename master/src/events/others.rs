//! Passes this master's events to the other masters of its cluster.

use std::rc::Rc;

use saltern_common::Jid;
use saltern_store::JobCache;

use super::{Bus, BusEvent, Origin, Subscriber};
use crate::peers::Peers;
use crate::shared::LiveConfig;

pub(crate) struct OtherMasters {
    pub(crate) live: LiveConfig,
    pub(crate) peers: Rc<Peers>,
}

impl Subscriber for OtherMasters {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        if event.origin == Origin::OtherMaster {
            return;
        }
        // Salt's own code stores a runner's result, and fires this event afterwards.
        if let Some(jid) = event.tag.and_then(jid_of_finished_run) {
            let running = self.live.running();
            let cache = JobCache::new(&running.config().cachedir, running.config().hash_type);
            self.peers.copier.send_whole_job(cache, jid);
        }
        self.peers.copier.send_event(event.body.clone());
    }
}

fn jid_of_finished_run(tag: &str) -> Option<Jid> {
    let rest = tag.strip_prefix("salt/run/").or_else(|| tag.strip_prefix("salt/wheel/"))?;
    Jid::parse(rest.strip_suffix("/ret")?)
}
