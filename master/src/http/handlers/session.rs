//! Signing in and out.

use axum::Json;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use saltern_common::audit::AuditEntry;
use saltern_common::crypto::Secret;
use saltern_common::text::shortened;
use saltern_common::{lock, map};
use saltern_protocol::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Nothing;
use crate::http::App;
use crate::http::access::{
    Access, Identity, Peer, count_failure, count_request, refuse_other_sites, refuse_stranger,
};
use crate::http::error::{ApiError, Kind, Result};
use crate::http::limits::Counted;
use crate::http::sessions::{Credential, LIFETIME};
use crate::http::table::{Call, admit, read_input};
use crate::tokens::{digest_of, new_secret};

const MAX_NAME_CHARS: usize = 256;

/// Either a `token`, or a `username` and a `password` of `external_auth`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::http) struct SignIn {
    token: Option<String>,
    username: Option<String>,
    password: Option<String>,
    /// The default is the first system in `external_auth`.
    eauth: Option<String>,
    /// Gives the session as a cookie, which no script can read, and not in the answer.
    #[serde(default)]
    cookie: bool,
}

#[derive(Serialize, JsonSchema)]
pub(in crate::http) struct SignedIn {
    user: String,
    /// A login has none, but the rights that Salt's access list gives it.
    role: Option<Role>,
    /// The new session, to be sent as a bearer token.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

impl SignedIn {
    fn of(identity: &Identity) -> Self {
        Self { user: identity.name(), role: identity.role(), token: None }
    }
}

pub(in crate::http) async fn describe(call: Call, _: Nothing) -> Result<SignedIn> {
    Ok(SignedIn::of(&call.caller.identity))
}

pub(in crate::http) async fn sign_in(app: App, request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    refuse_other_sites(&parts)?;
    let peer = Peer::of(&parts)?;
    let input: SignIn = read_input(&parts, body).await?;
    let wants_cookie = input.cookie;
    let (credential, identity) = match input {
        SignIn { token: Some(token), username: None, .. } => {
            check_token(&app, &peer, &token).await?
        }
        SignIn { token: None, username: Some(name), password: Some(password), eauth, .. } => {
            check_password(&app, &peer, eauth, name, Secret::new(password)).await?
        }
        _ => return Err(ApiError::invalid("send a `token`, or a `username` and a `password`")),
    };

    let mut answer = SignedIn::of(&identity);
    count_request(&app, &credential)?;
    let details = map! { "address" => peer.address.to_string() };
    app.front.api.record(AuditEntry::new(&answer.user, "http.login", details)).await;
    let secret = new_secret().map_err(|error| ApiError::new(Kind::Failed, error))?;
    lock(&app.sessions).begin(&secret, credential, &answer.user);
    if wants_cookie {
        return Ok((set_cookie(&peer, &secret, LIFETIME.as_secs()), Json(answer)).into_response());
    }
    answer.token = Some(secret);
    Ok(Json(answer).into_response())
}

pub(in crate::http) async fn sign_out(
    app: App,
    request: Request,
    access: Access,
) -> Result<Response> {
    let (Call { caller, .. }, Nothing {}) = admit(app, request, access).await?;
    lock(&caller.app.sessions).end(&caller.digest);
    let details = map! { "address" => caller.peer.address.to_string() };
    caller
        .app
        .front
        .api
        .record(AuditEntry::new(&caller.identity.name(), "http.logout", details))
        .await;
    Ok((set_cookie(&caller.peer, "", 0), Json(SignedIn::of(&caller.identity))).into_response())
}

/// A token cannot be guessed, so the failures of others at the same address never shut one out.
async fn check_token(app: &App, peer: &Peer, token: &str) -> Result<(Credential, Identity)> {
    let credential = Credential::Token(digest_of(token.trim()));
    if let Some(identity) = Identity::of(app, credential.clone()).await? {
        return Ok((credential, identity));
    }
    count_failure(app, &Counted::failures_from(peer.address))?;
    Err(refuse_stranger(app, peer, "the token is unknown, revoked or expired").await)
}

async fn check_password(
    app: &App,
    peer: &Peer,
    eauth: Option<String>,
    name: String,
    password: Secret,
) -> Result<(Credential, Identity)> {
    let for_name = Counted::FailuresFor(shortened(&name.trim().to_lowercase(), MAX_NAME_CHARS));
    let counts = [Counted::failures_from(peer.address), for_name];
    for counted in &counts {
        count_failure(app, counted)?;
    }
    let eauth = eauth.or_else(|| first_system(app)).unwrap_or_default();
    let full_name = format!("{eauth}:{name}");
    if let Some(token) = app.front.api.log_in(eauth, name, password).await? {
        let credential = Credential::Login { token, name: full_name };
        if let Some(identity) = Identity::of(app, credential.clone()).await? {
            // The name's count stays, because each login leaves a token of Salt's on the disk.
            lock(&app.limits).give_back(&counts[0]);
            return Ok((credential, identity));
        }
    }
    Err(refuse_stranger(app, peer, "the name or the password is wrong").await)
}

fn first_system(app: &App) -> Option<String> {
    let running = app.front.live.running();
    let systems = running.loaded.resolved.field("external_auth").as_map()?;
    systems.keys().next()?.as_str().map(String::from)
}

fn set_cookie(peer: &Peer, secret: &str, seconds: u64) -> [(header::HeaderName, String); 1] {
    let secure = if peer.is_tls { "; Secure" } else { "" };
    let name = peer.cookie_name();
    let cookie =
        format!("{name}={secret}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}");
    [(header::SET_COOKIE, cookie)]
}
