//! One entry of an access list, and whether it allows a call.

use saltern_common::regex::Regex;
use saltern_common::{Map, Value, python};

use super::Arguments;

/// Functions that may be run: on any minion, or on those of a compound `target`.
#[derive(Debug, Default)]
pub struct Grant {
    pub target: Option<String>,
    /// The entry as it stands in its list, for a syndic's master to check.
    pub written: Value,
    /// For a grant on the master: what follows the `@` in `@runner`, `@wheel` or `@MODULE`.
    pub(super) scope: Option<String>,
    pub(super) functions: Vec<FunctionRule>,
    /// Whether Salt fails on this entry when it checks a job.
    pub(super) stops_jobs: bool,
    /// Whether Salt fails on this entry when it checks a runner or wheel call.
    pub(super) stops_calls_on_master: bool,
}

/// Grants are asked in order, and the first that has a verdict decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Granted,
    /// The grant is malformed so that Salt fails here, and never comes to those that follow.
    Stopped,
}

#[derive(Debug)]
pub(super) struct FunctionRule {
    pub(super) name: Pattern,
    /// If present, the arguments must satisfy one of these.
    pub(super) arguments: Option<Vec<ArgumentRule>>,
}

/// The patterns that a call's arguments must match. A part is `None` if Salt fails on it.
#[derive(Debug)]
pub(super) struct ArgumentRule {
    pub(super) positional: Option<Vec<Pattern>>,
    pub(super) named: Option<Vec<(Value, Pattern)>>,
}

#[derive(Debug)]
pub(super) enum Pattern {
    Anything,
    Prefix(Regex),
    Nothing,
}

impl Grant {
    /// Returns whether the job is granted. `arguments` is its `arg`, with any keyword arguments in
    /// maps marked `__kwarg__`.
    pub fn allows(&self, function: &str, arguments: &[Value]) -> bool {
        [Arguments::as_salt_checks(arguments), Arguments::as_minion_calls(arguments)]
            .iter()
            .all(|arguments| self.judge(function, arguments) == Some(Verdict::Granted))
    }

    /// Returns whether a call is granted. `client` is `runner` or `wheel`, and `arguments` holds
    /// the positional and the named ones.
    pub fn allows_on_master(
        &self,
        client: &str,
        function: &str,
        arguments: (&[Value], &Map),
    ) -> bool {
        let arguments = Arguments { positional: arguments.0.to_vec(), named: arguments.1.clone() };
        self.judge_on_master(client, function, &arguments) == Some(Verdict::Granted)
    }

    pub fn limits_arguments(&self) -> bool {
        self.scope.is_none() && self.functions.iter().any(|rule| rule.arguments.is_some())
    }

    /// Returns the verdict on a job, or `None` if the next grant should be asked. The verdict
    /// counts only if `target` covers the job's minions.
    pub fn judge(&self, function: &str, arguments: &Arguments) -> Option<Verdict> {
        if self.stops_jobs {
            return Some(Verdict::Stopped);
        }
        if self.scope.is_some() {
            return None;
        }
        self.judge_function(function, arguments)
    }

    /// Does what [`judge`](Self::judge) does, for a call whose `client` is `runner` or `wheel`.
    pub fn judge_on_master(
        &self,
        client: &str,
        function: &str,
        arguments: &Arguments,
    ) -> Option<Verdict> {
        if self.stops_calls_on_master {
            return Some(Verdict::Stopped);
        }
        let scope = self.scope.as_deref()?;
        let (module, name) = function.split_once('.')?;

        // A grant for `@MODULE` lists bare names, and one for `@runner` or `@wheel` full ones.
        if scope == module
            && let Some(verdict) = self.judge_function(name, arguments)
        {
            return Some(verdict);
        }
        let is_client = scope.strip_suffix('s').unwrap_or(scope) == client;
        if is_client { self.judge_function(function, arguments) } else { None }
    }

    fn judge_function(&self, function: &str, arguments: &Arguments) -> Option<Verdict> {
        let mut matching = self.functions.iter().filter(|rule| rule.name.matches(function));
        matching.find_map(|rule| match &rule.arguments {
            None => Some(Verdict::Granted),
            Some(rules) => rules.iter().find_map(|rule| rule.judge(arguments)),
        })
    }
}

impl ArgumentRule {
    fn judge(&self, arguments: &Arguments) -> Option<Verdict> {
        let Some(positional) = &self.positional else { return Some(Verdict::Stopped) };
        let mut given = arguments.positional.iter();
        if !positional.iter().all(|pattern| pattern.admits(given.next())) {
            return None;
        }
        let Some(named) = &self.named else { return Some(Verdict::Stopped) };
        let fits = named.iter().all(|(name, pattern)| pattern.admits(arguments.named.get(name)));
        fits.then_some(Verdict::Granted)
    }
}

impl Pattern {
    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Anything => true,
            Self::Prefix(regex) => regex.matches(text),
            Self::Nothing => false,
        }
    }

    /// An argument that a rule names must be there.
    fn admits(&self, argument: Option<&Value>) -> bool {
        argument.is_some_and(|value| self.matches(&python::str(value)))
    }
}
