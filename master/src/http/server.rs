//! Serves the connections that the network has accepted on the two HTTP addresses.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::Ssl;
use saltern_common::lock;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_openssl::SslStream;

use super::access::Peer;
use super::error::{ApiError, Kind};
use super::{App, Front, Shared, console, routes};
use crate::net::HttpCaller;

const MAX_CONNECTIONS: usize = 128;
const MAX_PER_ADDRESS: usize = 32;
const MAX_METRICS_CONNECTIONS: usize = 16;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// The time for a handshake, and for each request's head. It also ends an idle connection.
const HEAD_DEADLINE: Duration = Duration::from_secs(10);
/// This frees the place of a client that has stopped reading.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(3600);
const METRICS_LIFETIME: Duration = Duration::from_secs(10);
const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

/// The open connections, by whether they are for the metrics, and by their address.
type Open = Arc<Mutex<HashMap<(bool, IpAddr), usize>>>;

/// A connection's place among the [`Open`] ones.
struct Place(Open, (bool, IpAddr));

/// Makes the channel on which the network passes on the connections that it accepts.
pub(crate) fn channel() -> (mpsc::Sender<HttpCaller>, mpsc::Receiver<HttpCaller>) {
    mpsc::channel(MAX_CONNECTIONS)
}

pub(crate) fn spawn(front: Front, callers: mpsc::Receiver<HttpCaller>) -> io::Result<()> {
    let app = Arc::new(Shared {
        front,
        sessions: Mutex::default(),
        limits: Mutex::default(),
        readers: Mutex::default(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = move || runtime.block_on(accept(app, callers));
    std::thread::Builder::new().name("http".into()).spawn(serve).map(drop)
}

async fn accept(app: App, mut callers: mpsc::Receiver<HttpCaller>) {
    // A master that serves no HTTP never builds these.
    let routers = std::cell::LazyCell::new(|| [main_router(&app), metrics_router(&app)]);
    let open = Open::default();
    while let Some(HttpCaller { stream, is_for_metrics }) = callers.recv().await {
        let Ok(remote) = stream.peer_addr().map(|address| address.ip().to_canonical()) else {
            continue;
        };
        let Some(place) = Place::take(&open, (is_for_metrics, remote)) else { continue };
        let Ok(stream) = TcpStream::from_std(stream) else { continue };
        let [main, metrics] = routers.clone();
        let app = Arc::clone(&app);
        tokio::spawn(async move {
            if is_for_metrics {
                let _ = timeout(METRICS_LIFETIME, speak_http(stream, metrics, false)).await;
            } else {
                let _ = timeout(CONNECTION_LIFETIME, serve(&app, stream, remote, main)).await;
            }
            drop(place);
        });
    }
}

/// Returns `None` if the connection is closed unanswered.
async fn serve(app: &App, stream: TcpStream, remote: IpAddr, router: Router) -> Option<()> {
    let running = app.front.live.running();
    let settings = running.config().saltern.http.as_ref()?;
    let local: SocketAddr = stream.local_addr().ok()?;
    let peer = Peer { address: remote, listen: settings.listen, is_tls: settings.tls.is_some() };
    let router = router.layer(axum::Extension(peer));
    let Some(acceptor) = &running.tls else {
        // The listener of an earlier generation may have accepted this.
        (!peer.is_tls && local.ip().to_canonical().is_loopback()).then_some(())?;
        drop(running);
        return speak_http(stream, router, true).await;
    };
    let mut stream = SslStream::new(Ssl::new(acceptor.context()).ok()?, stream).ok()?;
    drop(running);
    timeout(HEAD_DEADLINE, Pin::new(&mut stream).accept()).await.ok()?.ok()?;
    speak_http(stream, router, true).await
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    keeps_alive: bool,
) -> Option<()> {
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_DEADLINE)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(keeps_alive)
        .half_close(!keeps_alive)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .await
        .ok()
}

fn main_router(app: &App) -> Router {
    let table = routes::table();
    let document = table.document();
    let unknown = async || {
        ApiError::new(Kind::NotFound, "there is no such path; /v1/openapi.json lists them")
    };
    let wrong_method =
        async || ApiError::new(Kind::WrongMethod, "this path does not take that method");
    console::add_files(table.into_router())
        .route("/healthz", get(health))
        .route("/v1/openapi.json", get(async move || axum::Json(document)))
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(app), guard))
        .with_state(Arc::clone(app))
}

fn metrics_router(app: &App) -> Router {
    let metrics = async |State(app): State<App>| match app.front.api.metrics().await {
        Ok(text) => ([(header::CONTENT_TYPE, METRICS_TYPE)], text).into_response(),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")).into_response(),
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .fallback(async || (StatusCode::NOT_FOUND, "The metrics are at /metrics\n"))
        .with_state(Arc::clone(app))
}

async fn health(State(app): State<App>) -> (StatusCode, String) {
    match app.front.api.health().await {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
    }
}

/// Serves no connection that a reload has left behind, and gives every response its headers.
async fn guard(State(app): State<App>, request: Request, next: Next) -> Response {
    let is_current = request.extensions().get::<Peer>().is_some_and(|peer| peer.is_current(&app));
    let mut response = if is_current {
        next.run(request).await
    } else {
        let error = ApiError::new(Kind::Unavailable, "`saltern.http` has changed; connect again");
        ([(header::CONNECTION, "close")], error).into_response()
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

impl Place {
    fn take(open: &Open, key @ (is_for_metrics, address): (bool, IpAddr)) -> Option<Self> {
        let mut all = lock(open);
        let of_this_kind = all.iter().filter(|((kind, _), _)| *kind == is_for_metrics);
        let total: usize = of_this_kind.map(|(_, count)| count).sum();
        let most = if is_for_metrics { MAX_METRICS_CONNECTIONS } else { MAX_CONNECTIONS };
        // Behind a proxy on this machine, everyone has the same address.
        let is_crowding = !address.is_loopback() && all.get(&key) >= Some(&MAX_PER_ADDRESS);
        if total >= most || is_crowding {
            return None;
        }
        *all.entry(key).or_default() += 1;
        Some(Self(Arc::clone(open), key))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut all = lock(&self.0);
        all.entry(self.1).and_modify(|count| *count -= 1);
        all.retain(|_, count| *count > 0);
    }
}
