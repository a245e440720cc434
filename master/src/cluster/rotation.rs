//! The keyring of a cluster. The leader rotates it in etcd, and every master takes it from there.

use std::time::Instant;

use jiff::Timestamp;
use saltern_cluster::{Record, Revision, Transaction};
use saltern_common::crypto::SealingKey;

use super::Cluster;
use crate::format::v1::cluster::records::{KEYRING, Keyring, ROTATION};
use crate::keys::{Deletions, is_key_old};
use crate::shared::CommandError;

#[derive(Default)]
pub(super) struct Rotation {
    /// The revision and the epoch of the keyring in etcd.
    agreed: (Revision, u64),
    /// The revision of the latest wish for a new publish key, and when the wishes came.
    wish: Option<(Revision, Deletions)>,
}

impl Rotation {
    pub(super) fn take_wish(&mut self, record: Option<&Record>) {
        let before = self.wish.take().map(|(_, deletions)| deletions);
        self.wish =
            record.map(|record| (record.revision, Deletions::after(before, Instant::now())));
    }
}

impl Cluster {
    pub(super) fn take_keyring(&self, record: Option<&Record>) -> anyhow::Result<()> {
        self.rotation.borrow_mut().agreed = (record.map_or(0, |record| record.revision), 0);
        if let Some(record) = record {
            let keyring: Keyring = record.decode()?;
            self.rotation.borrow_mut().agreed.1 = keyring.epoch;
            self.adopt_keyring(keyring);
        }
        Ok(())
    }

    /// The keyring also comes over the links, for a master that is cut off from etcd alone.
    pub(super) fn adopt_keyring(&self, keyring: Keyring) {
        if keyring.epoch >= self.keyring.borrow().epoch {
            self.keys.adopt(keyring.clone());
            self.keyring.replace(keyring);
        }
    }

    /// This also mends an etcd that has lost the keyring, or was restored with an old one.
    pub(super) async fn rotate_if_due(&self) -> Result<(), CommandError> {
        let mut keyring = self.keyring.borrow().clone();
        let mut change = Transaction::default();
        {
            let Rotation { agreed: (revision, epoch), wish } = &*self.rotation.borrow();
            let is_wished = wish.as_ref().is_some_and(|(_, deletions)| deletions.is_due());
            let is_old = is_key_old(self.parts.live.running().config(), keyring.rotated_at);
            if is_wished || is_old {
                let publish_key = SealingKey::generate().map_err(CommandError::failed)?;
                keyring.publish_key = publish_key.key_string();
                keyring.epoch += 1;
                keyring.rotated_at = Timestamp::now();
                change.if_at(ROTATION, wish.as_ref().map_or(0, |(revision, _)| *revision));
                change.delete(ROTATION);
            } else if *epoch >= keyring.epoch {
                return Ok(());
            }
            change.if_at(KEYRING, *revision).put(KEYRING, &keyring);
        }
        self.peers.agreement.commit(&change).await.map(drop)
    }
}
