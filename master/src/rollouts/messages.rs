//! A rollout's questions as jobs for the minion extension, and their returns as reports.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use saltern_common::ipc::{Publication, ROLLOUT_USER};
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, python};
use saltern_config::services::Policy;
use saltern_config::yaml;

use super::Rollouts;
use super::machine::{Question, Report};
use crate::clock;

const SYNC_INTERVAL: Duration = Duration::from_secs(300);
const MAX_TEXT: usize = 1000;
const MAX_RETURN: usize = 64 << 10;

impl Rollouts {
    pub(super) fn ask(&self, name: &str, minion: &MinionId, question: Question) {
        let Some((definition, policy)) = self.definition(name) else { return };
        let mut arguments = map! { "name" => name, "definition" => definition };
        let (function, ticket) = match question {
            Question::Check { ticket } => {
                arguments.set("diff", self.previews.borrow().contains_key(&ticket));
                ("saltern_service.check", ticket)
            }
            Question::Turn { token, revision, delay } => {
                let mut timing =
                    map! { "delay" => delay.as_secs_f64(), "auto_revert" => policy.auto_revert };
                timing.extend(map! { "min_healthy_time" => policy.min_healthy_time.as_secs_f64(), "healthy_deadline" => policy.healthy_deadline.as_secs_f64() });
                arguments.extend(map! { "token" => token.to_string(), "revision" => revision, "timing" => timing });
                ("saltern_service.turn", token)
            }
        };
        self.send(
            minion,
            function,
            arguments,
            map! { "service" => name, "ticket" => ticket.to_string() },
        );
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
        let topics = self.shared.running().config().zmq_filtering.then(|| vec!["broadcast".into()]);
        let (job, expected) = (msgpack::encode_map(&job).into(), vec![minion.clone()]);
        let publication = Publication {
            job,
            topics,
            expected,
            possible: Vec::new(),
            queue: None,
            wants_report: false,
        };
        if let Err(error) = self.members.publish(&publication) {
            log::error!("cannot send {function} to {minion}: {error:#}");
        }
    }

    pub(crate) fn hear(&self, minion: &MinionId, load: &[u8]) {
        let load = msgpack::decode(load).unwrap_or_default();
        let (metadata, answer) = (load.field("metadata"), load.field("return"));
        let ticket = metadata.field("ticket").as_str().and_then(|ticket| ticket.parse().ok());
        let Some((name, ticket)) = metadata.field("service").as_str().zip(ticket) else { return };
        if metadata.field("was_sync").is_truthy() {
            return self.ask_again(name, minion, ticket);
        }
        if answer.as_str().is_some_and(|text| text.contains("is not available"))
            && self.may_sync(minion)
        {
            let mut metadata = metadata.as_map().cloned().unwrap_or_default();
            metadata.set("was_sync", true);
            return self.send(minion, "saltutil.sync_modules", Map::new(), metadata);
        }
        if let Some(preview) = self.previews.borrow().get(&ticket) {
            return preview.send((minion.clone(), answer.clone())).unwrap_or_default();
        }

        let state = &mut *self.state.borrow_mut();
        let Some(rollout) = state.rollouts.get_mut(name) else { return };
        let is_turn = rollout
            .members
            .get(minion)
            .and_then(|member| member.turn())
            .is_some_and(|turn| turn.token == ticket);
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

    fn may_sync(&self, minion: &MinionId) -> bool {
        let mut synced = self.synced.borrow_mut();
        synced.retain(|_, at| at.elapsed() < SYNC_INTERVAL);
        !synced.contains_key(minion) && synced.insert(minion.clone(), Instant::now()).is_none()
    }

    fn ask_again(&self, name: &str, minion: &MinionId, ticket: u64) {
        let member = self
            .state
            .borrow()
            .rollouts
            .get(name)
            .and_then(|rollout| rollout.members.get(minion).cloned());
        let turn = member.as_ref().and_then(|member| member.turn_question()).filter(
            |question| matches!(question, Question::Turn { token, .. } if *token == ticket),
        );
        self.ask(name, minion, turn.unwrap_or(Question::Check { ticket }));
    }
}

/// `None` while it is busy with its turn.
pub(super) fn read_report(answer: &Value, is_turn: bool) -> Option<Report> {
    let text = |value: &Value| {
        python::str(value)
            .lines()
            .next()
            .unwrap_or_default()
            .chars()
            .take(MAX_TEXT)
            .collect::<String>()
    };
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
        Some(_) => Report::Failed { reason, is_down: !answer.field("untouched").is_truthy() },
        // Salt's own words, such as for a minion in blackout.
        None if is_turn => Report::Failed { reason: text(answer), is_down: false },
        None => Report::Broken(text(answer)),
    })
}
