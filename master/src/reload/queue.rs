//! Which reloads are carried out, and in what order. This does no I/O.

use std::collections::VecDeque;

use super::ReloadKind;

/// A digest of the files' bytes, whether or not they are valid.
pub(super) type Digest = u64;

/// The reloads that wait, each with whoever is to hear its outcome.
pub(super) struct ReloadQueue<T>(VecDeque<(ReloadKind, T)>);

/// The files, as the latest reload read them.
pub(super) struct LastRead(Digest);

impl<T> ReloadQueue<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn push(&mut self, kind: ReloadKind, requester: T) {
        self.0.push_back((kind, requester));
    }

    /// Takes the next reload. Plain reloads in a row are served by one that begins after them.
    pub(super) fn pop(&mut self) -> Option<(ReloadKind, Vec<T>)> {
        let is_plain = |kind: ReloadKind| matches!(kind, ReloadKind::Reload | ReloadKind::IfEdited);
        let (mut kind, first) = self.0.pop_front()?;
        let mut requesters = vec![first];
        while is_plain(kind)
            && let Some((next, requester)) = self.0.pop_front_if(|(next, _)| is_plain(*next))
        {
            if next == ReloadKind::Reload {
                kind = ReloadKind::Reload;
            }
            requesters.push(requester);
        }
        Some((kind, requesters))
    }
}

impl LastRead {
    pub(super) fn new(digest: Digest) -> Self {
        Self(digest)
    }

    pub(super) fn digest(&self) -> Digest {
        self.0
    }

    /// Notes that the files were read, and says whether the reload is to go on.
    pub(super) fn note_and_decide(&mut self, kind: ReloadKind, digest: Digest) -> bool {
        let is_edited = digest != self.0;
        // A dry run must not hide an edit from the watcher.
        if kind != ReloadKind::DryRun {
            self.0 = digest;
        }
        is_edited || kind != ReloadKind::IfEdited
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const KINDS: [ReloadKind; 4] =
        [ReloadKind::Reload, ReloadKind::IfEdited, ReloadKind::DryRun, ReloadKind::Rollback(None)];

    /// The files are a number, and multiples of five are broken. A rollback goes back to 1.
    struct Site {
        queue: ReloadQueue<usize>,
        last_read: LastRead,
        files: Digest,
        running: Digest,
        answered: Vec<usize>,
    }

    impl Site {
        fn new() -> Self {
            let last_read = LastRead::new(1);
            Self {
                queue: ReloadQueue::new(),
                last_read,
                files: 1,
                running: 1,
                answered: Vec::new(),
            }
        }

        /// Returns false if no reload was waiting.
        fn run_one(&mut self) -> bool {
            let Some((kind, requesters)) = self.queue.pop() else { return false };
            let candidate = if matches!(kind, ReloadKind::Rollback(_)) { 1 } else { self.files };
            let goes_on = self.last_read.note_and_decide(kind, self.files);
            if goes_on && kind != ReloadKind::DryRun && !candidate.is_multiple_of(5) {
                self.running = candidate;
            }
            self.answered.extend(requesters);
            true
        }
    }

    #[test]
    fn triggers_during_a_reload_cause_exactly_one_more() {
        let mut queue = ReloadQueue::new();
        queue.push(ReloadKind::IfEdited, 0);
        for requester in 1..50 {
            queue.push(ReloadKind::Reload, requester);
        }
        assert_eq!(queue.pop(), Some((ReloadKind::Reload, (0..50).collect())));
        assert_eq!(queue.pop(), None);
    }

    #[test]
    fn a_rollback_holds_until_a_reload_or_an_edit() {
        let mut site = Site::new();
        for (kind, files, running) in [
            (ReloadKind::Reload, 2, 2),
            (ReloadKind::Rollback(None), 2, 1),
            (ReloadKind::IfEdited, 2, 1),
            (ReloadKind::Reload, 2, 2),
            (ReloadKind::Rollback(None), 2, 1),
            (ReloadKind::DryRun, 3, 1),
            (ReloadKind::IfEdited, 3, 3),
        ] {
            site.files = files;
            site.queue.push(kind, 0);
            site.run_one();
            assert_eq!(site.running, running, "{kind:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn everyone_is_answered_in_order_and_the_last_edit_wins(
            steps in prop::collection::vec(0..7_usize, 0..80)
        ) {
            let mut site = Site::new();
            let mut asked = 0;
            for step in steps.into_iter().chain([0]) {
                if let Some(kind) = KINDS.get(step) {
                    site.queue.push(*kind, asked);
                    asked += 1;
                } else if step == KINDS.len() {
                    site.files += 1;
                } else {
                    site.run_one();
                }
            }
            while site.run_one() {}
            prop_assert!(site.answered.into_iter().eq(0..asked));
            prop_assert!(site.running == site.files || site.files.is_multiple_of(5));
        }
    }
}
