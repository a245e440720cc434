//! Decides when each mirror is fetched, and fires Salt's event afterwards.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, thread};

use saltern_common::map;
use saltern_config::git::Remote;
use saltern_protocol::RemoteStatus;

use super::{Remotes, Tracked};
use crate::shared::{EventSender, LiveConfig, Running};

#[derive(Clone)]
pub(crate) struct Fetcher {
    pub(crate) remotes: Arc<Remotes>,
    live: LiveConfig,
    events: EventSender,
}

impl Fetcher {
    pub(crate) fn new(remotes: Remotes, live: LiveConfig, events: EventSender) -> Self {
        Self { remotes: Arc::new(remotes), live, events }
    }

    /// Returns when every remote has been tried.
    pub(crate) fn fetch_all(&self) -> Vec<RemoteStatus> {
        let running = self.live.running();
        let mirrors = self.remotes.track(running.config()).unwrap_or_default();
        // A fetch that is under way may have begun before the push, so another follows it.
        fetch_together(&mirrors);
        self.remotes.copies.prepare(&running.loaded, &mirrors);
        self.announce(&mirrors, |_| true);
        self.note_missing_revisions();
        self.remotes.status(running.config())
    }

    /// Starts the fetches that are due, that a worker or one of Salt's runners has asked for, or
    /// that replace a mirror.
    pub(crate) fn fetch_due(&self) -> anyhow::Result<()> {
        let running = self.live.running();
        for (index, tracked) in self.remotes.track(running.config())?.iter().enumerate() {
            if tracked.is_idle() && (tracked.is_asked_for() || tracked.needs_replacing()) {
                self.in_background(&running, move |_, mirrors| {
                    let _ = mirrors[index].fetch();
                })?;
            }
        }
        for (interval, is_first) in self.remotes.begin_rounds(running.config()) {
            self.in_background(&running, move |fetcher, mirrors| {
                fetcher.fetch_round(mirrors, interval, is_first);
            })?;
        }
        Ok(())
    }

    /// Mends Salt's own copies of the remotes, which `fileserver.clear_cache` may remove.
    pub(crate) fn mend_salts_copies(&self) -> anyhow::Result<()> {
        let running = self.live.running();
        let mirrors = self.remotes.track(running.config())?;
        Ok(self.remotes.copies.maintain(&running.loaded, &mirrors)?)
    }

    pub(crate) fn note_missing_revisions(&self) {
        self.remotes.missing.refresh(&self.live);
    }

    /// Fetches the remotes that have this `update_interval`.
    fn fetch_round(&self, mirrors: &[Tracked<'_>], interval: Duration, is_first: bool) {
        let is_in_round = |remote: &Remote| remote.update_interval == interval;
        let is_due = |tracked: &&Tracked<'_>| {
            // A start or a reload may have fetched it a moment ago.
            let is_fresh = is_first && tracked.was_tried_within(interval / 2);
            tracked.remotes.iter().copied().any(is_in_round) && tracked.is_idle() && !is_fresh
        };
        fetch_together(mirrors.iter().filter(is_due));
        self.announce(mirrors, is_in_round);
    }

    fn in_background(
        &self,
        running: &Arc<Running>,
        work: impl FnOnce(&Self, &[Tracked<'_>]) + Send + 'static,
    ) -> io::Result<()> {
        let fetcher = self.clone();
        let running = Arc::clone(running);
        thread::Builder::new().name("git".into()).spawn(move || {
            if let Ok(mirrors) = fetcher.remotes.track(running.config()) {
                work(&fetcher, &mirrors);
                fetcher.note_missing_revisions();
            }
        })?;
        Ok(())
    }

    /// Fires Salt's event for an update of the chosen remotes, if any of them serves files.
    fn announce(&self, mirrors: &[Tracked<'_>], is_chosen: impl Fn(&Remote) -> bool) {
        let counts = |remote: &&Remote| remote.serves_files() && is_chosen(remote);
        let news: Vec<bool> = mirrors
            .iter()
            .filter(|tracked| tracked.remotes.iter().any(counts))
            .map(|tracked| tracked.state.has_news.swap(false, Ordering::Relaxed))
            .collect();
        if !news.is_empty() && self.live.running().config().fileserver_events {
            let data = map! { "changed" => news.contains(&true), "backend" => "gitfs" };
            self.events.fire("salt/fileserver/gitfs/update", data);
        }
    }
}

/// Each fetch has a thread of its own, so that a remote that hangs delays no other.
fn fetch_together<'a>(mirrors: impl IntoIterator<Item = &'a Tracked<'a>>) {
    thread::scope(|scope| {
        for tracked in mirrors {
            let thread = thread::Builder::new().name("git".into());
            if thread.spawn_scoped(scope, || tracked.fetch()).is_err() {
                let _ = tracked.fetch();
            }
        }
    });
}
