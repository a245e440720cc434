//! Hides the logins in URLs.

use saltern_common::Value;

pub const MASK: &str = "********";

/// Hides the login of a URL, which may stand anywhere in the text.
pub fn mask_url(value: &Value) -> Value {
    value.as_str().and_then(mask_login).map_or_else(|| value.clone(), Value::from)
}

/// Returns `None` if there is no login. A password may hold any character, so everything up to the
/// last `@` is masked.
fn mask_login(text: &str) -> Option<String> {
    for (at, mark) in text.match_indices("://") {
        let before = &text[..at];
        let rest = &text[at + mark.len()..];
        if !before.ends_with("salt") && !plainly_has_no_login(rest) {
            let (_, after_login) = rest.rsplit_once('@')?;
            return Some(format!("{before}://{MASK}@{after_login}"));
        }
    }
    None
}

/// Returns whether `rest`, which follows a `://`, begins with a host and a path, and has no `@`.
fn plainly_has_no_login(rest: &str) -> bool {
    let url = rest.split(' ').next().filter(|url| !url.contains('@'));
    url.and_then(|url| url.split_once('/')).is_some_and(|(host, _)| {
        host.split_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok())
    })
}
