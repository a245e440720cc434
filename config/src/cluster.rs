//! `saltern.cluster`, which joins this master to others.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use saltern_common::Value;

use crate::parsing::{Bounded, Fields, Invalid, Setting, fields};

/// Each master takes its jids from one of this many slots of time.
pub const MAX_MASTERS: usize = 8;
const KEYS: [&str; 9] =
    ["name", "etcd", "tls", "prefix", "listen", "advertise", "secret_file", "min_alive", "engines"];
/// A reload can change these keys. The others say who this master is, and in which cluster.
const LIVE_KEYS: [&str; 4] = ["etcd", "tls", "min_alive", "engines"];

#[derive(Clone, Debug)]
pub struct ClusterSettings {
    pub name: String,
    pub etcd: EtcdSettings,
    /// The start of every key in etcd. It ends in a slash.
    pub prefix: String,
    pub listen: SocketAddr,
    /// The `HOST:PORT` at which the other masters reach this one.
    pub advertise: String,
    pub secret_file: PathBuf,
    pub min_alive: usize,
    pub engines: EnginePlacement,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdSettings {
    /// There is at least one.
    pub endpoints: Vec<Endpoint>,
    pub tls: TlsFiles,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub url: String,
    pub is_tls: bool,
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    /// Without this, the system's authorities are trusted.
    pub ca: Option<PathBuf>,
    /// The client's certificate and its key.
    pub client: Option<(PathBuf, PathBuf)>,
}

/// Which masters run the `engines`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnginePlacement {
    Leader,
    All,
}

/// Whether a change at this path, such as `saltern.cluster.name`, needs a restart.
pub(crate) fn needs_restart(path: &str) -> bool {
    let mut keys = path.split('.');
    keys.next() == Some("saltern")
        && keys.next() == Some("cluster")
        && keys.next().is_none_or(|key| !LIVE_KEYS.contains(&key))
}

impl Setting for ClusterSettings {
    fn kind() -> String {
        "a map with `etcd`, `listen` and `secret_file`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let fields = fields(value, &KEYS)?;
        let endpoints: Vec<Endpoint> = required(&fields, "etcd")?;
        let listen = required(&fields, "listen")?;
        let min_alive: Bounded<0, { MAX_MASTERS as i64 }> =
            fields.get_or("min_alive", Bounded(1))?;
        Ok(Self {
            name: parse_name(&fields)?,
            etcd: EtcdSettings { endpoints, tls: fields.get("tls")? },
            prefix: parse_prefix(&fields)?,
            listen,
            advertise: parse_advertise(&fields, listen)?,
            secret_file: required::<AbsolutePath>(&fields, "secret_file")?.0,
            min_alive: min_alive.count(),
            engines: fields.get_or("engines", EnginePlacement::Leader)?,
        })
    }
}

pub(crate) fn required<T: Setting>(fields: &Fields, key: &str) -> Result<T, Invalid> {
    if fields.0.field(key).is_truthy() {
        fields.get(key)
    } else {
        Err(Invalid::new(format!("needs `{key}`, which is {}", T::kind())))
    }
}

fn parse_name(fields: &Fields) -> Result<String, Invalid> {
    let host_name = nix::unistd::gethostname().unwrap_or_default();
    let name = fields.get_or("name", host_name.to_string_lossy().into_owned())?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(is_plain) {
        return Ok(name);
    }
    let rule = "must be up to 64 letters without accents, digits, `_`, `.` and `-`";
    Err(Invalid::new(rule).inside("name"))
}

fn parse_prefix(fields: &Fields) -> Result<String, Invalid> {
    let prefix = fields.get_or("prefix", String::from("/saltern"))?;
    Ok(format!("{}/", prefix.trim_end_matches('/')))
}

fn parse_advertise(fields: &Fields, listen: SocketAddr) -> Result<String, Invalid> {
    let advertise = fields.get_or("advertise", listen.to_string())?;
    let is_wildcard = |host: &str| host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    match split_address(&advertise) {
        Some((host, _)) if !is_wildcard(host) => Ok(advertise),
        _ if fields.0.field("advertise").is_nil() => {
            let remedy = "is no address for other masters to call; name one, or add `advertise`";
            Err(Invalid::new(remedy).inside("listen"))
        }
        _ => {
            let rule = "must be a host and port, such as 10.0.0.1:4507";
            Err(Invalid::new(rule).inside("advertise"))
        }
    }
}

/// Splits `HOST:PORT`, where an IPv6 address stands in brackets.
fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let host = host.trim_matches(['[', ']']);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-:".contains(c);
    let is_host = !host.is_empty() && host.chars().all(is_plain);
    Some((host, port.parse().ok()?)).filter(|(_, port)| is_host && *port != 0)
}

impl Setting for Endpoint {
    fn kind() -> String {
        "a URL such as https://10.0.0.1:2379".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let url = String::parse(value)?;
        let (scheme, address) = url.split_once("://").ok_or_else(Self::out_of_range)?;
        let (host, port) =
            split_address(address.trim_end_matches('/')).ok_or_else(Self::out_of_range)?;
        let is_loopback =
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        let is_tls = match scheme {
            "https" => true,
            "http" if is_loopback => false,
            "http" => return Err(Invalid::new("may use http only on loopback; use https")),
            _ => return Err(Self::out_of_range()),
        };
        Ok(Self { is_tls, host: host.into(), port, url })
    }
}

impl Setting for TlsFiles {
    fn kind() -> String {
        "a map with `ca`, `cert` and `key`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let fields = fields(value, &["ca", "cert", "key"])?;
        let path = |key| Ok(fields.get::<Option<AbsolutePath>>(key)?.map(|path| path.0));
        let client = match (path("cert")?, path("key")?) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => return Err(Invalid::new("needs both `cert` and `key`, or neither")),
        };
        Ok(Self { ca: path("ca")?, client })
    }
}

/// A path that means the same to the master and to a command that runs in another directory.
pub(crate) struct AbsolutePath(pub(crate) PathBuf);

impl Setting for AbsolutePath {
    fn kind() -> String {
        "an absolute path".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let path = PathBuf::parse(value)?;
        if path.is_absolute() { Ok(Self(path)) } else { Err(Self::out_of_range()) }
    }
}

impl Setting for EnginePlacement {
    fn kind() -> String {
        "`leader` or `all`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        match value.as_str() {
            Some("leader") => Ok(Self::Leader),
            Some("all") => Ok(Self::All),
            _ => Err(Self::out_of_range()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn parse(changes: &str) -> Result<ClusterSettings, String> {
        let read = |text: &str| yaml::parse(text).unwrap().into_map().unwrap();
        let mut settings =
            read("{name: m1, etcd: ['https://[::1]:2379'], listen: '10.0.0.1:1', secret_file: /s}");
        settings.extend(read(changes));
        ClusterSettings::parse(&settings.into()).map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn defaults_are_filled_in() {
        let settings = parse("{}").unwrap();
        assert_eq!(settings.advertise, "10.0.0.1:1");
        assert_eq!(settings.prefix, "/saltern/");
        assert_eq!(settings.min_alive, 1);
        assert_eq!(settings.etcd.endpoints[0].host, "::1");
    }

    #[test]
    fn each_mistake_is_named_with_its_remedy() {
        for (changes, message) in [
            ("{etcd: ['http://10.0.0.1:2379']}", "`etcd`: may use http only on loopback"),
            ("{etcd: ['https://me:pw@host:1']}", "`etcd`: must be a URL"),
            ("{etcd: []}", "needs `etcd`"),
            ("{listen: '0.0.0.0:4507'}", "or add `advertise`"),
            ("{advertise: host}", "`advertise`: must be a host and port"),
            ("{name: a/b}", "`name`: must be up to 64"),
            ("{secret_file: secret}", "`secret_file`: must be an absolute path"),
            ("{tls: {cert: /c}}", "both `cert` and `key`"),
            ("{min_alive: 9}", "from 0 to 8"),
        ] {
            let error = parse(changes).unwrap_err();
            assert!(error.contains(message), "{changes}: {error}");
        }
    }

    #[test]
    fn only_who_the_master_is_needs_a_restart() {
        assert!(["saltern.cluster", "saltern.cluster.listen"].into_iter().all(needs_restart));
        assert!(!["saltern.cluster.tls.ca", "saltern.watch"].into_iter().any(needs_restart));
    }
}
