//! Starts a job: for a local user, and on behalf of peers and reactions.

use std::fmt;
use std::time::Duration;

use anyhow::{Context as _, Result};
use saltern_common::crypto::HashType;
use saltern_common::ipc::{Effect, Publication};
use saltern_common::target::{self, Dialect, Target};
use saltern_common::{Jid, Map, MinionId, Series, Value, duration, map, msgpack, python};
use saltern_store::{KeyState, KeyStore};

use crate::access::{self, Permission, Rights};
use crate::context::Context;
use crate::logins;

/// The options that travel with a job. `id` names the minion that asked for it.
const JOB_OPTIONS: [&str; 9] = [
    "delimiter",
    "master_id",
    "metadata",
    "ret_config",
    "ret_kwargs",
    "module_executors",
    "executor_opts",
    "start_event",
    "id",
];

/// Why a job was not started, as opposed to a failure in starting it.
#[derive(Debug)]
pub(crate) enum Refusal {
    NotAuthenticated,
    NotAuthorized,
    Invalid(String),
}

pub(crate) fn publish(context: &mut Context<'_>, mut load: Map) -> Result<Value> {
    let options = load.field("kwargs").as_map().cloned().unwrap_or_default();
    let login = logins::check(context, &options)?;
    let Some((user, mut rights)) = access::identify(context, login.as_ref(), &options, &load)
    else {
        log::log!(
            context.level_for_strangers(),
            "refused a job from {:.64}: not authenticated",
            load.text("user").unwrap_or("nobody")
        );
        return Ok(Refusal::NotAuthenticated.reply());
    };
    // Beside a login, this is still the name under which the command runs.
    let blacklist = &context.config.publisher_acl_blacklist;
    if let Some(barred) = load.text("user").filter(|name| blacklist.has_user(name)) {
        log::warn!("refused a job from {barred:.64}: `publisher_acl_blacklist` has that user");
        return Ok(Refusal::NotAuthorized.reply());
    }
    let from_syndic = access::grants_from_syndic(context, &load);
    if let Some(grants) = &from_syndic {
        rights = Rights::Only(grants.iter().collect());
    }
    let is_restricted = !matches!(rights, Rights::Everything);
    load.take("key");
    load.set("user", user);
    if let Some(Value::Map(options)) = load.get_mut("kwargs") {
        // Those who sign for minions trust `id`, so a user who is held to an ACL cannot set it.
        options.retain(|name, _| match name.as_str() {
            Some("key" | "password" | "token" | "auth_list") => false,
            Some("id") => !is_restricted,
            _ => true,
        });
    }
    if queue_time(&options).is_some() && !context.config.saltern.probes {
        return Ok(Refusal::Invalid(
            "a job can be queued only while `saltern.probes` is on".into(),
        )
        .reply());
    }
    let jid = match load.text("jid").filter(|jid| !jid.is_empty()).map(Jid::parse) {
        Some(None) => {
            return Ok(
                Refusal::Invalid("a jid has up to 128 letters, digits, `_` and `-`".into()).reply()
            );
        }
        chosen => chosen.flatten().unwrap_or_else(|| Jid::at(context.stamp)),
    };
    let launched = launch_from(context, &jid, &mut load, &rights).unwrap_or_else(|error| {
        log::error!("cannot start a job: {error:#}");
        Err(Refusal::Invalid(format!("it cannot be stored: {error:#}")))
    });
    match launched {
        Ok(mut reply) => {
            if reply.field("jid").is_nil() {
                let target = python::str(load.field("tgt"));
                reply.set("error", format!("Master could not resolve minions for target {target}"));
            }
            Ok(map! { "enc" => "clear", "load" => reply }.into())
        }
        Err(refusal) => {
            if is_restricted && matches!(refusal, Refusal::NotAuthorized) {
                announce_refusal(context, load, &refusal);
            }
            Ok(refusal.reply())
        }
    }
}

/// A syndic ignores the reply, so this event is how the user above learns of it.
fn announce_refusal(context: &mut Context<'_>, mut load: Map, refusal: &Refusal) {
    let tag = match load.text("jid") {
        None => return,
        Some("") => "salt/job/error".into(),
        Some(jid) => format!("salt/job/{jid}/error"),
    };
    load.set("error", refusal.reply().field("error"));
    context.fire(tag, load);
}

/// The master starts a job of its own, under the jid that it names. An error may pass, but a reply with
/// `refused` is final.
pub(crate) fn for_master(context: &mut Context<'_>, mut load: Map) -> Result<Value> {
    let jid = load.text("jid").and_then(Jid::parse).context("it has no jid")?;
    load.set("user", context.own_user());
    let launched = launch(context, &jid, load, &Rights::Everything)?;
    Ok(launched.unwrap_or_else(|refusal| map! { "refused" => refusal.to_string() }).into())
}

/// Gives `jid`, `minions` and `missing`. The jid is nil if no minion matched.
pub(crate) fn launch(
    context: &mut Context<'_>,
    jid: &Jid,
    mut load: Map,
    rights: &Rights<'_>,
) -> Result<Result<Map, Refusal>> {
    launch_from(context, jid, &mut load, rights)
}

fn launch_from(
    context: &mut Context<'_>,
    jid: &Jid,
    load: &mut Map,
    rights: &Rights<'_>,
) -> Result<Result<Map, Refusal>> {
    let is_from_peer = matches!(rights, Rights::OfPeer { .. });
    let target = match read_target(context, load, is_from_peer) {
        Ok(target) => target,
        Err(error) => return Ok(Err(Refusal::Invalid(error.to_string()))),
    };
    let Some(calls) = access::calls(load) else {
        return Ok(Err(Refusal::Invalid("`fun` and `arg` do not describe calls".into())));
    };

    let accepted = context.fleet.accepted(context.config)?;
    // With no data to go by, any minion may find that it matches.
    let is_blind = target.needs_data() && !context.config.minion_data_cache;
    let minions = if is_blind {
        accepted.to_vec()
    } else {
        context.fleet.among(context.config, &target, &accepted)
    };
    let blacklist = &context.config.publisher_acl_blacklist;
    let is_barred = blacklist.has_user(load.text("user").unwrap_or_default())
        || calls.iter().any(|(function, _)| blacklist.has_function(function));
    let permission =
        if is_barred { Permission::Refused } else { rights.permit(context, load, &minions) };
    // A peer's pillar target is matched exactly, and minions must not match it again their own way.
    let by_name = permission == Permission::OnTheseMinions || (is_from_peer && target.needs_data());
    if permission == Permission::Refused || (is_blind && by_name) {
        log::warn!(
            "refused a job from {:.64}: not authorized for {:.64}",
            load.field("kwargs").field("id").as_str().or(load.text("user")).unwrap_or_default(),
            python::str(load.field("fun"))
        );
        return Ok(Err(Refusal::NotAuthorized));
    }
    let mut reply = map! { "jid" => Value::Nil, "minions" => minions.iter().collect::<Value>() };
    if !minions.is_empty() {
        let is_accepted =
            |id: &str| accepted.binary_search_by(|known| known.as_str().cmp(id)).is_ok();
        reply.extend(map! { "jid" => jid.as_str(), "missing" => target.listed().into_iter().filter(|id| !is_accepted(id)).collect::<Value>() });
        load.set("jid", jid.as_str());
        let is_possible = |id: &&MinionId| {
            minions.binary_search(id).is_err() && target.decided_by(id.as_str()).is_none()
        };
        let possible = if target.needs_data() && !by_name {
            accepted.iter().filter(is_possible).cloned().collect()
        } else {
            Vec::new()
        };
        start(context, jid, load, (minions, possible), &reply, by_name)?;
    }
    Ok(Ok(reply))
}

impl Refusal {
    /// Stock commands go by the name, and scripts by the words that those show.
    pub(crate) fn reply(&self) -> Value {
        let (name, message) = match self {
            Self::NotAuthenticated => ("AuthenticationError", "Authentication error occurred."),
            Self::NotAuthorized => ("AuthorizationError", "Authorization error occurred."),
            Self::Invalid(cause) => ("SaltInvocationError", cause.as_str()),
        };
        map! { "error" => map! { "name" => name, "message" => message } }.into()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAuthenticated => "this user or key is not known to the master",
            Self::NotAuthorized => "an access list does not allow it",
            Self::Invalid(cause) => cause,
        })
    }
}

/// Minions do not know our nodegroups, so the load is left with those spelled out.
fn read_target(
    context: &Context<'_>,
    load: &mut Map,
    exact_pillar: bool,
) -> Result<Target, target::Error> {
    let nodegroups = &context.config.nodegroups;
    let mut kind = load.text("tgt_type").unwrap_or("glob").to_owned();
    if matches!(kind.as_str(), "nodegroup" | "compound") {
        let words = nodegroups.expand(&kind, load.field("tgt"))?;
        let has_spaces = words.iter().any(|word| word.contains(char::is_whitespace));
        load.set(
            "tgt",
            if has_spaces { words.into_iter().collect() } else { Value::from(words.join(" ")) },
        );
        kind = "compound".into();
    }
    load.set("tgt_type", &kind);
    let delimiter = load.field("kwargs").field("delimiter").as_str().unwrap_or(":");
    Target::parse(&kind, load.field("tgt"), Dialect { nodegroups, delimiter, exact_pillar })
}

fn queue_time(options: &Map) -> Option<Duration> {
    duration::parse(&python::str(options.field("saltern").field("queue"))).ok()
}

fn start(
    context: &mut Context<'_>,
    jid: &Jid,
    load: &Map,
    (minions, possible): (Vec<MinionId>, Vec<MinionId>),
    reply: &Map,
    by_name: bool,
) -> Result<()> {
    let options = load.field("kwargs").as_map().cloned().unwrap_or_default();
    // Stock `salt` reads this as soon as it has the reply.
    context.jobs().save_job(jid, load, &minions, !options.field("nocache").is_truthy())?;

    let plugins = &context.config.plugins;
    if plugins.master_job_cache.is_some() || plugins.ext_job_cache.is_some() {
        let record = map! { "load" => load.clone(), "minions" => reply.field("minions") };
        context.effects.push(Effect::Record(msgpack::encode_map(&record).into()));
    }

    let series = context.config.saltern.salt_version;
    if series == Series::V3006 {
        // A syndic sends this up, so that the `salt` above knows whom to wait for.
        context.fire(jid.as_str(), reply.pick(&["minions"]));
    }
    let mut announcement = load.pick(&["jid", "tgt_type", "tgt", "user", "fun", "arg"]);
    announcement.extend(reply.pick(&["minions", "missing"]));
    context.fire(format!("salt/job/{jid}/new"), announcement);

    let mut job = load.pick(&["fun", "arg", "tgt", "tgt_type", "jid", "user"]);
    let mut returners: Vec<_> =
        load.text("ret").unwrap_or_default().split(',').filter(|name| !name.is_empty()).collect();
    // With this cache, it is the minions that store their returns.
    returners.extend(plugins.ext_job_cache.as_deref().filter(|cache| !returners.contains(cache)));
    job.set("ret", returners.join(","));
    job.extend(context.config.master_id.as_ref().map(|id| ("master_id".into(), id.into())));
    job.extend(options.pick(&JOB_OPTIONS));
    if job.text("delimiter") == Some(":") {
        job.take("delimiter");
    }
    if by_name {
        // Each minion matches the target for itself, and our cached grains may be out of date.
        job.extend(map! { "tgt" => reply.field("minions"), "tgt_type" => "list" });
    }
    if series == Series::V3008 {
        context.fire(format!("salt/job/{jid}/publish"), job.clone());
    }
    let topics = match job.text("tgt_type") {
        _ if !context.config.zmq_filtering => None,
        Some("glob" | "pcre" | "list") => Some(
            minions
                .iter()
                .map(|id| HashType::Sha1.hex(id.as_str().as_bytes()))
                .collect::<Result<_, _>>()?,
        ),
        _ => Some(vec!["broadcast".into()]),
    };
    let (job, own_options) = (msgpack::encode_map(&job).into(), options.field("saltern"));
    let (queue, wants_report) = (queue_time(&options), !own_options.is_nil());
    // A key that has just been replaced must be known before its job is, or the job would go with the old one.
    for minion in minions.iter().filter(|_| queue.is_some()) {
        if let Ok(Some(pem)) = context.key_store().read(KeyState::Accepted, minion) {
            let digest = KeyStore::digest(&pem);
            context.effects.push(Effect::KeySeen { minion: minion.clone(), digest });
        }
    }
    context.effects.push(Effect::Publish(Publication {
        job,
        topics,
        expected: minions,
        possible,
        queue,
        wants_report,
    }));
    Ok(())
}
