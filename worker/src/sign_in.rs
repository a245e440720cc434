//! A minion offers its key, and if that is accepted, gets the publish key and a session.

use std::sync::Mutex;

use anyhow::{Result, bail};
use saltern_common::crypto::{Encryption, PublicKey, Signing, clean_pem};
use saltern_common::ipc::Effect;
use saltern_common::{Map, MinionId, Value, lock, map, msgpack};
use saltern_store::KeyState;
use saltern_store::key_change::{self, Action, Change};

use crate::autosign;
use crate::context::Context;
use crate::session::{Caller, session_key};

const MAX_PEM: usize = 8192;
const MAX_NONCE: usize = 64;

struct Offer {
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

    let mut reply = match Offer::parse(&load) {
        Err(error) => {
            log::info!("refused a sign-in: {error:#}");
            map! { "ret" => false }
        }
        Ok(offer) => match settle(context, &offer, load.field("autosign_grains"))? {
            KeyState::Accepted => {
                context.effects.push(Effect::SignedIn(offer.id.clone()));
                let mut reply = welcome(context, &offer, load.field("token"), encryption)?;
                reply.extend(
                    context
                        .snapshot
                        .key_signatures
                        .get(signing.name())
                        .map(|signature| ("pub_sig".into(), signature.into())),
                );
                reply
            }
            state => map! { "ret" => state == KeyState::Pending },
        },
    };
    // We sign what a stranger chose, so it is held to the size and type of a nonce.
    reply.set("nonce", load.text("nonce").filter(|nonce| nonce.len() <= MAX_NONCE));
    let packed = msgpack::encode_map(&reply);
    let signature = context.keys.master.sign(&packed, signing)?;
    Ok(map! { "enc" => "clear", "load" => packed, "sig" => signature }.into())
}

impl Offer {
    fn parse(load: &Map) -> Result<Self> {
        let id = MinionId::parse(load.text("id").unwrap_or_default())?;
        let pem =
            clean_pem(load.text("pub").filter(|pem| pem.len() <= MAX_PEM).unwrap_or_default());
        Ok(Self { id, key: PublicKey::parse(&pem)?, pem })
    }
}

fn settle(context: &mut Context<'_>, offer: &Offer, grains: &Value) -> Result<KeyState> {
    // `salt-key` or another worker may move the key between our look and our write.
    for _ in 0..3 {
        // Every minion would pass for a new one. One that is told to wait keeps its return and asks
        // again, whereas an error makes it drop the return.
        if let Err(error) = context.key_store().accepted_dir() {
            log::log!(context.level_for_strangers(), "{} must wait to sign in: {error}", offer.id);
            return Ok(KeyState::Pending);
        }
        let Some(state) = try_to_settle(context, offer, grains)? else { continue };
        let (level, act) = match state {
            KeyState::Accepted => (log::Level::Info, "accept"),
            KeyState::Pending => (log::Level::Info, "pend"),
            KeyState::Rejected => (log::Level::Info, "reject"),
            KeyState::Denied => (context.level_for_strangers(), "denied"),
        };
        log::log!(level, "sign-in of {}: the key is {}", offer.id, state.name());
        if context.config.auth_events {
            let result = matches!(state, KeyState::Accepted | KeyState::Pending);
            let mut data =
                map! { "result" => result, "act" => act, "id" => &offer.id, "pub" => &offer.pem };
            let acts = &context.config.auth_events_autosign_grains;
            if grains.is_truthy() && acts.iter().any(|listed| listed == act) {
                data.set("autosign_grains", grains);
            }
            context.fire("salt/auth", data);
        }
        return Ok(state);
    }
    bail!("the key of {} keeps changing", offer.id)
}

/// Returns `None` if another process changed the minion's keys meanwhile.
fn try_to_settle(context: &Context<'_>, offer: &Offer, grains: &Value) -> Result<Option<KeyState>> {
    let config = context.config;
    let keys = context.key_store();
    let Offer { id, pem, .. } = offer;
    let change_key = |action| {
        let report = key_change::apply(context.key_settings(), &[Change { id, action }]);
        report.result.map(|()| !report.applied.is_empty())
    };

    if config.open_mode {
        if keys.read(KeyState::Accepted, id)?.as_ref() != Some(pem) {
            change_key(Action::Replace { pem })?;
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
                context.level_for_strangers(),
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
    if state == KeyState::Accepted {
        autosign::use_up(config, id)?;
    }
    Ok(Some(state))
}

/// Counting a large directory is slow, so a count stands for a second unless it is close below the limit.
fn is_full(context: &Context<'_>, state: KeyState) -> Result<bool> {
    /// More than all workers together can add in a second.
    const MARGIN: usize = 8000;
    static COUNTS: Mutex<Vec<(KeyState, i64, usize)>> = Mutex::new(Vec::new());
    let (limit, second) =
        (context.config.saltern.max_pending_keys.count(), context.stamp.as_second());
    let mut counts = lock(&COUNTS);
    counts.retain(|(_, counted, count)| {
        *counted == second && (*count + MARGIN < limit || *count >= limit.max(MARGIN))
    });
    if let Some((.., count)) = counts.iter().find(|(of, ..)| *of == state) {
        return Ok(*count >= limit);
    }
    let count = context.key_store().list(state)?.len();
    counts.push((state, second, count));
    Ok(count >= limit)
}

fn welcome(
    context: &mut Context<'_>,
    offer: &Offer,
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
        return Ok(false.into());
    }
    let mut settings = context.key_settings();
    settings.preserve_minion_cache |= load.field("preserve_minion_cache").is_truthy();
    let change = Change { id: &caller.id, action: Action::Delete { from: KeyState::Accepted } };
    let report = key_change::apply(settings, &[change]);
    context.fire_key_events(&report);
    report.result?;
    Ok(true.into())
}
