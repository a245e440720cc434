//! From a request's bytes to its handler, by fixed lists of commands.

use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use saltern_common::ipc::{self, Effect, Lane, Request, Response};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Map, MinionId, Value, map, msgpack};
use saltern_store::disk::At;

use self::SealedHandler::{List, Plain, Return};
use crate::context::{Context, Deferred, Snapshot};
use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::session::{self, Caller};
use crate::{
    events, file_server, impact, logins, members, mine, options, peers, pillar, publish, reactions,
    returns, runners, services, sign_in, syndics,
};

const PROTOCOL_VERSION: i64 = 3;
/// This reply makes a minion sign in again and resend.
const BAD_LOAD: &str = "bad load";
/// The name under which a request is counted if its command is not known.
const UNKNOWN_COMMAND: &str = "invalid";

type ClearHandler = fn(&mut Context<'_>, Map) -> Result<Value>;

/// The handler of a sealed request. Loads and replies that can be large are never built as values.
#[derive(Clone, Copy)]
enum SealedHandler {
    Plain(fn(&mut Context<'_>, &Caller, Map) -> Result<Value>),
    /// It gives its reply packed.
    List(fn(&Context<'_>, &Caller, &Map) -> Result<Vec<u8>>),
    /// It takes its load packed.
    Return(fn(&mut Context<'_>, &Caller, PackedMap) -> Result<Value>),
}

/// The commands of anyone who can reach the port.
const CLEAR: &[(&str, ClearHandler)] = &[
    ("_auth", sign_in::sign_in),
    ("publish", publish::publish),
    ("ping", |_, load| Ok(load.pick(&["cmd"]).into())),
    ("mk_token", logins::make_token),
    ("get_token", logins::read_token),
    ("runner", runners::runner),
    ("wheel", runners::wheel),
];

/// The commands of the master alone.
const OWN: &[(&str, ClearHandler)] = &[
    ("select", members::select),
    ("grain", members::grain),
    ("publish", publish::for_master),
    ("publish_for", publish::for_front),
    ("mk_token", logins::make_token),
    ("rights", runners::rights),
    ("withdraw", publish::withdraw),
    ("fingerprints", services::fingerprints),
    ("impact", impact::assess_slice),
];

/// The commands of accepted minions.
const SEALED: &[(&str, SealedHandler)] = &[
    ("_return", Return(returns::store)),
    ("_syndic_return", Return(syndics::store_returns)),
    ("_minion_event", Plain(events::relay)),
    ("_pillar", Plain(pillar::serve)),
    ("_master_opts", Plain(options::master_opts)),
    ("_master_tops", Plain(options::tops)),
    ("minion_runner", Plain(runners::for_peer)),
    ("_register_resources", Plain(options::register_resources)),
    ("_saltern_leave", Plain(members::leave)),
    ("revoke_auth", Plain(sign_in::revoke)),
    ("minion_pub", Plain(peers::publish)),
    ("minion_publish", Plain(peers::publish_and_wait)),
    ("pub_ret", Plain(peers::returns)),
    ("_mine", Plain(mine::update)),
    ("_mine_get", Plain(mine::get)),
    ("_mine_delete", Plain(mine::delete)),
    ("_mine_flush", Plain(mine::flush)),
    ("_file_envs", Plain(file_server::environments)),
    ("_file_list", List(file_server::list_files)),
    ("_dir_list", List(file_server::list_dirs)),
    ("_file_list_emptydirs", List(file_server::list_empty_dirs)),
    ("_symlink_list", List(file_server::list_links)),
    ("_file_find", Plain(file_server::find)),
    ("_file_hash", Plain(file_server::hash)),
    ("_file_hash_and_stat", Plain(file_server::hash_and_stat)),
    ("_serve_file", Plain(file_server::chunk)),
    ("_file_recv", Plain(file_server::receive)),
];

/// Returns `None` if the request is slow and `others_wait`. It must then be made again, alone.
pub(crate) fn respond(
    request: &Request,
    snapshot: &Snapshot,
    keys: &Keys,
    fleet: &Fleet,
    received: Instant,
    others_wait: bool,
) -> Option<Response> {
    let mut context = Context {
        snapshot,
        config: &snapshot.config,
        keys,
        fleet,
        stamp: request.stamp,
        received,
        answers: &request.answers,
        lane: request.lane,
        others_wait,
        effects: Vec::new(),
    };
    let mut command = UNKNOWN_COMMAND;
    let answer =
        panic::catch_unwind(AssertUnwindSafe(|| answer(&mut context, request, &mut command)));
    let answer = answer.unwrap_or_else(|_| bail!("its handler panicked"));
    let reply = match answer.map_err(anyhow::Error::downcast) {
        Ok(reply) => reply,
        Err(Ok(Deferred::UntilAnswered(question))) => {
            return Some(Response { question: Some(question), ..Response::default() });
        }
        Err(Ok(Deferred::UntilAlone)) => return None,
        Err(Ok(Deferred::ToLane(lane))) => {
            context.effects.push(Effect::Redirect(lane));
            None
        }
        Err(Err(error)) => {
            // Until the command is known, this may be any stranger, who must not fill the log.
            let level =
                if command == UNKNOWN_COMMAND { log::Level::Info } else { log::Level::Error };
            log::log!(level, "refused a request ({command}): {error:#}");
            Some(BAD_LOAD.into())
        }
    };
    Some(Response {
        reply: reply.map(|reply| msgpack::encode(&reply).into()),
        effects: context.effects,
        question: None,
        command: command.into(),
    })
}

/// Returns the reply, if the request gets one. `command` is set as soon as it is known, so that the
/// caller has it after a failure or a panic too.
fn answer(
    context: &mut Context<'_>,
    request: &Request,
    command: &mut &'static str,
) -> Result<Option<Value>> {
    if request.lane == Lane::Reactions {
        *command = "reaction";
        reactions::react(context, &request.payload)?;
        return Ok(None);
    }
    let envelope = match &request.spooled {
        Some(path) => msgpack::decode_map(&fs::read(path).at(path)?)?,
        None => msgpack::decode_map(&request.payload)?,
    };
    if request.is_own {
        return answer_master(context, envelope, command).map(Some);
    }
    if envelope.field("version").as_int().is_none_or(|version: i64| version < PROTOCOL_VERSION) {
        log::log!(
            context.rate_limited_level(),
            "refused a peer with a protocol older than version {PROTOCOL_VERSION}; it needs Salt \
            3006.12, 3007.4 or later"
        );
        let id = envelope.field("load").field("id").as_str().or(envelope.text("id"));
        context.effects.extend(id.and_then(|id| MinionId::parse(id).ok()).map(Effect::TooOld));
        return Ok(Some(BAD_LOAD.into()));
    }
    match envelope.text("enc") {
        Some("clear") => answer_clear(context, envelope, command).map(Some),
        Some("aes") => answer_sealed(context, request, envelope, command),
        _ => bail!("the envelope is neither clear nor sealed"),
    }
}

fn answer_master(
    context: &mut Context<'_>,
    load: Map,
    command: &mut &'static str,
) -> Result<Value> {
    let (name, handler) = find_handler(OWN, &load).context("no such command")?;
    *command = name;
    match handler(context, load) {
        Err(error) if !error.is::<Deferred>() => {
            Ok(map! { "error" => format!("{error:#}") }.into())
        }
        answer => answer,
    }
}

fn answer_clear(
    context: &mut Context<'_>,
    mut envelope: Map,
    command: &mut &'static str,
) -> Result<Value> {
    let load = envelope.take("load").into_map().context("the load is not a map")?;
    let Some((name, handler)) = find_handler(CLEAR, &load) else { return Ok(Map::new().into()) };
    *command = name;
    handler(context, load)
}

fn answer_sealed(
    context: &mut Context<'_>,
    request: &Request,
    envelope: Map,
    command: &mut &'static str,
) -> Result<Option<Value>> {
    let (caller, load) = session::authenticate(context, &envelope, request.epoch)?;
    drop(envelope);
    if request.session_unknown {
        context.effects.push(Effect::LearnSession {
            minion: caller.id.clone(),
            key: caller.session.key_string(),
        });
    }
    let asked = load.pick(&["cmd"]).unpack();
    let Some((name, handler)) = find_handler(SEALED, &asked) else {
        log::warn!(
            "{} asked for {:.64}, which saltern does not serve",
            caller.id,
            asked.text("cmd").unwrap_or("no command")
        );
        return caller.seal(&Map::new().into()).map(Some);
    };
    *command = name;
    ensure_right_lane(request.lane, name)?;

    let result = match handler {
        Plain(handler) => handler(context, &caller, load.unpack()),
        Return(handler) => handler(context, &caller, load),
        List(handler) => {
            return caller.seal_packed(&handler(context, &caller, &load.unpack())?).map(Some);
        }
    };
    let result = match result {
        Ok(result) => result,
        Err(error) if error.is::<Deferred>() => return Err(error),
        Err(error) => {
            log::error!("{name} from {} failed: {error:#}", caller.id);
            match name {
                // With no answer the minion sends its return again. With any answer it would not.
                "_return" | "_syndic_return" => return Ok(None),
                "_pillar" => {
                    let error = Some("it could not be compiled; the master's log says why".into());
                    context
                        .effects
                        .push(Effect::PillarCompiled { minion: caller.id.clone(), error });
                    unavailable_pillar()
                }
                _ => "".into(),
            }
        }
    };
    match name {
        "_pillar" => caller.seal_privately(context, result).map(Some),
        _ => caller.seal(&result).map(Some),
    }
}

/// The master chooses a lane from the first bytes of a request, and needs the minion's session key
/// even for that. So a request may have come by a lane where it would hold up others.
fn ensure_right_lane(lane: Lane, command: &str) -> Result<(), Deferred> {
    let right = Lane::of_command(command.as_bytes());
    let is_download = lane == Lane::Downloads && right == Lane::Files;
    // An update of the mine is quick, and would lose its place among that minion's others.
    let stays = lane.entrance() == right || is_download || ipc::updates_mine(command.as_bytes());
    if stays { Ok(()) } else { Err(Deferred::ToLane(right)) }
}

fn find_handler<H: Copy>(table: &[(&'static str, H)], load: &Map) -> Option<(&'static str, H)> {
    let command = load.text("cmd")?;
    table.iter().copied().find(|(name, _)| *name == command)
}

fn unavailable_pillar() -> Value {
    let message = "The pillar could not be compiled. Please see master log for details.";
    map! { "_errors" => Value::from_iter([message]) }.into()
}
