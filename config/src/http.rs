//! `saltern.http`, where the API and the console are served.

use std::net::SocketAddr;
use std::path::PathBuf;

use saltern_common::Value;

use crate::cluster::{AbsolutePath, required};
use crate::parsing::{Invalid, Setting, fields};

#[derive(Clone, Debug)]
pub struct HttpSettings {
    pub listen: SocketAddr,
    pub tls: Option<ServerCertificate>,
}

#[derive(Clone, Debug)]
pub struct ServerCertificate {
    /// The certificate, followed by its chain.
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Setting for HttpSettings {
    fn kind() -> String {
        "a map with `listen` and `tls`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let fields = fields(value, &["listen", "tls"])?;
        let settings = Self { listen: required(&fields, "listen")?, tls: fields.get("tls")? };
        if settings.tls.is_none() && !settings.listen.ip().is_loopback() {
            let remedy = "is not on loopback, so it needs `tls: {cert: FILE, key: FILE}`; for a \
                          load balancer's check alone, use `saltern.metrics`";
            return Err(Invalid::new(remedy).inside("listen"));
        }
        Ok(settings)
    }
}

impl Setting for ServerCertificate {
    fn kind() -> String {
        "a map with `cert` and `key`".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        let fields = fields(value, &["cert", "key"])?;
        let path = |key| required::<AbsolutePath>(&fields, key).map(|path| path.0);
        Ok(Self { cert: path("cert")?, key: path("key")? })
    }
}
