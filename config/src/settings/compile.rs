//! The checks and the values that involve more than one setting.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use saltern_common::{Map, MinionId, glob};

use super::{Config, Invalid, Port};
use crate::git::Remotes;
use crate::plugins::Plugins;

impl Config {
    pub(crate) fn compile(resolved: &Map) -> Result<Self, Vec<Invalid>> {
        let mut config = Self::parse_fields(resolved)?;
        config.derive(resolved).map_err(|invalid| vec![invalid])?;
        config.cross_check().map_err(|invalid| vec![invalid])?;
        Ok(config)
    }

    /// Fills in the fields that are not rows of the table.
    fn derive(&mut self, resolved: &Map) -> Result<(), Invalid> {
        self.git = Remotes::compile(resolved, &self.fileserver_backend)?;
        self.plugins = Plugins::compile(resolved)?;
        Ok(())
    }

    fn cross_check(&self) -> Result<(), Invalid> {
        if self.publish_port == self.ret_port {
            return Err(Invalid::new("must differ from `ret_port`").inside("publish_port"));
        }

        if self.saltern.cluster.is_some() && !self.saltern.probes {
            let cause = "must be on in a cluster, whose masters find their minions by probes";
            return Err(Invalid::new(cause).inside("probes").inside("saltern"));
        }
        if self.max_minions.count() > 0 && !self.saltern.probes {
            let cause = "needs `saltern.probes`, which tell who is connected";
            return Err(Invalid::new(cause).inside("max_minions"));
        }
        let groups = &self.nodegroups;
        let inside = |key: &'static str| move |invalid: Invalid| invalid.inside(key);
        self.publisher_acl.check_targets(groups).map_err(inside("publisher_acl"))?;
        self.peer.check_targets(groups).map_err(inside("peer"))?;
        self.saltern.availability.check_groups(groups).map_err(inside("saltern"))?;
        self.saltern.services.check_targets(groups).map_err(inside("saltern"))
    }

    pub fn listen_address(&self, port: Port) -> SocketAddr {
        let both_families = self.ipv6 && self.interface.0.is_unspecified();
        let address = if both_families { Ipv6Addr::UNSPECIFIED.into() } else { self.interface.0 };
        SocketAddr::new(address, port.number())
    }

    /// Returns whether `file_ignore_regex` or `file_ignore_glob` hides this path.
    pub fn ignores_file(&self, path: &str) -> bool {
        self.file_ignore_regex.iter().any(|regex| regex.may_match(path))
            || self.file_ignore_glob.iter().any(|pattern| glob::matches(pattern, path))
    }

    /// Returns how long jobs are kept, or `None` if they are kept for ever.
    pub fn job_lifetime(&self) -> Option<Duration> {
        // As in Salt, the older `keep_jobs` counts only while the newer setting has its default.
        let is_default = self.keep_jobs_seconds.0.as_secs() == 86400;
        let lifetime = if is_default { self.keep_jobs.0 } else { self.keep_jobs_seconds };
        lifetime.unless_zero()
    }

    /// Returns whether this id may speak for the minions below it.
    pub fn is_syndic(&self, id: &MinionId) -> bool {
        self.order_masters && self.saltern.syndics.iter().any(|listed| listed == id.as_str())
    }

    /// Returns the level below which nothing is logged anywhere.
    pub fn max_log_level(&self) -> log::LevelFilter {
        self.log_level.0.max(self.log_level_logfile.unwrap_or(self.log_level).0)
    }
}
