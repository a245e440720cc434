//! Hides secrets in the arguments of a job.

use saltern_common::{Map, Value, python};

use super::{Hide, MASK, is_secret_name, mask_all, mask_url};

/// The values of these keywords are free text, in which no rule could find a secret.
const OPAQUE_KEYWORDS: [&str; 9] =
    ["pillar", "env", "stdin", "content", "contents", "context", "defaults", "data", "text"];
/// A function with one of these in its name takes a secret by its position.
const SECRET_FUNCTIONS: [&str; 20] = [
    "pass",
    "secret",
    "token",
    "vault",
    "sdb.set",
    "gpg.",
    "nacl.",
    "crypt",
    "login",
    "auth",
    "user_create",
    "add_user",
    "create_user",
    "file.write",
    "file.append",
    "file.prepend",
    "environ.set",
    "grains.set",
    "user.add",
    "join_domain",
];
/// Of these, even the first argument is a secret, or the content of a file.
const OPAQUE_FUNCTIONS: [&str; 4] = ["gen_password", "cp.recv", "_roots.write", "config.apply"];
/// The first argument of these names a function, which is given the rest.
const WRAPPERS: [&str; 5] =
    ["salt.cmd", "saltutil.runner", "saltutil.wheel", "state.single", "sudo.salt_call"];
const MAX_CHARS: usize = 2000;

/// Returns a call as one would type it, with secrets masked, and of a bounded length. With a list
/// of functions, `arguments` has a list for each.
pub fn describe_call(function: &Value, arguments: &Value) -> String {
    let text = match function.as_list() {
        Some(functions) => {
            let mut lists = arguments.as_list().unwrap_or_default().iter();
            let describe = |function| describe_one(function, lists.next().unwrap_or(&Value::Nil));
            functions.iter().map(describe).collect::<Vec<_>>().join(", ")
        }
        None => describe_one(function, arguments),
    };
    saltern_common::text::shortened(&text, MAX_CHARS)
}

/// A target of grains or pillar has their values in it.
pub fn describe_target(target: &str) -> String {
    mask_command_line(target)
}

fn describe_one(function: &Value, arguments: &Value) -> String {
    let function = python::str(function);
    let arguments = arguments.as_list().unwrap_or_default();
    if let [inner @ Value::Text(_), rest @ ..] = arguments
        && is_wrapper(&function)
        && !is_wrapper(&python::str(inner))
    {
        return format!("{function} {}", describe_one(inner, &Value::List(rest.to_vec())));
    }
    let is_any = |parts: &[&str]| parts.iter().any(|part| function.contains(part));
    let is_opaque = is_any(&OPAQUE_FUNCTIONS);
    let takes_secret = is_opaque || is_any(&SECRET_FUNCTIONS);
    let mut words = vec![function];
    for (position, argument) in arguments.iter().enumerate() {
        match argument {
            Value::Map(keywords) => words.extend(describe_keywords(keywords, takes_secret)),
            // The first usually names a user or a file, unless it is the only one.
            _ if takes_secret && (position > 0 || is_opaque || !is_followed(arguments)) => {
                words.push(MASK.into());
            }
            _ => words.push(word(&mask_value(argument))),
        }
    }
    words.join(" ")
}

fn is_wrapper(function: &str) -> bool {
    WRAPPERS.contains(&function.trim_start_matches("runner."))
}

fn is_followed(arguments: &[Value]) -> bool {
    arguments.get(1).is_some_and(|second| second.as_map().is_none())
}

fn describe_keywords(keywords: &Map, takes_secret: bool) -> Vec<String> {
    let describe = |(name, value): (&Value, &Value)| {
        let name = python::str(name);
        let is_hidden = hides_value(&name) || (takes_secret && name != "name");
        let shown =
            if is_hidden { mask_all(value, Hide::TextAndNumbers) } else { mask_value(value) };
        (!name.starts_with("__")).then(|| format!("{name}={}", word(&shown)))
    };
    keywords.iter().filter_map(describe).collect()
}

fn hides_value(name: &str) -> bool {
    is_secret_name(name) || OPAQUE_KEYWORDS.contains(&name)
}

fn mask_value(value: &Value) -> Value {
    let mask_entry = |(key, inner): (&Value, &Value)| {
        let is_hidden = hides_value(&python::str(key));
        (
            key.clone(),
            if is_hidden { mask_all(inner, Hide::TextAndNumbers) } else { mask_value(inner) },
        )
    };
    match value {
        Value::Map(map) => Value::Map(map.iter().map(mask_entry).collect()),
        Value::List(items) => items.iter().map(mask_value).collect(),
        Value::Text(text) => mask_url(&mask_command_line(text).into()),
        Value::Bytes(_) | Value::Ext(..) => MASK.into(),
        _ => value.clone(),
    }
}

/// Hides the value in `PASSWORD=x`, `--token x` and `Authorization: x`, and in a keyword that
/// arrives as text.
fn mask_command_line(text: &str) -> String {
    if let Some((name, _)) = text.split_once('=')
        && OPAQUE_KEYWORDS.contains(&name)
    {
        return format!("{name}={MASK}");
    }
    let mut shown = String::new();
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find([' ', '\t', '\n', '=', ':', '?', '&']).map_or(rest.len(), |at| at + 1);
        let (piece, after) = rest.split_at(end);
        shown += piece;
        let name = piece.trim_matches(|c: char| !c.is_alphanumeric());
        let names_value = piece.ends_with(['=', ':']) || piece.starts_with('-');
        rest = after;
        let is_login = ["-u ", "--user ", "--user="].contains(&piece)
            && after.split_whitespace().next().is_some_and(|word| word.contains(':'));
        if is_login || (names_value && is_secret_name(name) && !after.is_empty()) {
            shown += MASK;
            rest = after_value(after.trim_start());
        }
    }
    shown
}

/// Returns what follows the first word of `text`, which may be in quotes.
fn after_value(text: &str) -> &str {
    let text =
        ["Bearer ", "Basic "].iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(text);
    match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].split_once(quote).map_or("", |(_, rest)| rest),
        _ => text.find(char::is_whitespace).map_or("", |at| &text[at..]),
    }
}

fn word(value: &Value) -> String {
    match value.as_str() {
        Some(text) if !text.is_empty() && !text.contains(char::is_whitespace) => text.into(),
        _ => python::repr(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn described(call: &str) -> String {
        let call = yaml::parse(call).unwrap();
        let [function, arguments @ ..] = call.as_list().unwrap() else { unreachable!() };
        describe_call(function, &Value::List(arguments.to_vec())).replace(MASK, "*")
    }

    #[test]
    fn secrets_are_hidden_and_the_rest_of_a_call_is_not() {
        for (call, shown) in [
            ("[cmd.run, rm -r /tmp/é]", "cmd.run 'rm -r /tmp/é'"),
            ("[state.apply, web, {__kwarg__: true, test: true}]", "state.apply web test=True"),
            ("[state.apply, {pillar: {db: s1}}]", "state.apply pillar={'db': '*'}"),
            ("[state.apply, 'pillar={db: s1}']", "state.apply pillar=*"),
            ("[mysql.query, db, {connection_pass: 5151}]", "mysql.query db connection_pass=*"),
            ("[shadow.set_password, bob, s1]", "shadow.set_password bob *"),
            ("[shadow.gen_password, s1]", "shadow.gen_password *"),
            ("[shadow.gen_password, s1, salt]", "shadow.gen_password * *"),
            ("[cp.recv_chunked, /a, s1]", "cp.recv_chunked * *"),
            ("[cp.recv, {/a: s1}, /b]", "cp.recv /a=* *"),
            ("[file.replace, /a, {content: s1}]", "file.replace /a content=*"),
            ("[wheel.pillar_roots.write, s1, a.sls]", "wheel.pillar_roots.write * *"),
            (
                "[runner.salt.cmd, shadow.set_password, bob, s1]",
                "runner.salt.cmd shadow.set_password bob *",
            ),
            (
                "[cmd.run, 'DB_PASSWORD=\"s1 s1\" up --token s1 -v']",
                "cmd.run 'DB_PASSWORD=* up --token * -v'",
            ),
            (
                "[cmd.run, 'curl -H Authorization: Bearer s1 x']",
                "cmd.run 'curl -H Authorization:* x'",
            ),
            (
                "[cmd.run, 'curl -u bob:s1 https://h/?a=1&token=s1']",
                "cmd.run 'curl -u * https://h/?a=1&token=*'",
            ),
            ("[git.clone, /a, 'https://bob:s1@host/r']", "git.clone /a https://*@host/r"),
            ("[[a.b, c.login], [1], [bob, s1]]", "a.b 1, c.login bob *"),
        ] {
            assert_eq!(described(call), shown);
        }
        assert_eq!(
            describe_target("web* and I@db:password:s1"),
            format!("web* and I@db:password:{MASK}")
        );
    }
}
