//! Reads access lists as Salt does, and notes each flaw with the keys that lead to it.

use saltern_common::regex::{NamePattern, Regex};
use saltern_common::target::Nodegroups;
use saltern_common::{Map, Value, python};

use super::grant::{ArgumentRule, FunctionRule, Pattern};
use super::{Blacklist, FunctionsByMinion, Grant, PeerAcl, PublisherAcl, check_targets};
use crate::parsing::{Invalid, Setting, fields};
use crate::{Files, Problem, Report, sdb};

const SETTINGS: [&str; 6] =
    ["publisher_acl", "publisher_acl_blacklist", "peer", "peer_run", "mine_get", "external_auth"];

// These are parts of messages.
const AS_A_LIST: &str = "write a list, with `- ` before each item";
const BY_CHARACTER: &str =
    "Salt reads each character of this text as a regex, so that a `.` grants every function";

#[derive(Default)]
pub(super) struct Reader {
    path: Vec<String>,
    /// The place of the grant that is being read, counted from 1.
    item: Option<usize>,
    warnings: Vec<Invalid>,
    /// The entries that Salt would give another effect than they state, and saltern does not. A
    /// master starts with these, but `check` fails.
    deviations: Vec<Invalid>,
    errors: Vec<Invalid>,
}

/// Returns the flaws of all the access lists in a configuration that has compiled.
pub(crate) fn warnings(files: &Files, nodegroups: &Nodegroups) -> Vec<Problem> {
    let Report { errors, warnings } = flaws(files, nodegroups);
    [errors, warnings].concat()
}

pub(crate) fn flaws(files: &Files, nodegroups: &Nodegroups) -> Report {
    let settings = &sdb::substitute(&files.settings.pick(&SETTINGS), &files.looked_up);
    let mut reader = Reader::default();
    reader.field(settings, "publisher_acl", Reader::publisher_acl);
    reader.field(settings, "publisher_acl_blacklist", Reader::blacklist);
    reader.field(settings, "peer", Reader::peer);
    reader.field(settings, "peer_run", Reader::functions_by_minion);
    reader.field(settings, "mine_get", |reader, value| {
        if value.is_nil() && settings.contains_key("mine_get") {
            reader.warn("it is empty, so no minion may read the mine; remove it to let them all");
        }
        reader.functions_by_minion(value)
    });
    // Salt's own code picks a login's list, and a plug-in may replace it, so no flaw there stops a
    // master.
    reader
        .field(settings, "external_auth", |reader, value| reader.external_auth(value, nodegroups));

    let locate = |flaw: &Invalid| files.problem(&flaw.path, flaw.to_string());
    Report {
        errors: reader.deviations.iter().map(locate).collect(),
        warnings: reader.errors.iter().chain(&reader.warnings).map(locate).collect(),
    }
}

impl Reader {
    /// Runs `read`, and fails with the first error that it notes. Lesser flaws are dropped.
    pub(super) fn strictly<T>(read: impl FnOnce(&mut Self) -> T) -> Result<T, Invalid> {
        let mut reader = Self::default();
        let value = read(&mut reader);
        reader.errors.into_iter().next().map_or(Ok(value), Err)
    }

    pub(super) fn first_flaw(&self) -> Option<String> {
        let first = self.errors.first().or(self.deviations.first()).or(self.warnings.first());
        first.map(|flaw| flaw.cause().into())
    }

    pub(super) fn publisher_acl(&mut self, value: &Value) -> PublisherAcl {
        let mut users = Vec::new();
        for (user, list) in self.entries(value) {
            self.inside(user, |reader| match user.as_str() {
                Some(name) => users.push((NamePattern::new(name), reader.publisher_grants(list))),
                None => reader.warn("this name matches nobody, as in Salt; put it in quotes"),
            });
        }
        PublisherAcl { users, is_written: value.is_truthy() }
    }

    /// Reads one user's list. Returns `None` if Salt fails on it.
    fn publisher_grants(&mut self, list: &Value) -> Option<Vec<Grant>> {
        match list {
            Value::List(_) => Some(self.grants(list)),
            Value::Text(text) if text == ".*" => {
                self.warn(format!("this grants every function, as in Salt; {AS_A_LIST}"));
                Some(self.grants(&Value::from_iter([text])))
            }
            Value::Text(text) if !text.is_empty() => {
                self.deviate(format!("{BY_CHARACTER}, and saltern does not; {AS_A_LIST}"));
                let salt_grants_it = text.contains('.') && !text.starts_with('@');
                Some(self.grants(&Value::from_iter(salt_grants_it.then_some(text))))
            }
            Value::Map(map) if !map.is_empty() => {
                self.deviate(format!(
                    "Salt reads each key of this map as a function that may be run on every \
                     minion, and saltern grants nothing; {AS_A_LIST}"
                ));
                Some(Vec::new())
            }
            Value::Text(_) | Value::Map(_) => {
                self.warn_of_no_list(list);
                Some(Vec::new())
            }
            _ => {
                self.warn_of_void_user(list);
                None
            }
        }
    }

    pub(super) fn peer(&mut self, value: &Value) -> PeerAcl {
        PeerAcl(self.by_minion(value, Self::grants))
    }

    pub(super) fn functions_by_minion(&mut self, value: &Value) -> FunctionsByMinion {
        FunctionsByMinion(self.by_minion(value, |reader, list| {
            let items = reader.list(list);
            if let Some(other) = items.iter().find(|item| item.as_str().is_none()) {
                reader.warn(format!(
                    "an item is {}, so these minions are granted nothing at all, as in Salt; \
                     each must be a regex",
                    other.kind()
                ));
                return None;
            }
            items.iter().map(|item| reader.regex(item)).collect()
        }))
    }

    fn by_minion<T>(
        &mut self,
        value: &Value,
        read: impl Fn(&mut Self, &Value) -> T,
    ) -> Vec<(Regex, T)> {
        let mut lists = Vec::new();
        for (id, list) in self.entries(value) {
            lists.push(self.inside(id, |reader| {
                if id.as_str().is_none() {
                    reader.warn(
                        "with this key no minion is granted anything, as in Salt; put it in quotes",
                    );
                    return None;
                }
                Some((reader.regex(id)?, read(reader, list)))
            }));
        }
        lists.into_iter().collect::<Option<_>>().unwrap_or_default()
    }

    pub(super) fn blacklist(&mut self, value: &Value) -> Blacklist {
        if value.is_truthy() && value.as_list().is_some() {
            self.deviate(
                "it must be a map; with a list, Salt fails every job, and saltern bars what it \
                 names",
            );
        }
        let lists = self.ok_or_refuse(fields(value, &["users", "modules"]));
        let lists = lists.map(|lists| lists.0).unwrap_or_default();
        Blacklist {
            users: self.field(&lists, "users", Self::blacklisted_names),
            functions: self.field(&lists, "modules", Self::blacklisted_names),
        }
    }

    fn blacklisted_names(&mut self, value: &Value) -> Vec<NamePattern> {
        let items = match value {
            _ if !value.is_truthy() => &[],
            Value::List(items) => &items[..],
            Value::Text(_) => std::slice::from_ref(value),
            _ => {
                self.refuse(format!("it is {}; {AS_A_LIST}", value.kind()));
                &[]
            }
        };
        let mut names = Vec::new();
        for item in items {
            let Some(name) = self.ok_or_refuse(String::parse(item)) else { continue };
            if item.as_str().is_some() {
                names.push(NamePattern::new(&name));
            } else {
                self.warn(format!("{name} bars nothing, as in Salt; put it in quotes"));
            }
        }
        names
    }

    fn external_auth(&mut self, value: &Value, nodegroups: &Nodegroups) {
        for (system, users) in self.entries(value) {
            self.inside(system, |reader| {
                for (user, list) in reader.entries(users) {
                    reader.inside(user, |reader| reader.login(user, list, nodegroups));
                }
            });
        }
    }

    fn login(&mut self, user: &Value, list: &Value, nodegroups: &Nodegroups) {
        match (user.as_str(), list) {
            (None, _) => self.warn(
                "with this key nobody of this system is granted anything, as in Salt; \
                 put it in quotes",
            ),
            // A key that begins with `^` is an option of the plug-in's, not a user.
            (Some(name), _) if name.starts_with('^') => {}
            (_, Value::List(_)) => {
                let mut grants = self.grants(list);
                // The plug-in replaces an `ldap(...)` target with minions, so it is not checked.
                let is_ldap = |target: &str| target.starts_with("ldap(");
                grants.retain(|grant| !grant.target.as_deref().is_some_and(is_ldap));
                self.ok_or_refuse(check_targets(&grants, nodegroups));
            }
            (_, Value::Text(_)) => self.warn(format!("{BY_CHARACTER}; {AS_A_LIST}")),
            (_, Value::Map(_)) => self.warn(format!(
                "as in Salt, each key of this map is granted whole, whatever stands under it; \
                 {AS_A_LIST}"
            )),
            _ => self.warn_of_void_user(list),
        }
    }

    /// Reads a list of grants. An item that grants nothing is kept, since Salt tells an empty list
    /// from one that fits no call.
    pub(super) fn grants(&mut self, value: &Value) -> Vec<Grant> {
        let mut grants = Vec::new();
        for (index, item) in self.list(value).iter().enumerate() {
            self.item = Some(index + 1);
            grants.push(self.grant(item));
        }
        self.item = None;
        grants
    }

    fn grant(&mut self, item: &Value) -> Grant {
        let mut grant = Grant { written: item.clone(), ..Grant::default() };
        if let Some(text) = item.as_str() {
            if text.is_empty() {
                self.warn(
                    "as in Salt, empty text grants every function, and hides each `@` grant after \
                     it",
                );
                grant.stops_calls_on_master = true;
            }
            grant.scope = text.strip_prefix('@').map(String::from);
            let name = if grant.scope.is_some() { Pattern::Anything } else { self.pattern(item) };
            grant.functions.push(FunctionRule { name, arguments: None });
            return grant;
        }

        let Some((subject, functions)) = self.single_entry(item) else { return grant };
        match subject.as_str() {
            Some("*") => {}
            Some(scope) if scope.starts_with('@') => grant.scope = Some(scope[1..].into()),
            Some(target) if !target.is_empty() => grant.target = Some(target.into()),
            text => {
                self.warn(
                    "its key is no target, so Salt fails on it before it comes to later items; \
                     write one, in quotes",
                );
                grant.stops_jobs = text.is_none();
                grant.stops_calls_on_master = true;
                return grant;
            }
        }
        let rules = one_or_more(functions).iter();
        grant.functions = rules.filter_map(|rule| self.function_rule(rule)).collect();
        grant
    }

    fn function_rule(&mut self, value: &Value) -> Option<FunctionRule> {
        if value.as_str().is_some() {
            return Some(FunctionRule { name: self.pattern(value), arguments: None });
        }
        let (name, rules) = self.single_entry(value)?;
        let name = self.pattern(name);
        let rules = one_or_more(rules).iter().filter_map(|rule| self.argument_rule(rule));
        Some(FunctionRule { name, arguments: Some(rules.collect()) })
    }

    fn argument_rule(&mut self, value: &Value) -> Option<ArgumentRule> {
        let Some(rule) = value.as_map() else {
            self.warn(format!(
                "under a function stands {}, which grants nothing, as in Salt; \
                 write a map of `args` and `kwargs`",
                value.kind()
            ));
            return None;
        };
        if let Some(key) = rule.keys().find(|key| !matches!(key.as_str(), Some("args" | "kwargs")))
        {
            self.deviate(format!(
                "`{}` limits no argument, so Salt grants any, and saltern none; \
                 the keys are args, kwargs",
                python::str(key)
            ));
            return None;
        }

        let positional = match rule.get("args") {
            None => Some(Vec::new()),
            Some(Value::List(items)) => {
                Some(items.iter().map(|item| self.argument(item)).collect())
            }
            Some(Value::Text(_)) => {
                self.warn(format!(
                    "`args` is text, which Salt takes apart into characters, so it fits no call; \
                     {AS_A_LIST}"
                ));
                Some(vec![Pattern::Nothing])
            }
            Some(other) => self.warn_of_failure("args", "a list", other),
        };
        let named = match rule.get("kwargs") {
            None => Some(Vec::new()),
            Some(Value::Map(map)) => {
                Some(map.iter().map(|(name, item)| (name.clone(), self.argument(item))).collect())
            }
            Some(other) => self.warn_of_failure("kwargs", "a map", other),
        };
        Some(ArgumentRule { positional, named })
    }

    fn argument(&mut self, value: &Value) -> Pattern {
        if value.is_nil() { Pattern::Anything } else { self.pattern(value) }
    }

    fn pattern(&mut self, value: &Value) -> Pattern {
        if value.as_str().is_none() {
            self.warn(format!(
                "{} in place of a regex matches nothing, as in Salt; \
                 write one in quotes, such as '(1|2)$'",
                value.kind()
            ));
            return Pattern::Nothing;
        }
        self.regex(value).map_or(Pattern::Nothing, Pattern::Prefix)
    }

    fn regex(&mut self, text: &Value) -> Option<Regex> {
        let text = self.ok_or_refuse(String::parse(text))?;
        self.ok_or_refuse(Regex::prefix(&text).map_err(|error| Invalid::new(error.to_string())))
    }

    fn entries<'a>(&mut self, value: &'a Value) -> Vec<(&'a Value, &'a Value)> {
        if value.as_map().is_none() && !value.is_nil() {
            self.warn(format!("it is {}, which grants nothing; write a map", value.kind()));
        }
        value.as_map().into_iter().flat_map(|map| map.iter()).collect()
    }

    fn list<'a>(&mut self, value: &'a Value) -> &'a [Value] {
        if value.as_list().is_none() {
            self.warn_of_no_list(value);
        }
        value.as_list().unwrap_or_default()
    }

    fn single_entry<'a>(&mut self, value: &'a Value) -> Option<(&'a Value, &'a Value)> {
        match value.as_map() {
            Some(map) if map.len() == 1 => return map.first(),
            Some(map) => self.warn(format!(
                "a map of {} keys grants nothing, as in Salt; write each key as an item of its own",
                map.len()
            )),
            None => self.warn(format!(
                "{} in place of a function grants nothing, as in Salt; write a regex in quotes",
                value.kind()
            )),
        }
        None
    }

    fn warn_of_no_list(&mut self, found: &Value) {
        self.warn(format!("it is {}, which grants nothing, as in Salt; {AS_A_LIST}", found.kind()));
    }

    fn warn_of_void_user(&mut self, found: &Value) {
        self.warn(format!(
            "it is {}, so this user is granted nothing by any entry, as in Salt; {AS_A_LIST}",
            found.kind()
        ));
    }

    fn warn_of_failure<T>(&mut self, key: &str, wanted: &str, found: &Value) -> Option<T> {
        self.warn(format!(
            "`{key}` is {}, so as in Salt neither this nor a later item grants that function; \
             write {wanted}, or remove it",
            found.kind()
        ));
        None
    }

    fn field<T>(&mut self, map: &Map, key: &str, read: impl FnOnce(&mut Self, &Value) -> T) -> T {
        self.inside(&key.into(), |reader| read(reader, map.field(key)))
    }

    /// Runs `read` with `key` added to the path that flaws are noted under.
    fn inside<T>(&mut self, key: &Value, read: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(python::str(key));
        let value = read(self);
        self.path.pop();
        value
    }

    /// Returns the value, or notes the error and returns `None`.
    fn ok_or_refuse<T>(&mut self, result: Result<T, Invalid>) -> Option<T> {
        result.map_err(|invalid| self.refuse_with(invalid)).ok()
    }

    fn warn(&mut self, cause: impl Into<String>) {
        self.warnings.push(self.locate(&Invalid::new(cause)));
    }

    fn deviate(&mut self, cause: impl Into<String>) {
        self.deviations.push(self.locate(&Invalid::new(cause)));
    }

    fn refuse(&mut self, cause: String) {
        self.refuse_with(Invalid::new(cause));
    }

    fn refuse_with(&mut self, invalid: Invalid) {
        self.errors.push(self.locate(&invalid));
    }

    /// Adds the current path and item to a flaw.
    fn locate(&self, invalid: &Invalid) -> Invalid {
        let item = self.item.map(|item| format!("item {item}: ")).unwrap_or_default();
        let mut located = Invalid::new(item + invalid.cause());
        located.path = [&self.path[..], &invalid.path].concat();
        located
    }
}

fn one_or_more(value: &Value) -> &[Value] {
    value.as_list().unwrap_or(std::slice::from_ref(value))
}

impl Grant {
    pub fn parse_list(value: &Value) -> Result<Vec<Self>, Invalid> {
        Reader::strictly(|reader| reader.grants(value))
    }

    /// Reads a list that no check has seen, such as a plug-in's. No entry grants more than in Salt.
    /// Also returns a description of the first flaw, if there is one.
    pub fn parse_unchecked_list(value: &Value) -> (Vec<Self>, Option<String>) {
        let mut reader = Reader::default();
        let grants = reader.grants(value);
        (grants, reader.first_flaw())
    }
}
