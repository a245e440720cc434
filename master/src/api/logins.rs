//! Logins of `external_auth`. Salt's own plug-ins check them, through a worker.

use saltern_common::crypto::Secret;
use saltern_common::{Map, map};

use super::Api;
use super::handlers::Result;

/// A function on the master, by which Salt's access lists name a right.
pub(crate) struct SaltCall {
    /// `runner` or `wheel`.
    pub(crate) client: &'static str,
    pub(crate) function: String,
    pub(crate) arguments: Map,
}

impl Api {
    /// Returns Salt's token for the login, unless it is refused.
    pub(crate) async fn log_in(
        &self,
        eauth: String,
        username: String,
        password: Secret,
    ) -> Result<Option<Secret>> {
        let request = map! {
            "cmd" => "mk_token",
            "eauth" => eauth,
            "username" => username,
            "password" => password.expose(),
        };
        let answer =
            self.on_hub(async move |handlers| handlers.workers.ask_any(&request).await).await?;
        Ok(answer.field("token").as_str().map(Secret::new))
    }

    /// Returns whose token this is, if it is valid, and whether that user may make the call.
    pub(crate) async fn rights_of(
        &self,
        token: &Secret,
        call: Option<SaltCall>,
    ) -> Result<Option<(String, bool)>> {
        let mut request = map! { "cmd" => "rights", "token" => token.expose() };
        if let Some(SaltCall { client, function, arguments }) = call {
            request.extend(
                map! { "client" => client, "function" => function, "arguments" => arguments },
            );
        }
        let answer =
            self.on_hub(async move |handlers| handlers.workers.ask(&request).await).await?;
        Ok(answer.text("user").map(|user| (user.into(), answer.field("is_granted").is_truthy())))
    }
}
