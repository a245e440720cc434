//! Who may run what, compiled from Salt's access lists.
//!
//! An entry that cannot be understood is an error. Salt skips it, which hides a mistake in a
//! grant and voids a denial.

use saltern_common::regex::{NamePattern, Regex};
use saltern_common::target::{Dialect, Nodegroups, Target};
use saltern_common::{Map, Value, python};

use crate::settings::{Invalid, Setting, entries, fields};
use crate::yaml;

#[derive(Debug)]
pub struct PublisherAcl(Vec<(NamePattern, Vec<Grant>)>);

/// By regex of the minion's id.
#[derive(Debug)]
pub struct PeerAcl(Vec<(Regex, Vec<Grant>)>);

/// Functions that may be run: on any minion, or on those of a compound `target`.
#[derive(Debug)]
pub struct Grant {
    pub target: Option<String>,
    /// For a grant on the master: what follows the `@` in `@runner`, `@wheel` or `@MODULE`.
    scope: Option<String>,
    functions: Vec<FunctionRule>,
}

#[derive(Debug)]
struct FunctionRule {
    name: Regex,
    /// If present, the arguments must satisfy one of these.
    arguments: Option<Vec<ArgumentRule>>,
}

/// `None` in place of a regex asks only that the argument be there.
#[derive(Debug)]
struct ArgumentRule {
    positional: Vec<Option<Regex>>,
    named: Vec<(String, Option<Regex>)>,
}

#[derive(Debug)]
pub struct Blacklist {
    users: Vec<NamePattern>,
    functions: Vec<NamePattern>,
}

/// Regexes of minion ids, each with the regexes of the functions that it is granted.
#[derive(Debug, Default)]
pub struct FunctionsByMinion(Vec<(Regex, Vec<Regex>)>);

impl PublisherAcl {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn users(&self) -> impl Iterator<Item = &NamePattern> {
        self.0.iter().map(|(user, _)| user)
    }

    pub fn grants(&self, user: &str) -> Vec<&Grant> {
        self.0
            .iter()
            .filter(|(pattern, _)| pattern.matches(user))
            .flat_map(|(_, grants)| grants)
            .collect()
    }

    pub(crate) fn check_targets(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        self.0.iter().try_for_each(|(user, grants)| {
            check_targets(grants, nodegroups).map_err(|invalid| invalid.inside(user.as_str()))
        })
    }
}

impl PeerAcl {
    pub fn grants(&self, minion: &str) -> Vec<&Grant> {
        self.0.iter().filter(|(id, _)| id.matches(minion)).flat_map(|(_, grants)| grants).collect()
    }

    pub(crate) fn check_targets(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        self.0.iter().try_for_each(|(_, grants)| check_targets(grants, nodegroups))
    }
}

fn check_targets(grants: &[Grant], nodegroups: &Nodegroups) -> Result<(), Invalid> {
    for target in grants.iter().filter_map(|grant| grant.target.as_ref()) {
        Target::parse("compound", &target.into(), Dialect::new(nodegroups))
            .map_err(|error| Invalid::new(error.to_string()))?;
    }
    Ok(())
}

impl Grant {
    /// `arguments` is a job's `arg`, with any keyword arguments in maps marked `__kwarg__`.
    pub fn allows(&self, function: &str, arguments: &[Value]) -> bool {
        self.scope.is_none() && self.lists(function, |rule| rule.allows(arguments))
    }

    /// `client` is `runner` or `wheel`.
    pub fn allows_on_master(
        &self,
        client: &str,
        function: &str,
        arguments: (&[Value], &Map),
    ) -> bool {
        let fits = |rule: &ArgumentRule| {
            rule.allows_call(arguments.0.iter(), |name| {
                Vec::from_iter(arguments.1.get(name).cloned())
            })
        };
        let Some((scope, (module, name))) = self.scope.as_deref().zip(function.split_once('.'))
        else {
            return false;
        };
        let is_client = scope.strip_suffix('s').unwrap_or(scope) == client;
        (is_client && self.lists(function, fits)) || (scope == module && self.lists(name, fits))
    }

    fn lists(&self, function: &str, fits: impl Fn(&ArgumentRule) -> bool) -> bool {
        self.functions.iter().any(|rule| {
            rule.name.matches(function)
                && rule.arguments.as_ref().is_none_or(|rules| rules.iter().any(&fits))
        })
    }

    pub fn parse_list(value: &Value) -> Result<Vec<Self>, Invalid> {
        let grant = |item: &Value| {
            let anything = Value::from(".*");
            let (subject, functions) = match (single_entry(item), item.as_str()) {
                (Some(entry), _) => entry,
                (None, Some(scope)) if scope.starts_with('@') => (scope.into(), &anything),
                (None, _) => ("*".into(), item),
            };
            let scope = subject.strip_prefix('@').map(String::from);
            Ok(Self {
                target: Some(subject).filter(|target| target != "*" && scope.is_none()),
                scope,
                functions: one_or_more(functions)
                    .iter()
                    .map(FunctionRule::parse)
                    .collect::<Result<_, _>>()?,
            })
        };
        one_or_more(value).iter().map(grant).collect()
    }
}

impl FunctionRule {
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let Some((name, rules)) = single_entry(value) else {
            return Ok(Self { name: prefix(value)?, arguments: None });
        };
        let rules = one_or_more(rules).iter().map(ArgumentRule::parse).collect::<Result<_, _>>()?;
        Ok(Self { name: prefix(&name.into())?, arguments: Some(rules) })
    }
}

impl ArgumentRule {
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let rule = fields(value, &["args", "kwargs"])?.0;
        let pattern = |value: &Value| match value {
            Value::Nil => Ok(None),
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
                let literal = python::str(value).replace('.', r"\.").replace('+', r"\+");
                prefix(&format!(r"{literal}\Z").into()).map(Some)
            }
            Value::List(_) => Err(Invalid::new("an argument takes one regex, such as `(a|b)$`")),
            _ => prefix(value).map(Some),
        };
        Ok(Self {
            positional: one_or_more(rule.field("args"))
                .iter()
                .map(pattern)
                .collect::<Result<_, _>>()?,
            named: entries(rule.field("kwargs"), |name, value| Ok((name.into(), pattern(value)?)))?,
        })
    }

    fn allows(&self, arguments: &[Value]) -> bool {
        let (keywords, positional): (Vec<_>, Vec<_>) =
            arguments.iter().partition(|argument| yaml::is_keywords(argument));
        // A minion also reads `name=value` text as a keyword, so every spelling has to fit.
        self.allows_call(positional.iter().copied(), |name| {
            let spelled = positional.iter().filter_map(|text| {
                Some(Value::from(text.as_str()?.strip_prefix(name)?.strip_prefix('=')?))
            });
            keywords
                .iter()
                .filter_map(|map| map.as_map()?.get(name).cloned())
                .chain(spelled)
                .collect()
        })
    }

    fn allows_call<'a>(
        &self,
        mut positional: impl Iterator<Item = &'a Value>,
        named: impl Fn(&str) -> Vec<Value>,
    ) -> bool {
        let fits = |pattern: &Option<Regex>, value: &Value| {
            pattern.as_ref().is_none_or(|regex| regex.matches(&python::str(value)))
        };
        let named_fits = |(name, pattern): &(String, Option<Regex>)| {
            let given = named(name);
            !given.is_empty() && given.iter().all(|value| fits(pattern, value))
        };
        self.positional
            .iter()
            .all(|pattern| positional.next().is_some_and(|value| fits(pattern, value)))
            && self.named.iter().all(named_fits)
    }
}

impl Blacklist {
    pub fn has_user(&self, user: &str) -> bool {
        self.users.iter().any(|pattern| pattern.may_match(user))
    }

    pub fn has_function(&self, function: &str) -> bool {
        self.functions.iter().any(|pattern| pattern.may_match(function))
    }
}

impl FunctionsByMinion {
    pub fn allows(&self, minion: &str, function: &str) -> bool {
        self.0.iter().any(|(id, functions)| {
            id.matches(minion) && functions.iter().any(|name| name.matches(function))
        })
    }
}

impl Setting for PublisherAcl {
    fn kind() -> String {
        "a map of users to lists of functions".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        entries(value, |user, grants| Ok((NamePattern::new(user), Grant::parse_list(grants)?)))
            .map(Self)
    }
}

impl Setting for PeerAcl {
    fn kind() -> String {
        "a map of minion regexes to lists of functions".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        entries(value, |id, grants| Ok((prefix(&id.into())?, Grant::parse_list(grants)?))).map(Self)
    }
}

impl Setting for Blacklist {
    fn kind() -> String {
        "a map with the lists `users` and `modules`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let lists = fields(value, &["users", "modules"])?;
        Ok(Self { users: lists.get("users")?, functions: lists.get("modules")? })
    }
}

impl Setting for FunctionsByMinion {
    fn kind() -> String {
        "a map of minion regexes to lists of function regexes".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let entry = |id: &str, functions: &Value| {
            Ok((
                prefix(&id.into())?,
                one_or_more(functions).iter().map(prefix).collect::<Result<_, _>>()?,
            ))
        };
        entries(value, entry).map(Self)
    }
}

fn prefix(value: &Value) -> Result<Regex, Invalid> {
    Regex::prefix(&String::parse(value)?).map_err(|error| Invalid::new(error.to_string()))
}

fn one_or_more(value: &Value) -> &[Value] {
    if value.is_nil() { &[] } else { value.as_list().unwrap_or(std::slice::from_ref(value)) }
}

fn single_entry(value: &Value) -> Option<(String, &Value)> {
    let (key, inner) = value.as_map().filter(|map| map.len() == 1)?.first()?;
    Some((python::str(key), inner))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(arguments: &str) -> bool {
        let acl = yaml::parse(
            "dev.*: [{'*': [{pkg.install: {args: ['vim$'], kwargs: {refresh: 'False'}}}]}]",
        )
        .unwrap();
        let arguments = yaml::parse(arguments).unwrap();
        PublisherAcl::parse(&acl).unwrap().grants("dev1")[0]
            .allows("pkg.install", arguments.as_list().unwrap())
    }

    #[test]
    fn arguments_must_fit_in_every_spelling() {
        assert!(allows("[vim, {__kwarg__: true, refresh: false}]"));
        assert!(!allows("[vim2, {__kwarg__: true, refresh: false}]"));
        assert!(!allows("[vim]"));
        assert!(!allows("[vim, refresh=True, {__kwarg__: true, refresh: false}]"));
    }

    #[test]
    fn a_misspelt_blacklist_is_an_error_not_an_empty_list() {
        assert!(Blacklist::parse(&yaml::parse("module: [cmd.*]").unwrap()).is_err());
    }

    #[test]
    fn a_map_that_a_minion_takes_as_an_argument_counts_as_one() {
        assert!(!allows("[{__kwarg__: 1, x: 1}, vim, {__kwarg__: true, refresh: false}]"));
    }

    #[test]
    fn only_text_is_read_as_a_regex() {
        let rule = |text| ArgumentRule::parse(&yaml::parse(text).unwrap());
        assert!(rule("kwargs: {name: [vim, nano]}").is_err() && rule("args: [{a: b}]").is_err());
        let one = rule("args: [1]").unwrap();
        assert_eq!([1, 10].map(|number| one.allows(&[number.into()])), [true, false]);
    }
}
