//! One batch, without I/O: whose turn it is, and when the batch has ended.
//!
//! Times are Unix seconds, as in Salt's file.

use std::collections::VecDeque;

use saltern_common::{Map, Value, map, python};
use saltern_config::yaml;

const DEFAULT_TIMEOUT: f64 = 60.0;
const DEFAULT_GATHER_TIMEOUT: f64 = 10.0;

pub(super) struct Batch {
    /// Salt's state of the batch, apart from the parts that have a field of their own here.
    fields: Map,
    /// The minions that have yet to be sent the job.
    pending: VecDeque<Value>,
    /// The minions that are running the job, and when each was sent it.
    active: Map,
    /// The minions that have returned, each with its `retcode`.
    done: Map,
    /// The minions that have timed out.
    failed: Map,
    /// With `--batch-wait`, the time until which each free slot stays empty.
    pauses: Vec<f64>,
}

impl Batch {
    pub(super) fn new(mut fields: Map) -> Self {
        let mut list = |key| fields.take(key).as_list().unwrap_or_default().to_vec();
        let pending = list("pending").into();
        let pauses = list("wait").iter().filter_map(number).collect();
        let active = fields.take("active").into_map().unwrap_or_default();
        let done = fields.take("done").into_map().unwrap_or_default();
        let failed = fields.take("failed").into_map().unwrap_or_default();
        Self { fields, pending, active, done, failed, pauses }
    }

    /// Returns the state as Salt stores it.
    pub(super) fn state(&self) -> Map {
        let mut state = self.fields.clone();
        state.set("pending", Value::from_iter(&self.pending));
        state.set("active", self.active.clone());
        state.set("done", self.done.clone());
        state.set("failed", self.failed.clone());
        state.set("wait", Value::from_iter(self.pauses.iter().copied()));
        state
    }

    /// Whether the master drives the batch, and not a `salt` command that waits for the returns.
    pub(super) fn is_ours_to_drive(&self) -> bool {
        self.fields.text("driver") == Some("master")
    }

    pub(super) fn is_halted(&self) -> bool {
        self.fields.field("halted").is_truthy()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.is_halted() || (self.pending.is_empty() && self.active.is_empty())
    }

    pub(super) fn idle_time(&self, now: f64) -> f64 {
        now - self.number("last_progress").unwrap_or(now)
    }

    pub(super) fn touch(&mut self, now: f64) {
        self.fields.set("last_progress", now);
    }

    pub(super) fn halt(&mut self, reason: &str) {
        self.fields.set("halted", true);
        self.fields.set("halted_reason", reason);
    }

    pub(super) fn active_minions(&self) -> Vec<String> {
        self.active.keys().map(python::str).collect()
    }

    /// Returns the minions whose time is up. As in Salt, none is asked whether it is still working.
    pub(super) fn overdue(&self, now: f64) -> Vec<String> {
        let allowed = self.number("timeout").unwrap_or(DEFAULT_TIMEOUT)
            + self.number("gather_job_timeout").unwrap_or(DEFAULT_GATHER_TIMEOUT);
        let is_late = |sent: &Value| number(sent).is_none_or(|sent| now - sent >= allowed);
        self.active
            .iter()
            .filter(|(_, sent)| is_late(sent))
            .map(|(id, _)| python::str(id))
            .collect()
    }

    /// Takes a minion's return, and says whether it counted. Only a minion whose turn it is can
    /// move the batch on, or halt it.
    pub(super) fn returned(&mut self, minion: &str, retcode: &Value, now: f64) -> bool {
        if !self.free_slot(minion, now) {
            return false;
        }

        // The result itself is in the job cache. Here it would be written again at every step.
        let retcode = highest_retcode(retcode);
        self.done.set(minion, map! { "retcode" => retcode });
        if self.fields.field("failhard").is_truthy() && retcode > 0 {
            self.halt("failhard");
        }
        true
    }

    pub(super) fn timed_out(&mut self, minion: &str, now: f64) {
        if self.free_slot(minion, now) {
            self.failed.set(minion, "timeout");
        }
    }

    /// Returns the minions for which there is room. They stay pending until [`Self::sent`].
    pub(super) fn next_slice(&mut self, now: f64) -> Vec<Value> {
        self.pauses.retain(|until| *until > now);
        if self.is_halted() {
            return Vec::new();
        }
        let size = self.fields.field("batch_size").as_int().unwrap_or(1usize).max(1);
        let room = size.saturating_sub(self.active.len() + self.pauses.len());
        self.pending.iter().take(room).cloned().collect()
    }

    /// Notes that the first `count` pending minions have been sent the job.
    pub(super) fn sent(&mut self, count: usize, now: f64) {
        for minion in self.pending.drain(..count) {
            self.active.set(minion, now);
        }
    }

    /// Returns the request that publishes the job to `slice`.
    pub(super) fn job(&self, slice: Vec<Value>) -> Map {
        let mut arguments = self.fields.field("arg").as_list().unwrap_or_default().to_vec();
        if let Some(keywords) = self.fields.field("kwargs").as_map()
            && !keywords.is_empty()
        {
            arguments.push(yaml::keywords(keywords.clone()));
        }

        let mut job =
            map! { "cmd" => "publish", "tgt" => slice, "tgt_type" => "list", "arg" => arguments };
        job.extend(self.fields.pick(&["jid", "fun", "ret"]));
        job.set("kwargs", self.fields.pick(&["user"]));
        job
    }

    pub(super) fn progress_event(&self) -> Map {
        let mut event = self.common_event_data();
        event.set("total", self.total());
        event.set("active", self.active.len() as u64);
        event.set("pending", self.pending.len() as u64);
        event.set("iter", Value::Nil);
        event.set("last_progress", self.fields.field("last_progress"));
        event
    }

    /// Returns the event that ends the batch, as the last part of its tag and its data.
    pub(super) fn final_event(&self, now: f64) -> (&'static str, Map) {
        let mut event = self.common_event_data();
        event.set("duration", now - self.number("created").unwrap_or(now));
        if !self.is_halted() {
            event.set("total_minions", self.total());
            return ("complete", event);
        }

        let mut active_minions = self.active_minions();
        active_minions.sort();
        event.set("reason", self.fields.field("halted_reason"));
        event.set("abandoned_active", Value::from_iter(active_minions));
        event.set("abandoned_pending", Value::from_iter(&self.pending));
        ("halted", event)
    }

    /// Returns the data that every event of the batch has.
    fn common_event_data(&self) -> Map {
        let mut event = self.fields.pick(&["jid", "fun", "tgt", "tgt_type", "user"]);
        event.set("completed", self.done.len() as u64);
        event.set("failed", self.failed.len() as u64);
        event
    }

    /// Ends the minion's turn. Returns false if it had none.
    fn free_slot(&mut self, minion: &str, now: f64) -> bool {
        if self.active.swap_remove(minion).is_none() {
            return false;
        }
        if let Some(pause) = self.number("batch_wait").filter(|pause| *pause > 0.0) {
            self.pauses.push(now + pause);
        }
        true
    }

    fn total(&self) -> u64 {
        self.fields.field("all_minions").as_list().unwrap_or_default().len() as u64
    }

    fn number(&self, key: &str) -> Option<f64> {
        number(self.fields.field(key))
    }
}

fn number(value: &Value) -> Option<f64> {
    python::str(value).parse().ok()
}

/// Returns the highest code, since a job of several functions has one for each.
fn highest_retcode(retcode: &Value) -> i64 {
    match retcode {
        Value::Map(codes) => codes.values().map(highest_retcode).max().unwrap_or(0),
        Value::List(codes) => codes.iter().map(highest_retcode).max().unwrap_or(0),
        code => code.as_int().unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(options: &str) -> Batch {
        let state = format!(
            "{{pending: [a, b, c, d], batch_size: 2, timeout: 5, gather_job_timeout: 10, \
            {options}}}"
        );
        Batch::new(yaml::parse(&state).unwrap().into_map().unwrap())
    }

    fn send(batch: &mut Batch, now: f64) -> String {
        let slice = batch.next_slice(now);
        batch.sent(slice.len(), now);
        slice.iter().map(python::str).collect()
    }

    #[test]
    fn a_slot_is_filled_after_a_return_or_a_timeout_and_the_pause_that_follows() {
        let mut batch = batch("batch_wait: 2.5");
        assert_eq!(send(&mut batch, 0.0), "ab");
        assert!(batch.returned("b", &1.into(), 1.0));
        assert_eq!([3.0, 3.5].map(|now| send(&mut batch, now)), ["", "c"]);

        let mut batch = Batch::new(batch.state());
        assert!(batch.overdue(14.9).is_empty());
        assert_eq!(batch.overdue(15.0), ["a"]);
        batch.timed_out("a", 15.0);
        assert!(!batch.returned("a", &0.into(), 16.0));
        assert_eq!(send(&mut batch, 17.5), "d");
        for minion in ["c", "d"] {
            assert!(!batch.has_ended());
            batch.returned(minion, &0.into(), 18.0);
        }
        let (tag, event) = batch.final_event(18.0);
        assert!(batch.has_ended() && tag == "complete");
        assert_eq!(event.pick(&["completed", "failed"]), map! { "completed" => 3, "failed" => 1 });
    }

    #[test]
    fn failhard_halts_only_for_a_minion_whose_turn_it_is() {
        let mut batch = batch("failhard: true");
        send(&mut batch, 0.0);
        assert!(!batch.returned("d", &1.into(), 1.0));
        assert!(!batch.returned("stranger", &1.into(), 1.0));
        assert!(!batch.has_ended());
        batch.returned("a", &map! { "f" => 0, "g" => 2 }.into(), 1.0);
        assert_eq!(send(&mut batch, 1.0), "");
        let (tag, event) = batch.final_event(1.0);
        assert_eq!((tag, event.text("reason")), ("halted", Some("failhard")));
        assert_eq!(event.field("abandoned_pending"), &Value::from_iter(["c", "d"]));
    }
}
