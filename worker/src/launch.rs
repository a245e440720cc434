//! Starts a job, for whoever asked: finds its minions, checks the rights, stores it, and has the
//! master publish it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use saltern_common::ipc::Copies;
use saltern_common::ipc::{Effect, Publication};
use saltern_common::target::{self, ParseOptions, Target};
use saltern_common::{Jid, Map, MinionId, Series, Value, duration, map, msgpack, python, topic};
use saltern_store::{KeyState, KeyStore};

use crate::access::{self, Permission, Rights};
use crate::context::Context;
use crate::syndics;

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

/// The minions that a job goes to.
struct Recipients {
    /// The minions that match the target.
    expected: Vec<MinionId>,
    /// The others that may find that they match, if their cached data is out of date.
    possible: Vec<MinionId>,
    /// Whether the job names the expected minions in a list, so that no other runs it.
    by_name: bool,
}

/// Returns `jid`, `minions` and `missing`. The jid is nil if no minion matched, or if only a
/// preview was asked for. `load` is left as the job was checked and stored.
pub(crate) fn launch(
    context: &mut Context<'_>,
    jid: &Jid,
    load: &mut Map,
    rights: &Rights<'_>,
) -> Result<Result<Map, Refusal>> {
    let is_from_peer = matches!(rights, Rights::OfPeer { .. });
    let target = match read_target(context, load, rights) {
        Ok(target) => target,
        Err(error) => return Ok(Err(Refusal::Invalid(error.to_string()))),
    };
    let Some(calls) = access::calls(load) else {
        return Ok(Err(Refusal::Invalid("`fun` and `arg` do not describe calls".into())));
    };

    let Context { fleet, config, .. } = *context;
    // With no data to go by, any minion may find that it matches.
    let lacks_data = target.needs_data() && !config.minion_data_cache;
    let minions = if lacks_data {
        fleet.accepted(config)?.iter().cloned().collect()
    } else {
        fleet.select(config, &target)?.ids.clone()
    };

    let blacklist = &context.config.publisher_acl_blacklist;
    let is_barred = blacklist.has_user(load.text("user").unwrap_or_default())
        || calls.iter().any(|(function, _)| blacklist.has_function(function));
    let permission =
        if is_barred { Permission::Refused } else { rights.permit(context, load, &minions) };
    // A peer's pillar target is matched exactly, and minions must not match it again their own way.
    let is_limited = permission == Permission::OnTheseMinions;
    // A target of ids matches the same here as on each minion, and must reach the syndics as it is.
    let by_name = if target.needs_data() {
        is_limited || is_from_peer
    } else {
        is_limited && !config.order_masters
    };
    let goes_below = config.order_masters && !by_name;
    if permission == Permission::Refused || (lacks_data && by_name) {
        log::warn!(
            "refused a job from {:.64}: not authorized for {:.64}",
            load.field("kwargs").field("id").as_str().or(load.text("user")).unwrap_or_default(),
            python::str(load.field("fun"))
        );
        return Ok(Err(Refusal::NotAuthorized));
    }

    let mut reply = map! { "jid" => Value::Nil, "minions" => minions.iter().collect::<Value>() };
    let is_preview = load.field("kwargs").field("saltern").field("preview").is_truthy();
    if (minions.is_empty() && !goes_below) || is_preview {
        return Ok(Ok(reply));
    }
    let accepted = fleet.accepted_for(config, &target)?;
    let is_accepted = |id: &str| MinionId::parse(id).is_ok_and(|id| accepted.contains(&id));
    let missing: Value = target.listed().into_iter().filter(|id| !is_accepted(id)).collect();
    reply.set("jid", jid.as_str());
    reply.set("missing", missing);
    load.set("jid", jid.as_str());

    let is_possible = |id: &&MinionId| {
        minions.binary_search(id).is_err() && target.decided_by(id.as_str()).is_none()
    };
    let possible = if target.needs_data() && !by_name {
        accepted.iter().filter(is_possible).cloned().collect()
    } else {
        Vec::new()
    };
    let recipients = Recipients { expected: minions, possible, by_name };
    store_and_announce(context, jid, load, &recipients.expected, &reply)?;
    let for_syndics =
        if config.order_masters { syndics::job_fields(load, rights) } else { Map::new() };
    publish(context, jid, load, recipients, &reply, for_syndics);
    Ok(Ok(reply))
}

impl Refusal {
    /// Stock commands go by the name, and scripts by the message that the commands print.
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
    rights: &Rights<'_>,
) -> Result<Target, target::Error> {
    let nodegroups = &context.config.nodegroups;
    let mut kind = load.text("tgt_type").unwrap_or("glob").to_owned();
    if matches!(kind.as_str(), "nodegroup" | "compound") {
        let words = nodegroups.expand(&kind, load.field("tgt"))?;
        let has_spaces = words.iter().any(|word| word.contains(char::is_whitespace));
        let expanded: Value =
            if has_spaces { words.into_iter().collect() } else { words.join(" ").into() };
        load.set("tgt", expanded);
        kind = "compound".into();
    }
    load.set("tgt_type", &kind);
    let delimiter = load.field("kwargs").field("delimiter").as_str().unwrap_or(":");
    let exact_pillar = matches!(rights, Rights::OfPeer { .. });
    Target::parse(&kind, load.field("tgt"), ParseOptions { nodegroups, delimiter, exact_pillar })
}

/// Returns for how long the job waits for minions that are away, if it is queued.
pub(crate) fn queue_time(options: &Map) -> Option<Duration> {
    duration::parse(&python::str(options.field("saltern").field("queue"))).ok()
}

fn store_and_announce(
    context: &mut Context<'_>,
    jid: &Jid,
    load: &Map,
    minions: &[MinionId],
    reply: &Map,
) -> Result<()> {
    // Stock `salt` reads the stored job as soon as it has the reply.
    let keep_returns = !load.field("kwargs").field("nocache").is_truthy();
    let jobs = context.jobs();
    jobs.save_job(jid, load, minions, keep_returns)?;
    context.share(Copies::None, || jobs.job_files(jid))?;

    let plugins = &context.config.plugins;
    if plugins.master_job_cache.is_some() || plugins.ext_job_cache.is_some() {
        let record = map! { "load" => load.clone(), "minions" => reply.field("minions") };
        context.effects.push(Effect::Record(msgpack::encode_map(&record).into()));
    }

    if context.config.saltern.salt_version == Series::V3006 {
        // A syndic sends this up, so that the `salt` above knows whom to wait for.
        context.fire(jid.as_str(), reply.pick(&["minions"]));
    }
    let mut announcement = load.pick(&["jid", "tgt_type", "tgt", "user", "fun", "arg"]);
    announcement.extend(reply.pick(&["minions", "missing"]));
    context.fire(format!("salt/job/{jid}/new"), announcement);
    Ok(())
}

fn publish(
    context: &mut Context<'_>,
    jid: &Jid,
    load: &Map,
    recipients: Recipients,
    reply: &Map,
    for_syndics: Map,
) {
    let config = context.config;
    let Recipients { expected, possible, by_name } = recipients;
    let options = load.field("kwargs").as_map().cloned().unwrap_or_default();
    let mut job = job_for_minions(context, load, &options);
    job.extend(for_syndics);
    if by_name {
        // Each minion matches the target for itself, and our cached grains may be out of date.
        job.extend(map! { "tgt" => reply.field("minions"), "tgt_type" => "list" });
    }
    if config.saltern.salt_version == Series::V3008 {
        context.fire(format!("salt/job/{jid}/publish"), job.clone());
    }

    let queue = queue_time(&options);
    if queue.is_some() {
        report_keys(context, &expected);
    }
    let mut topics = config.zmq_filtering.then(|| topic::of_job(job.text("tgt_type"), &expected));
    if let Some(topics) =
        topics.as_mut().filter(|topics| config.order_masters && **topics != topic::broadcast())
    {
        topics.push(topic::SYNDIC.into());
    }
    context.effects.push(Effect::Publish(Publication {
        topics,
        job: msgpack::encode_map(&job).into(),
        expected,
        possible,
        queue,
        wants_report: !options.field("saltern").is_nil(),
    }));
}

/// Returns the job as minions get it.
fn job_for_minions(context: &Context<'_>, load: &Map, options: &Map) -> Map {
    let config = context.config;
    let mut job = load.pick(&["fun", "arg", "tgt", "tgt_type", "jid", "user"]);

    let mut returners: Vec<_> =
        load.text("ret").unwrap_or_default().split(',').filter(|name| !name.is_empty()).collect();
    // With this cache, it is the minions that store their returns.
    if let Some(cache) = config.plugins.ext_job_cache.as_deref()
        && !returners.contains(&cache)
    {
        returners.push(cache);
    }
    job.set("ret", returners.join(","));

    if let Some(master_id) = &config.master_id {
        job.set("master_id", master_id);
    }
    job.extend(options.pick(&JOB_OPTIONS));
    if job.text("delimiter") == Some(":") {
        job.take("delimiter");
    }
    job
}

/// The master must know of a key that has just been replaced before it queues a job. Otherwise it
/// would drop the job along with the old key.
fn report_keys(context: &mut Context<'_>, minions: &[MinionId]) {
    for minion in minions {
        if let Ok(Some(pem)) = context.key_store().read(KeyState::Accepted, minion) {
            let digest = KeyStore::digest(&pem);
            context.effects.push(Effect::KeySeen { minion: minion.clone(), digest });
        }
    }
}
