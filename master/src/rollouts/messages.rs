//! Sends a rollout's instructions as jobs for the minion extension, and takes in their returns.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use saltern_common::ipc::ROLLOUT_USER;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use saltern_config::services::{Policy, Service};
use saltern_config::yaml;

use super::Rollouts;
use super::machine::{Instruction, MemberReport};
use super::returns::{job_return, lacks_function, parse_report};
use crate::sys::clock;

/// A minion is told to sync its modules at most this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(300);

/// The sync of modules on a minion that lacked one of the extension's functions.
pub(super) struct ExtensionSync {
    began: Instant,
    is_done: bool,
    /// The instructions that the minion could not run, by the rollout's name and the ticket. Each
    /// is sent once more after the sync.
    retries: BTreeSet<(String, u64)>,
}

impl Rollouts {
    /// Sends the instruction with this ticket, if it is still open for this minion.
    ///
    /// A definition may hold secrets, and this is the only place where one leaves the master.
    pub(super) fn send_instruction(&self, name: &str, minion: &MinionId, ticket: u64) {
        let Some(instruction) = self.open_instruction(name, minion, ticket) else { return };
        let Some((definition, policy)) = self.definition(name) else { return };

        let mut arguments = map! { "name" => name, "definition" => definition };
        let function = match instruction {
            Instruction::Check { .. } => {
                arguments.set("diff", self.dry_runs.borrow().contains_key(&ticket));
                "saltern_service.check"
            }
            // The turn stays open, and is sent when the rollouts run again.
            Instruction::Turn { .. } if !self.is_running.get() => return,
            Instruction::Turn { revision, delay, .. } => {
                let timing = map! {
                    "delay" => delay.as_secs_f64(),
                    "auto_revert" => policy.auto_revert,
                    "min_healthy_time" => policy.min_healthy_time.as_secs_f64(),
                    "healthy_deadline" => policy.healthy_deadline.as_secs_f64(),
                };
                arguments.set("token", ticket.to_string());
                arguments.set("revision", revision);
                arguments.set("timing", timing);
                "saltern_service.turn"
            }
        };

        // An older extension would ignore `check` and `check_cmd`. It has no `_v2` functions, so it
        // fails instead, and is synced.
        let running = self.live.running();
        let service = running.config().saltern.services.named(name);
        let suffix = if service.is_some_and(Service::has_checks) { "_v2" } else { "" };

        let metadata = map! { "service" => name, "ticket" => ticket.to_string() };
        self.send_job(minion, &format!("{function}{suffix}"), arguments, metadata);
    }

    /// Takes in the return of a rollout's job. Any accepted minion can send one, with any metadata.
    pub(crate) fn handle_return(&self, minion: &MinionId, load: &[u8]) {
        let load = msgpack::decode(load).unwrap_or_default();
        let metadata = load.field("metadata");
        let answer = load.field("return");
        if metadata.field("was_sync").is_truthy() {
            self.finish_sync(minion);
            return;
        }

        let Some(name) = metadata.field("service").as_str() else { return };
        let ticket = metadata.field("ticket").as_str().and_then(|ticket| ticket.parse().ok());
        let Some(ticket) = ticket else { return };
        let Some(instruction) = self.open_instruction(name, minion, ticket) else { return };

        if lacks_function(answer) && self.retry_after_sync(name, minion, ticket) {
            return;
        }
        if let Some(dry_run) = self.dry_runs.borrow_mut().get_mut(&ticket) {
            dry_run.receive(minion, answer);
            return;
        }
        if let Some(report) = parse_report(answer, instruction.kind()) {
            self.record_report(name, minion, ticket, report, answer);
        }
    }

    /// Applies a report, and keeps the job's return or the list of files that came with it.
    fn record_report(
        &self,
        name: &str,
        minion: &MinionId,
        ticket: u64,
        report: MemberReport,
        answer: &Value,
    ) {
        let state = &mut *self.state.borrow_mut();
        let Some(rollout) = state.rollouts.get_mut(name) else { return };
        if !rollout.apply_report(minion, ticket, report, clock::now()) {
            return;
        }

        if let Some(job) = state.jobs.get_mut(name) {
            job.returns.insert(minion.clone(), job_return(answer));
            job.unsaved_returns.insert(minion.clone());
        }
        if let Some(sources) = self.sources.borrow_mut().get_mut(name)
            && let Some(files) = answer.field("sources").as_map()
        {
            let is_outdated = sources.add_reported(minion, files);
            if is_outdated {
                rollout.recheck_outdated(minion);
            }
        }
        self.wake.notify_one();
    }

    fn open_instruction(&self, name: &str, minion: &MinionId, ticket: u64) -> Option<Instruction> {
        if let Some(dry_run) = self.dry_runs.borrow().get(&ticket) {
            return dry_run.awaits(name, minion).then_some(Instruction::Check { ticket });
        }
        self.state.borrow().rollouts.get(name)?.members.get(minion)?.open_instruction(ticket)
    }

    /// Returns the definition and the policy of the service or the job with this name.
    fn definition(&self, name: &str) -> Option<(Value, Policy)> {
        if let Some(service) = self.live.running().config().saltern.services.named(name) {
            return Some((service.definition.clone().into(), service.policy));
        }
        let state = self.state.borrow();
        let job = state.jobs.get(name)?;
        Some((Value::from_json(&job.definition), job.policy))
    }

    fn send_job(&self, minion: &MinionId, function: &str, arguments: Map, metadata: Map) {
        let jid = self.jobs.next_jid();
        let job = map! {
            "fun" => function,
            "arg" => vec![yaml::keywords(arguments)],
            "jid" => jid.as_str(),
            "ret" => "",
            "tgt" => Value::from_iter([minion]),
            "tgt_type" => "list",
            "user" => ROLLOUT_USER,
            "metadata" => metadata,
        };
        self.jobs.send_privately(minion, &job);
    }

    /// Has the minion sync its modules, and then run the instruction again. Returns false if the
    /// instruction has had its second try already.
    fn retry_after_sync(&self, name: &str, minion: &MinionId, ticket: u64) -> bool {
        let mut syncs = self.syncs.borrow_mut();
        let sync = syncs.entry(minion.clone()).or_insert_with(|| {
            self.send_job(minion, "saltutil.sync_modules", Map::new(), map! { "was_sync" => true });
            ExtensionSync { began: Instant::now(), is_done: false, retries: BTreeSet::new() }
        });

        let is_first_retry = sync.retries.insert((name.into(), ticket));
        if is_first_retry && sync.is_done {
            self.send_instruction(name, minion, ticket);
        }
        is_first_retry || !sync.is_done
    }

    pub(super) fn forget_old_syncs(&self) {
        self.syncs.borrow_mut().retain(|_, sync| sync.began.elapsed() < SYNC_INTERVAL);
    }

    fn finish_sync(&self, minion: &MinionId) {
        let mut syncs = self.syncs.borrow_mut();
        let Some(sync) = syncs.get_mut(minion).filter(|sync| !sync.is_done) else { return };
        sync.is_done = true;
        for (name, ticket) in &sync.retries {
            self.send_instruction(name, minion, *ticket);
        }
    }
}
