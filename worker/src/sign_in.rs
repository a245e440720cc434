//! A minion offers its key, and if that is accepted, gets the publish key and a session.

use std::sync::Mutex;

use anyhow::{Result, bail};
use saltern_common::audit::{AuditEntry, UNKNOWN_USER};
use saltern_common::crypto::{Encryption, PublicKey, Signing, clean_pem};
use saltern_common::ipc::Effect;
use saltern_common::{Map, MinionId, Value, lock, map, msgpack};
use saltern_store::KeyState;
use saltern_store::key_change::{self, Action, Change};

use crate::context::Context;
use crate::keys::session_key;
use crate::session::Caller;
use crate::{audit, autosign};

const MAX_PEM: usize = 8192;
const MAX_NONCE: usize = 64;

/// The key with which a minion signs in.
struct OfferedKey {
    id: MinionId,
    pem: String,
    key: PublicKey,
}

pub(crate) fn sign_in(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let unsigned =
        |complaint| Ok(map! { "enc" => "clear", "load" => map! { "ret" => complaint } }.into());
    let Some(signing) = Signing::parse(load.text("sig_algo")) else {
        return unsigned("bad sig algo");
    };
    let Some(encryption) = Encryption::parse(load.text("enc_algo")) else {
        return unsigned("bad enc algo");
    };

    let sign = |context: &Context<'_>, reply| signed(context, reply, &load, signing);
    let offer = match OfferedKey::parse(&load) {
        Ok(offer) => offer,
        Err(error) => {
            log::info!("refused a sign-in: {error:#}");
            return sign(context, map! { "ret" => false });
        }
    };
    let grains = load.field("autosign_grains");
    let Some(state) = decide(context, &offer, grains)? else {
        return sign(context, map! { "ret" => true });
    };
    if state == KeyState::Accepted && context.config.max_minions.count() > 0 {
        let refusal = sign(context, map! { "ret" => "full" })?;
        ask_for_room(context, &offer, &refusal);
    }
    announce(context, &offer, grains, state);
    if state != KeyState::Accepted {
        return sign(context, map! { "ret" => state == KeyState::Pending });
    }

    context.effects.push(Effect::SignedIn(offer.id.clone()));
    let mut reply = credentials(context, &offer, load.field("token"), encryption)?;
    if let Some(signature) = context.snapshot.key_signatures.get(signing.name()) {
        reply.set("pub_sig", signature);
    }
    sign(context, reply)
}

fn signed(context: &Context<'_>, mut reply: Map, load: &Map, signing: Signing) -> Result<Value> {
    // We sign what a stranger chose, so it is held to the size and type of a nonce.
    reply.set("nonce", load.text("nonce").filter(|nonce| nonce.len() <= MAX_NONCE));
    let packed = msgpack::encode_map(&reply);
    let signature = context.keys.master.sign(&packed, signing)?;
    Ok(map! { "enc" => "clear", "load" => packed, "sig" => signature }.into())
}

/// Only the master knows who is connected, so it chooses between the two replies.
fn ask_for_room(context: &mut Context<'_>, offer: &OfferedKey, refusal: &Value) {
    let data = map! { "result" => false, "act" => "full", "id" => &offer.id, "pub" => &offer.pem };
    let event = context.config.auth_events.then(|| context.pack("salt/auth", data));
    let refusal = msgpack::encode(refusal).into();
    context.effects.push(Effect::Admit { minion: offer.id.clone(), refusal, event });
}

impl OfferedKey {
    fn parse(load: &Map) -> Result<Self> {
        let id = MinionId::parse(load.text("id").unwrap_or_default())?;
        let pem =
            clean_pem(load.text("pub").filter(|pem| pem.len() <= MAX_PEM).unwrap_or_default());
        Ok(Self { id, key: PublicKey::parse(&pem)?, pem })
    }
}

/// Decides on the offered key, stores it if need be, and returns the state that it is in.
/// Returns `None` if that cannot be known just now.
fn decide(
    context: &mut Context<'_>,
    offer: &OfferedKey,
    grains: &Value,
) -> Result<Option<KeyState>> {
    // `salt-key` or another worker may move the key between our look and our write.
    for _ in 0..3 {
        // Without the directory, every minion would pass for a new one. A minion that is told to
        // wait keeps its return and asks again, whereas an error makes it drop the return.
        if let Err(error) = context.key_store().accepted_dir() {
            log::log!(context.rate_limited_level(), "{} must wait to sign in: {error}", offer.id);
            return Ok(None);
        }
        if let Some(state) = try_to_decide(context, offer, grains)? {
            return Ok(Some(state));
        }
    }
    bail!("the key of {} keeps changing", offer.id)
}

fn announce(context: &mut Context<'_>, offer: &OfferedKey, grains: &Value, state: KeyState) {
    let (level, act) = match state {
        KeyState::Accepted => (log::Level::Info, "accept"),
        KeyState::Pending => (log::Level::Info, "pend"),
        KeyState::Rejected => (log::Level::Info, "reject"),
        KeyState::Denied => (context.rate_limited_level(), "denied"),
    };
    log::log!(level, "sign-in of {}: the key is {}", offer.id, state.name());
    if !context.config.auth_events {
        return;
    }

    let result = matches!(state, KeyState::Accepted | KeyState::Pending);
    let mut data =
        map! { "result" => result, "act" => act, "id" => &offer.id, "pub" => &offer.pem };
    let acts_with_grains = &context.config.auth_events_autosign_grains;
    if grains.is_truthy() && acts_with_grains.iter().any(|listed| listed == act) {
        data.set("autosign_grains", grains);
    }
    context.fire("salt/auth", data);
}

/// Returns `None` if another process changed the minion's keys meanwhile.
fn try_to_decide(
    context: &mut Context<'_>,
    offer: &OfferedKey,
    grains: &Value,
) -> Result<Option<KeyState>> {
    let config = context.config;
    let keys = context.key_store();
    let OfferedKey { id, pem, .. } = offer;
    let settings = context.key_settings();
    let change_key = |action| {
        let report = key_change::apply(settings, &[Change { id, action }]);
        report.result.map(|()| !report.applied.is_empty())
    };

    if config.open_mode {
        if keys.read(KeyState::Accepted, id)?.as_ref() != Some(pem) {
            change_key(Action::Replace { pem })?;
            context.audit_key("saltern (open_mode)", "accept", id);
        }
        return Ok(Some(KeyState::Accepted));
    }
    if keys.read(KeyState::Rejected, id)?.is_some() {
        return Ok(Some(KeyState::Rejected));
    }

    // A key moves from pending to accepted, so in this order it cannot slip between the two reads.
    let pending = keys.read(KeyState::Pending, id)?;
    let accepted = keys.read(KeyState::Accepted, id)?;
    let is_other_key = accepted.as_ref().or(pending.as_ref()).is_some_and(|stored| stored != pem);
    let state = match &accepted {
        None if autosign::rejects(config, id)? => KeyState::Rejected,
        _ if is_other_key => {
            if keys.read(KeyState::Denied, id)?.as_ref() != Some(pem) {
                let cause = "this id has another key";
                context.audit(AuditEntry::refusal(
                    UNKNOWN_USER,
                    "key.deny",
                    map! { "id" => id },
                    cause,
                ));
            }
            change_key(Action::Deny { pem })?;
            return Ok(Some(KeyState::Denied));
        }
        Some(_) => return Ok(Some(KeyState::Accepted)),
        None if autosign::accepts(config, id, grains) => KeyState::Accepted,
        None => KeyState::Pending,
    };

    let action = match (pending, state) {
        (Some(_), KeyState::Accepted) => Action::Accept { from: KeyState::Pending },
        (Some(_), KeyState::Rejected) => Action::Reject { from: KeyState::Pending },
        (Some(_), _) => return Ok(Some(state)),
        (None, _) if state != KeyState::Accepted && is_full(context, state)? => {
            log::log!(
                context.rate_limited_level(),
                "the key of {id} is not stored: saltern.max_pending_keys is reached for {} keys",
                state.name()
            );
            return Ok(Some(state));
        }
        (None, _) => Action::Add { state, pem },
    };
    if !change_key(action)? {
        return Ok(None);
    }
    match state {
        KeyState::Accepted => {
            context.audit_key("saltern (autosign)", "accept", id);
            autosign::remove_ticket(config, id)?;
        }
        KeyState::Rejected => context.audit_key("saltern (autoreject)", "reject", id),
        KeyState::Pending | KeyState::Denied => {}
    }
    Ok(Some(state))
}

/// How many keys a directory held in one second.
struct KeyCount {
    state: KeyState,
    second: i64,
    keys: usize,
}

/// Whether `max_pending_keys` is reached. Counting a large directory is slow, so a count is used
/// for a second, unless it is close below the limit.
fn is_full(context: &Context<'_>, state: KeyState) -> Result<bool> {
    /// All workers together cannot add this many keys in a second.
    const MARGIN: usize = 8000;
    static COUNTS: Mutex<Vec<KeyCount>> = Mutex::new(Vec::new());

    let limit = context.config.saltern.max_pending_keys.count();
    let second = context.stamp.as_second();
    let mut counts = lock(&COUNTS);
    counts.retain(|count| {
        let is_far_below = count.keys + MARGIN < limit;
        let is_large_and_full = count.keys >= limit.max(MARGIN);
        count.second == second && (is_far_below || is_large_and_full)
    });
    if let Some(count) = counts.iter().find(|count| count.state == state) {
        return Ok(count.keys >= limit);
    }

    let keys = context.key_store().list(state)?.len();
    counts.push(KeyCount { state, second, keys });
    Ok(keys >= limit)
}

/// Returns what an accepted minion is told: the publish key and its session, which only it can
/// unwrap.
fn credentials(
    context: &mut Context<'_>,
    offer: &OfferedKey,
    token: &Value,
    encryption: Encryption,
) -> Result<Map> {
    let keys = context.keys;
    let session = session_key(keys, keys.epoch, &offer.id, &offer.pem)?.key_string();
    let mut reply = map! {
        "enc" => "pub",
        "pub_key" => &keys.master_public_pem,
        "publish_port" => context.config.publish_port.number(),
        "aes" => offer.key.wrap(keys.publish.expose().as_bytes(), encryption)?,
        "session" => offer.key.wrap(session.expose().as_bytes(), encryption)?,
        "sig" => keys.publish_signature()?,
    };
    // A token for another master's key is left out, and the minion draws its own conclusion.
    if let Some(token) =
        token.as_bytes().and_then(|token| keys.master.unwrap(token, encryption).ok())
    {
        reply.set("token", offer.key.wrap(&token, encryption)?);
    }
    context.effects.push(Effect::LearnSession { minion: offer.id.clone(), key: session });
    Ok(reply)
}

/// Deletes the caller's own key, whatever else the request names.
pub(crate) fn revoke(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let config = context.config;
    if !config.allow_minion_key_revoke {
        log::warn!("{} asked to revoke its key, but allow_minion_key_revoke is off", caller.id);
        let details = map! { "id" => &caller.id };
        let cause = "`allow_minion_key_revoke` is off";
        context.audit(AuditEntry::refusal(
            &audit::minion(&caller.id),
            "key.delete",
            details,
            cause,
        ));
        return Ok(false.into());
    }
    let mut settings = context.key_settings();
    settings.preserve_minion_cache |= load.field("preserve_minion_cache").is_truthy();
    let change = Change { id: &caller.id, action: Action::Delete { from: KeyState::Accepted } };
    let report = key_change::apply(settings, &[change]);
    context.fire_key_events(&report, &audit::minion(&caller.id));
    report.result?;
    Ok(true.into())
}
