//! The certificate of `saltern.http`. Every reload reads it again, even one that changes nothing.

use anyhow::{Context, Result};
use openssl::pkey::PKey;
use openssl::ssl::{SslAcceptor, SslMethod};
use saltern_config::http::ServerCertificate;
use saltern_config::{Loaded, Problem};

pub(crate) fn load(loaded: &Loaded) -> Result<Option<SslAcceptor>, Problem> {
    let files = loaded.config.saltern.http.as_ref().and_then(|http| http.tls.as_ref());
    files.map(acceptor).transpose().map_err(|error| {
        let setting = ["saltern", "http", "tls"].map(String::from);
        loaded.files.problem(&setting, format!("`saltern.http.tls`: {error:#}"))
    })
}

fn acceptor(ServerCertificate { cert, key }: &ServerCertificate) -> Result<SslAcceptor> {
    let read = |path: &std::path::Path| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    read(cert)?;
    let no_certificate =
        || format!("{} must hold a certificate and its chain, as PEM", cert.display());
    builder.set_certificate_chain_file(cert).ok().with_context(no_certificate)?;

    // OpenSSL would otherwise ask the terminal for a passphrase.
    let no_key = || format!("{} must hold a private key as PEM, with no passphrase", key.display());
    let private =
        PKey::private_key_from_pem_passphrase(&read(key)?, b"").ok().with_context(no_key)?;
    let fits = builder.set_private_key(&private).and_then(|()| builder.check_private_key());
    fits.ok().with_context(|| format!("{} is not the key of {}", key.display(), cert.display()))?;
    Ok(builder.build())
}
