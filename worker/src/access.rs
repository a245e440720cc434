//! Who is publishing, and what they may.

use saltern_common::target::{Dialect, Target};
use saltern_common::{Map, MinionId, Value};
use saltern_config::acl::Grant;

use crate::context::Context;
use crate::logins::{self, Login};

/// The stock `salt` command needs this to wait for any job at all.
const ALWAYS_ALLOWED: &str = "saltutil.find_job";

pub(crate) enum Rights<'a> {
    Everything,
    Only(Vec<&'a Grant>),
    OfPeer(Vec<&'a Grant>),
}

#[derive(PartialEq, Eq)]
pub(crate) enum Permission {
    Refused,
    Anywhere,
    /// Holds for the minions that were checked, and for no other that might match the target.
    OnTheseMinions,
}

/// By the login that `credentials` gave if they offer one, and otherwise by the key in `load`.
pub(crate) fn identify<'a>(
    context: &Context<'a>,
    login: Option<&'a Login>,
    credentials: &Map,
    load: &Map,
) -> Option<(String, Rights<'a>)> {
    if logins::is_offered(credentials) {
        login.map(|login| (login.user.clone(), Rights::Only(login.grants.iter().collect())))
    } else {
        by_key(context, load)
    }
}

/// The key decides who someone is. The name in the request is believed only of the master's own user.
fn by_key<'a>(context: &Context<'a>, load: &Map) -> Option<(String, Rights<'a>)> {
    let (config, offered) = (context.config, load.field("key").as_bytes()?);
    let (owner, _) = context.snapshot.user_keys.iter().find(|(_, key)| key.is(offered))?;
    let claimed = load.text("user").unwrap_or(owner);
    let restricted_user = match claimed.strip_prefix("sudo_") {
        _ if !context.snapshot.administrators.contains(owner) => {
            Some(claimed).filter(|claimed| claimed == owner)?
        }
        Some(user) if config.sudo_acl && !config.publisher_acl.is_empty() => user,
        _ => return Some((claimed.into(), Rights::Everything)),
    };
    let grants = config.publisher_acl.grants(restricted_user);
    (!grants.is_empty()).then(|| (claimed.into(), Rights::Only(grants)))
}

impl Rights<'_> {
    /// `client` is `runner` or `wheel`.
    pub(crate) fn permit_on_master(
        &self,
        client: &str,
        function: &str,
        arguments: (&[Value], &Map),
    ) -> bool {
        let (Self::Only(grants) | Self::OfPeer(grants)) = self else { return true };
        grants.iter().any(|grant| grant.allows_on_master(client, function, arguments))
    }

    /// Every call must be granted, each for all of `minions`.
    pub(crate) fn permit(
        &self,
        context: &Context<'_>,
        calls: &[(&str, &[Value])],
        minions: &[MinionId],
    ) -> Permission {
        let (Self::Only(grants) | Self::OfPeer(grants)) = self else { return Permission::Anywhere };
        let covers = |target: &String| {
            let target =
                Target::parse("compound", &target.into(), Dialect::new(&context.config.nodegroups));
            target.is_ok_and(|target| {
                context.fleet.among(context.config, &target, minions).len() == minions.len()
            })
        };
        let mut permission = Permission::Anywhere;
        for (function, arguments) in calls.iter().filter(|(function, _)| {
            *function != ALWAYS_ALLOWED || grants.is_empty() || matches!(self, Self::OfPeer(_))
        }) {
            let fitting = || grants.iter().filter(|grant| grant.allows(function, arguments));
            if fitting().any(|grant| grant.target.is_none()) {
                continue;
            }
            if !fitting().filter_map(|grant| grant.target.as_ref()).any(covers) {
                return Permission::Refused;
            }
            permission = Permission::OnTheseMinions;
        }
        permission
    }
}
