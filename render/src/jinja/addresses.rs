//! Salt's filters on IP addresses. Whatever has changed between versions of Python is refused.

use std::net::IpAddr;

use ipnet::IpNet;

use super::arguments::{Arguments, given, text_or};
use super::budget::{ITEM_BYTES, check_size};
use super::object::Object;
use crate::error::{Result, unsupported};

pub(super) const FILTERS: [&str; 10] = [
    "ip_host",
    "ipaddr",
    "ipv4",
    "ipv6",
    "ipwrap",
    "is_ip",
    "is_ipv4",
    "is_ipv6",
    "network_hosts",
    "network_size",
];
const PRIVATE: &str = "0.0.0.0/8 10.0.0.0/8 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.2.0/24 \
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 ::/127 100::/64 \
    2001:db8::/32 fc00::/7 fe80::/10";
/// Whether these are private depends on the version of Python.
const DISPUTED: &str = "192.0.0.0/24 64:ff9b:1::/48 2001::/23 2002::/16 3fff::/20";

/// An address, with the length of its network's prefix if it was written with one.
#[derive(Clone, Copy)]
struct Interface {
    net: IpNet,
    has_prefix: bool,
}

/// The versions of IP that a filter keeps, in the order in which it lists them.
type Versions = &'static [u8];

pub(super) fn filter(input: &Object, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    if name == "ipwrap" {
        arguments.none()?;
        return match input {
            Object::List(_) | Object::Tuple(_) => {
                input.items()?.iter().map(wrap).collect::<Result<Vec<_>>>().map(Object::list)
            }
            _ => wrap(input),
        };
    }

    let (options, versions) = options_of(arguments)?;
    let is_list = matches!(input, Object::List(_) | Object::Tuple(_));
    let texts =
        if is_list && !name.starts_with("is_") { input.items()? } else { vec![input.clone()] };
    let kept = keep(&texts, &options, versions)?;
    let convert = match name.as_str() {
        "is_ip" | "is_ipv4" | "is_ipv6" => return Ok((!kept.is_empty()).into()),
        "ip_host" | "network_size" | "network_hosts" if kept.is_empty() => return Ok(Object::None),
        "ip_host" => |interface: &Interface| Ok(interface.net.to_string().into()),
        "network_size" => Interface::size,
        "network_hosts" => Interface::hosts,
        _ => |interface: &Interface| Ok(interface.text().into()),
    };

    let mut results = Vec::new();
    let mut bytes = 0;
    for interface in &kept {
        let result = convert(interface)?;
        bytes += result.shallow_size();
        check_size(bytes)?;
        results.push(result);
    }
    Ok(if is_list { Object::list(results) } else { results.pop().unwrap_or(Object::None) })
}

fn options_of(arguments: Arguments) -> Result<(String, Versions)> {
    let name = arguments.callee.clone();
    let [options, version] = arguments.optional(["options", "version"])?;
    let takes_version = name == "ip_host" || name.starts_with("network_");
    let versions: Versions = match version {
        None if name.ends_with('4') => &[4],
        None if name.ends_with('6') => &[6],
        None => &[4, 6],
        Some(Object::Int(4)) if takes_version => &[4],
        Some(Object::Int(6)) if takes_version => &[6],
        Some(_) => return unsupported(format!("`{name}` with this version")),
    };
    Ok((text_or(given(options), "")?, versions))
}

fn keep(texts: &[Object], options: &str, versions: Versions) -> Result<Vec<Interface>> {
    let mut kept = Vec::new();
    for version in versions {
        for text in texts {
            if let Some(interface) = Interface::parse(text.as_text()?)?
                && interface.net.addr().is_ipv4() == (*version == 4)
                && interface.has_all(options)?
            {
                kept.push(interface);
            }
        }
    }
    Ok(kept)
}

fn wrap(address: &Object) -> Result<Object> {
    match Interface::parse(address.as_text()?)?.filter(|found| found.net.addr().is_ipv6()) {
        Some(found) if found.has_prefix => unsupported("`ipwrap` of an IPv6 network"),
        Some(found) => Ok(format!("[{}]", found.text()).into()),
        None => Ok(address.clone()),
    }
}

impl Interface {
    /// Returns `None` for a text that is no address to Python.
    fn parse(text: &str) -> Result<Option<Self>> {
        let (address, prefix) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        if text.contains('%') || prefix.is_some_and(|prefix| prefix.contains('.')) {
            return unsupported("an address with a scope or a netmask");
        }
        let Ok(address) = address.parse::<IpAddr>() else { return Ok(None) };
        if address.to_canonical() != address {
            return unsupported("an IPv4 address in the form of IPv6");
        }
        let Some(prefix) = prefix else {
            return Ok(Some(Self { net: address.into(), has_prefix: false }));
        };
        let length = prefix.parse().ok().filter(|_| !prefix.starts_with('+'));
        let net = length.and_then(|length| IpNet::new(address, length).ok());
        Ok(net.map(|net| Self { net, has_prefix: true }))
    }

    fn text(&self) -> String {
        if self.has_prefix { self.net.to_string() } else { self.net.addr().to_string() }
    }

    fn has_all(&self, options: &str) -> Result<bool> {
        let address = self.net.addr();
        let is_in = |networks: &str| {
            let mut networks = networks.split_whitespace().flat_map(str::parse::<IpNet>);
            networks.any(|network| network.contains(&address))
        };
        for option in options.split(',').map(str::trim) {
            let is_met = match option {
                "private" | "global" | "public" if !is_in(DISPUTED) => {
                    is_in(PRIVATE) == (option == "private")
                }
                "link-local" | "linklocal" | "ll" | "link_local" => {
                    is_in("169.254.0.0/16 fe80::/10")
                }
                "site-local" | "sl" | "site_local" => is_in("fec0::/10"),
                "multicast" => address.is_multicast(),
                "loopback" | "lo" if address.is_ipv4() || !self.has_prefix => address.is_loopback(),
                "unspecified" if !self.has_prefix => address.is_unspecified(),
                "reserved" if address.is_ipv4() => is_in("240.0.0.0/4"),
                "" => true,
                _ => return unsupported(format!("the option `{option}` for this address")),
            };
            if !is_met {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn size(&self) -> Result<Object> {
        match self.net.max_prefix_len() - self.net.prefix_len() {
            bits @ ..127 => Ok(Object::Int(1 << bits)),
            _ => unsupported("the size of a network this large"),
        }
    }

    fn hosts(&self) -> Result<Object> {
        let IpNet::V4(network) = self.net else {
            return unsupported("the hosts of an IPv6 network");
        };
        check_size(ITEM_BYTES << (32 - network.prefix_len()))?;
        Ok(Object::list(network.hosts().map(|host| host.to_string().into())))
    }
}
