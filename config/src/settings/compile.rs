//! What holds between settings, and what follows from several.

use std::net::SocketAddr;
use std::time::Duration;

use saltern_common::{Map, glob};

use super::{Backend, Config, Invalid, Port, SalternSettings};
use crate::git::Remotes;
use crate::plugins::Plugins;

impl Config {
    pub(crate) fn compile(resolved: &Map) -> Result<Self, Vec<Invalid>> {
        let mut config = Self::parse_fields(resolved)?;
        config.git = Remotes::compile(resolved, config.fileserver_backend.contains(&Backend::Git))
            .map_err(|invalid| vec![invalid])?;
        config.plugins = Plugins::compile(resolved).map_err(|invalid| vec![invalid])?;
        if config.publish_port == config.ret_port {
            return Err(vec![Invalid::new("must differ from `ret_port`").inside("publish_port")]);
        }
        config
            .publisher_acl
            .check_targets(&config.nodegroups)
            .map_err(|invalid| vec![invalid.inside("publisher_acl")])?;
        config
            .peer
            .check_targets(&config.nodegroups)
            .map_err(|invalid| vec![invalid.inside("peer")])?;
        let SalternSettings { availability, services, .. } = &config.saltern;
        availability
            .check_groups(&config.nodegroups)
            .and_then(|()| services.check_targets(&config.nodegroups))
            .map_err(|invalid| vec![invalid.inside("saltern")])?;
        Ok(config)
    }

    pub fn listen_address(&self, port: Port) -> SocketAddr {
        let both_families = self.ipv6 && self.interface.0.is_unspecified();
        SocketAddr::new(
            if both_families { std::net::Ipv6Addr::UNSPECIFIED.into() } else { self.interface.0 },
            port.number(),
        )
    }

    /// Whether `file_ignore_regex` or `file_ignore_glob` hides this path.
    pub fn ignores_file(&self, path: &str) -> bool {
        self.file_ignore_regex.iter().any(|regex| regex.may_match(path))
            || self.file_ignore_glob.iter().any(|pattern| glob::matches(pattern, path))
    }

    /// How long jobs are kept, if not for ever.
    pub fn job_lifetime(&self) -> Option<Duration> {
        let in_hours = self.keep_jobs_seconds.0.as_secs() == 86400;
        if in_hours { self.keep_jobs.0 } else { self.keep_jobs_seconds }.unless_zero()
    }

    /// The level below which nothing is logged anywhere.
    pub fn max_log_level(&self) -> log::LevelFilter {
        self.log_level.0.max(self.log_level_logfile.unwrap_or(self.log_level).0)
    }
}
