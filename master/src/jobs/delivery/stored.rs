//! Turns a [`Delivery`] into the structs of the hand-over, and back.

use saltern_common::MinionId;

use super::{Arrival, Delivery, HeldJob, Proxy, Unidentified};
use crate::format::v1::jobs as wire;

impl Delivery {
    pub(in crate::jobs) fn with_queued(queued: Vec<wire::HeldJob>) -> Self {
        let mut delivery = Self::default();
        for wire::HeldJob { job, until, is_queued, minions, proxies } in queued {
            delivery.held.insert(HeldJob { job, until, is_queued, minions, proxies });
        }
        delivery
    }

    pub(in crate::jobs) fn pack(&self) -> wire::Delivery {
        let mut packed = wire::Delivery {
            next_id: self.next_id,
            identified: self.identified.clone(),
            by_minion: self.by_minion.clone(),
            held: self.held.iter().map(|(_, held)| pack_job(held)).collect(),
            ..wire::Delivery::default()
        };
        for (id, connection) in self.unidentified.iter() {
            let connection = wire::Unidentified {
                opened: connection.opened,
                secret: connection.secret.clone(),
                next_probe: connection.next_probe,
                probes_sent: connection.probes_sent,
            };
            packed.unidentified.insert(*id, connection);
        }
        for (id, Proxy { secret, minions }) in &self.proxies {
            let proxy = wire::Proxy { secret: secret.clone(), minions: minions.clone() };
            packed.proxies.insert(*id, proxy);
        }
        for (minion, arrival) in &self.arriving {
            packed.arriving.insert(minion.clone(), (arrival.signed_in, arrival.first_connection));
        }
        packed
    }

    pub(in crate::jobs) fn unpack(packed: wire::Delivery) -> Self {
        let mut delivery = Self {
            next_id: packed.next_id,
            identified: packed.identified,
            by_minion: packed.by_minion,
            ..Self::with_queued(packed.held)
        };
        for (id, connection) in packed.unidentified {
            let wire::Unidentified { opened, secret, next_probe, probes_sent } = connection;
            let connection = Unidentified { opened, secret, next_probe, probes_sent };
            delivery.unidentified.insert(id, connection);
        }
        for (id, wire::Proxy { secret, minions }) in packed.proxies {
            delivery.proxies.insert(id, Proxy { secret, minions });
        }
        for (minion, (signed_in, first_connection)) in packed.arriving {
            delivery.arriving.insert(minion, Arrival { signed_in, first_connection });
        }
        let waits = |minion: &&MinionId| delivery.held.of(minion).next().is_some();
        delivery.back = delivery.by_minion.keys().filter(waits).cloned().collect();
        delivery
    }
}

fn pack_job(held: &HeldJob) -> wire::HeldJob {
    wire::HeldJob {
        job: held.job.clone(),
        until: held.until,
        is_queued: held.is_queued,
        minions: held.minions.clone(),
        proxies: held.proxies.clone(),
    }
}
