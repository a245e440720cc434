//! What changes from one generation to the next.

use saltern_common::{Map, Value, python};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::secrets;
use crate::settings::{self, Applies, Config, SalternSettings};

/// Only saltern reads these, so a change of one leaves the plug-in host as it is.
const UNSEEN_BY_HOST: &str = "\
    saltern worker_threads max_open_files pidfile zmq_backlog tcp_keepalive tcp_keepalive_idle \
    tcp_keepalive_intvl tcp_keepalive_cnt log_level log_file log_dir log_level_logfile \
    auto_accept open_mode autosign_file autoreject_file autosign_grains_dir autosign_timeout \
    auth_events auth_events_autosign_grains publish_session ping_on_rotate request_server_ttl \
    publisher_acl publisher_acl_blacklist sudo_acl max_minions peer reactor reactor_worker_hwm \
    event_return_whitelist event_return_blacklist";

/// One value that differs. Secrets are masked already, and `null` stands for "not set".
///
/// Its serialized form is frozen, as part of the control protocol and of the hand-over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// The top-level key.
    pub setting: String,
    /// The keys down to what changed, joined by dots.
    pub path: String,
    pub old: serde_json::Value,
    pub new: serde_json::Value,
}

impl Change {
    pub fn needs_restart(&self) -> bool {
        crate::cluster::needs_restart(&self.path)
            || settings::declaration(&self.setting)
                .is_some_and(|declaration| declaration.applies == Applies::Restart)
    }

    /// Returns whether this change can alter a minion's pillar or nodegroups, as the table of
    /// settings declares.
    pub fn touches_pillar(&self) -> bool {
        if self.setting == "saltern" {
            let name = self.path.split('.').nth(1);
            return name.and_then(SalternSettings::touches_pillar).unwrap_or(false);
        }
        // A key that is not in the table counts, because a template can read it from `opts`.
        Config::touches_pillar(&self.setting).unwrap_or(true)
    }
}

pub fn changes(old: &Map, new: &Map) -> Vec<Change> {
    let mut changes = Vec::new();
    compare(&mut Vec::new(), old, new, &mut changes);
    changes
}

fn compare(path: &mut Vec<String>, old: &Map, new: &Map, changes: &mut Vec<Change>) {
    // Pillar environments are merged in the order written, so that order is part of the value.
    let order = |map: &Map, other: &Map| {
        map.keys().filter(|key| other.contains_key(*key)).collect::<Value>()
    };
    if *path == ["pillar_roots"] && order(old, new) != order(new, old) {
        changes.push(change(path, &order(old, new), &order(new, old)));
    }
    for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
        path.push(python::str(&secrets::mask_url(key)));
        match (old.get(key), new.get(key)) {
            (Some(Value::Map(old)), Some(Value::Map(new))) => compare(path, old, new, changes),
            (old, new) if old == new => {}
            (old, new) => {
                changes.push(change(path, old.unwrap_or(&Value::Nil), new.unwrap_or(&Value::Nil)));
            }
        }
        path.pop();
    }
}

fn change(path: &[String], old: &Value, new: &Value) -> Change {
    let shown = |value| secrets::mask_strictly(path, value).to_json();
    Change { setting: path[0].clone(), path: path.join("."), old: shown(old), new: shown(new) }
}

/// Returns whether `change` calls for a new plug-in host.
pub fn concerns_host(change: &Change) -> bool {
    ["saltern.python", "saltern.python_reuse"].contains(&change.path.as_str())
        || !UNSEEN_BY_HOST.split_whitespace().any(|name| name == change.setting)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn between(old: &str, new: &str) -> Vec<String> {
        let [old, new] = [old, new].map(|text| yaml::parse(text).unwrap().into_map().unwrap());
        changes(&old, &new)
            .iter()
            .map(|change| format!("{} {} {}", change.path, change.old, change.new))
            .collect()
    }

    #[test]
    fn names_what_changed_and_shows_no_secret() {
        let found = between(
            "{nodegroups: {a: x, b: y}, db: {conn: old}}",
            "{db: {conn: new}, nodegroups: {b: z, a: x}, key_pass: k}",
        );
        assert_eq!(
            found,
            [
                r#"nodegroups.b "y" "z""#,
                r#"db.conn "********" "********""#,
                r#"key_pass null "********""#
            ]
        );
    }

    #[test]
    fn the_table_says_which_changes_touch_pillar() {
        let touches = |settings: &str| {
            let [old, new] = ["saltern: {}", &format!("{{saltern: {{}}, {settings}}}")]
                .map(|text| yaml::parse(text).unwrap().into_map().unwrap());
            changes(&old, &new).iter().any(Change::touches_pillar)
        };
        for setting in ["pillar_roots", "nodegroups", "jinja_env", "environment", "ret_port"] {
            assert!(touches(&format!("{setting}: x")), "{setting}");
        }
        for setting in ["worker_threads", "gitfs_saltenv", "state_top_saltenv"] {
            assert!(!touches(&format!("{setting}: x")), "{setting}");
        }
        assert!(touches("a_key_of_the_site: x"));
    }

    #[test]
    fn of_salterns_own_settings_only_the_choice_of_salt_touches_pillar() {
        let touches = |name: &str| {
            let path = ["saltern".into(), name.into()];
            change(&path, &Value::Nil, &Value::Int(1)).touches_pillar()
        };
        let names = SalternSettings::TABLE.iter().map(|row| row.name);
        let touching: Vec<_> = names.filter(|name| touches(name)).collect();
        assert_eq!(touching, ["salt_version", "python"]);
    }

    #[test]
    fn the_order_of_pillar_environments_counts() {
        assert_eq!(
            between("pillar_roots: {a: [], b: []}", "pillar_roots: {b: [], a: []}"),
            [r#"pillar_roots ["a","b"] ["b","a"]"#]
        );
    }

    #[test]
    fn what_the_host_does_not_see_is_named_rightly() {
        let is_unknown = |name: &&str| crate::support(name) == crate::Support::FreeForm;
        assert_eq!(Vec::from_iter(UNSEEN_BY_HOST.split_whitespace().filter(is_unknown)), [""; 0]);
    }
}
