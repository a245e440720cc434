//! Hides secrets before settings or jobs are shown.

mod calls;

pub use calls::{describe_call, describe_target};
use saltern_common::{Value, python};

use crate::settings;
pub use crate::url_logins::{MASK, mask_url};

/// A key names a secret if it holds one of these anywhere.
const SECRET_PARTS: [&str; 7] =
    ["password", "passwd", "passphrase", "secret", "credential", "apikey", "webhook"];
/// A key also names a secret if its last word is one of these.
const SECRET_LAST_WORDS: [&str; 10] =
    ["pass", "pw", "pwd", "bindpw", "token", "key", "keyid", "dsn", "proxy", "authorization"];

/// These settings are not in the table, but name only modules and levels.
const ONLY_NAMES: [&str; 3] = ["cache", "ext_processes", "log_granular_levels"];

/// The kinds of value that [`mask_all`] hides.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hide {
    Text,
    TextAndNumbers,
}

/// Hides what looks secret: by the name of a key on its path, or as the login in a URL.
pub fn mask(path: &[String], value: &Value) -> Value {
    // Below such a setting, keys name groups, users and environments, and may be any word.
    let has_free_names = |top: &String| {
        settings::declaration(top).is_some()
            && !is_secret_name(top)
            && !top.starts_with("git")
            && top != "ext_pillar"
    };
    let keys_to_judge = match path {
        [own] if own == "saltern" => &[],
        // A service may have any name, but its templates' variables are a site's own.
        [own, part, service @ ..] if own == "saltern" && part == "services" => {
            service.get(1..).unwrap_or_default()
        }
        // The secret of a cluster is in a file, and these only name files.
        [own, part, ..] if own == "saltern" && (part == "cluster" || part == "http") => &[],
        [top, ..] if has_free_names(top) => return value.clone(),
        _ => path,
    };
    match value {
        _ if keys_to_judge.iter().any(|key| is_secret_name(key)) => {
            mask_all(value, Hide::TextAndNumbers)
        }
        Value::Map(map) => Value::Map(
            map.iter()
                .map(|(key, inner)| {
                    (mask_url(key), mask(&[path, &[python::str(key)]].concat(), inner))
                })
                .collect(),
        ),
        Value::List(items) => items.iter().map(|item| mask(path, item)).collect(),
        _ => mask_url(value),
    }
}

/// Does what [`mask`] does, and also hides all the text of a setting that is not in the table,
/// since its name does not say whether it is secret.
pub fn mask_strictly(path: &[String], value: &Value) -> Value {
    let masked = mask(path, value);
    let is_known =
        |top: &String| settings::declaration(top).is_some() || ONLY_NAMES.contains(&top.as_str());
    if path.first().is_some_and(is_known) { masked } else { mask_all(&masked, Hide::Text) }
}

fn mask_all(value: &Value, hide: Hide) -> Value {
    match value {
        Value::Map(map) => Value::Map(
            map.iter().map(|(key, inner)| (mask_url(key), mask_all(inner, hide))).collect(),
        ),
        Value::List(items) => items.iter().map(|item| mask_all(item, hide)).collect(),
        Value::Nil | Value::Bool(_) => value.clone(),
        Value::Int(_) | Value::Float(_) if hide == Hide::Text => value.clone(),
        _ => MASK.into(),
    }
}

fn is_secret_name(key: &str) -> bool {
    let key = key.to_lowercase();
    let last_word = key.rsplit(['_', '.', '-']).next().unwrap_or_default();
    SECRET_PARTS.iter().any(|part| key.contains(part))
        || SECRET_LAST_WORDS.contains(&last_word)
        || key.ends_with("role_id")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    #[test]
    fn secrets_are_hidden_and_the_rest_is_not() {
        let settings = "{key_pass: s1, mysql.pass: 5151, \
            vault: {auth: {token: s1}, url: 'https://u:s1@host/x'}, \
            gitfs_remotes: [{'https://s1@git/r': [{password: s1}]}], \
            nodegroups: {secret: web*}, rotate_aes_key: true}";
        let shown = python::repr(&mask(&[], &yaml::parse(settings).unwrap()));
        assert!(!shown.contains("s1") && !shown.contains("5151"), "{shown}");
        assert!(
            shown.contains("@host/x")
                && shown.contains("'secret': 'web*'")
                && shown.contains("True"),
            "{shown}"
        );
    }

    #[test]
    fn secrets_in_a_service_are_hidden_whatever_its_name() {
        let settings = "saltern: {availability: {secret: {min_alive: 2}}, \
            services: {webhook: {unit: hook, \
            health: {http: 'https://u:s1@host/up'}, command: 'curl http://lb/b && restart a@1', \
            templates: [source: 'salt://a@.service', context: {db_password: s1, port: 80}]}}}";
        let shown = python::repr(&mask(&[], &yaml::parse(settings).unwrap()));
        assert!(!shown.contains("s1"), "{shown}");
        for plain in [
            "'min_alive': 2",
            "'unit': 'hook'",
            "@host/up",
            "'port': 80",
            "salt://a@",
            "http://lb/b && restart a@1",
        ] {
            assert!(shown.contains(plain), "{shown}");
        }
    }

    #[test]
    fn a_login_is_hidden_wherever_it_stands_and_whatever_it_holds() {
        for text in [
            "salt://a.sh https://bob:s1@host/p",
            "fetch salt://a,https://bob:s1@host/p",
            "main https://bob:s1 s1@host/p",
            "curl http://open/a https://bob:s1/s1 s1://s1@s1@host/p",
        ] {
            let shown = python::str(&mask_url(&text.into()));
            assert!(!shown.contains("s1") && shown.ends_with("@host/p"), "{shown}");
        }
    }
}
