//! The `update` block: how many members take their turn at once, when, and in which order.

use std::fmt;
use std::time::Duration;

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use saltern_common::{Map, Value};
use serde::{Deserialize, Serialize};

use crate::availability::Portion;
use crate::parsing::{Bounded, Invalid, Setting, fields, require};

const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

const UPDATE_KEYS: [&str; 10] = [
    "max_parallel",
    "canary",
    "min_healthy_time",
    "healthy_deadline",
    "splay",
    "auto_revert",
    "auto_promote",
    "max_failures",
    "spread_by",
    "window",
];

/// A service's `update` block: how a change is rolled out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub max_parallel: Portion,
    pub canary: usize,
    pub min_healthy_time: Duration,
    pub healthy_deadline: Duration,
    pub splay: Duration,
    pub auto_revert: bool,
}

/// What an `update` block says beyond its [`Policy`].
#[derive(Clone, Debug)]
pub struct Strategy {
    pub auto_promote: bool,
    pub max_failures: Portion,
    pub spread_by: Option<Spread>,
    pub window: Option<Window>,
}

/// The tag or grain whose values divide the members into groups, which go one after the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Spread {
    Tag(String),
    Grain(String),
}

/// The hours of the week in which a turn may begin.
#[derive(Clone, Debug)]
pub struct Window {
    /// Whether the window opens on each day, from Monday on.
    days: [bool; 7],
    opens: Time,
    /// If this is not after `opens`, it is on the next day.
    closes: Time,
    zone: TimeZone,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_parallel: Portion::Count(1),
            canary: 0,
            min_healthy_time: Duration::from_secs(10),
            healthy_deadline: Duration::from_secs(300),
            splay: Duration::ZERO,
            auto_revert: true,
        }
    }
}

impl Setting for Policy {
    fn kind() -> String {
        Map::kind()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let written = fields(value, &UPDATE_KEYS)?;
        let default = Self::default();
        let policy = Self {
            max_parallel: written.get_or("max_parallel", default.max_parallel)?,
            canary: written.get_or("canary", Bounded::<0, 100_000>(0))?.count(),
            min_healthy_time: written.get_or("min_healthy_time", default.min_healthy_time)?,
            healthy_deadline: written.get_or("healthy_deadline", default.healthy_deadline)?,
            splay: written.get_or("splay", default.splay)?,
            auto_revert: written.get_or("auto_revert", default.auto_revert)?,
        };
        require(
            policy.max_parallel.at_most(100) > 0,
            "`max_parallel` must be above 0; `saltern rollout pause` stops a rollout",
        )?;
        require(
            policy.healthy_deadline > policy.min_healthy_time,
            "`healthy_deadline` must be longer than `min_healthy_time`",
        )?;
        Ok(policy)
    }
}

impl Default for Strategy {
    fn default() -> Self {
        Self { auto_promote: true, max_failures: Portion::Count(0), spread_by: None, window: None }
    }
}

impl Setting for Strategy {
    fn kind() -> String {
        Map::kind()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let written = fields(value, &UPDATE_KEYS)?;
        let default = Self::default();
        let strategy = Self {
            auto_promote: written.get_or("auto_promote", default.auto_promote)?,
            max_failures: written.get_or("max_failures", default.max_failures)?,
            spread_by: written.get("spread_by")?,
            window: written.get("window")?,
        };
        if !strategy.auto_promote && Policy::parse(value)?.canary == 0 {
            let invalid = Invalid::new("there is nothing to promote without a `canary` above 0");
            return Err(invalid.inside("auto_promote"));
        }
        Ok(strategy)
    }
}

impl Setting for Spread {
    fn kind() -> String {
        "`tag:NAME` or `grain:NAME`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let text = String::parse(value)?;
        match text.split_once(':').filter(|(_, name)| !name.trim().is_empty()) {
            Some(("tag", name)) => Ok(Self::Tag(name.trim().into())),
            Some(("grain", name)) => Ok(Self::Grain(name.trim().into())),
            _ => Err(Self::out_of_range()),
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(name) => write!(f, "the tag {name}"),
            Self::Grain(name) => write!(f, "the grain {name}"),
        }
    }
}

impl Setting for Window {
    fn kind() -> String {
        "days, hours and a time zone, such as `Mon-Fri 02:00-05:00 Europe/Berlin`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let text = String::parse(value)?;
        let words: Vec<_> = text.split_whitespace().collect();
        let at = words.iter().position(|word| word.contains(':')).ok_or_else(Self::out_of_range)?;
        let (opens, closes) = parse_hours(words[at]).ok_or_else(Self::out_of_range)?;
        let days = match words[..at].concat().to_lowercase().as_str() {
            "" => [true; 7],
            days => parse_days(days).ok_or_else(Self::out_of_range)?,
        };
        let zone = match words[at + 1..] {
            [] => TimeZone::UTC,
            [name] => TimeZone::get(name).map_err(|_| {
                Invalid::new(format!(
                    "this machine knows no time zone `{name}`; check the name, or install tzdata"
                ))
            })?,
            _ => return Err(Self::out_of_range()),
        };
        Ok(Self { days, opens, closes, zone })
    }
}

fn parse_hours(text: &str) -> Option<(Time, Time)> {
    let (opens, closes) = text.split_once('-')?;
    let closes = if closes == "24:00" { "00:00" } else { closes };
    Some((Time::strptime("%H:%M", opens).ok()?, Time::strptime("%H:%M", closes).ok()?))
}

/// Reads days such as `mon-wed,sat`. A range may run over the end of the week.
fn parse_days(text: &str) -> Option<[bool; 7]> {
    let number = |name| DAYS.iter().position(|day| *day == name);
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = number(first)?;
        let length = (number(last)? + 7 - first) % 7;
        for day in first..=first + length {
            days[day % 7] = true;
        }
    }
    Some(days)
}

impl Window {
    /// Returns when the window next opens, or `None` if it is open at `now`.
    pub fn closed_until(&self, now: Timestamp) -> Option<Timestamp> {
        let today = self.zone.to_datetime(now).date();
        // Yesterday's window may last into today. A change of the clocks can swallow one whole.
        let dates = today.yesterday().unwrap_or(today).series(1.day()).take(16);
        let mut spans = dates.filter_map(|date| self.span_from(date));
        let (opens, _) = spans.find(|(opens, closes)| now < *closes && opens < closes)?;
        (now < opens).then_some(opens)
    }

    fn span_from(&self, date: Date) -> Option<(Timestamp, Timestamp)> {
        if !self.days[date.weekday().to_monday_zero_offset() as usize] {
            return None;
        }
        let last_date = if self.closes > self.opens { date } else { date.tomorrow().ok()? };
        let at = |date: Date, time| self.zone.to_timestamp(date.to_datetime(time)).ok();
        Some((at(date, self.opens)?, at(last_date, self.closes)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    #[test]
    fn a_window_follows_its_days_its_hours_and_its_zone() {
        // The first of January 2027 is a Friday.
        for (window, now, opens) in [
            ("Mon-Fri 02:00-05:00 Europe/Berlin", "01-01T01:00", None),
            ("Mon-Fri 02:00-05:00 Europe/Berlin", "01-01T04:00", Some("01-04T01:00")),
            ("Mon-Fri 02:00-05:00 Europe/Berlin", "07-01T23:00", Some("07-02T00:00")),
            ("Sun 02:00-03:00 Europe/Berlin", "03-27T12:00", Some("04-04T00:00")),
            ("fri 22:00-02:00", "01-02T01:59", None),
            ("Fri 22:00-02:00", "01-02T02:00", Some("01-08T22:00")),
            ("Sat-Mon, Wed 0:00-24:00", "01-05T12:00", Some("01-06T00:00")),
            ("09:00-10:00", "01-02T10:00", Some("01-03T09:00")),
        ] {
            let time = |text: &str| format!("2027-{text}Z").parse::<Timestamp>().unwrap();
            let parsed = Window::parse(&window.into()).unwrap();
            assert_eq!(parsed.closed_until(time(now)), opens.map(time), "{window} at {now}");
        }
    }

    #[test]
    fn each_mistake_is_refused_with_its_remedy() {
        for (update, remedy) in [
            ("window: Mon-Fri", "such as `Mon-Fri 02:00"),
            ("window: Weekdays 02:00-05:00", "such as `Mon-Fri 02:00"),
            ("window: 02:00-25:00", "such as `Mon-Fri 02:00"),
            ("window: 02:00-05:00 Europe/Berln", "no time zone `Europe/Berln`"),
            ("spread_by: rack", "`tag:NAME` or `grain:NAME`"),
            ("auto_promote: false", "without a `canary`"),
        ] {
            let invalid = Strategy::parse(&yaml::parse(update).unwrap()).unwrap_err();
            assert!(invalid.cause().contains(remedy), "{update}: {invalid}");
        }
    }
}
