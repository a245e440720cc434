//! How many members of a nodegroup must stay up.

use saltern_common::target::Nodegroups;
use saltern_common::{Value, python};
use serde::{Deserialize, Serialize};

use crate::parsing::{Invalid, Setting, entries, fields};

/// Each nodegroup that has a rule, with its `min_alive`.
#[derive(Debug)]
pub struct Availability(pub Vec<(String, Portion)>);

/// A number of members, or a percentage of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Portion {
    Count(usize),
    Percent(usize),
}

impl Portion {
    /// Returns the number out of `total`, with a percentage rounded up.
    pub fn at_least(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total * percent).div_ceil(100),
        }
    }

    /// Returns the number out of `total`, with a percentage rounded down.
    pub fn at_most(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => total * percent / 100,
        }
    }
}

impl Setting for Portion {
    fn kind() -> String {
        "a whole number, or a percentage such as 25%".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let text = python::str(value);
        let portion = match text.strip_suffix('%') {
            Some(percent) => {
                percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Count),
        };
        portion.ok_or_else(Self::out_of_range)
    }
}

impl Setting for Availability {
    fn kind() -> String {
        "a map of nodegroups, each with `min_alive`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        entries(value, |group, rule| {
            Ok((group.into(), fields(rule, &["min_alive"])?.get("min_alive")?))
        })
        .map(Self)
    }
}

impl Availability {
    pub(crate) fn check_groups(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        match self.0.iter().find(|(group, _)| !nodegroups.names().any(|name| name == group)) {
            Some((group, _)) => {
                Err(Invalid::new("there is no such nodegroup").inside(group).inside("availability"))
            }
            None => Ok(()),
        }
    }
}
