//! Which minions an expression selects, decided as a minion would decide it.

mod compound;
mod cost;
mod data;
mod nodegroups;
mod scope;

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use compound::Term;
pub use data::{DataPattern, Mode, traverse};
pub use nodegroups::Nodegroups;
pub use scope::{DataKeys, Scope};

use crate::regex::{self, Regex};
use crate::{Value, glob, python};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the target type `{0}` is not supported")]
    UnknownType(String),
    #[error("there is no nodegroup `{0}`")]
    UnknownNodegroup(String),
    #[error("nodegroups refer to each other in a circle: {0}")]
    Cycle(String),
    #[error("`{0}` is neither an IP address nor a network")]
    BadNetwork(String),
    #[error("{0}")]
    Syntax(String),
    #[error(transparent)]
    Regex(#[from] regex::Error),
}

/// What is known of a minion. Grains and pillar are asked for only if the target needs them.
pub trait MinionView {
    fn id(&self) -> &str;
    fn grains(&self) -> &Value;
    fn pillar(&self) -> &Value;
}

#[derive(Debug)]
pub enum Target {
    Glob(String),
    Pcre(Regex),
    List(BTreeSet<String>),
    Grain(DataPattern),
    Pillar(DataPattern),
    Network(IpNet),
    Not(Box<Target>),
    All(Vec<Target>),
    Any(Vec<Target>),
}

/// What a target's meaning depends on, besides its text.
#[derive(Clone, Copy)]
pub struct ParseOptions<'a> {
    pub nodegroups: &'a Nodegroups,
    pub delimiter: &'a str,
    /// Whether the target comes from a minion. Pillar is then matched exactly, since with wildcards
    /// a minion could guess another's pillar piece by piece. The size of regexes is limited too.
    pub exact_pillar: bool,
}

impl<'a> ParseOptions<'a> {
    pub fn new(nodegroups: &'a Nodegroups) -> Self {
        Self { nodegroups, delimiter: ":", exact_pillar: false }
    }
}

impl Target {
    /// Parses a target. `kind` is Salt's `tgt_type`.
    pub fn parse(kind: &str, expression: &Value, options: ParseOptions<'_>) -> Result<Self, Error> {
        match (kind, expression) {
            ("list", Value::List(ids)) => Ok(Self::List(ids.iter().map(python::str).collect())),
            ("compound" | "nodegroup", _) => {
                let words = options.nodegroups.expand(kind, expression)?;
                cost::check(words.iter().filter_map(|word| compound::split_engine(word)), options)?;
                compound::parse(&words, options)
            }
            (_, Value::Text(text)) => {
                let term = Term { kind, delimiter: options.delimiter, pattern: text };
                cost::check([term], options)?;
                Self::simple(kind, text, options)
            }
            _ => Err(Error::Syntax(format!(
                "a {kind} target must be text, not {}",
                expression.kind()
            ))),
        }
    }

    fn simple(kind: &str, text: &str, options: ParseOptions<'_>) -> Result<Self, Error> {
        let data = |mode| DataPattern::new(text, options.delimiter, mode);
        Ok(match kind {
            "glob" => Self::Glob(text.into()),
            "pcre" => Self::Pcre(Regex::prefix(text)?),
            "list" => {
                Self::List(text.split(',').filter(|id| !id.is_empty()).map(Into::into).collect())
            }
            "grain" => Self::Grain(data(Mode::Glob)?),
            "grain_pcre" => Self::Grain(data(Mode::Regex)?),
            "pillar" if !options.exact_pillar => Self::Pillar(data(Mode::Glob)?),
            "pillar_pcre" if !options.exact_pillar => Self::Pillar(data(Mode::Regex)?),
            "pillar" | "pillar_pcre" | "pillar_exact" => Self::Pillar(data(Mode::Exact)?),
            "ipcidr" => Self::Network(network(text).ok_or_else(|| Error::BadNetwork(text.into()))?),
            _ => return Err(Error::UnknownType(kind.into())),
        })
    }

    pub fn matches(&self, minion: &impl MinionView) -> bool {
        match self {
            Self::Glob(pattern) => glob::matches(pattern, minion.id()),
            Self::Pcre(regex) => regex.matches(minion.id()),
            Self::List(ids) => ids.contains(minion.id()),
            Self::Grain(pattern) => pattern.matches(minion.grains()),
            Self::Pillar(pattern) => pattern.matches(minion.pillar()),
            Self::Network(network) => {
                let grain = address_grain(network);
                let addresses = minion.grains().field(grain).as_list().unwrap_or_default();
                addresses
                    .iter()
                    .filter_map(|address| address.as_str()?.parse::<IpAddr>().ok())
                    .any(|address| network.contains(&address))
            }
            Self::Not(inner) => !inner.matches(minion),
            Self::All(parts) => parts.iter().all(|part| part.matches(minion)),
            Self::Any(parts) => parts.iter().any(|part| part.matches(minion)),
        }
    }

    /// Returns whether the target looks at more than a minion's id.
    pub fn needs_data(&self) -> bool {
        match self {
            Self::Glob(_) | Self::Pcre(_) | Self::List(_) => false,
            Self::Grain(_) | Self::Pillar(_) | Self::Network(_) => true,
            Self::Not(inner) => inner.needs_data(),
            Self::All(parts) | Self::Any(parts) => parts.iter().any(Self::needs_data),
        }
    }

    /// Returns whether the minion matches, or `None` if its id alone does not decide that. Only
    /// such a verdict is certain, because a minion's grains and pillar may be newer than the
    /// master's copy.
    pub fn decided_by(&self, id: &str) -> Option<bool> {
        // One part with the decisive verdict settles the whole: false for `and`, true for `or`.
        let combine = |parts: &[Self], decisive: bool| {
            let verdicts: Vec<_> = parts.iter().map(|part| part.decided_by(id)).collect();
            if verdicts.contains(&Some(decisive)) {
                Some(decisive)
            } else {
                (!verdicts.contains(&None)).then_some(!decisive)
            }
        };
        match self {
            Self::Glob(pattern) => Some(glob::matches(pattern, id)),
            Self::Pcre(regex) => Some(regex.matches(id)),
            Self::List(ids) => Some(ids.contains(id)),
            Self::Grain(_) | Self::Pillar(_) | Self::Network(_) => None,
            Self::Not(inner) => inner.decided_by(id).map(|matches| !matches),
            Self::All(parts) => combine(parts, false),
            Self::Any(parts) => combine(parts, true),
        }
    }

    /// Returns the ids that the target asks for by name.
    pub fn listed(&self) -> Vec<&str> {
        match self {
            Self::List(ids) => ids.iter().map(String::as_str).collect(),
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::listed).collect(),
            _ => Vec::new(),
        }
    }
}

fn address_grain(network: &IpNet) -> &'static str {
    if network.addr().is_ipv4() { "ipv4" } else { "ipv6" }
}

/// Reads an address or a network as Python does: a mask may be dotted, and host bits must be zero.
fn network(text: &str) -> Option<IpNet> {
    let Some((address, mask)) = text.split_once('/') else {
        return text.parse::<IpAddr>().ok().map(Into::into);
    };
    let address = address.parse().ok()?;
    let network = match mask.parse() {
        Ok(length) => IpNet::new(address, length),
        Err(_) => IpNet::with_netmask(address, mask.parse().ok()?),
    };
    network.ok().filter(|network| network.network() == address)
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use MinionView as Subject;
#[doc(hidden)]
pub use ParseOptions as Dialect;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    struct Web(Value, Value);

    impl MinionView for Web {
        fn id(&self) -> &str {
            "web1"
        }
        fn grains(&self) -> &Value {
            &self.0
        }
        fn pillar(&self) -> &Value {
            &self.1
        }
    }

    fn selects(expression: &str, exact_pillar: bool) -> Result<bool, Error> {
        let groups = map! {
            "a" => Value::from_iter(["web1", "db"]),
            "b" => "N@a",
            "c" => Value::from_iter(["N@a and not web1"]),
        };
        let groups = Nodegroups::new(&groups).unwrap();
        let grains = map! {
            "os" => "Debian",
            "ipv4" => Value::from_iter(["10.1.2.3"]),
            "disk" => map! { "sda" => map! { "size" => 40 } },
        };
        let minion = Web(grains.into(), map! { "role" => "web" }.into());
        let options = ParseOptions { exact_pillar, ..ParseOptions::new(&groups) };
        Ok(Target::parse("compound", &expression.into(), options)?.matches(&minion))
    }

    #[test]
    fn compound_expressions_select() {
        for hit in [
            "N@b",
            "G@os:deb* and not db*",
            "db or web* and S@10.0.0.0/8",
            "G|@disk|sda|size|40",
            "web1 not ( db or E@x )",
            "J@role:w.b",
        ] {
            assert!(selects(hit, false).unwrap(), "{hit}");
        }
        for miss in ["N@c", "L@web,web11", "G@os", "S@::1", "not not db"] {
            assert!(!selects(miss, false).unwrap(), "{miss}");
        }
    }

    #[test]
    fn mistakes_are_errors() {
        for wrong in [
            "",
            "and a",
            "a b",
            "( a",
            "a )",
            "N@none",
            "R@x",
            "S@10.0.0.1/8",
            "E@(",
            &"( ".repeat(9999),
        ] {
            assert!(selects(wrong, false).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_minion_cannot_guess_pillar_with_wildcards() {
        assert_eq!(
            ["I@role:web", "I@role:w*", "J@role:w.*"].map(|target| selects(target, true).unwrap()),
            [true, false, false]
        );
    }

    #[test]
    fn a_minion_cannot_send_regexes_that_would_fill_the_memory() {
        let uuid = r"\w{8}-\w{4}-\w{4}-\w{4}-\w{12}";
        assert!(selects(&format!(r"E@{uuid} or P@os:{uuid} or E@web\d+"), true).unwrap());
        for huge in [
            [r"E@\w{100}"; 1000].join(" or "),
            format!("E@{}", r"(?=\w{100})".repeat(1000)),
            format!("P@os:{}", r"(?=(\w{10}){10})".repeat(1000)),
            r"E@(?#())|(?:\w{100000}".into(),
            ["E@a"; 40_000].join(" or "),
        ] {
            assert!(selects(&huge, true).unwrap_err().to_string().contains("too large"));
        }
    }
}
