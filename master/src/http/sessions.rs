//! The sessions of those who have signed in. They live in memory, and each stands for a credential
//! that is checked again at every request.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use saltern_common::crypto::Secret;

use crate::tokens::digest_of;

pub(super) const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS: usize = 10_000;
const MAX_PER_USER: usize = 50;

#[derive(Clone)]
pub(super) enum Credential {
    /// The digest of one of saltern's tokens.
    Token(String),
    /// Salt's token of an `external_auth` login, and whose it is, as `pam:bob`.
    Login { token: Secret, name: String },
}

struct Session {
    credential: Credential,
    user: String,
    ends: Instant,
}

/// Each session is kept under the digest of its secret.
#[derive(Default)]
pub(super) struct Sessions(HashMap<String, Session>);

impl Sessions {
    /// If there are too many, the oldest ends: first of this user's, and else of all.
    pub(super) fn begin(&mut self, secret: &str, credential: Credential, user: &str) {
        let now = Instant::now();
        self.0.retain(|_, session| now < session.ends);
        let is_crowding = self.0.values().filter(|it| it.user == user).count() >= MAX_PER_USER;
        if is_crowding || self.0.len() >= MAX_SESSIONS {
            let among = self.0.iter().filter(|(_, session)| !is_crowding || session.user == user);
            let oldest = among.min_by_key(|(_, session)| session.ends).map(|(key, _)| key.clone());
            self.0.remove(&oldest.unwrap_or_default());
        }
        self.0.insert(
            digest_of(secret),
            Session { credential, user: user.into(), ends: now + LIFETIME },
        );
    }

    pub(super) fn find(&self, digest: &str) -> Option<Credential> {
        let session = self.0.get(digest).filter(|session| Instant::now() < session.ends)?;
        Some(session.credential.clone())
    }

    pub(super) fn end(&mut self, digest: &str) {
        self.0.remove(digest);
    }
}
