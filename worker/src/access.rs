//! Who is publishing, and what they may do.

use saltern_common::target::{ParseOptions, Target};
use saltern_common::{Map, MinionId, Value};
use saltern_config::acl::{Arguments, Grant, Verdict};

use crate::context::Context;
use crate::logins::{self, Login};

/// The stock `salt` command needs this to wait for any job at all.
const ALWAYS_ALLOWED: &str = "saltutil.find_job";

pub(crate) enum Rights<'a> {
    Everything,
    Only(Vec<&'a Grant>),
    OfPeer {
        grants: Vec<&'a Grant>,
        /// The arguments of a single function before they were read as YAML. Salt checks them in
        /// that form.
        written: Option<&'a [Value]>,
    },
}

/// How far a job is allowed. The variants go from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Permission {
    Refused,
    /// The job may go to the minions that were checked, and to no other that might match.
    OnTheseMinions,
    Anywhere,
}

/// Returns the user's name and rights. They come from `login` if `credentials` offer one, and
/// otherwise from the key in `load`.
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

/// The key decides who someone is. The name in the request is believed only if the key is that of
/// the master's own user.
fn by_key<'a>(context: &Context<'a>, load: &Map) -> Option<(String, Rights<'a>)> {
    let config = context.config;
    let owner = key_owner(context, load)?;
    let claimed = load.text("user").unwrap_or(owner);
    let restricted_user = if context.snapshot.administrators.contains(owner) {
        match claimed.strip_prefix("sudo_") {
            Some(user) if config.sudo_acl && !config.publisher_acl.is_empty() => user,
            _ => return Some((claimed.into(), Rights::Everything)),
        }
    } else if claimed == owner {
        claimed
    } else {
        return None;
    };
    let grants = config.publisher_acl.grants(restricted_user);
    (!grants.is_empty()).then(|| (claimed.into(), Rights::Only(grants)))
}

fn key_owner<'a>(context: &Context<'a>, load: &Map) -> Option<&'a String> {
    let offered = load.field("key").as_bytes()?;
    context.snapshot.user_keys.iter().find(|(_, key)| key.is(offered)).map(|(owner, _)| owner)
}

/// A syndic publishes with the master's own key, and sends along the access list of the user above.
/// An empty list means that no list restricts that user.
pub(crate) fn grants_from_syndic(context: &Context<'_>, load: &Map) -> Option<Vec<Grant>> {
    let options = load.field("kwargs").as_map().filter(|options| !logins::is_offered(options))?;
    let list = Some(options.field("auth_list")).filter(|list| list.is_truthy())?;
    let is_masters_key = context.snapshot.administrators.contains(key_owner(context, load)?);
    is_masters_key.then(|| logins::read_grants(context, "a syndic's user", list))
}

impl Rights<'_> {
    /// Whether a function may run on the master. `client` is `runner` or `wheel`.
    pub(crate) fn permit_on_master(
        &self,
        client: &str,
        function: &str,
        arguments: &Arguments,
    ) -> bool {
        let (Self::Only(grants) | Self::OfPeer { grants, .. }) = self else { return true };
        let verdict =
            grants.iter().find_map(|grant| grant.judge_on_master(client, function, arguments));
        verdict == Some(Verdict::Granted)
    }

    /// Every call of `job` must be granted, each for all of `minions`. If the grants limit
    /// arguments, the job is left with exactly those that were checked.
    pub(crate) fn permit(
        &self,
        context: &Context<'_>,
        job: &mut Map,
        minions: &[MinionId],
    ) -> Permission {
        let (grants, written) = match self {
            Self::Everything => return Permission::Anywhere,
            Self::Only(grants) => (grants, None),
            Self::OfPeer { grants, written } => (grants, *written),
        };
        let Some(calls) = calls(job) else { return Permission::Refused };
        let may_find_jobs = matches!(self, Self::Only(_)) && !grants.is_empty();
        let limits_arguments = grants.iter().any(|grant| grant.limits_arguments());

        let mut permission = Permission::Anywhere;
        let mut checked = Vec::new();
        for (function, arguments) in calls {
            let Some(arguments) = arguments else { return Permission::Refused };
            let permit = |arguments: &Arguments| match function {
                ALWAYS_ALLOWED if may_find_jobs => Permission::Anywhere,
                _ => permit_call(context, grants, function, arguments, minions),
            };
            let as_written = Arguments::as_salt_checks(written.unwrap_or(arguments));
            permission = permission.min(permit(&as_written));
            if limits_arguments {
                let as_called = Arguments::as_minion_calls(arguments);
                permission = permission.min(permit(&as_called));
                checked.push(Value::from(as_called.into_job_arguments()));
            }
        }
        if limits_arguments {
            let is_single = job.text("fun").is_some();
            job.set("arg", if is_single { checked.remove(0) } else { checked.into() });
        }
        permission
    }
}

fn permit_call(
    context: &Context<'_>,
    grants: &[&Grant],
    function: &str,
    arguments: &Arguments,
    minions: &[MinionId],
) -> Permission {
    let covers = |target: &String| {
        let options = ParseOptions::new(&context.config.nodegroups);
        Target::parse("compound", &target.into(), options).is_ok_and(|target| {
            context.fleet.select_among(context.config, &target, minions).len() == minions.len()
        })
    };
    let mut permission = Permission::Refused;
    for grant in grants {
        match (grant.judge(function, arguments), &grant.target) {
            (Some(Verdict::Granted), None) => return Permission::Anywhere,
            (Some(Verdict::Granted), Some(target))
                if permission == Permission::Refused && covers(target) =>
            {
                permission = Permission::OnTheseMinions;
            }
            (Some(Verdict::Stopped), target) if target.as_ref().is_none_or(covers) => break,
            _ => {}
        }
    }
    permission
}

/// A function, and its arguments unless the job has too few lists of them.
type JobCall<'a> = (&'a str, Option<&'a [Value]>);

/// A job is one function with its arguments, or a list of each.
pub(crate) fn calls(job: &Map) -> Option<Vec<JobCall<'_>>> {
    let arguments = job.field("arg").as_list()?;
    match job.field("fun") {
        Value::Text(function) => Some(vec![(function, Some(arguments))]),
        Value::List(functions) if !functions.is_empty() => {
            let mut calls = Vec::new();
            for (index, function) in functions.iter().enumerate() {
                let own = match arguments.get(index) {
                    Some(own) => Some(own.as_list()?),
                    None => None,
                };
                calls.push((function.as_str()?, own));
            }
            Some(calls)
        }
        _ => None,
    }
}
