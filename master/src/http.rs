//! Just enough HTTP to serve the metrics and the health check.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::api::Api;
use crate::net::HttpCaller;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST: u64 = 8192;
const DEADLINE: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Makes the channel on which the network passes on the connections that it accepts.
pub(crate) fn channel() -> (mpsc::Sender<HttpCaller>, mpsc::Receiver<HttpCaller>) {
    mpsc::channel(MAX_CONNECTIONS)
}

pub(crate) async fn serve(mut connections: mpsc::Receiver<HttpCaller>, api: Api) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(caller) = connections.recv().await {
        let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else { continue };
        let api = api.clone();
        spawn_local(async move {
            let _ = timeout(DEADLINE, answer(caller, &api)).await;
            drop(slot);
        });
    }
}

/// Returns `None` if the connection is closed without an answer.
async fn answer(caller: HttpCaller, api: &Api) -> Option<()> {
    let HttpCaller { mut stream, may_read_metrics } = caller;
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let request = lines.next_line().await.ok()??;
    // The headers end at an empty line, and none of them is needed.
    while !lines.next_line().await.ok()??.is_empty() {}

    let words: Vec<_> = request.split([' ', '?']).collect();
    let (status, content_type, body) = match words[..] {
        ["GET", "/metrics", ..] if may_read_metrics => {
            ("200 OK", METRICS, api.metrics().await.ok()?)
        }
        ["GET", "/healthz", ..] => match api.health().await {
            Ok(()) => ("200 OK", TEXT, "ok\n".into()),
            Err(cause) => ("503 Service Unavailable", TEXT, format!("{cause}\n")),
        },
        _ if may_read_metrics => ("404 Not Found", TEXT, "The metrics are at /metrics\n".into()),
        _ => ("404 Not Found", TEXT, "The health check is at /healthz\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\n\
        Content-Type: {content_type}\r\n\
        Content-Length: {}\r\n\
        Connection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes()).await.ok()
}
