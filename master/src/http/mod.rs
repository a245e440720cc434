//! The HTTP front: the API, the console, the metrics and the health check. It has its own thread.
//!
//! | File | Job |
//! |---|---|
//! | [`server`] | connections, TLS, and the headers of every response |
//! | [`routes`] | the table of the API, with the right that each route needs |
//! | [`table`] | makes a router and an OpenAPI document of that table |
//! | [`access`], [`sessions`], [`limits`] | who is asking, and whether they may ask so often |
//! | [`handlers`], [`events`] | what each route does, by way of `api` |
//! | [`outcomes`] | what a viewer is not shown |
//! | [`console`] | the files of the console |

mod access;
mod console;
mod error;
mod events;
mod handlers;
mod limits;
mod outcomes;
mod routes;
mod server;
mod sessions;
mod table;

use std::sync::{Arc, Mutex};

pub(crate) use server::{channel, spawn};

use crate::api::Api;
use crate::events::EventStream;
use crate::shared::LiveConfig;
use crate::tokens::Tokens;

/// The handles that the front uses.
pub(crate) struct Front {
    pub(crate) api: Api,
    pub(crate) live: LiveConfig,
    pub(crate) tokens: Tokens,
    pub(crate) events: EventStream,
}

/// What all requests share.
struct Shared {
    front: Front,
    sessions: Mutex<sessions::Sessions>,
    limits: Mutex<limits::Limits>,
    readers: Mutex<events::Readers>,
}

type App = Arc<Shared>;

/// Returns the OpenAPI document of the API.
pub fn openapi() -> serde_json::Value {
    routes::table().document()
}
