//! `saltern.services`: what each service is made of, and how a change to it is rolled out.

use saltern_common::target::{Nodegroups, ParseOptions, Target};
use saltern_common::{Map, Value};

use crate::parsing::{Fields, Invalid, Setting, entries, fields, require};
use crate::strategy::Strategy;

// Callers know this by its path here.
pub use crate::strategy::Policy;

/// The names of `rollout run`'s rollouts begin with this.
pub const JOB_PREFIX: &str = "run-";
const KEYS: [&str; 12] = [
    "target",
    "saltenv",
    "state",
    "templates",
    "watch",
    "check",
    "change_mode",
    "change_signal",
    "unit",
    "command",
    "health",
    "update",
];
const TEMPLATE_KEYS: [&str; 10] = [
    "source",
    "destination",
    "user",
    "group",
    "mode",
    "context",
    "show_changes",
    "check_cmd",
    "tmp_dir",
    "tmp_ext",
];

#[derive(Debug)]
pub struct Services(pub Vec<Service>);

#[derive(Debug)]
pub struct Service {
    pub name: String,
    /// The members, as a compound expression.
    pub target: String,
    pub saltenv: String,
    /// The `salt://` paths of its templates, where Jinja does not decide them.
    pub sources: Vec<String>,
    pub state: Option<String>,
    /// The service as it is written, for minions to render.
    pub definition: Map,
    pub policy: Policy,
    pub strategy: Strategy,
}

impl Services {
    pub fn named(&self, name: &str) -> Option<&Service> {
        self.0.iter().find(|service| service.name == name)
    }

    pub(crate) fn check_targets(&self, nodegroups: &Nodegroups) -> Result<(), Invalid> {
        for service in &self.0 {
            let target = Value::from(&service.target);
            if let Err(error) = Target::parse("compound", &target, ParseOptions::new(nodegroups)) {
                let invalid = Invalid::new(error.to_string());
                return Err(invalid.inside("target").inside(&service.name).inside("services"));
            }
        }
        Ok(())
    }
}

impl Setting for Services {
    fn kind() -> String {
        "a map of services, as on the rollout page".into()
    }

    fn parse(value: &Value) -> Result<Self, Invalid> {
        entries(value, Service::parse).map(Self)
    }
}

impl Service {
    /// Returns whether the service has a `check`, or a template with a `check_cmd`.
    pub fn has_checks(&self) -> bool {
        let templates = self.definition.field("templates").as_list().unwrap_or_default();
        !self.definition.field("check").is_nil()
            || templates.iter().any(|template| !template.field("check_cmd").is_nil())
    }

    fn parse(name: &str, value: &Value) -> Result<Self, Invalid> {
        let is_plain = name.len() <= 64
            && name.starts_with(char::is_alphanumeric)
            && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
        require(
            is_plain && !name.starts_with(JOB_PREFIX),
            "a name has up to 64 letters, digits, `_`, `.` and `-`, and does not begin with `run-`",
        )?;

        let written = fields(value, &KEYS)?;
        let text = |key| written.get::<Option<String>>(key);
        let mode = text("change_mode")?.unwrap_or_else(|| "restart".into());
        require(
            ["restart", "reload", "signal", "noop"].contains(&mode.as_str()),
            "must be restart, reload, signal or noop",
        )
        .map_err(|invalid| invalid.inside("change_mode"))?;
        require(
            mode == "noop" || text("unit")?.or(text("command")?).is_some(),
            "it needs a `unit`, or a `command` that restarts it",
        )?;

        // Minions use these values. They are read here only to check them.
        text("change_signal")?;
        check_command(&written, "check")?;
        check_health(written.0.field("health"))?;
        let watched: Vec<String> = written.get("watch")?;
        for path in &watched {
            check_absolute(path).map_err(|invalid| invalid.inside("watch"))?;
        }
        let templates: Vec<Value> = written.get("templates")?;
        let (sources, templates): (Vec<_>, Vec<_>) = templates
            .iter()
            .map(parse_template)
            .collect::<Result<_, _>>()
            .map_err(|invalid| invalid.inside("templates"))?;

        let mut definition = written.0.clone();
        respell_map(&mut definition, "health")?;
        definition.retain(|key, _| !matches!(key.as_str(), Some("target" | "update")));
        definition.set("watch", Value::from_iter(&watched));
        definition.set("templates", templates);

        Ok(Self {
            name: name.into(),
            target: written.get("target")?,
            saltenv: text("saltenv")?.unwrap_or_else(|| "base".into()),
            sources: sources.into_iter().filter(|source| !has_jinja(source)).collect(),
            state: text("state")?.filter(|state| !has_jinja(state)),
            definition,
            policy: written.get("update")?,
            strategy: written.get("update")?,
        })
    }
}

/// Checks a service's `health` block. Text that holds Jinja is known only on the minion.
pub fn check_health(written: &Value) -> Result<(), Invalid> {
    check_health_fields(written).map_err(|invalid| invalid.inside("health"))
}

fn check_health_fields(written: &Value) -> Result<(), Invalid> {
    let health = fields(written, &["http", "tcp", "command"])?;
    let literal =
        |key| health.get::<Option<String>>(key).map(|text| text.filter(|text| !has_jinja(text)));
    literal("command")?;

    if let Some(url) = literal("http")? {
        require(url.starts_with("http://") || url.starts_with("https://"), "`http` must be a URL")?;
    }
    if let Some(address) = literal("tcp")? {
        let has_port = address.rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok());
        require(has_port, "`tcp` must be a port, or HOST:PORT")?;
    }
    Ok(())
}

/// Checks a template, and returns its `source` and its whole definition.
fn parse_template(template: &Value) -> Result<(String, Value), Invalid> {
    let mut written = fields(template, &TEMPLATE_KEYS)?;
    check_absolute(&written.get::<String>("destination")?)?;
    written.get::<bool>("show_changes")?;
    check_command(&written, "check_cmd")?;
    if let Some(dir) = written.get::<Option<String>>("tmp_dir")? {
        check_absolute(&dir).map_err(|invalid| invalid.inside("tmp_dir"))?;
    }
    written.get::<Option<String>>("tmp_ext")?;
    respell_map(&mut written.0, "context")?;
    let source: String = written.get("source")?;
    require(
        source.starts_with("salt://") || source.starts_with('{'),
        "a `source` must begin with salt://",
    )?;
    Ok((source, written.0.into()))
}

/// A map may be written as a list of maps, but minions know only the one spelling.
fn respell_map(fields: &mut Map, key: &str) -> Result<(), Invalid> {
    if let Some(value) = fields.get_mut(key).filter(|value| !value.is_nil()) {
        *value = Map::parse(value).map_err(|invalid| invalid.inside(key))?.into();
    }
    Ok(())
}

/// Refuses a blank command, which would pass every file.
fn check_command(written: &Fields, key: &str) -> Result<(), Invalid> {
    written.get::<Option<String>>(key)?;
    let value = written.0.field(key);
    let is_command = value.as_str().is_some_and(|command| !command.trim().is_empty());
    require(value.is_nil() || is_command, "must be a command")
        .map_err(|invalid| invalid.inside(key))
}

/// Accepts a path that begins with Jinja too, since only the minion can render it.
fn check_absolute(path: &str) -> Result<(), Invalid> {
    require(path.starts_with(['/', '{']), "a path on a minion must be absolute")
}

fn has_jinja(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_that_are_written_as_lists_reach_minions_as_maps() {
        let definition = |fields: &str| {
            let written =
                crate::yaml::parse(&format!("{{target: '*', unit: a, {fields}}}")).unwrap();
            Value::from(Service::parse("app", &written).unwrap().definition).to_json()
        };
        assert_eq!(
            definition(
                "health: [tcp: 80], \
                 templates: [[source: 'salt://a', destination: /a, context: [b: 1]]]"
            ),
            definition(
                "health: {tcp: 80}, \
                 templates: [{source: 'salt://a', destination: /a, context: {b: 1}}]"
            ),
        );
    }
}
