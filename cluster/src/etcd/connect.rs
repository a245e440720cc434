//! Connects to one member of etcd. The TLS files are read each time, so renewing them is enough.

use std::path::Path;
use std::pin::Pin;

use anyhow::{Context, Result};
use hyper_util::rt::TokioIo;
use openssl::ssl::{SslConnector, SslFiletype, SslMethod};
use openssl::x509::store::X509StoreBuilder;
use saltern_config::cluster::{Endpoint, TlsFiles};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;
use tokio_util::either::Either;
use tonic::transport::Channel;

/// The name of HTTP/2 in a TLS handshake, after its length.
const HTTP2: &[u8] = b"\x02h2";

/// Returns a channel that connects at its first call. This must run inside the runtime.
pub(super) fn channel(endpoint: &Endpoint, tls: &TlsFiles) -> Channel {
    let endpoint = endpoint.clone();
    let tls = tls.clone();
    let connector = tower::service_fn(move |_| {
        let endpoint = endpoint.clone();
        let tls = tls.clone();
        async move { connect(&endpoint, tls).await.map(TokioIo::new) }
    });
    // The connector chooses the address, so this name is only a header.
    Channel::from_static("http://etcd").connect_with_connector_lazy(connector)
}

async fn connect(
    endpoint: &Endpoint,
    tls: TlsFiles,
) -> Result<Either<TcpStream, SslStream<TcpStream>>> {
    let stream = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?;
    stream.set_nodelay(true)?;
    if !endpoint.is_tls {
        return Ok(Either::Left(stream));
    }
    let connector = tokio::task::spawn_blocking(move || connector(&tls)).await??;
    let mut stream = SslStream::new(connector.configure()?.into_ssl(&endpoint.host)?, stream)?;
    if let Err(error) = Pin::new(&mut stream).connect().await {
        let verdict = stream.ssl().verify_result();
        anyhow::ensure!(verdict.as_raw() == 0, "its certificate is not trusted: {verdict}");
        return Err(error.into());
    }
    Ok(Either::Right(stream))
}

/// Fails if the files could not be used for a connection.
pub fn check_tls(tls: &TlsFiles) -> Result<()> {
    connector(tls).map(drop)
}

fn connector(tls: &TlsFiles) -> Result<SslConnector> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    builder.set_alpn_protos(HTTP2)?;
    if let Some(ca) = &tls.ca {
        // The named authority takes the place of the system's.
        builder.set_cert_store(X509StoreBuilder::new()?.build());
        load(ca, "a certificate", || builder.set_ca_file(ca))?;
    }
    if let Some((cert, key)) = &tls.client {
        load(cert, "a certificate", || builder.set_certificate_chain_file(cert))?;
        load(key, "the certificate's key", || builder.set_private_key_file(key, SslFiletype::PEM))?;
    }
    Ok(builder.build())
}

fn load<E>(path: &Path, content: &str, load: impl FnOnce() -> Result<(), E>) -> Result<()> {
    let shown = path.display();
    std::fs::File::open(path).with_context(|| format!("cannot read {shown}"))?;
    load().ok().with_context(|| format!("{shown} must hold {content}, as PEM"))
}
