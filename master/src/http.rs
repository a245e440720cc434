//! Just enough HTTP to serve the metrics.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::api::Api;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST: u64 = 8192;
const DEADLINE: Duration = Duration::from_secs(10);
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Makes the channel on which the network passes on the connections that it accepts.
pub(crate) fn channel() -> (mpsc::Sender<TcpStream>, mpsc::Receiver<TcpStream>) {
    mpsc::channel(MAX_CONNECTIONS)
}

pub(crate) async fn serve(mut connections: mpsc::Receiver<TcpStream>, api: Api) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(stream) = connections.recv().await {
        let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else { continue };
        let api = api.clone();
        spawn_local(async move {
            let _ = timeout(DEADLINE, answer(stream, &api)).await;
            drop(slot);
        });
    }
}

/// Returns `None` if the connection is closed without an answer.
async fn answer(mut stream: TcpStream, api: &Api) -> Option<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let request = lines.next_line().await.ok()??;
    // The headers end at an empty line, and none of them is needed.
    while !lines.next_line().await.ok()??.is_empty() {}

    let words: Vec<_> = request.split([' ', '?']).collect();
    let (status, body) = match words[..] {
        ["GET", "/metrics", ..] => ("200 OK", api.metrics().await.ok()?),
        _ => ("404 Not Found", "The metrics are at /metrics\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\n\
        Content-Type: {CONTENT_TYPE}\r\n\
        Content-Length: {}\r\n\
        Connection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes()).await.ok()
}
