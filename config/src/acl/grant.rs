//! One entry of an access list, and what it says to a call.

use saltern_common::regex::Regex;
use saltern_common::{Map, Value, python};

use super::Arguments;
use super::reader::Reader;
use crate::settings::Invalid;

/// Functions that may be run: on any minion, or on those of a compound `target`.
#[derive(Debug, Default)]
pub struct Grant {
    pub target: Option<String>,
    /// For a grant on the master: what follows the `@` in `@runner`, `@wheel` or `@MODULE`.
    pub(super) scope: Option<String>,
    pub(super) functions: Vec<FunctionRule>,
    pub(super) stops_jobs: bool,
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

/// `None` is a part on which Salt fails.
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
    pub fn parse_list(value: &Value) -> Result<Vec<Self>, Invalid> {
        Reader::strictly(|reader| reader.grants(value))
    }

    /// For a list that no check has seen. No entry grants more than in Salt, and the first flaw is described.
    pub fn parse_unchecked_list(value: &Value) -> (Vec<Self>, Option<String>) {
        let mut reader = Reader::default();
        let grants = reader.grants(value);
        (grants, reader.first_flaw())
    }

    /// `arguments` is a job's `arg`, with any keyword arguments in maps marked `__kwarg__`.
    pub fn allows(&self, function: &str, arguments: &[Value]) -> bool {
        [Arguments::as_salt_checks(arguments), Arguments::as_minion_calls(arguments)]
            .iter()
            .all(|arguments| self.judge(function, arguments) == Some(Verdict::Granted))
    }

    /// `client` is `runner` or `wheel`.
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

    /// The verdict counts only if `target` covers the job's minions.
    pub fn judge(&self, function: &str, arguments: &Arguments) -> Option<Verdict> {
        if self.stops_jobs {
            return Some(Verdict::Stopped);
        }
        if self.scope.is_some() {
            return None;
        }
        self.judge_function(function, arguments)
    }

    /// `client` is `runner` or `wheel`.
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
        let is_client = scope.strip_suffix('s').unwrap_or(scope) == client;
        let by_module = (scope == module).then_some(name);
        let by_client = is_client.then_some(function);
        by_module.into_iter().chain(by_client).find_map(|name| self.judge_function(name, arguments))
    }

    fn judge_function(&self, function: &str, arguments: &Arguments) -> Option<Verdict> {
        let mut listing = self.functions.iter().filter(|rule| rule.name.matches(function));
        listing.find_map(|rule| match &rule.arguments {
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
