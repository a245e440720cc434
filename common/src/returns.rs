//! What a minion's return says about how its job went.

use crate::Value;

/// `load` has the return's `retcode` and `success`, as far as the minion has sent them.
pub fn has_succeeded(load: &Value) -> bool {
    let has_bad_retcode = any_function(load.field("retcode"), Value::is_truthy);
    let has_failed = any_function(load.field("success"), |success| *success == false.into());
    !has_bad_retcode && !has_failed
}

/// Tests a field of a return. In a job of several functions, the field has a value for each.
fn any_function(field: &Value, test: impl Fn(&Value) -> bool) -> bool {
    match field {
        Value::Map(values) => values.values().any(test),
        Value::List(values) => values.iter().any(test),
        value => test(value),
    }
}

/// The result of one state of a state run.
pub struct State<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// Such as `file.managed`.
    pub function: String,
    /// This is `None` if a test run found that the state would change something.
    pub result: Option<bool>,
    /// All that the minion said of it.
    pub fields: &'a Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateCounts {
    pub total: usize,
    pub changed: usize,
    pub failed: usize,
    /// The states that a test run would have changed.
    pub pending: usize,
}

/// Returns the states in the order in which they ran, or `None` if `result` is no state run.
pub fn states(result: &Value) -> Option<Vec<State<'_>>> {
    // An orchestration has its states under the master's name.
    let orchestrated = result.field("data").as_map().filter(|by_master| {
        by_master.len() == 1 && result.field("outputter").as_str() == Some("highstate")
    });
    let result = orchestrated.and_then(|by_master| by_master.values().next()).unwrap_or(result);
    let entries = result.as_map().filter(|entries| !entries.is_empty())?;
    let states = entries.iter().map(|(key, fields)| State::parse(key.as_str()?, fields));
    let mut states: Vec<_> = states.collect::<Option<_>>()?;
    states.sort_by_key(|state| state.fields.field("__run_num__").as_int::<i64>());
    Some(states)
}

impl<'a> State<'a> {
    fn parse(key: &'a str, fields: &'a Value) -> Option<Self> {
        let (module, rest) = key.split_once("_|-")?;
        let (rest, function) = rest.rsplit_once("_|-")?;
        let (id, name) = rest.split_once("_|-")?;
        let result = fields.as_map()?.get("result")?;
        Some(Self {
            id,
            name,
            function: format!("{module}.{function}"),
            result: (!result.is_nil()).then(|| result.is_truthy()),
            fields,
        })
    }

    pub fn changes(&self) -> &'a Value {
        self.fields.field("changes")
    }

    pub fn has_failed(&self) -> bool {
        self.result == Some(false)
    }

    /// Whether it has succeeded with nothing to do.
    pub fn is_clean(&self) -> bool {
        self.result == Some(true) && !self.changes().is_truthy()
    }

    pub fn comment(&self) -> String {
        match self.fields.field("comment") {
            Value::Nil => String::new(),
            Value::List(lines) => Vec::from_iter(lines.iter().map(crate::python::str)).join("\n"),
            comment => crate::python::str(comment),
        }
    }
}

impl StateCounts {
    pub fn of(states: &[State<'_>]) -> Self {
        let count = |test: fn(&State<'_>) -> bool| states.iter().filter(|it| test(it)).count();
        Self {
            total: states.len(),
            changed: count(|state| state.changes().is_truthy()),
            failed: count(|state| state.has_failed()),
            pending: count(|state| state.result.is_none()),
        }
    }
}
