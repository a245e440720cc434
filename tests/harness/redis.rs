//! A real Redis.

use std::net::TcpStream;
use std::process::Command;

use crate::{Daemon, Site, wait_until};

/// The settings with which a site uses the Redis at its own address as its cache.
pub const REDIS: &str = "cache: redis\ncache.redis.host: $HOST\ncache.redis.port: 24579\n";

/// Starts Redis on the data that it had when it was last killed.
pub fn start_redis(site: &Site) -> Daemon {
    let flags = site.expand(
        "--bind $HOST --port 24579 --dir $ROOT --protected-mode no \
        --appendonly yes --appendfsync always",
    );
    let mut command = Command::new("redis-server");
    let redis = Daemon::start(command.args(flags.split(' ')), &site.path("redis.out"));
    wait_until("Redis", || TcpStream::connect((site.host, 24579)).is_ok());
    redis
}
