//! Who may run what, compiled from Salt's access lists.
//!
//! A malformed entry has the effect that it has in Salt, and gets a warning. If Salt would read it
//! as granting more than it says, it grants only what both readings do, and `check` fails. A regex
//! or a target that saltern cannot use is an error.

mod arguments;
mod grant;
mod reader;

use saltern_common::Value;
use saltern_common::regex::{NamePattern, Regex};
use saltern_common::target::{Nodegroups, ParseOptions, Target};

use crate::parsing::{Invalid, Setting};
pub use arguments::Arguments;
pub use grant::{Grant, Verdict};
use reader::Reader;
pub(crate) use reader::{flaws, warnings};

// Callers know this by its path here.
pub use crate::inspect::access_lists as inspect;

/// The `publisher_acl` setting.
#[derive(Debug)]
pub struct PublisherAcl {
    /// Each pattern of users, with its grants. `None` is an entry on which Salt fails, which voids
    /// the user's other entries too.
    users: Vec<(NamePattern, Option<Vec<Grant>>)>,
    /// Whether the setting has any entry. Even a list that grants nothing binds those who come
    /// through sudo.
    is_written: bool,
}

/// The `peer` setting: regexes of minion ids, each with its grants.
#[derive(Debug)]
pub struct PeerAcl(Vec<(Regex, Vec<Grant>)>);

/// The `publisher_acl_blacklist` setting.
#[derive(Debug)]
pub struct Blacklist {
    users: Vec<NamePattern>,
    functions: Vec<NamePattern>,
}

/// Regexes of minion ids, each with the regexes of the functions that it is granted. `None` is a
/// list on which Salt fails, which voids the minion's other lists too.
#[derive(Debug, Default)]
pub struct FunctionsByMinion(Vec<(Regex, Option<Vec<Regex>>)>);

impl PublisherAcl {
    pub fn is_empty(&self) -> bool {
        !self.is_written
    }

    pub fn users(&self) -> impl Iterator<Item = &NamePattern> {
        self.users.iter().map(|(user, _)| user)
    }

    pub fn grants(&self, user: &str) -> Vec<&Grant> {
        let own = self.users.iter().filter(|(pattern, _)| pattern.matches(user));
        let lists: Option<Vec<_>> = own.map(|(_, grants)| grants.as_ref()).collect();
        lists.unwrap_or_default().into_iter().flatten().collect()
    }

    pub(crate) fn check_targets(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        for (user, grants) in &self.users {
            check_targets(grants.as_deref().unwrap_or_default(), nodegroups)
                .map_err(|invalid| invalid.inside(user.as_str()))?;
        }
        Ok(())
    }
}

impl PeerAcl {
    pub fn grants(&self, minion: &str) -> Vec<&Grant> {
        self.0.iter().filter(|(id, _)| id.matches(minion)).flat_map(|(_, grants)| grants).collect()
    }

    pub(crate) fn check_targets(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        for (_, grants) in &self.0 {
            check_targets(grants, nodegroups)?;
        }
        Ok(())
    }
}

fn check_targets(grants: &[Grant], nodegroups: &Nodegroups) -> Result<(), Invalid> {
    for target in grants.iter().filter_map(|grant| grant.target.as_ref()) {
        Target::parse("compound", &target.into(), ParseOptions::new(nodegroups))
            .map_err(|error| Invalid::new(error.to_string()))?;
    }
    Ok(())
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
        let own = self.0.iter().filter(|(id, _)| id.matches(minion));
        let lists: Option<Vec<_>> = own.map(|(_, functions)| functions.as_ref()).collect();
        lists.unwrap_or_default().into_iter().flatten().any(|name| name.matches(function))
    }
}

impl Setting for PublisherAcl {
    fn kind() -> String {
        "a map of users to lists of functions".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Reader::strictly(|reader| reader.publisher_acl(value))
    }
}

impl Setting for PeerAcl {
    fn kind() -> String {
        "a map of minion regexes to lists of functions".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Reader::strictly(|reader| reader.peer(value))
    }
}

impl Setting for Blacklist {
    fn kind() -> String {
        "a map with the lists `users` and `modules`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Reader::strictly(|reader| reader.blacklist(value))
    }
}

impl Setting for FunctionsByMinion {
    fn kind() -> String {
        "a map of minion regexes to lists of function regexes".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Reader::strictly(|reader| reader.functions_by_minion(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn allows(rule: &str, arguments: &str) -> bool {
        let acl = yaml::parse(&format!("dev.*: [{{'*': [{{pkg.install: {rule}}}]}}]")).unwrap();
        let arguments = yaml::parse(arguments).unwrap();
        PublisherAcl::parse(&acl).unwrap().grants("dev1")[0]
            .allows("pkg.install", arguments.as_list().unwrap())
    }

    #[test]
    fn arguments_must_fit_as_the_minion_will_read_them() {
        let rule = "{args: ['vim$'], kwargs: {refresh: 'False'}}";
        assert!(allows(rule, "[vim, {__kwarg__: true, refresh: false}]"));
        assert!(!allows(rule, "[vim2, {__kwarg__: true, refresh: false}]"));
        assert!(!allows(rule, "[vim]"));
        assert!(!allows(rule, "[vim, {__kwarg__: 1, refresh: false}]"));
        assert!(!allows(rule, "[{__kwarg__: 1, x: 1}, vim, {__kwarg__: true, refresh: false}]"));

        // A keyword takes no place, so what follows it moves up.
        let rule = "{args: [null, 'vim$']}";
        assert!(allows(rule, "[first, vim, nano]"));
        assert!(!allows(rule, "[first=1, vim, nano]"));
        assert!(!allows(rule, "[²=1, vim, nano]"));
    }

    #[test]
    fn an_entry_that_salt_would_widen_is_read_and_grants_no_more_than_it_says() {
        let acl =
            "{ann: test.ping, bob: {'*': [test.ping]}, cat: [{'*': [{test.ping: {arg: [a]}}]}]}";
        let acl = PublisherAcl::parse(&yaml::parse(acl).unwrap()).unwrap();
        let allows =
            |(user, function)| acl.grants(user).iter().any(|grant| grant.allows(function, &[]));
        let calls =
            [("ann", "test.ping"), ("ann", "cmd.run"), ("bob", "test.ping"), ("cat", "test.ping")];
        assert_eq!(calls.map(allows), [true, false, false, false]);
        assert!(
            Blacklist::parse(&yaml::parse("[{users: [eve]}]").unwrap()).unwrap().has_user("eve")
        );
    }

    #[test]
    fn a_misspelt_blacklist_is_an_error_not_an_empty_list() {
        assert!(Blacklist::parse(&yaml::parse("module: [cmd.*]").unwrap()).is_err());
    }

    #[test]
    fn only_text_is_read_as_a_regex() {
        assert!(allows("{args: ['1$']}", "[1]"));
        assert!(!allows("{args: [1]}", "[1]"));
        assert!(!allows("{args: [[vim, nano]]}", "[vim]"));
    }
}
