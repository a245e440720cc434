//! The arguments of a call.
//!
//! Salt checks a job's `arg` by one reading, and a minion calls the function by another. A grant
//! has to hold for both: for Salt's, so that saltern grants no more than Salt does, and for the
//! minion's, because that is what runs.

use saltern_common::{Map, Value, map};

use crate::yaml::{self, KEYWORDS_MARK};

#[derive(Clone, Debug, Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Map,
}

impl Arguments {
    /// Reads `written` as Salt's check does: only the last item can hold keywords, and its mark may
    /// have any value.
    pub fn as_salt_checks(written: &[Value]) -> Self {
        match written.split_last() {
            Some((Value::Map(named), positional)) if named.contains_key(KEYWORDS_MARK) => {
                Self { positional: positional.to_vec(), named: named.clone() }
            }
            _ => Self { positional: written.to_vec(), named: Map::new() },
        }
    }

    /// Reads `written` as a minion does: keywords can stand anywhere, in marked maps or as
    /// `name=value`, and the last of a name wins.
    pub fn as_minion_calls(written: &[Value]) -> Self {
        let mut arguments = Self::default();
        for argument in written {
            match spelled_keyword(argument).unwrap_or_else(|| argument.clone()) {
                Value::Map(mut map) => match map.take(KEYWORDS_MARK) {
                    Value::Bool(true) => arguments.named.extend(map),
                    _ => arguments.positional.push(map.into()),
                },
                other => arguments.positional.push(other),
            }
        }
        arguments
    }

    /// Returns a job's `arg` that leaves a minion nothing to interpret.
    pub fn into_job_arguments(self) -> Vec<Value> {
        let Self { mut positional, named } = self;
        if !named.is_empty() {
            positional.push(yaml::keywords(named));
        }
        positional
    }
}

/// Returns the marked map that a `name=value` argument stands for.
fn spelled_keyword(argument: &Value) -> Option<Value> {
    let (name, value) = yaml::parse_keyword(argument.as_str()?, &[])?;
    Some(yaml::keywords(map! { name => value }))
}
