//! TLS 1.3 under a key that both sides have, so no certificate is needed.

use std::pin::Pin;

use anyhow::{Result, anyhow};
use openssl::ssl::{Ssl, SslContext, SslMethod, SslVerifyMode, SslVersion};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

/// The name of the key, with the mark that ends it.
const KEY_NAME: &[u8] = b"saltern\0";
const REFUSED: &str = "the handshake failed; its `secret_file` or its master key may differ";

pub(super) type Stream = SslStream<TcpStream>;

pub(super) struct Tls(SslContext);

impl Tls {
    pub(super) fn new(key: [u8; 32]) -> Result<Self> {
        let mut context = SslContext::builder(SslMethod::tls())?;
        context.set_min_proto_version(Some(SslVersion::TLS1_3))?;
        context.set_ciphersuites("TLS_AES_128_GCM_SHA256")?;
        context.set_num_tickets(0)?;

        context.set_psk_client_callback(move |_, _, name, secret| {
            name[..KEY_NAME.len()].copy_from_slice(KEY_NAME);
            secret[..key.len()].copy_from_slice(&key);
            Ok(key.len())
        });
        context.set_psk_server_callback(move |_, _, secret| {
            secret[..key.len()].copy_from_slice(&key);
            Ok(key.len())
        });
        Ok(Self(context.build()))
    }

    pub(super) async fn connect(&self, stream: TcpStream) -> Result<Stream> {
        let mut ssl = Ssl::new(&self.0)?;
        // No authority is trusted, so a peer that shows a certificate in place of the key fails.
        ssl.set_verify(SslVerifyMode::PEER);
        let mut stream = wrap(ssl, stream)?;
        Pin::new(&mut stream).connect().await.map_err(explain)?;
        Ok(stream)
    }

    /// This side has no certificate, so only a caller that has the key gets through.
    pub(super) async fn accept(&self, stream: TcpStream) -> Result<Stream> {
        let mut stream = wrap(Ssl::new(&self.0)?, stream)?;
        Pin::new(&mut stream).accept().await.map_err(explain)?;
        Ok(stream)
    }
}

fn wrap(ssl: Ssl, stream: TcpStream) -> Result<Stream> {
    stream.set_nodelay(true)?;
    Ok(SslStream::new(ssl, stream)?)
}

fn explain(error: openssl::ssl::Error) -> anyhow::Error {
    error.into_io_error().map_or_else(|_| anyhow!(REFUSED), Into::into)
}
