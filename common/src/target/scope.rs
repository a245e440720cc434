//! What a target can depend on, so that a caller need look at no more than that.

use std::collections::BTreeSet;

use super::Target;
use crate::glob;

/// The parts of a minion's data that a target looks at.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub grains: DataKeys,
    pub pillar: DataKeys,
}

/// Some top-level keys of a minion's grains, pillar or mine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataKeys {
    These(BTreeSet<String>),
    All,
}

impl Default for DataKeys {
    fn default() -> Self {
        Self::These(BTreeSet::new())
    }
}

impl DataKeys {
    pub fn contains(&self, key: &str) -> bool {
        match self {
            Self::These(keys) => keys.contains(key),
            Self::All => true,
        }
    }

    pub fn includes(&self, other: &Self) -> bool {
        match other {
            Self::These(keys) => keys.iter().all(|key| self.contains(key)),
            Self::All => *self == Self::All,
        }
    }

    /// `None` stands for all keys.
    fn add(&mut self, key: Option<&str>) {
        match (&mut *self, key) {
            (Self::These(keys), Some(key)) => _ = keys.insert(key.into()),
            _ => *self = Self::All,
        }
    }
}

impl Target {
    pub fn scope(&self) -> Scope {
        let mut scope = Scope::default();
        self.widen(&mut scope);
        scope
    }

    fn widen(&self, scope: &mut Scope) {
        match self {
            Self::Glob(_) | Self::Pcre(_) | Self::List(_) => {}
            Self::Grain(pattern) => scope.grains.add(pattern.top_key()),
            Self::Pillar(pattern) => scope.pillar.add(pattern.top_key()),
            Self::Network(network) => scope.grains.add(Some(super::address_grain(network))),
            Self::Not(inner) => inner.widen(scope),
            Self::All(parts) | Self::Any(parts) => {
                for part in parts {
                    part.widen(scope);
                }
            }
        }
    }

    /// Returns the only ids that can match, if the target spells them out.
    pub fn named(&self) -> Option<Vec<&str>> {
        match self {
            Self::Glob(pattern) if !glob::has_wildcards(pattern) => Some(vec![pattern]),
            Self::List(ids) => Some(ids.iter().map(String::as_str).collect()),
            Self::All(parts) => parts.iter().find_map(Self::named),
            Self::Any(parts) => {
                let named: Option<Vec<_>> = parts.iter().map(Self::named).collect();
                Some(named?.concat())
            }
            _ => None,
        }
    }

    /// Returns a text that only targets with the same meaning share.
    pub fn signature(&self) -> String {
        let join = |parts: &[Self]| Vec::from_iter(parts.iter().map(Self::signature)).join(" ");
        match self {
            Self::Glob(pattern) => format!("(glob {pattern:?})"),
            Self::Pcre(regex) => format!("(pcre {:?})", regex.engine().as_str()),
            Self::List(ids) => format!("(list {ids:?})"),
            Self::Grain(pattern) => format!("(grain {})", pattern.signature()),
            Self::Pillar(pattern) => format!("(pillar {})", pattern.signature()),
            Self::Network(network) => format!("(network {network})"),
            Self::Not(inner) => format!("(not {})", inner.signature()),
            Self::All(parts) => format!("(and {})", join(parts)),
            Self::Any(parts) => format!("(or {})", join(parts)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::{Nodegroups, ParseOptions};

    fn parse(text: &str) -> Target {
        Target::parse("compound", &text.into(), ParseOptions::new(&Nodegroups::default())).unwrap()
    }

    #[test]
    fn a_scope_has_the_first_key_of_each_pattern() {
        let keys = ["disk", "ipv4", "os"].map(String::from).into();
        assert_eq!(
            parse("G@os:Deb* and not G|@disk|sda|1 or S@10.0.0.0/8 or I@*:web").scope(),
            Scope { grains: DataKeys::These(keys), pillar: DataKeys::All }
        );
    }

    #[test]
    fn ids_are_named_only_if_no_other_can_match() {
        assert_eq!(parse("a or L@b,c and G@os:Debian").named(), Some(vec!["a", "b", "c"]));
        for open in ["a*", "a or G@os:Debian", "not a", "E@a"] {
            assert_eq!(parse(open).named(), None, "{open}");
        }
    }

    #[test]
    fn targets_that_differ_have_different_signatures() {
        let all = ["a", "E@a", "L@a", "not a", "G@a:b", "P@a:b", "I@a:b", "a and b", "a or b"];
        assert_eq!(BTreeSet::from(all.map(|text| parse(text).signature())).len(), all.len());
    }
}
