//! The event bus. Every event is given to each [`Subscriber`] in turn, on the hub's thread.

mod cache_runners;
mod local_writer;
mod others;
mod reactor;
mod returners;
mod seen_returns;
pub(crate) mod sockets;
mod stream;

use std::rc::Rc;

use bytes::Bytes;
use saltern_common::Map;
use saltern_common::crypto::Secret;
use saltern_common::event::{self, Event};
use saltern_config::Config;

pub(crate) use cache_runners::CacheRunners;
pub(crate) use local_writer::LocalWriter;
pub(crate) use others::OtherMasters;
pub(crate) use reactor::{Reaction, Reactor};
pub(crate) use returners::EventReturners;
pub(crate) use seen_returns::SeenReturns;
pub(crate) use sockets::EventSockets;
pub(crate) use stream::{EventStream, StreamedEvent};

use crate::shared::LiveConfig;

/// In a cluster, the events whose tags begin like this say which master they are about.
const ABOUT_ONE_MASTER: [&str; 4] =
    ["saltern/reload/", "saltern/upgrade/", "saltern/master/leaving", "salt/fileserver/"];

#[derive(Clone)]
pub(crate) struct Bus {
    live: LiveConfig,
    subscribers: Rc<[Rc<dyn Subscriber>]>,
}

pub(crate) trait Subscriber {
    /// Takes one event. This must not block. It may fire further events on `bus`.
    fn receive(&self, event: &BusEvent<'_>, bus: &Bus);
}

/// Where an event came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The master fired it of its own accord.
    Master,
    /// It is an effect of a request from a minion or a command.
    Request,
    /// A local program wrote it to the bus's socket.
    Socket,
    /// It is an effect of the reaction to an event, which had this depth.
    Reaction { depth: u32 },
    /// Another master of the cluster fired it, and has seen to its reactions and its records.
    OtherMaster,
}

pub(crate) struct BusEvent<'a> {
    pub(crate) origin: Origin,
    /// The program that wrote it, if it came through the socket.
    pub(crate) writer: Option<&'a LocalWriter>,
    /// Root's key, if the `reactor` runner has sent that. It has been taken out of `body`.
    pub(crate) runner_key: Option<Secret>,
    /// The tag, unless the event is malformed.
    pub(crate) tag: Option<&'a str>,
    /// The packed event.
    pub(crate) body: Bytes,
    /// The packed event with the framing of the bus's sockets. It shares its bytes with `body`.
    pub(crate) frame: Bytes,
}

/// Returns an event as it travels on the bus.
pub(crate) fn pack(config: &Config, tag: &str, data: Map) -> Bytes {
    Event::new(tag, data).pack(config.saltern.salt_version, config.max_event_size.count())
}

impl Bus {
    pub(crate) fn new(live: LiveConfig, subscribers: Vec<Rc<dyn Subscriber>>) -> Self {
        Self { live, subscribers: subscribers.into() }
    }

    /// Fires an event of the master's own.
    pub(crate) fn fire(&self, tag: &str, mut data: Map) {
        let running = self.live.running();
        if let Some(cluster) = &running.config().saltern.cluster
            && ABOUT_ONE_MASTER.iter().any(|start| tag.starts_with(start))
        {
            data.set("master", &cluster.name);
        }
        self.relay(&pack(running.config(), tag, data), Origin::Master);
    }

    /// Passes on an event that is already packed.
    pub(crate) fn relay(&self, body: &[u8], origin: Origin) {
        self.pass_on(body, origin, None);
    }

    fn pass_on(&self, body: &[u8], origin: Origin, writer: Option<&LocalWriter>) {
        let tag = Event::tag_of(body);
        let (runner_key, packed) = reactor::take_key(&self.live, tag, body).unzip();
        let body = packed.as_deref().unwrap_or(body);
        let frame = event::frame(body);
        let event = BusEvent {
            origin,
            runner_key,
            writer,
            tag,
            body: frame.slice(frame.len() - body.len()..),
            frame,
        };
        for subscriber in self.subscribers.iter() {
            subscriber.receive(&event, self);
        }
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use std::cell::RefCell;

    use super::*;

    /// A subscriber that keeps the tag and the origin of every event.
    #[derive(Default)]
    pub(crate) struct Recorder(pub(crate) RefCell<Vec<(String, Origin)>>);

    impl Subscriber for Recorder {
        fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
            self.0.borrow_mut().push((event.tag.unwrap_or_default().into(), event.origin));
        }
    }

    pub(crate) fn recorded_bus(live: &LiveConfig) -> (Bus, Rc<Recorder>) {
        let recorder = Rc::new(Recorder::default());
        (Bus::new(live.clone(), vec![recorder.clone()]), recorder)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use saltern_common::Series;

    use super::testing::Recorder;
    use super::*;
    use crate::metrics::Metrics;
    use crate::shared::testing::live_config;

    #[test]
    fn every_subscriber_learns_the_origin_and_may_fire_an_event_of_its_own() {
        let (live, _root) = live_config("reactor: [{'app/*': [/srv/react.sls]}]");
        let recorder = Rc::new(Recorder::default());
        let reactor = Reactor::new(live.clone(), Metrics::new());
        let bus = Bus::new(live, vec![recorder.clone(), reactor.clone()]);

        let deep = Origin::Reaction { depth: 20 };
        bus.relay(&Event::new("app/again", Map::new()).pack(Series::V3008, 1000), deep);
        assert_eq!(
            *recorder.0.borrow(),
            [("app/again".into(), deep), ("saltern/reactor/loop".into(), Origin::Master)]
        );
        assert_eq!(reactor.next(Instant::now()).unwrap().depth, 21);
    }
}
