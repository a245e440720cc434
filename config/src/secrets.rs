//! Hides secrets before settings are shown.

use saltern_common::{Value, python};

use crate::settings;

pub const MASK: &str = "********";

/// Hides what looks secret: by the name of a key on its path, or as the login in a URL.
pub fn mask(path: &[String], value: &Value) -> Value {
    // Below these, keys are the names of groups, users and environments, and may be any word.
    let has_free_names = |top: &String| {
        settings::declaration(top).is_some()
            && !is_secret_name(top)
            && !top.starts_with("git")
            && top != "ext_pillar"
    };
    let telling = match path {
        [own] if own == "saltern" => &[],
        // A service may have any name, but its templates' variables are a site's own.
        [own, part, service @ ..] if own == "saltern" && part == "services" => {
            service.get(1..).unwrap_or_default()
        }
        [top, ..] if has_free_names(top) => return value.clone(),
        _ => path,
    };
    match value {
        _ if telling.iter().any(|key| is_secret_name(key)) => mask_all(value, true),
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

/// Also hides all the text of a setting that is not ours, where no name says what is secret.
pub fn mask_strictly(path: &[String], value: &Value) -> Value {
    let masked = mask(path, value);
    if path.first().is_some_and(|top| settings::declaration(top).is_some()) {
        masked
    } else {
        mask_all(&masked, false)
    }
}

/// Hides the login of a URL, which may stand anywhere in the text.
pub fn mask_url(value: &Value) -> Value {
    let mask_login = |url: &str| match url.split_once("://") {
        Some((scheme, rest))
            if scheme != "salt"
                && let Some((_, place)) = rest.rsplit_once('@') =>
        {
            format!("{scheme}://{MASK}@{place}")
        }
        _ => url.into(),
    };
    match value.as_str().and_then(|text| Some((text, text.split_once("://")?.0))) {
        // A command line, in which each URL ends with its word.
        Some((text, start)) if start.contains(' ') => {
            text.split_inclusive(' ').map(mask_login).collect::<String>().into()
        }
        Some((url, _)) => mask_login(url).into(),
        None => value.clone(),
    }
}

fn mask_all(value: &Value, numbers_too: bool) -> Value {
    match value {
        Value::Map(map) => Value::Map(
            map.iter().map(|(key, inner)| (mask_url(key), mask_all(inner, numbers_too))).collect(),
        ),
        Value::List(items) => items.iter().map(|item| mask_all(item, numbers_too)).collect(),
        Value::Nil | Value::Bool(_) => value.clone(),
        Value::Int(_) | Value::Float(_) if !numbers_too => value.clone(),
        _ => MASK.into(),
    }
}

fn is_secret_name(key: &str) -> bool {
    let key = key.to_lowercase();
    let last_word = key.rsplit(['_', '.', '-']).next().unwrap_or_default();
    ["password", "passwd", "passphrase", "secret", "credential", "apikey", "webhook"]
        .iter()
        .any(|word| key.contains(word))
        || ["pass", "pw", "pwd", "bindpw", "token", "key", "keyid", "dsn", "proxy", "authorization"]
            .contains(&last_word)
        || key.ends_with("role_id")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    #[test]
    fn secrets_are_hidden_and_the_rest_is_not() {
        let settings = "{key_pass: s1, mysql.pass: 5151, vault: {auth: {token: s1}, url: 'https://u:s1@host/x'}, \
            gitfs_remotes: [{'https://s1@git/r': [{password: s1}]}], nodegroups: {secret: web*}, rotate_aes_key: true}";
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
        let settings = "saltern: {availability: {secret: {min_alive: 2}}, services: {webhook: {unit: hook, \
            health: {http: 'https://u:s1@host/up'}, command: 'curl http://u:s1@lb/a http://lb/b && restart a@1', \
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
}
