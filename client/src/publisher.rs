//! Starts jobs, just as the stock `salt` command does.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::{User, geteuid};
use saltern_common::crypto::Secret;
use saltern_common::zmtp::SocketType;
use saltern_common::{Map, Value, map, python};
use saltern_protocol::Site;
use saltern_store::user_keys;

use super::socket::Socket;

pub struct Publisher {
    socket: Socket,
    user: String,
    key: Secret,
}

pub struct Job<'a> {
    /// Salt's `tgt_type`.
    pub kind: &'a str,
    pub target: Value,
    /// One name, or a list of them; `arguments` then holds a list for each.
    pub function: Value,
    pub arguments: Vec<Value>,
}

pub struct Published {
    /// Empty if no minion matched.
    pub jid: String,
    pub minions: Vec<String>,
    /// Asked for by name, but not accepted.
    pub missing: Vec<String>,
    /// Those that are known to be away: by id, their `status`, `reason` and whether the job is `queued`.
    pub unsent: Map,
}

impl Publisher {
    pub async fn connect(site: &Site) -> Result<Self> {
        let own = User::from_uid(geteuid())?.map_or_else(|| "root".into(), |user| user.name);
        let owner = site.user.as_ref().filter(|_| geteuid().is_root()).unwrap_or(&own);
        let key = user_keys::read(&site.cachedir, owner)?.with_context(|| {
            format!("{owner} has no key to publish with; add them to `publisher_acl`")
        })?;
        let through_sudo = std::env::var("SUDO_USER").ok().filter(|_| geteuid().is_root());
        let user = through_sudo.map_or(own, |user| format!("sudo_{user}"));
        Ok(Self {
            socket: Socket::connect(site.request_address, SocketType::Req).await?,
            user,
            key,
        })
    }

    pub async fn publish(&mut self, job: Job<'_>) -> Result<Published> {
        self.publish_or_queue(job, None).await
    }

    pub async fn publish_or_queue(
        &mut self,
        job: Job<'_>,
        queue: Option<Duration>,
    ) -> Result<Published> {
        let mut load = map! { "tgt_type" => job.kind, "tgt" => job.target, "fun" => job.function, "arg" => job.arguments };
        load.set(
            "kwargs",
            map! { "saltern" => map! { "queue" => queue.map(|time| time.as_secs_f64()) } },
        );
        let reply = self.send(load).await?;
        if let Some(refusal) = reply.field("error").field("message").as_str().or(reply.as_str()) {
            bail!("the master refused the job: {refusal}");
        }
        let load = reply.field("load");
        let ids =
            |key| load.field(key).as_list().unwrap_or_default().iter().map(python::str).collect();
        Ok(Published {
            jid: load.field("jid").as_str().unwrap_or_default().into(),
            minions: ids("minions"),
            missing: ids("missing"),
            unsent: reply.field("unsent").as_map().cloned().unwrap_or_default(),
        })
    }

    /// Sends a `publish` with these fields, which win over our own, and gives the reply as it came.
    pub async fn send(&mut self, fields: Map) -> Result<Value> {
        let mut load = map! { "cmd" => "publish", "user" => &self.user, "key" => self.key.expose(), "ret" => "", "jid" => "" };
        load.extend(fields);
        self.socket.request(&map! { "enc" => "clear", "version" => 3, "load" => load }).await
    }
}
