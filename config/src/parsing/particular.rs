//! The types of particular settings.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use log::LevelFilter;
use saltern_common::crypto::{HashType, Signing};
use saltern_common::regex::{NamePattern, Regex};
use saltern_common::target::Nodegroups;
use saltern_common::{Map, Series, Value};

use super::{Invalid, Seconds, Setting, entries};
use crate::expand_glob;

/// The environment that stands for any other, and is replaced by its name in a root's path.
const ANY_ENVIRONMENT: &str = "__env__";

/// Directories by environment, in the order written.
#[derive(Debug)]
pub struct Roots(Vec<(String, Vec<PathBuf>)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface(pub IpAddr);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLevel(pub LevelFilter);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogTarget {
    File(PathBuf),
    /// Salt's `file:///dev/log`.
    Syslog {
        socket: PathBuf,
        facility: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergeStrategy {
    Recurse,
    /// Only Python merges this way.
    Aggregate,
    Overwrite,
    /// Merges as `Recurse` does, but reads the top file of one environment only.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Roots,
    Git,
    /// One of Salt's plug-ins, which the plug-in host runs.
    Hosted,
}

impl Setting for Backend {
    fn kind() -> String {
        "`roots`, `gitfs` or the name of a plug-in".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Ok(match String::parse(value)?.to_lowercase().as_str() {
            "roots" => Self::Roots,
            "git" | "gitfs" => Self::Git,
            _ => Self::Hosted,
        })
    }
}

/// A time that is written in hours.
#[derive(Clone, Copy, Debug)]
pub struct Hours(pub Seconds);

/// `jinja_env` or `jinja_sls_env`, which minions are sent and pillar is rendered with.
#[derive(Debug)]
pub struct JinjaOptions(pub Map);

impl Roots {
    pub fn environments(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Returns the directories of an environment that the setting names, ignoring `__env__`.
    pub fn named(&self, environment: &str) -> Option<&[PathBuf]> {
        self.0.iter().find(|(name, _)| name == environment).map(|(_, roots)| &roots[..])
    }

    /// Returns the directories of all environments, including the existing ones that `__env__` can
    /// stand for.
    pub fn all_dirs(&self) -> Vec<PathBuf> {
        let existing = |pattern: PathBuf| {
            expand_glob(Path::new("/"), &pattern.to_string_lossy()).unwrap_or_default()
        };
        let named = self.0.iter().filter(|(name, _)| name != ANY_ENVIRONMENT);
        let others = self.of("*").into_iter().flatten().flat_map(existing);
        named.flat_map(|(_, roots)| roots.clone()).chain(others).collect()
    }

    /// Returns the directories of `environment`, falling back on `__env__`.
    pub fn of(&self, environment: &str) -> Option<Vec<PathBuf>> {
        if let Some(roots) = self.named(environment) {
            return Some(roots.to_vec());
        }
        // The name comes from a minion, and is about to become part of a path.
        let is_safe = !environment.contains('\0')
            && environment.split('/').all(|step| !matches!(step, "" | "." | ".."));
        let roots = self.named(ANY_ENVIRONMENT).filter(|_| is_safe)?;
        let fill_in = |root: &PathBuf| root.to_string_lossy().replace(ANY_ENVIRONMENT, environment);
        Some(roots.iter().map(fill_in).map(PathBuf::from).collect())
    }
}

impl Setting for Roots {
    fn kind() -> String {
        "a map of environments to lists of directories".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        value.as_map().ok_or_else(|| Self::mismatch(value))?;
        let environment = |name: &str, roots: &Value| match roots {
            Value::List(_) | Value::Nil => Ok((name.into(), Vec::parse(roots)?)),
            // Salt reads this as no directory at all.
            _ => Err(Invalid::new("must be a list of directories; put `- ` before each")),
        };
        entries(value, environment).map(Self)
    }
}

impl Setting for Nodegroups {
    fn kind() -> String {
        "a map of names to targets".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Self::new(&Map::parse(value)?)
            .map_err(|(group, error)| Invalid::new(error.to_string()).inside(group))
    }
}

impl Setting for Interface {
    fn kind() -> String {
        "an IP address".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        match String::parse(value)?.trim_matches(['[', ']']) {
            "localhost" => Ok(Self(Ipv4Addr::LOCALHOST.into())),
            "*" => Ok(Self(Ipv4Addr::UNSPECIFIED.into())),
            address => address.parse().map(Self).map_err(|_| Self::out_of_range()),
        }
    }
}

impl Setting for SocketAddr {
    fn kind() -> String {
        "an address and port, such as 127.0.0.1:9451".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        String::parse(value)?.parse().map_err(|_| Self::out_of_range())
    }
}

impl Setting for LogTarget {
    fn kind() -> String {
        "a path, or `file:///dev/log` for syslog".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let target = String::parse(value)?;
        let Some(socket) = target.strip_prefix("file://") else {
            return if target.contains("://") {
                Err(Self::out_of_range())
            } else {
                PathBuf::parse(value).map(Self::File)
            };
        };
        let (socket, facility) = socket.rsplit_once("/LOG_").unwrap_or((socket, "USER"));
        let facility = syslog_facility(facility)
            .ok_or_else(|| Invalid::new("names an unknown syslog facility"))?;
        Ok(Self::Syslog { socket: socket.into(), facility })
    }
}

/// Returns the code of a facility such as `DAEMON` or `LOCAL3` (RFC 5424, section 6.2.1).
fn syslog_facility(name: &str) -> Option<u8> {
    const LOCAL0: u8 = 16;
    match name {
        "KERN" => Some(0),
        "USER" => Some(1),
        "MAIL" => Some(2),
        "DAEMON" => Some(3),
        "AUTH" => Some(4),
        "SYSLOG" => Some(5),
        _ => {
            let number: u8 = name.strip_prefix("LOCAL")?.parse().ok()?;
            (number < 8).then(|| LOCAL0 + number)
        }
    }
}

impl Setting for Hours {
    fn kind() -> String {
        "a number of hours".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Seconds::parse(value)
            .map(|hours| Self(Seconds(hours.0 * 3600)))
            .map_err(|_| Self::out_of_range())
    }
}

impl Setting for JinjaOptions {
    fn kind() -> String {
        "a map of Jinja options".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Map::parse(value).map(Self)
    }
}

impl Setting for Regex {
    fn kind() -> String {
        "a regular expression".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Self::search(&String::parse(value)?).map_err(|error| Invalid::new(error.to_string()))
    }
}

impl Setting for NamePattern {
    fn kind() -> String {
        "a glob or regular expression".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        Ok(Self::new(&String::parse(value)?))
    }
}

/// Makes a setting of a type whose values have names.
macro_rules! choice {
    ($kind:ty: $($($name:literal)|+ => $value:expr),+ $(,)?) => {
        impl Setting for $kind {
            fn kind() -> String {
                format!("one of {}", [$($(concat!("`", $name, "`")),+),+].join(", "))
            }

            fn parse(value: &Value) -> Result<Self, Invalid> {
                let chosen = String::parse(value).map_err(|_| Self::mismatch(value))?;
                $(if [$($name),+].iter().any(|name| name.eq_ignore_ascii_case(&chosen)) {
                    return Ok($value);
                })+
                Err(Self::out_of_range())
            }
        }
    };
}

choice!(LogLevel:
    "quiet" => Self(LevelFilter::Off),
    "critical" | "error" => Self(LevelFilter::Error),
    "warning" | "warn" => Self(LevelFilter::Warn),
    "info" | "profile" => Self(LevelFilter::Info),
    "debug" => Self(LevelFilter::Debug),
    "trace" | "garbage" | "all" => Self(LevelFilter::Trace),
);

choice!(LogFormat: "text" => Self::Text, "json" => Self::Json);
choice!(MergeStrategy:
    "smart" | "recurse" => Self::Recurse,
    "aggregate" => Self::Aggregate,
    "overwrite" => Self::Overwrite,
    "none" => Self::None,
);
choice!(Series: "3006" => Self::V3006, "3008" => Self::V3008);
choice!(Signing: "PKCS1v15-SHA1" => Self::Pkcs1Sha1, "PKCS1v15-SHA224" => Self::Pkcs1Sha224);
choice!(HashType:
    "md5" => Self::Md5,
    "sha1" => Self::Sha1,
    "sha224" => Self::Sha224,
    "sha256" => Self::Sha256,
    "sha384" => Self::Sha384,
    "sha512" => Self::Sha512,
);
