//! Builds [`Jobs`] for a unit test, with no connection to write to.

use std::rc::Rc;

use saltern_common::crypto::{PrivateKey, SealingKey};
use saltern_common::ipc::Keys;

use super::{Jobs, Publisher};
use crate::events::Bus;
use crate::keys::Serials;
use crate::metrics::Metrics;
use crate::shared::{LiveConfig, UpgradeGate};

pub(crate) fn jobs(live: &LiveConfig, bus: &Bus) -> Rc<Jobs> {
    let keys = Keys {
        master_pem: PrivateKey::generate(2048).unwrap().pem(None).unwrap(),
        publish_key: SealingKey::generate().unwrap().key_string(),
        session_secret: SealingKey::generate().unwrap().key_string(),
        epoch: 1,
    };
    let metrics = Metrics::new();
    let publisher =
        Publisher::new(live.clone(), metrics.clone(), &keys, Serials::default(), Rc::default());
    Jobs::new(live.clone(), metrics, UpgradeGate::default(), bus.clone(), publisher.unwrap(), None)
}
