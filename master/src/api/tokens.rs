//! Creates, lists and revokes the tokens of the HTTP API.

use std::time::Duration;

use jiff::Timestamp;
use saltern_protocol::{NewToken, Role, TokenInfo, TokenList};

use super::handlers::{Handlers, Result};
use crate::format::tokens::{Token, Tokens};
use crate::shared::CommandError;
use crate::tokens::{digest_of, new_secret};

const MAX_TOKENS: usize = 1000;

impl Handlers {
    pub(super) async fn create_token(
        &self,
        name: String,
        role: Role,
        seconds: Option<f64>,
        user: &str,
    ) -> Result<NewToken> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-@".contains(c);
        if !(1..=64).contains(&name.len()) || !name.chars().all(is_plain) {
            let rule = "a name has up to 64 letters without accents, digits, `_`, `.`, `-` and `@`";
            return Err(CommandError::Invalid(rule.into()));
        }
        let created = Timestamp::now();
        let end_of = |seconds| {
            let end = Duration::try_from_secs_f64(seconds)
                .ok()
                .and_then(|it| created.checked_add(it).ok());
            end.ok_or_else(|| CommandError::Invalid("that is no lifetime".into()))
        };
        let expires = seconds.map(end_of).transpose()?;
        let info = TokenInfo { name, role, created, created_by: user.into(), expires };
        let secret = new_secret().map_err(CommandError::Failed)?;

        let add = |all: &mut Tokens| {
            all.tokens.retain(|token| !token.info.has_expired());
            if all.tokens.iter().any(|token| token.info.name == info.name) {
                let cause = format!("there is a token named {}; revoke it first", info.name);
                return Err(CommandError::Refused(cause));
            }
            if all.tokens.len() >= MAX_TOKENS {
                return Err(CommandError::Refused(format!(
                    "there are {MAX_TOKENS} tokens; revoke one"
                )));
            }
            all.tokens.push(Token { info: info.clone(), digest: digest_of(&secret) });
            Ok(())
        };
        self.change_tokens(add).await?;
        Ok(NewToken { token: secret, info })
    }

    pub(super) fn list_tokens(&self) -> TokenList {
        TokenList { tokens: self.tokens.all().tokens.into_iter().map(|token| token.info).collect() }
    }

    pub(super) async fn revoke_token(&self, name: &str) -> Result<TokenInfo> {
        let remove = |all: &mut Tokens| {
            let revoked = all.tokens.extract_if(.., |token| token.info.name == name).next();
            let missing = || CommandError::NotFound(format!("there is no token named {name}"));
            revoked.map(|token| token.info).ok_or_else(missing)
        };
        self.change_tokens(remove).await
    }

    async fn change_tokens<T>(&self, change: impl Fn(&mut Tokens) -> Result<T>) -> Result<T> {
        if let Some(cluster) = &self.cluster {
            return cluster.change_tokens(change).await;
        }
        let mut all = self.tokens.all();
        let result = change(&mut all);
        if result.is_ok() {
            self.tokens.replace(all);
        }
        // This also stores a revocation that could not be stored at its first try.
        self.tokens.save().await.map_err(CommandError::not_stored)?;
        result
    }
}
