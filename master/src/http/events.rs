//! The event bus as a stream of server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::response::sse::{Event as SentEvent, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use saltern_common::event::Event;
use saltern_common::{glob, lock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::{Instant, timeout_at};

use super::App;
use super::access::{Access, Caller};
use super::error::{ApiError, Kind, Result};
use super::outcomes;
use super::table::admit;
use crate::events::StreamedEvent;

const MAX_STREAMS: usize = 32;
const MAX_PER_USER: usize = 8;
const MAX_GLOB_BYTES: usize = 256;
/// A quiet stream is sent a comment this often, and ends then if its token has been revoked.
const QUIET_TIME: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EventFilter {
    /// A glob. The default is `*`.
    tag: Option<String>,
}

/// The data of one server-sent event. One of the type `missed` has a count instead: the reader has
/// fallen behind by that many.
#[derive(Serialize, JsonSchema)]
pub(super) struct StreamItem {
    tag: String,
    /// This is `null` for an event of more than 64 KiB.
    data: serde_json::Value,
}

struct Reader {
    caller: Caller,
    glob: String,
    events: Receiver<StreamedEvent>,
    _share: Share,
}

/// One of the streams that a user may have open.
struct Share {
    _name: Arc<str>,
}

/// The users who have streams open. Each stream holds a reference to its user's name.
#[derive(Default)]
pub(super) struct Readers(Vec<Arc<str>>);

impl Share {
    fn take(caller: &Caller) -> Result<Self> {
        let name = caller.identity.name();
        let Readers(all) = &mut *lock(&caller.app.readers);
        all.retain(|name| Arc::strong_count(name) > 1);
        if all.iter().filter(|other| ***other == name).count() >= MAX_PER_USER {
            return Err(ApiError::new(
                Kind::RateLimited,
                format!("you have {MAX_PER_USER} streams open"),
            ));
        }
        let name = Arc::from(name);
        all.push(Arc::clone(&name));
        Ok(Self { _name: name })
    }
}

pub(super) async fn stream(app: App, request: Request, access: Access) -> Result<Response> {
    let (call, filter) = admit::<EventFilter>(app, request, access).await?;
    let glob = filter.tag.unwrap_or_else(|| "*".into());
    if glob.len() > MAX_GLOB_BYTES {
        return Err(ApiError::invalid(format!("`tag` may have {MAX_GLOB_BYTES} bytes")));
    }
    let bus = &call.caller.app.front.events;
    if bus.readers() >= MAX_STREAMS {
        return Err(ApiError::new(Kind::Unavailable, format!("{MAX_STREAMS} streams are open")));
    }
    let share = Share::take(&call.caller)?;
    let reader = Reader { events: bus.subscribe(), caller: call.caller, glob, _share: share };
    let next = async |mut reader: Reader| Some((reader.next().await?, reader));
    let all =
        stream::iter([SentEvent::default().comment("open")]).chain(stream::unfold(reader, next));
    Ok(Sse::new(all.map(Ok::<_, Infallible>)).into_response())
}

impl Reader {
    /// Returns `None` at the end of the stream.
    async fn next(&mut self) -> Option<SentEvent> {
        let quiet_until = Instant::now() + QUIET_TIME;
        let sent = loop {
            match timeout_at(quiet_until, self.events.recv()).await {
                Ok(Ok(event)) => match self.describe(event) {
                    Some(item) => break SentEvent::default().json_data(item).ok()?,
                    None => tokio::task::yield_now().await,
                },
                Ok(Err(RecvError::Lagged(count))) => {
                    break SentEvent::default().event("missed").data(count.to_string());
                }
                Ok(Err(RecvError::Closed)) => return None,
                Err(_) => break SentEvent::default().comment("quiet"),
            }
        };
        self.caller.is_still_valid().then_some(sent)
    }

    fn describe(&self, event: StreamedEvent) -> Option<StreamItem> {
        let is_wanted = |tag: &str| glob::matches(&self.glob, tag);
        let Event { tag, data } = match event {
            StreamedEvent::TagOnly(tag) => {
                return is_wanted(&tag)
                    .then_some(StreamItem { tag, data: serde_json::Value::Null });
            }
            StreamedEvent::Packed(body) => {
                Event::tag_of(&body).filter(|tag| is_wanted(tag))?;
                Event::unpack(&body)?
            }
        };
        let data = if self.caller.sees_contents() { data } else { outcomes::of_event(&tag, &data) };
        Some(StreamItem { tag, data: data.to_json() })
    }
}
