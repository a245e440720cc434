//! How a master becomes one of a cluster, at its start or after an upgrade. This waits for etcd.

mod identity;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use saltern_cluster::links::{Incoming, LinkSettings, Links};
use saltern_cluster::{ClusterSecret, Etcd, LeaseId, Records, Transaction, Unavailable};
use saltern_common::crypto::PrivateKey;
use saltern_config::Config;
use saltern_config::cluster::{ClusterSettings, MAX_MASTERS};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::masters::{Masters, is_leaving_for_good};
use crate::format::v1::cluster::records::{ALIVE, Identity, KEYRING, MASTERS, Master, SEEDED};
use crate::format::v1::cluster::{HandOver, Membership};
use crate::keys::KeyRotator;
use crate::peers::Connections;
use crate::state::{RecordKind, Store};
use crate::sys::inherited_fds::InheritedFds;

pub(super) const MEMBERSHIP: RecordKind =
    RecordKind { name: "cluster", version: 1, if_lost: "this master joins its cluster anew" };
/// The name of the listener among the inherited descriptors.
const LISTENER: &str = "cluster";
const EXIT_TIME: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A change is tried this often while other masters' changes get in its way.
pub(super) const TRIES: usize = 10;
/// How many messages of each lane may wait for this master. Those of two lanes can be large.
const INBOX_SIZES: [usize; 3] = [1024, 4, 4];

/// A master on its way in.
pub(crate) struct Joining {
    settings: ClusterSettings,
    runtime: Handle,
    secret: ClusterSecret,
    records: Records,
    /// Whether etcd has answered since the start.
    has_etcd: bool,
}

pub(crate) struct Joined {
    pub(crate) connections: Connections,
    pub(super) runtime: Handle,
    pub(super) inboxes: [mpsc::Receiver<Incoming>; 3],
    pub(super) identity: Identity,
    /// Whether the start has brought a publish key that this master did not have.
    pub(super) has_new_keyring: bool,
}

/// This is done before root is given up, like the binding of the other ports.
pub(crate) fn bind(fds: &mut InheritedFds, config: &Config) -> Result<()> {
    let Some(ClusterSettings { listen, .. }) = &config.saltern.cluster else { return Ok(()) };
    // The master before this one may not have finished exiting.
    let began = Instant::now();
    let mut bound = TcpListener::bind(listen);
    while bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        && began.elapsed() < EXIT_TIME
    {
        thread::sleep(RETRY_DELAY / 10);
        bound = TcpListener::bind(listen);
    }
    let listener = bound.with_context(|| {
        format!("`saltern.cluster.listen`: cannot listen on {listen}; free it, or choose another")
    })?;
    fds.keep(LISTENER, listener);
    Ok(())
}

/// Notes that a master which has been in a cluster starts without one.
pub(crate) fn note_running_alone(store: &Store) {
    let record = store.record::<Membership>(MEMBERSHIP);
    if let Some(before) = record.peek().filter(|before| !before.has_run_alone)
        && let Err(error) =
            record.put_if(record.revision(), &Membership { has_run_alone: true, ..before })
    {
        log::warn!("cannot note that this master has left its cluster: {error}");
    }
}

/// Fails if the files that the settings name could not be used.
pub(crate) fn check_files(settings: &ClusterSettings) -> Result<ClusterSecret> {
    saltern_cluster::check_tls(&settings.etcd.tls).context("its `tls` cannot be used")?;
    ClusterSecret::read(&settings.secret_file).context("its `secret_file` cannot be used")
}

impl Joining {
    pub(crate) fn begin(config: &Config) -> Result<Option<Self>> {
        let Some(settings) = config.saltern.cluster.clone() else { return Ok(None) };
        let secret = check_files(&settings).context("`saltern.cluster`")?;
        Self::new(settings, secret).map(Some)
    }

    /// Starts the thread on which etcd's connection and the links run.
    fn new(settings: ClusterSettings, secret: ClusterSecret) -> Result<Self> {
        let own = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = own.handle().clone();
        let run = move || own.block_on(std::future::pending::<()>());
        thread::Builder::new().name("cluster".into()).spawn(run)?;
        let etcd = Etcd::new(&settings.etcd, runtime.clone());
        let records = Records::new(etcd, &settings.prefix, &secret)?;
        Ok(Self { settings, runtime, secret, records, has_etcd: false })
    }

    /// Takes a slot and the keyring, and opens the links.
    pub(crate) fn finish(
        self,
        config: &Config,
        store: &Store,
        fds: &InheritedFds,
        rotator: &mut KeyRotator,
    ) -> Result<Joined> {
        let before = self.membership(store)?;
        let own_key = rotator.keys().publish_key;
        let registered = if self.has_etcd {
            self.runtime.block_on(self.register(rotator, before.as_ref())).map(Some)
        } else {
            Ok(None)
        };
        let membership = match (registered, before) {
            (Ok(Some(membership)), _) | (Ok(None), Some(membership)) => membership,
            (Err(error), Some(membership)) if error.is::<Unavailable>() => membership,
            (Err(error), _) => return Err(error.context("cannot join the cluster")),
            (Ok(None), None) => bail!("etcd must answer when a master first joins its cluster"),
        };
        let record = store.record(MEMBERSHIP);
        if let Err(error) = record.put_if(record.revision(), &membership) {
            log::error!("this master will need etcd for its next start: {error}");
        }
        let mut joined = self.open(config, fds, rotator, membership.slot, None)?;
        joined.has_new_keyring = !own_key.is(rotator.keys().publish_key.expose().as_bytes());
        for (name, address) in &membership.addresses {
            joined.connections.links.connect(name, address);
        }
        Ok(joined)
    }

    async fn register(
        &self,
        rotator: &mut KeyRotator,
        before: Option<&Membership>,
    ) -> Result<Membership> {
        if before.is_some_and(|before| before.has_run_alone) {
            self.ensure_records_are_current().await?;
        }
        let (slot, masters) = self.take_slot().await?;
        let mut seed = Transaction::default();
        self.records.commit(seed.if_at(KEYRING, 0).put(KEYRING, &rotator.shared_ring())).await?;
        let agreed = self.records.get(KEYRING).await?.context("the keyring has gone")?.decode()?;
        if before.is_none() || rotator.is_behind(&agreed) {
            rotator.adopt(&agreed)?;
        }
        Ok(Membership {
            name: self.settings.name.clone(),
            slot,
            has_run_alone: false,
            addresses: masters.addresses(&self.settings.name),
            in_step: before.map(|before| before.in_step.clone()).unwrap_or_default(),
        })
    }

    /// While this master ran alone, it may have sent the queued jobs that etcd still has.
    async fn ensure_records_are_current(&self) -> Result<()> {
        if self.records.get(SEEDED).await?.is_none() {
            return Ok(());
        }
        ensure!(
            !self.records.list(ALIVE).await?.0.is_empty(),
            "this master has run alone since etcd's records were written, and they would undo its \
             work; run `etcdctl del --prefix {}` so that it fills etcd anew, or start another \
             master first",
            self.settings.prefix
        );
        log::warn!(
            "the leaves, tags, queued jobs and rollouts of the cluster replace this master's own"
        );
        Ok(())
    }

    async fn take_slot(&self) -> Result<(u32, Masters)> {
        let ClusterSettings { name, advertise, .. } = &self.settings;
        for _ in 0..TRIES {
            let (listed, revision) = self.records.list(MASTERS).await?;
            let (alive, _) = self.records.list(ALIVE).await?;
            let masters = Masters::of(listed.iter().chain(&alive));
            if let Some(address) = masters.running_at(name).filter(|address| *address != advertise)
            {
                bail!(
                    "a master named {name} is running at {address}; give this one another `name`"
                );
            }
            let Some(slot) = masters.slot_for(name) else {
                bail!(
                    "a cluster has at most {MAX_MASTERS} masters; remove one with \
                     `saltern cluster leave NAME --permanent`"
                );
            };
            // A master that has left for good joins as a new one.
            let before = masters.record(name).filter(|record| !is_leaving_for_good(record));
            let record =
                Master { address: advertise.clone(), slot, ..before.cloned().unwrap_or_default() };
            let mut entry = Transaction::default();
            entry.if_unchanged_since(MASTERS, revision).put(&format!("{MASTERS}{name}"), &record);
            if self.records.commit(&entry).await?.is_some() {
                return Ok((slot, masters));
            }
        }
        bail!("the list of masters in etcd keeps changing")
    }

    /// Takes up the links of the binary before this one, and waits for nothing.
    pub(crate) fn resume(
        config: &Config,
        fds: &InheritedFds,
        rotator: &KeyRotator,
        packed: &HandOver,
    ) -> Result<Joined> {
        let settings = config.saltern.cluster.clone().context("the settings have no cluster")?;
        let own = Self::new(settings, packed.secret.clone())?;
        if let Some(lease) = packed.lease {
            own.runtime.spawn(renew_while_arriving(own.records.etcd.clone(), lease));
        }
        own.open(config, fds, rotator, packed.slot, Some(packed))
    }

    fn open(
        self,
        config: &Config,
        fds: &InheritedFds,
        rotator: &KeyRotator,
        slot: u32,
        packed: Option<&HandOver>,
    ) -> Result<Joined> {
        let serials = rotator.serials();
        serials.keep_up_with(serials.latest().max(Timestamp::now().as_microsecond() as u64));
        let identity = self.identity(config, rotator.keys().master_pem)?;
        let public =
            PrivateKey::parse(identity.master_pem.expose().as_bytes(), None)?.public_pem()?;
        let [control, data, catch_up] = INBOX_SIZES.map(mpsc::channel);
        let Self { settings, runtime, secret, records, .. } = self;
        let link_settings = LinkSettings {
            name: &settings.name,
            address: &settings.advertise,
            secret: &secret,
            identity: &[settings.prefix.as_bytes(), public.as_bytes()].concat(),
            consumers: [control.0, data.0, catch_up.0],
        };
        let stored = packed.map(|packed| packed.links.clone());
        let links = Links::start(link_settings, fds.duplicate(LISTENER)?.into(), stored, &runtime)?;
        Ok(Joined {
            connections: Connections { name: settings.name, slot, links, records, secret },
            runtime,
            inboxes: [control.1, data.1, catch_up.1],
            identity,
            has_new_keyring: false,
        })
    }

    /// What was stored under another name does not count.
    fn membership(&self, store: &Store) -> Result<Option<Membership>> {
        let (stored, _) = store.record::<Membership>(MEMBERSHIP).get()?;
        Ok(stored.filter(|stored| stored.name == self.settings.name))
    }
}

/// The hub renews the lease again as soon as a worker is ready, which takes up to a few seconds.
async fn renew_while_arriving(etcd: Etcd, lease: LeaseId) {
    for _ in 0..16 {
        let _ = etcd.renew(lease).await;
        tokio::time::sleep(RETRY_DELAY).await;
    }
}
