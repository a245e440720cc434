//! Starts jobs, just as the stock `salt` command does.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::{User, geteuid};
use saltern_common::crypto::Secret;
use saltern_common::zmtp::SocketType;
use saltern_common::{Map, Value, map, python};
use saltern_protocol::ClientSettings;
use saltern_store::{Person, user_keys};

use crate::socket::Socket;

pub struct Publisher {
    socket: Socket,
    user: String,
    /// The person behind `user`, for the audit log.
    person: Option<String>,
    key: Secret,
}

pub struct Job<'a> {
    /// Salt's `tgt_type`.
    pub kind: &'a str,
    pub target: Value,
    /// The name of one function, or a list of names. With a list, `arguments` holds one list for
    /// each function.
    pub function: Value,
    pub arguments: Vec<Value>,
}

/// The master's answer to a job.
pub struct Published {
    /// The job's id, which is empty if no minion matched.
    pub jid: String,
    pub minions: Vec<String>,
    /// The ids that a list target names, and that have no accepted key.
    pub missing: Vec<String>,
    /// The minions that are known to be away, by id. Each has its `status`, the `reason`, and
    /// whether the job is `queued` for it.
    pub unsent: Map,
}

impl Publisher {
    /// Connects with the key that the master has written for this process's user.
    pub async fn connect(settings: &ClientSettings) -> Result<Self> {
        let is_root = geteuid().is_root();
        let own_name = User::from_uid(geteuid())?.map_or_else(|| "root".into(), |user| user.name);

        // Root publishes with the key of the account that the master runs as.
        let key_owner = match &settings.user {
            Some(master_user) if is_root => master_user,
            _ => &own_name,
        };
        let key = user_keys::read(&settings.cachedir, key_owner)?.with_context(|| {
            format!("{key_owner} has no key to publish with; add them to `publisher_acl`")
        })?;

        let user = match std::env::var("SUDO_USER") {
            Ok(sudo_user) if is_root => format!("sudo_{sudo_user}"),
            _ => own_name,
        };
        let socket = Socket::connect(settings.request_address, SocketType::Req).await?;
        Ok(Self { socket, user, person: Person::behind_this_process().real_name(), key })
    }

    pub async fn publish(&mut self, job: Job<'_>) -> Result<Published> {
        self.publish_or_queue(job, None).await
    }

    /// Publishes a job. With `queue`, the master holds it that long for the members that are away.
    pub async fn publish_or_queue(
        &mut self,
        job: Job<'_>,
        queue: Option<Duration>,
    ) -> Result<Published> {
        let queue_seconds = queue.map(|time| time.as_secs_f64());
        self.publish_with(job, map! { "queue" => queue_seconds }, "").await
    }

    /// Publishes one slice of a batch. `jid` is that of the first slice, or empty for that one.
    #[doc(hidden)]
    pub async fn publish_slice(
        &mut self,
        job: Job<'_>,
        jid: &str,
        target: &str,
    ) -> Result<Published> {
        self.publish_with(job, map! { "target" => target }, jid).await
    }

    async fn publish_with(&mut self, job: Job<'_>, options: Map, jid: &str) -> Result<Published> {
        let mut fields = map! {
            "jid" => jid,
            "tgt_type" => job.kind,
            "tgt" => job.target,
            "fun" => job.function,
            "arg" => job.arguments,
            "kwargs" => map! { "saltern" => options },
        };
        if let Some(person) = &self.person {
            fields.set("saltern_person", person);
        }
        let reply = self.send(fields).await?;
        if let Some(refusal) = reply.field("error").field("message").as_str().or(reply.as_str()) {
            bail!("the master refused the job: {refusal}");
        }

        let load = reply.field("load");
        Ok(Published {
            jid: load.field("jid").as_str().unwrap_or_default().into(),
            minions: ids(load.field("minions")),
            missing: ids(load.field("missing")),
            unsent: reply.field("unsent").as_map().cloned().unwrap_or_default(),
        })
    }

    /// Sends a `publish` request, and returns the reply as it came. `fields` override the defaults.
    pub async fn send(&mut self, fields: Map) -> Result<Value> {
        let mut load = map! {
            "cmd" => "publish",
            "user" => &self.user,
            "key" => self.key.expose(),
            "ret" => "",
            "jid" => "",
        };
        load.extend(fields);
        self.socket.request(&map! { "enc" => "clear", "version" => 3, "load" => load }).await
    }
}

fn ids(list: &Value) -> Vec<String> {
    list.as_list().unwrap_or_default().iter().map(python::str).collect()
}
