//! Builds each part of the master with the handles that it uses, and starts their tasks.
//!
//! Only this module knows every part.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use saltern_common::lock;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use super::cluster;
use super::resources::Resources;
use crate::api::{Api, Handlers, Threads};
use crate::audit::{Audit, AuditEvents};
use crate::batches::{BatchEvents, Batches};
use crate::cluster::Cluster;
use crate::cluster::join::Joined;
use crate::duties::Duties;
use crate::events::OtherMasters;
use crate::events::{
    Bus, CacheRunners, EventReturners, EventSockets, EventStream, Reactor, Subscriber,
};
use crate::git::Fetcher;
use crate::hub::{self, Hub, Parts, Senders};
use crate::index::Index;
use crate::jobs::{Jobs, PillarRefresher, Publisher};
use crate::members::Members;
use crate::metrics::Metrics;
use crate::net::HttpCaller;
use crate::net::{Fanout, Listeners, Network, Outlets};
use crate::peers::Peers;
use crate::periodic::{Heartbeat, Housekeeping, JobExpiry, RootEvents};
use crate::python::{
    Calls, EngineKind, Engines, HostKeepAlive, PluginWatch, Python, ReturnerQueues,
};
use crate::reload::{FilesSeen, LastReload, Reloader, ReloaderThread, Reporter};
use crate::rollouts::Rollouts;
use crate::shared::Lead;
use crate::shared::{ConfigSource, LiveConfig, Running, UpgradeGate};
use crate::state::Store;
use crate::sys::dirs::private_dir;
use crate::sys::signals::Signals;
use crate::sys::tasks::TaskGroup;
use crate::tokens::Tokens;
use crate::workers::Processes;
use crate::workers::WorkerClient;
use crate::{control, http};

/// A master whose parts are built, and which serves nobody yet.
pub(super) struct Master {
    pub(super) source: ConfigSource,
    pub(super) hub: Hub,
    pub(super) parts: Rc<Parts>,
    senders: Senders,
    store: Store,
    tokens: Tokens,
    event_stream: EventStream,
    git: Fetcher,
    batch_events: BatchEvents,
    listeners: Listeners,
    http_connections: mpsc::Receiver<HttpCaller>,
    pub(super) cluster: Option<Rc<Cluster>>,
    /// The cluster takes this when it starts.
    joined: Option<Joined>,
    requests_of_others: cluster::Requests,
    /// These tasks run until the master is told to stop.
    pub(super) tasks: TaskGroup,
}

impl Master {
    pub(super) async fn assemble(
        source: ConfigSource,
        live: LiveConfig,
        metrics: Metrics,
        stop_request: CancellationToken,
        Resources { listeners, fds, store, rotator, remotes, joined }: Resources,
    ) -> Result<Self> {
        let (senders, inbox) = hub::channels();
        let gate = UpgradeGate::default();
        let tokens = Tokens::load(&store)?;
        let git = Fetcher::new(remotes, live.clone(), senders.events.clone());
        let lead = Lead::default();
        let python = python(&live, &metrics, &gate, &senders, &lead);
        let peers = cluster::peers(joined.as_ref(), &live, &metrics, lead)?;
        let stop = if peers.is_some() { CancellationToken::new() } else { stop_request.clone() };

        let event_sockets = EventSockets::new(live.clone(), metrics.clone());
        let batch_events = BatchEvents::new(metrics.clone(), gate.clone());
        let reactor = Reactor::new(live.clone(), metrics.clone());
        let audit = Audit::start(&live, &metrics, &gate)?;
        let index = Index::start(&live, &metrics, &senders.events)?;
        let event_stream = EventStream::default();
        let subscribers: Vec<Rc<dyn Subscriber>> = vec![
            event_sockets.clone(),
            Rc::new(batch_events.clone()),
            reactor.clone(),
            Rc::new(index.clone()),
            Rc::new(event_stream.clone()),
            Rc::new(AuditEvents(audit.clone())),
        ];
        let bus = bus(&live, &python, peers.clone(), subscribers);

        let keys = rotator.keys();
        let publish_port = Rc::<Fanout>::default();
        let serials = rotator.serials().clone();
        let publisher =
            Publisher::new(live.clone(), metrics.clone(), &keys, serials, publish_port.clone())?;
        let jobs = jobs(&live, &metrics, &gate, &bus, publisher, &peers);
        let refresher =
            PillarRefresher::new(live.clone(), senders.workers.clone(), senders.requests.clone());
        let (members, rollouts) = fleet(&live, &metrics, &store, &bus, &jobs, &senders.workers);

        let (outlets, http_connections) = outlets(&senders, publish_port, &members);
        let network = Network::new(live.clone(), metrics.clone(), stop.clone(), outlets);
        let socket_dir = private_dir(&live.running().config().sock_dir);
        let processes = Processes::listen(&socket_dir, senders.worker_events.clone()).await?;
        let parts = Rc::new(Parts {
            live,
            stop,
            stop_request,
            metrics,
            gate,
            fds,
            network,
            rotator: Arc::new(Mutex::new(rotator)),
            python,
            peers,
            bus,
            audit,
            index,
            seen_returns: Rc::default(),
            event_sockets,
            reactor,
            jobs,
            refresher,
            members,
            rollouts,
        });
        let hub = Hub::new(parts.clone(), inbox, processes, keys)?;
        let (cluster, requests_of_others) =
            cluster::assemble(&parts, &store, &tokens, &senders, joined.as_ref())?;
        Ok(Self {
            tasks: TaskGroup::new(&parts.stop),
            source,
            hub,
            parts,
            senders,
            store,
            tokens,
            event_stream,
            git,
            batch_events,
            listeners,
            http_connections,
            cluster,
            joined,
            requests_of_others,
        })
    }

    /// Reads what the master before this one has stored.
    pub(super) fn load_records(&self) -> Result<()> {
        self.parts.members.load(&lock(&self.parts.rotator).accepted())?;
        self.parts.rollouts.load()
    }

    pub(super) fn start_tasks(&mut self) -> Result<()> {
        if let (Some(cluster), Some(joined)) = (&self.cluster, self.joined.take()) {
            cluster.start(joined)?;
            spawn_local(cluster::stop_after_leave(Rc::clone(cluster), Rc::clone(&self.parts)));
        }
        let Parts { jobs, members, refresher, reactor, .. } = &*self.parts;
        // A single master stores the queued jobs in the members' record.
        let owner = members.clone();
        let cluster = self.cluster.clone();
        let save_queue = async move || match &cluster {
            Some(cluster) => cluster.claim_releasing().await,
            None => owner.save().await.is_ok(),
        };
        self.tasks.spawn_until_stopped(jobs.clone().run(save_queue));
        self.tasks.spawn_until_stopped(members.clone().run());
        let speaker = jobs.clone();
        let audit = self.parts.audit.clone();
        self.tasks
            .spawn_until_stopped(audit.run(self.parts.bus.clone(), move || speaker.is_speaker()));
        self.tasks.spawn_until_stopped(refresher.clone().run());

        // These go on during a stop, while the last requests are answered.
        spawn_local(jobs.clone().keep_writing());
        spawn_local(members.clone().keep_saved());
        spawn_local(reactor.clone().follow_map_file());
        self.parts.event_sockets.accept(&self.parts.fds, &self.parts.bus)?;
        Ok(self.start_periodic_threads()?)
    }

    fn start_periodic_threads(&self) -> io::Result<()> {
        let Parts { stop, gate, python, .. } = &*self.parts;

        let mut heartbeat = Heartbeat::new(self.senders.hub.clone(), stop.clone());
        self.repeat("health", move |running| heartbeat.run(running.config()))?;
        let mut housekeeping = Housekeeping::default();
        self.repeat("housekeeping", move |running| housekeeping.run(running.config()))?;
        let mut expiry = JobExpiry::default();
        self.repeat("expiry", move |running| expiry.run(running.config()))?;
        let mut root_events = RootEvents::new(gate.clone(), self.senders.events.clone());
        self.repeat("root events", move |running| root_events.run(running.config()))?;

        let rotator = self.parts.rotator.clone();
        let key_updates = self.senders.keys.clone();
        self.repeat("keys", move |running| lock(&rotator).watch(running.config(), &key_updates))?;

        let git = self.git.clone();
        self.tasks.repeat("remotes", move || git.fetch_due())?;
        let git = self.git.clone();
        self.tasks.repeat("git copies", move || git.mend_salts_copies())?;

        let mut plugin_watch = PluginWatch::new();
        self.repeat("plug-in watch", move |running| plugin_watch.run(running))?;
        let python = python.clone();
        let tasks = self.tasks.clone();
        let mut keep_alive = HostKeepAlive::new();
        self.repeat("plug-ins", move |running| {
            python.calls.start_waiting();
            python.engines.reconcile(&tasks)?;
            keep_alive.run(running)
        })
    }

    /// Repeats `step` on a thread of its own, each time with the generation that is then in force.
    fn repeat(
        &self,
        name: &'static str,
        mut step: impl FnMut(&Running) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let live = self.parts.live.clone();
        self.tasks.repeat(name, move || step(&live.running()))
    }

    /// Starts what only one master may do. In a cluster, that runs whenever this one leads.
    pub(super) fn start_duties(&self) -> io::Result<TaskGroup> {
        let stop = &self.parts.stop;
        let Some(peers) = &self.parts.peers else { return self.duties().start(stop) };
        let tasks = TaskGroup::new(stop);
        let terms = peers.agreement.acting.subscribe();
        tasks.spawn_until_stopped(self.duties().follow(terms, stop.clone()));
        Ok(tasks)
    }

    fn duties(&self) -> Duties {
        Duties {
            live: self.parts.live.clone(),
            rollouts: self.parts.rollouts.clone(),
            scheduler: self.parts.python.scheduler.clone(),
            rotator: self.parts.rotator.clone(),
            key_updates: self.senders.keys.clone(),
        }
    }

    /// Opens the master to minions, signals and commands, and returns the hub that serves them.
    pub(super) fn open(
        self,
        signals: Signals,
        binary: PathBuf,
        last_reload: LastReload,
        seen: &FilesSeen,
    ) -> Result<Hub> {
        let Self { source, parts, senders, git, .. } = self;
        let Parts { live, stop, metrics, gate, .. } = &*parts;
        parts.network.listen(&self.listeners);

        // A reload that was asked for before now has been waiting in its channel.
        let hub = senders.hub.clone();
        let reloader =
            Reloader::new(source.clone(), live.clone(), hub, git.clone(), self.listeners, seen);
        let reporter = Reporter {
            live: live.clone(),
            stop: stop.clone(),
            metrics: metrics.clone(),
            events: senders.events.clone(),
            last_reload: last_reload.clone(),
        };
        let reloader = ReloaderThread::spawn(reloader, reporter, signals, binary, seen)?;

        let handlers = Handlers {
            source,
            live: live.clone(),
            metrics: metrics.clone(),
            store: self.store,
            tokens: self.tokens.clone(),
            folds: Arc::default(),
            git,
            python: parts.python.clone(),
            bus: parts.bus.clone(),
            reactor: parts.reactor.clone(),
            audit: parts.audit.clone(),
            index: parts.index.clone(),
            jobs: parts.jobs.clone(),
            members: parts.members.clone(),
            rollouts: parts.rollouts.clone(),
            workers: senders.workers.clone(),
            hub: senders.hub,
            reloader,
            last_reload,
            threads: Threads::default(),
            dry_run: RefCell::default(),
            cluster: self.cluster,
            cluster_reload: Arc::default(),
            prepared: RefCell::default(),
        };
        let api = Api::start(handlers, gate.clone(), self.requests_of_others);
        control::serve(&parts.fds, &api)?;
        let front =
            http::Front { api, live: live.clone(), tokens: self.tokens, events: self.event_stream };
        http::spawn(front, self.http_connections)?;

        let batches = Batches {
            live: live.clone(),
            metrics: metrics.clone(),
            gate: gate.clone(),
            incoming: self.batch_events,
            events: senders.events,
            workers: senders.workers,
        };
        batches.start(&self.tasks)?;
        Ok(self.hub)
    }
}

/// Also returns the connections that are for the HTTP front.
fn outlets(
    senders: &Senders,
    publish_port: Rc<Fanout>,
    members: &Rc<Members>,
) -> (Outlets, mpsc::Receiver<HttpCaller>) {
    let (http, http_connections) = http::channel();
    let watcher = members.clone();
    (Outlets { requests: senders.requests.clone(), publish_port, watcher, http }, http_connections)
}

fn python(
    live: &LiveConfig,
    metrics: &Metrics,
    gate: &UpgradeGate,
    senders: &Senders,
    lead: &Lead,
) -> Python {
    let events = senders.events.clone();
    let replies = senders.python.clone();
    let calls = Calls::new(live.clone(), metrics.clone(), gate.clone(), events, replies);
    Python {
        returners: ReturnerQueues::new(live.clone(), metrics.clone(), gate.clone()),
        engines: Engines::new(EngineKind::Configured, live.clone(), calls.clone(), lead.clone()),
        scheduler: Engines::new(EngineKind::Scheduler, live.clone(), calls.clone(), lead.clone()),
        calls,
    }
}

fn bus(
    live: &LiveConfig,
    python: &Python,
    peers: Option<Rc<Peers>>,
    mut subscribers: Vec<Rc<dyn Subscriber>>,
) -> Bus {
    subscribers
        .push(Rc::new(EventReturners { live: live.clone(), queues: python.returners.clone() }));
    subscribers.push(Rc::new(CacheRunners(live.clone())));
    if let Some(peers) = peers {
        // This comes first, so that an event is passed on before those that it sets off.
        subscribers.insert(0, Rc::new(OtherMasters { live: live.clone(), peers }));
    }
    Bus::new(live.clone(), subscribers)
}

fn jobs(
    live: &LiveConfig,
    metrics: &Metrics,
    gate: &UpgradeGate,
    bus: &Bus,
    publisher: Publisher,
    peers: &Option<Rc<Peers>>,
) -> Rc<Jobs> {
    Jobs::new(live.clone(), metrics.clone(), gate.clone(), bus.clone(), publisher, peers.clone())
}

fn fleet(
    live: &LiveConfig,
    metrics: &Metrics,
    store: &Store,
    bus: &Bus,
    jobs: &Rc<Jobs>,
    workers: &WorkerClient,
) -> (Rc<Members>, Rc<Rollouts>) {
    let members = Members::new(live.clone(), store, bus.clone(), jobs.clone(), workers.clone());
    let rollouts = Rollouts::new(
        live.clone(),
        metrics.clone(),
        store,
        bus.clone(),
        jobs.clone(),
        workers.clone(),
        members.clone(),
    );
    (members, rollouts)
}
