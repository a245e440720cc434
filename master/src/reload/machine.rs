//! The order of reloads, as a state machine: load, prepare, commit, report.

use std::collections::VecDeque;

use saltern_common::ipc::Generation;

use crate::control::protocol::Outcome;

/// Of the files' bytes, valid or not.
pub(crate) type Digest = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Reload,
    /// A reload only if the files have been edited since they were last read. So a rollback holds,
    /// and a broken file is rejected once.
    Recheck,
    DryRun,
    Rollback(Option<Generation>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Invalid,
    Same,
    Different,
    /// A file is still being written.
    Unsettled,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Do all that can fail. Without a generation, it is only a trial.
    Prepare(Option<Generation>),
    Commit,
    Report(Outcome),
    /// End without a word.
    Skip,
}

/// `Asker` is whoever is to hear the outcome.
pub(super) struct Machine<Asker> {
    generation: Generation,
    last_read: Digest,
    waiting: VecDeque<(Order, Asker)>,
    current: Order,
}

impl<Asker> Machine<Asker> {
    pub(super) fn new(generation: Generation, last_read: Digest) -> Self {
        Self { generation, last_read, waiting: VecDeque::new(), current: Order::Reload }
    }

    pub(super) fn last_read(&self) -> Digest {
        self.last_read
    }

    pub(super) fn ask(&mut self, order: Order, asker: Asker) {
        self.waiting.push_back((order, asker));
    }

    /// The next order. Reloads that have queued up are served by one, which begins after them all.
    pub(super) fn begin(&mut self) -> Option<(Order, Vec<Asker>)> {
        let reads_files = |order: Order| matches!(order, Order::Reload | Order::Recheck);
        let (mut order, first) = self.waiting.pop_front()?;
        let mut askers = vec![first];
        while let Some((next, asker)) =
            self.waiting.pop_front_if(|(next, _)| reads_files(order) && reads_files(*next))
        {
            order = if next == Order::Reload { next } else { order };
            askers.push(asker);
        }
        self.current = order;
        Some((order, askers))
    }

    /// Whether the current order ends without a word, whatever these files say.
    pub(super) fn skips(&self, digest: Digest) -> bool {
        self.current == Order::Recheck && digest == self.last_read
    }

    pub(super) fn loaded(&mut self, digest: Digest, finding: Finding) -> Step {
        if self.skips(digest) || (self.current == Order::Recheck && finding == Finding::Unsettled) {
            return Step::Skip;
        }
        if self.current != Order::DryRun && finding != Finding::Unsettled {
            self.last_read = digest;
        }
        match (finding, self.current) {
            (Finding::Invalid | Finding::Unsettled, _) => Step::Report(Outcome::Rejected),
            (_, Order::DryRun) => Step::Prepare(None),
            (Finding::Same, _) => Step::Report(Outcome::Unchanged),
            (Finding::Different, _) => Step::Prepare(Some(self.generation + 1)),
        }
    }

    pub(super) fn prepared(&mut self, succeeded: bool) -> Step {
        match self.current {
            _ if !succeeded => Step::Report(Outcome::Rejected),
            Order::DryRun => Step::Report(Outcome::Valid),
            _ => Step::Commit,
        }
    }

    /// A commit fails only when the master is stopping, or when every worker has died since the offer.
    pub(super) fn committed(&mut self, succeeded: bool) -> Step {
        self.generation += 1;
        Step::Report(if succeeded { Outcome::Applied } else { Outcome::Rejected })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The files are a number, and multiples of five are broken.
    struct World {
        machine: Machine<usize>,
        files: Digest,
        running: Digest,
        generations: Vec<Generation>,
        answered: Vec<usize>,
    }

    impl World {
        fn new() -> Self {
            Self {
                machine: Machine::new(1, 1),
                files: 1,
                running: 1,
                generations: vec![1],
                answered: Vec::new(),
            }
        }

        fn run_one(&mut self) -> Option<Step> {
            let (order, askers) = self.machine.begin()?;
            let candidate = if matches!(order, Order::Rollback(_)) { 1 } else { self.files };
            let finding = match candidate {
                _ if candidate % 5 == 0 => Finding::Invalid,
                _ if candidate == self.running => Finding::Same,
                _ => Finding::Different,
            };
            let mut step = self.machine.loaded(self.files, finding);
            if let Step::Prepare(generation) = step {
                self.generations.extend(generation);
                step = self.machine.prepared(true);
            }
            if step == Step::Commit {
                self.running = candidate;
                step = self.machine.committed(true);
            }
            self.answered.extend(askers);
            Some(step)
        }

        fn order(&mut self, order: Order) -> Option<Step> {
            self.machine.ask(order, 0);
            self.run_one()
        }
    }

    #[test]
    fn triggers_during_a_reload_cause_exactly_one_more() {
        let mut world = World::new();
        (0..50).for_each(|asker| world.machine.ask(Order::Reload, asker));
        assert_eq!(
            (world.run_one(), world.run_one()),
            (Some(Step::Report(Outcome::Unchanged)), None)
        );
    }

    #[test]
    fn a_rollback_holds_until_a_reload_or_an_edit() {
        let mut world = World { files: 2, ..World::new() };
        for (order, files, running) in [
            (Order::Reload, 2, 2),
            (Order::Rollback(None), 2, 1),
            (Order::Recheck, 2, 1),
            (Order::Reload, 2, 2),
            (Order::Rollback(None), 2, 1),
            (Order::DryRun, 3, 1),
            (Order::Recheck, 3, 3),
        ] {
            world.files = files;
            world.order(order);
            assert_eq!(world.running, running, "{order:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn everyone_is_answered_generations_rise_and_the_last_edit_wins(events in prop::collection::vec(0..7, 0..80)) {
            let mut world = World::new();
            let orders = [Order::Reload, Order::Recheck, Order::DryRun, Order::Rollback(None)];
            let mut asked = 0;
            for event in events.into_iter().chain([0]) {
                match orders.get(event as usize) {
                    Some(order) => world.machine.ask(*order, asked),
                    None if event == 4 => world.files += 1,
                    None => _ = world.run_one(),
                }
                asked = world.answered.len() + world.machine.waiting.len();
                prop_assert!(!world.running.is_multiple_of(5));
            }
            while world.run_one().is_some() {}
            prop_assert!(world.answered.into_iter().eq(0..asked));
            prop_assert!(world.generations.is_sorted_by(|a, b| a < b));
            prop_assert!(world.running == world.files || world.files.is_multiple_of(5));
        }
    }
}
