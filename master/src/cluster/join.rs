//! How a master becomes one of a cluster, at its start or after an upgrade. This waits for etcd.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use saltern_cluster::links::{Incoming, LinkSettings, Links};
use saltern_cluster::{ClusterSecret, Etcd, LeaseId, Records, Transaction, Unavailable};
use saltern_common::crypto::{self, PrivateKey, Secret};
use saltern_config::Config;
use saltern_config::cluster::{ClusterSettings, MAX_MASTERS};
use saltern_store::disk::{self, Draft, SHARED_FILE};
use saltern_store::master_key;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::masters::Masters;
use crate::format::cluster::records::{ALIVE, IDENTITY, Identity, KEYRING, MASTERS, Master};
use crate::format::cluster::{HandOver, Membership};
use crate::keys::KeyRotator;
use crate::peers::Connections;
use crate::state::{RecordKind, Store};
use crate::sys::inherited_fds::InheritedFds;

pub(super) const MEMBERSHIP: RecordKind =
    RecordKind { name: "cluster", version: 1, if_lost: "this master joins its cluster anew" };
/// The name of the listener among the inherited descriptors.
const LISTENER: &str = "cluster";
/// A master that has never joined waits this long for etcd.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A change is tried this often while other masters' changes get in its way.
pub(super) const TRIES: usize = 10;
const PRIVATE_KEY_MODE: u32 = 0o400;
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
}

/// This is done before root is given up, like the binding of the other ports.
pub(crate) fn bind(fds: &mut InheritedFds, config: &Config) -> Result<()> {
    let Some(ClusterSettings { listen, .. }) = &config.saltern.cluster else { return Ok(()) };
    let listener = TcpListener::bind(listen).with_context(|| {
        format!("`saltern.cluster.listen`: cannot listen on {listen}; free it, or choose another")
    })?;
    fds.keep(LISTENER, listener);
    Ok(())
}

/// Fails if the files that the settings name could not be used.
pub(crate) fn check_files(settings: &ClusterSettings) -> Result<ClusterSecret> {
    saltern_cluster::check_tls(&settings.etcd.tls).context("its `tls` cannot be used")?;
    ClusterSecret::read(&settings.secret_file).context("its `secret_file` cannot be used")
}

impl Joining {
    /// Starts the thread on which etcd's connection and the links run.
    pub(crate) fn begin(config: &Config) -> Result<Option<Self>> {
        let Some(settings) = config.saltern.cluster.clone() else { return Ok(None) };
        let secret = check_files(&settings).context("`saltern.cluster`")?;
        let own = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = own.handle().clone();
        let run = move || own.block_on(std::future::pending::<()>());
        thread::Builder::new().name("cluster".into()).spawn(run)?;
        let etcd = Etcd::new(&settings.etcd, runtime.clone());
        let records = Records::new(etcd, &settings.prefix, &secret)?;
        Ok(Some(Self { settings, runtime, secret, records, has_etcd: false }))
    }

    /// Gives this master the cluster's key, or the cluster this master's. A master that has another
    /// key is refused before anything of it is touched.
    pub(crate) fn agree_on_identity(&mut self, config: &Config, store: &Store) -> Result<()> {
        let has_joined = self.membership(store)?.is_some();
        let own = master_key::load(&config.pki_dir, "master", config.key_pass.as_ref())?;
        let began = Instant::now();
        let identity = loop {
            match self.runtime.block_on(self.find_or_seed(config, own.as_ref())) {
                Err(error) if error.is::<Unavailable>() && has_joined && own.is_some() => {
                    log::error!("starting without etcd: {error}");
                    return Ok(());
                }
                Err(error) if error.is::<Unavailable>() => ensure!(
                    began.elapsed() < FIRST_CONTACT,
                    "etcd must answer when a master first joins its cluster: {error}"
                ),
                found => break found?,
            }
            thread::sleep(RETRY_DELAY);
        };
        let agreed = PrivateKey::parse(identity.master_pem.expose().as_bytes(), None)?;
        match own {
            Some(own) => ensure_same_key(config, &own, &agreed)?,
            None => {
                let pem = agreed.pem(config.key_pass.as_ref())?;
                add_file(&config.pki_dir.join("master.pem"), &pem)?;
            }
        }
        for (name, content) in identity.signing_files.iter().filter(|(name, _)| !name.contains('/'))
        {
            add_file(&config.pki_dir.join(name), content)?;
        }
        self.has_etcd = true;
        Ok(())
    }

    async fn find_or_seed(&self, config: &Config, own: Option<&PrivateKey>) -> Result<Identity> {
        for _ in 0..TRIES {
            if let Some(record) = self.records.get(IDENTITY).await? {
                ensure!(
                    record.value.is_some(),
                    "the cluster under {} in etcd has another secret than {}; copy that file from \
                     one of its masters, or choose another `saltern.cluster.prefix`",
                    self.settings.prefix,
                    self.settings.secret_file.display()
                );
                return record.decode();
            }
            let master_pem = match own {
                Some(own) => own.pem(None)?,
                None => PrivateKey::generate(config.keysize.count() as u32)?.pem(None)?,
            };
            if config.master_sign_pubkey && !config.master_use_pubkey_signature {
                let passphrase = config.signing_key_pass.as_ref();
                let bits = config.keysize.count() as u32;
                let name = &config.master_sign_key_name;
                master_key::load_or_create(&config.pki_dir, name, passphrase, bits)?;
            }
            let identity = self.identity(config, master_pem)?;
            let mut seed = Transaction::default();
            if self
                .records
                .commit(seed.if_at(IDENTITY, 0).put(IDENTITY, &identity))
                .await?
                .is_some()
            {
                log::info!("this master is the first of its cluster");
                return Ok(identity);
            }
        }
        bail!("the cluster's identity in etcd keeps changing")
    }

    fn identity(&self, config: &Config, master_pem: Secret) -> Result<Identity> {
        let mut signing_files = BTreeMap::new();
        let pair = ["pem", "pub"].map(|suffix| format!("{}.{suffix}", config.master_sign_key_name));
        let is_for_signing = |name: &String| {
            pair.contains(name)
                || name.ends_with("_pubkey_signature")
                || config.master_pubkey_signature.as_ref() == Some(name)
        };
        for name in disk::list(&config.pki_dir)?.into_iter().filter(is_for_signing) {
            let content = disk::read_text(&config.pki_dir.join(&name))?.unwrap_or_default();
            signing_files.insert(name, Secret::new(content));
        }
        Ok(Identity { master_pem, signing_files, seeder: self.settings.name.clone() })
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
        let joined = self.open(config, fds, rotator, membership.slot, None)?;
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
            addresses: masters.addresses(&self.settings.name),
            in_step: before.map(|before| before.in_step.clone()).unwrap_or_default(),
        })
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
            let before = masters.record(name).cloned().unwrap_or_default();
            let leave = before.leave.clone().filter(|leave| leave.expected_back.is_some());
            let record = Master { address: advertise.clone(), slot, leave, ..before };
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
        self,
        config: &Config,
        fds: &InheritedFds,
        rotator: &KeyRotator,
        packed: &HandOver,
    ) -> Result<Joined> {
        if let Some(lease) = packed.lease {
            self.runtime.spawn(renew_while_arriving(self.records.etcd.clone(), lease));
        }
        self.open(config, fds, rotator, packed.slot, Some(packed))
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
            connections: Connections { name: settings.name, slot, links, records },
            runtime,
            inboxes: [control.1, data.1, catch_up.1],
            identity,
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

fn ensure_same_key(config: &Config, own: &PrivateKey, agreed: &PrivateKey) -> Result<()> {
    let own = crypto::fingerprint(&own.public_pem()?, config.hash_type)?;
    let agreed = crypto::fingerprint(&agreed.public_pem()?, config.hash_type)?;
    ensure!(
        own == agreed,
        "this master has another identity than its cluster, and nothing was changed: the key in {} \
         is {own}, and the cluster's is {agreed}; to join all the same, move that directory away",
        config.pki_dir.display()
    );
    Ok(())
}

/// A file that is there already stays.
fn add_file(path: &Path, content: &Secret) -> disk::Result<()> {
    let is_private = path.extension().is_some_and(|suffix| suffix == "pem");
    let mode = if is_private { PRIVATE_KEY_MODE } else { SHARED_FILE };
    if !path.exists() {
        Draft::new(path, content.expose().as_bytes(), mode)?.durable()?.create()?;
    }
    Ok(())
}
