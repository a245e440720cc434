//! Starts a job for a front. It takes the way of a `salt` command, with every check of that.

use saltern_common::crypto::Secret;
use saltern_common::{Map, Value, map, python};
use saltern_config::secrets::describe_call;
use saltern_config::yaml;
use saltern_protocol::Selection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Api;
use super::handlers::Result;
use crate::shared::{CommandError, Running};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobRequest {
    target: String,
    /// Salt's `tgt_type`. The default is `glob`. A list has commas between its ids.
    kind: Option<String>,
    function: String,
    /// These are read as `salt` reads its words: text is YAML, and NAME=VALUE is a keyword.
    #[serde(default)]
    arguments: Vec<serde_json::Value>,
    /// Keeps the job this long for the minions that are away.
    queue_seconds: Option<f64>,
    /// Sends nothing, and only says whom the job would reach.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Launched {
    /// This is `null` after a dry run.
    jid: Option<String>,
    /// The function with its arguments as they were read, in which secrets are masked.
    call: String,
    minions: Vec<String>,
    /// Those of the minions that are known to be away. A dry run does not fill this in.
    away: Vec<String>,
}

pub(crate) enum Publisher {
    /// Someone who may run anything, by their name in the job cache.
    Admin(String),
    /// Salt's token of a login, and the name of its user.
    Login(Secret, String),
}

impl JobRequest {
    fn parsed_arguments(&self) -> Vec<Value> {
        let words: Vec<_> = self.arguments.iter().map(Value::from_json).collect();
        yaml::job_arguments(&words, &[])
    }
}

impl Api {
    pub(crate) async fn publish(&self, publisher: Publisher, job: JobRequest) -> Result<Launched> {
        if job.function.is_empty() || job.function.contains(char::is_whitespace) {
            return Err(CommandError::Invalid(
                "a function is one word, such as `cmd.run`; its arguments go apart".into(),
            ));
        }
        let call = describe_call(&job.function.as_str().into(), &job.parsed_arguments().into());
        let is_dry_run = job.dry_run;
        let reply = self
            .on_hub(async move |handlers| {
                let request = request_of(&handlers.live.running(), publisher, job);
                handlers.workers.ask_any(&request).await
            })
            .await?;

        let error = reply.field("error");
        let message = || python::str(error.field("message"));
        match error.field("name").as_str() {
            Some("SaltInvocationError") => return Err(CommandError::Invalid(message())),
            Some(_) => {
                return Err(CommandError::Denied(
                    "Salt's access lists do not allow this job".into(),
                ));
            }
            None => {}
        }
        let load = reply.field("load");
        let Some(minions) = load.field("minions").as_list() else {
            return Err(CommandError::Busy(python::str(&reply)));
        };
        if load.field("jid").is_nil() && !is_dry_run {
            return Err(CommandError::NotFound("no accepted minion matches the target".into()));
        }
        Ok(Launched {
            call,
            jid: load.field("jid").as_str().map(Into::into),
            minions: minions.iter().map(python::str).collect(),
            away: reply
                .field("unsent")
                .as_map()
                .iter()
                .flat_map(|all| all.keys())
                .map(python::str)
                .collect(),
        })
    }
}

fn request_of(running: &Running, publisher: Publisher, job: JobRequest) -> Map {
    let arguments = job.parsed_arguments();
    let kind = job.kind.unwrap_or_else(|| Selection::default().kind);
    let target = if kind == "list" {
        job.target.split(',').map(str::trim).collect()
    } else {
        Value::from(job.target)
    };

    let mut request = map! {
        "cmd" => "publish_for",
        "tgt" => target,
        "tgt_type" => kind,
        "fun" => job.function,
        "arg" => arguments,
    };
    let mut options = Map::new();
    let mut own = map! { "queue" => job.queue_seconds, "preview" => job.dry_run };
    match publisher {
        Publisher::Admin(name) => {
            let snapshot = &running.snapshot;
            let key = snapshot.administrators.iter().find_map(|user| snapshot.user_keys.get(user));
            request.extend(map! { "user" => name, "key" => key.map(Secret::expose) });
        }
        Publisher::Login(token, name) => {
            options.set("token", token.expose());
            // A local account may have the same name, and its jobs are not this login's.
            own.set("login", name);
        }
    }
    options.set("saltern", own);
    request.set("kwargs", options);
    request
}
