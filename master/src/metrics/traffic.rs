//! The rate and the latency of requests over the last hour. This does no I/O.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

const STEP_SECONDS: i64 = 10;
const STEPS: i64 = 360;

#[derive(Default)]
pub(crate) struct Traffic(VecDeque<Step>);

struct Step {
    number: i64,
    requests: u32,
    total: Duration,
    longest: Duration,
}

/// Ten seconds of requests.
#[derive(Debug, PartialEq, Serialize, JsonSchema)]
pub(crate) struct TrafficSample {
    #[schemars(with = "String")]
    time: Timestamp,
    per_second: f64,
    mean_seconds: f64,
    longest_seconds: f64,
}

impl Traffic {
    pub(crate) fn add(&mut self, latency: Duration, now: Timestamp) {
        let number = now.as_second() / STEP_SECONDS;
        if self.0.back().is_none_or(|last| last.number < number) {
            self.0.retain(|step| step.number > number - STEPS);
            self.0.push_back(Step {
                number,
                requests: 0,
                total: Duration::ZERO,
                longest: Duration::ZERO,
            });
        }
        if let Some(step) = self.0.back_mut() {
            step.requests += 1;
            step.total += latency;
            step.longest = step.longest.max(latency);
        }
    }

    /// Returns the steps that have ended, the oldest first. One with no request is left out.
    pub(crate) fn samples(&self, now: Timestamp) -> Vec<TrafficSample> {
        let present = now.as_second() / STEP_SECONDS;
        let shown = self.0.iter().filter(|step| (present - STEPS..present).contains(&step.number));
        let sample = |step: &Step| TrafficSample {
            time: Timestamp::from_second(step.number * STEP_SECONDS).unwrap_or(now),
            per_second: f64::from(step.requests) / STEP_SECONDS as f64,
            mean_seconds: (step.total / step.requests).as_secs_f64(),
            longest_seconds: step.longest.as_secs_f64(),
        };
        shown.map(sample).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_steps_of_the_last_hour_are_shown() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut traffic = Traffic::default();
        for (second, latency) in [(5, 9), (3601, 1), (3609, 3), (3610, 9)] {
            traffic.add(Duration::from_secs(latency), at(second));
        }
        let expected = TrafficSample {
            time: at(3600),
            per_second: 0.2,
            mean_seconds: 2.0,
            longest_seconds: 3.0,
        };
        assert_eq!(traffic.samples(at(3615)), [expected]);
    }
}
