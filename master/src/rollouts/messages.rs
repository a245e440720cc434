//! A rollout's questions as jobs for the minion extension, and their returns as reports.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use saltern_common::ipc::ROLLOUT_USER;
use saltern_common::text::printable;
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, python};
use saltern_config::services::{Policy, Service};
use saltern_config::yaml;

use super::Rollouts;
use super::machine::{Question, Report};
use crate::clock;

const SYNC_INTERVAL: Duration = Duration::from_secs(300);
const MAX_TEXT: usize = 1000;
const MAX_RETURN: usize = 64 << 10;

/// A minion lacked one of the extension's functions, and was told to sync its modules.
pub(super) struct ExtensionSync {
    began: Instant,
    is_done: bool,
    /// The questions that it could not answer, by name and ticket. Each is asked once more.
    questions: BTreeSet<(String, u64)>,
}

impl Rollouts {
    /// A definition may hold secrets. It leaves the master only here: for the member that has an open
    /// question under this ticket.
    pub(super) fn ask(&self, name: &str, minion: &MinionId, ticket: u64) {
        let Some(question) = self.open_question(name, minion, ticket) else { return };
        let Some((definition, policy)) = self.definition(name) else { return };
        let mut arguments = map! { "name" => name, "definition" => definition };
        let function = match question {
            Question::Check { .. } => {
                arguments.set("diff", self.previews.borrow().contains_key(&ticket));
                "saltern_service.check"
            }
            Question::Turn { token, revision, delay } => {
                let mut timing =
                    map! { "delay" => delay.as_secs_f64(), "auto_revert" => policy.auto_revert };
                timing.extend(map! { "min_healthy_time" => policy.min_healthy_time.as_secs_f64(), "healthy_deadline" => policy.healthy_deadline.as_secs_f64() });
                arguments.extend(map! { "token" => token.to_string(), "revision" => revision, "timing" => timing });
                "saltern_service.turn"
            }
        };
        // An extension that would pass over `check` and `check_cmd` lacks these names.
        let running = self.shared.running();
        let service = running.config().saltern.services.named(name);
        let suffix = if service.is_some_and(Service::has_checks) { "_v2" } else { "" };
        let metadata = map! { "service" => name, "ticket" => ticket.to_string() };
        self.send(minion, &format!("{function}{suffix}"), arguments, metadata);
    }

    fn open_question(&self, name: &str, minion: &MinionId, ticket: u64) -> Option<Question> {
        if let Some(preview) = self.previews.borrow().get(&ticket) {
            let is_asked = preview.service == name && preview.asked.contains(minion);
            return is_asked.then_some(Question::Check { ticket });
        }
        self.state.borrow().rollouts.get(name)?.members.get(minion)?.open_question(ticket)
    }

    fn definition(&self, name: &str) -> Option<(Value, Policy)> {
        let of_service = self
            .shared
            .running()
            .config()
            .saltern
            .services
            .named(name)
            .map(|service| (service.definition.clone().into(), service.policy));
        of_service.or_else(|| {
            self.state
                .borrow()
                .jobs
                .get(name)
                .map(|job| (Value::from_json(&job.definition), job.policy))
        })
    }

    fn send(&self, minion: &MinionId, function: &str, arguments: Map, metadata: Map) {
        let jid = Jid::at(self.members.jids.borrow_mut().reserve(Timestamp::now(), 1));
        let mut job = map! { "fun" => function, "arg" => vec![yaml::keywords(arguments)], "jid" => jid.as_str(), "ret" => "" };
        job.extend(map! { "tgt" => Value::from_iter([minion]), "tgt_type" => "list", "user" => ROLLOUT_USER, "metadata" => metadata });
        self.members.send_privately(minion, &job);
    }

    /// Any accepted minion can send this, with any metadata.
    pub(crate) fn hear(&self, minion: &MinionId, load: &[u8]) {
        let load = msgpack::decode(load).unwrap_or_default();
        let (metadata, answer) = (load.field("metadata"), load.field("return"));
        if metadata.field("was_sync").is_truthy() {
            return self.finish_sync(minion);
        }
        let ticket = metadata.field("ticket").as_str().and_then(|ticket| ticket.parse().ok());
        let Some((name, ticket)) = metadata.field("service").as_str().zip(ticket) else { return };
        let Some(question) = self.open_question(name, minion, ticket) else { return };
        if lacks_function(answer) && self.retry_after_sync(name, minion, ticket) {
            return;
        }
        if let Some(preview) = self.previews.borrow_mut().get_mut(&ticket) {
            preview.asked.remove(minion);
            return preview.answers.send((minion.clone(), answer.clone())).unwrap_or_default();
        }

        let state = &mut *self.state.borrow_mut();
        let Some(rollout) = state.rollouts.get_mut(name) else { return };
        let is_turn = matches!(question, Question::Turn { .. });
        if !read_report(answer, is_turn)
            .is_some_and(|report| rollout.hear(minion, ticket, report, clock::now()))
        {
            return;
        }
        if let Some(job) = state.jobs.get_mut(name) {
            let result = answer.field("return");
            let kept = if msgpack::encode(result).len() > MAX_RETURN {
                saltern_common::event::TRIMMED.into()
            } else {
                result.to_json()
            };
            job.returns.insert(minion.clone(), kept);
        }
        if let Some((sources, files)) =
            self.sources.borrow_mut().get_mut(name).zip(answer.field("sources").as_map())
            && sources.add_reported(minion, files)
        {
            rollout.doubt(minion);
        }
        self.stirred.notify_one();
    }

    /// False if the question has had its second try.
    fn retry_after_sync(&self, name: &str, minion: &MinionId, ticket: u64) -> bool {
        let mut syncs = self.syncs.borrow_mut();
        syncs.retain(|_, sync| sync.began.elapsed() < SYNC_INTERVAL);
        let sync = syncs.entry(minion.clone()).or_insert_with(|| {
            self.send(minion, "saltutil.sync_modules", Map::new(), map! { "was_sync" => true });
            ExtensionSync { began: Instant::now(), is_done: false, questions: BTreeSet::new() }
        });
        let is_new = sync.questions.insert((name.into(), ticket));
        if is_new && sync.is_done {
            self.ask(name, minion, ticket);
        }
        is_new || !sync.is_done
    }

    fn finish_sync(&self, minion: &MinionId) {
        let mut syncs = self.syncs.borrow_mut();
        let Some(sync) = syncs.get_mut(minion).filter(|sync| !sync.is_done) else { return };
        sync.is_done = true;
        for (name, ticket) in &sync.questions {
            self.ask(name, minion, *ticket);
        }
    }
}

fn lacks_function(answer: &Value) -> bool {
    answer.as_str().is_some_and(|text| text.contains("is not available"))
}

/// A minion's words, as one line that is safe in a log, an event and a terminal.
fn text(value: &Value) -> String {
    let whole = python::str(value);
    let line: String = whole.lines().next().unwrap_or_default().chars().take(MAX_TEXT).collect();
    printable(&line).into()
}

/// `None` while it is busy with its turn.
pub(super) fn read_report(answer: &Value, is_turn: bool) -> Option<Report> {
    let (reason, revision) = (text(answer.field("reason")), text(answer.field("revision")));
    Some(match answer.field("outcome").as_str() {
        Some("busy") => return None,
        Some("current") => Report::Current { revision },
        Some("owed") => Report::Owed { revision, reason },
        Some("broken") => Report::Broken(reason),
        Some("healthy") => Report::Healthy(reason),
        Some("stale") => Report::Stale,
        Some(_) if answer.field("reverted").is_truthy() => Report::Failed {
            reason: format!("{reason}; it runs on its earlier files again"),
            is_down: false,
        },
        Some(_) if answer.field("revert_error").is_truthy() => Report::Failed {
            reason: format!(
                "{reason}; its earlier files failed too: {}",
                text(answer.field("revert_error"))
            ),
            is_down: true,
        },
        Some(_) if answer.field("untouched").is_truthy() => Report::Refused(reason),
        Some(_) => Report::Failed { reason, is_down: true },
        None if is_turn => Report::Refused(salts_refusal(answer)),
        None => Report::Broken(salts_refusal(answer)),
    })
}

/// Salt did not run the function, as for a minion in blackout.
fn salts_refusal(answer: &Value) -> String {
    if lacks_function(answer) {
        format!("its extension is missing or too old, even after a sync: {}", text(answer))
    } else {
        text(answer)
    }
}
