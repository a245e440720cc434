//! Finds out who is asking, and whether they may.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use saltern_common::audit::{AuditEntry, UNKNOWN_USER};
use saltern_common::crypto::Secret;
use saltern_common::{lock, map};
use saltern_protocol::{Role, TokenInfo};

use super::App;
use super::error::{ApiError, Kind, Result};
use super::limits::Counted;
use super::sessions::Credential;
use crate::api::SaltCall;
use crate::tokens::digest_of;

/// No page of another site can send this header, since the API allows no other origin.
const CONSOLE_HEADER: &str = "x-saltern-console";

/// The other end of a connection, and the settings under which it was accepted.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub(super) address: IpAddr,
    pub(super) listen: SocketAddr,
    pub(super) is_tls: bool,
}

#[derive(Clone)]
pub(super) enum Identity {
    Token(TokenInfo),
    /// It has no role, but exactly the rights that Salt's access list gives it.
    Login {
        user: String,
        /// The user with the system that knows them, as `pam:bob`.
        name: String,
        token: Secret,
    },
}

/// What a route needs.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Role(Role),
    /// A login is let in too, and the route's handler asks Salt's access list.
    RoleOrSaltRight(Role),
}

/// A request whose sender is known.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) app: App,
    pub(super) peer: Peer,
    pub(super) identity: Identity,
    /// The digest of the token or the session that came with the request.
    pub(super) digest: String,
    /// The method and the path, for the audit log.
    request: String,
}

impl Peer {
    pub(super) fn of(parts: &Parts) -> Result<Self> {
        parts
            .extensions
            .get()
            .copied()
            .ok_or_else(|| ApiError::new(Kind::Failed, "the peer is not known"))
    }

    pub(super) fn is_current(&self, app: &App) -> bool {
        let running = app.front.live.running();
        let settings = running.config().saltern.http.as_ref();
        settings.is_some_and(|http| http.listen == self.listen && http.tls.is_some() == self.is_tls)
    }

    /// A browser sends a host's cookies to all of its ports, so each port has a name of its own.
    /// The prefix keeps a sibling domain from setting the cookie.
    pub(super) fn cookie_name(&self) -> String {
        let prefix = if self.is_tls { "__Host-" } else { "" };
        format!("{prefix}saltern-{}", self.listen.port())
    }
}

impl Identity {
    /// Returns the name in the audit log and in the job cache.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Token(token) => format!("token ({})", token.name),
            Self::Login { user, .. } => user.clone(),
        }
    }

    pub(super) fn role(&self) -> Option<Role> {
        if let Self::Token(token) = self { Some(token.role) } else { None }
    }

    /// Returns `None` if the credential is not valid, or no longer is.
    pub(super) async fn of(app: &App, credential: Credential) -> Result<Option<Self>> {
        Ok(match credential {
            Credential::Token(digest) => app.front.tokens.find(&digest).map(Self::Token),
            Credential::Login { token, name } => {
                let rights = app.front.api.rights_of(&token, None).await?;
                rights.map(|(user, _)| Self::Login { user, name, token })
            }
        })
    }
}

/// Refuses a change that a page of another site has made a browser send.
pub(super) fn refuse_other_sites(parts: &Parts) -> Result<()> {
    let text = |name| parts.headers.get(name).and_then(|value| value.to_str().ok());
    let is_own = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => site == "same-origin",
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == text("host"))
        }
        (None, None) => true,
    };
    if is_own || parts.method == Method::GET {
        return Ok(());
    }
    Err(ApiError::new(Kind::Denied, "this request comes from a page of another site"))
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

fn cookie<'a>(headers: &'a HeaderMap, peer: &Peer) -> Option<&'a str> {
    let name = peer.cookie_name();
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    let mut pairs =
        lines.flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
}

fn too_many(what: &str) -> ApiError {
    ApiError::new(Kind::RateLimited, format!("there have been too many {what}; wait a little"))
}

/// This comes before a login is checked, since that costs a call to Python.
pub(super) fn count_request(app: &App, credential: &Credential) -> Result<()> {
    let name = match credential {
        Credential::Token(digest) if app.front.tokens.find(digest).is_none() => return Ok(()),
        Credential::Token(digest) => digest.clone(),
        Credential::Login { name, .. } => name.clone(),
    };
    let is_allowed = lock(&app.limits).take(&Counted::Requests(name), Instant::now());
    if is_allowed { Ok(()) } else { Err(too_many("requests")) }
}

pub(super) fn count_failure(app: &App, counted: &Counted) -> Result<()> {
    let is_allowed = lock(&app.limits).take(counted, Instant::now());
    if is_allowed { Ok(()) } else { Err(too_many("failed sign-ins")) }
}

/// Logs a wrong token or password, and returns its error.
pub(super) async fn refuse_stranger(app: &App, peer: &Peer, cause: &str) -> ApiError {
    let details = map! { "address" => peer.address.to_string() };
    app.front.api.record(AuditEntry::refusal(UNKNOWN_USER, "http", details, cause)).await;
    ApiError::new(Kind::Unauthenticated, cause)
}

impl Caller {
    pub(super) async fn admit(app: App, parts: &Parts, access: Access) -> Result<Self> {
        let caller = Self::authenticate(app, parts).await?;
        let lacks_header =
            bearer(&parts.headers).is_none() && !parts.headers.contains_key(CONSOLE_HEADER);
        if let Err(error) = refuse_other_sites(parts) {
            return Err(caller.deny(&error.error).await);
        }
        if lacks_header && parts.method != Method::GET {
            return Err(caller
                .deny("a change with a cookie needs the header X-Saltern-Console")
                .await);
        }
        match (access, caller.identity.role()) {
            (Access::RoleOrSaltRight(_), None) => {}
            (Access::Role(needed) | Access::RoleOrSaltRight(needed), _) => {
                caller.require_role(needed).await?;
            }
        }
        Ok(caller)
    }

    async fn authenticate(app: App, parts: &Parts) -> Result<Self> {
        let peer = Peer::of(parts)?;
        let offered = bearer(&parts.headers);
        let Some(secret) = offered.or_else(|| cookie(&parts.headers, &peer)) else {
            return Err(ApiError::new(
                Kind::Unauthenticated,
                "send `Authorization: Bearer TOKEN`, or sign in",
            ));
        };
        let digest = digest_of(secret);
        let session = lock(&app.sessions).find(&digest);
        let credential = session.or_else(|| offered.map(|_| Credential::Token(digest.clone())));
        let identity = match credential {
            Some(credential) => {
                count_request(&app, &credential)?;
                Identity::of(&app, credential).await?
            }
            None => None,
        };
        match identity {
            Some(identity) => {
                let request = format!("{} {}", parts.method, parts.uri.path());
                Ok(Self { app, peer, identity, digest, request })
            }
            // Every browser has such a cookie after a restart, and none can be guessed.
            None if offered.is_none() => {
                Err(ApiError::new(Kind::Unauthenticated, "the session has ended"))
            }
            None => {
                count_failure(&app, &Counted::failures_from(peer.address))?;
                Err(refuse_stranger(&app, &peer, "the token is unknown, revoked or expired").await)
            }
        }
    }

    /// Whether the token or session of a request that is still open holds yet.
    pub(super) fn is_still_valid(&self) -> bool {
        let session = lock(&self.app.sessions).find(&self.digest);
        let digest = match &session {
            Some(Credential::Token(digest)) => digest,
            _ => &self.digest,
        };
        self.peer.is_current(&self.app) && self.app.front.tokens.find(digest).is_some()
    }

    pub(super) fn sees_contents(&self) -> bool {
        self.identity.role() != Some(Role::Viewer)
    }

    pub(super) async fn require_role(&self, needed: Role) -> Result<()> {
        match self.identity.role() {
            Some(role) if role >= needed => Ok(()),
            Some(_) => Err(self.deny(&format!("this needs the role {}", needed.name())).await),
            None => Err(self.deny("this is no right of Salt's, and needs a token").await),
        }
    }

    /// Fails unless this is a token, whose role has been checked, or a login that may make the
    /// call.
    pub(super) async fn require(&self, call: SaltCall) -> Result<()> {
        let Identity::Login { token, .. } = &self.identity else { return Ok(()) };
        self.require_client(call.client).await?;
        let cause =
            format!("this needs the {} function {} in `external_auth`", call.client, call.function);
        match self.app.front.api.rights_of(token, Some(call)).await? {
            Some((_, true)) => Ok(()),
            _ => Err(self.deny(&cause).await),
        }
    }

    /// Salt lets a login use over HTTP only the clients that the settings list.
    pub(super) async fn require_client(&self, client: &str) -> Result<()> {
        let running = self.app.front.live.running();
        let listed = running.loaded.resolved.field("netapi_enable_clients").as_list();
        if listed.unwrap_or_default().contains(&client.into()) {
            return Ok(());
        }
        Err(self.deny(&format!("a login needs `{client}` in `netapi_enable_clients`")).await)
    }

    /// Logs a refusal, and returns its error.
    async fn deny(&self, cause: &str) -> ApiError {
        let details =
            map! { "request" => &self.request, "address" => self.peer.address.to_string() };
        self.app
            .front
            .api
            .record(AuditEntry::refusal(&self.identity.name(), "http", details, cause))
            .await;
        ApiError::new(Kind::Denied, cause)
    }
}
