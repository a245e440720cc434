//! The errors of the API.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::shared::CommandError;

pub(super) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, Serialize, JsonSchema)]
pub(super) struct ApiError {
    pub(super) kind: Kind,
    /// What is wrong, for a person.
    pub(super) error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// 400: the request itself is wrong.
    Invalid,
    /// 401: there is no valid token or session.
    Unauthenticated,
    /// 403: the caller may not do this.
    Denied,
    /// 404
    NotFound,
    /// 405
    WrongMethod,
    /// 409: it cannot be done as things stand.
    Refused,
    /// 413
    TooLarge,
    /// 429: wait, and try again.
    RateLimited,
    /// 500: the master or its machine is at fault.
    Failed,
    /// 503: nothing was done, and the same request may succeed later.
    Unavailable,
    /// 504: the wait has ended, though the work may go on.
    TimedOut,
}

impl ApiError {
    pub(super) fn new(kind: Kind, error: impl ToString) -> Self {
        Self { kind, error: error.to_string() }
    }

    pub(super) fn invalid(error: impl ToString) -> Self {
        Self::new(Kind::Invalid, error)
    }
}

impl From<CommandError> for ApiError {
    fn from(error: CommandError) -> Self {
        let kind = match error {
            CommandError::Denied(_) => Kind::Denied,
            CommandError::Invalid(_) => Kind::Invalid,
            CommandError::NotFound(_) => Kind::NotFound,
            CommandError::Refused(_) => Kind::Refused,
            CommandError::Busy(_) | CommandError::NotLeader | CommandError::Stopping => {
                Kind::Unavailable
            }
            CommandError::TimedOut(_) => Kind::TimedOut,
            CommandError::NotStored(_) | CommandError::Failed(_) => Kind::Failed,
        };
        Self::new(kind, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, advice) = match self.kind {
            Kind::Invalid => (StatusCode::BAD_REQUEST, None),
            Kind::Unauthenticated => {
                (StatusCode::UNAUTHORIZED, Some([(header::WWW_AUTHENTICATE, "Bearer")]))
            }
            Kind::Denied => (StatusCode::FORBIDDEN, None),
            Kind::NotFound => (StatusCode::NOT_FOUND, None),
            Kind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, None),
            Kind::Refused => (StatusCode::CONFLICT, None),
            Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, None),
            Kind::RateLimited => {
                (StatusCode::TOO_MANY_REQUESTS, Some([(header::RETRY_AFTER, "30")]))
            }
            Kind::Failed => (StatusCode::INTERNAL_SERVER_ERROR, None),
            Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, None),
            Kind::TimedOut => (StatusCode::GATEWAY_TIMEOUT, None),
        };
        (status, advice, Json(self)).into_response()
    }
}
