//! Salt's renderer `gpg`: puts the plaintext in the place of each PGP message.

use std::collections::HashMap;

use saltern_common::{Map, Series, Value, msgpack, python};

use crate::error::{Error, Result, unsupported};
use crate::helpers::Decryption;
use crate::jinja::Renderer;

const BEGIN: &str = "-----BEGIN PGP MESSAGE-----";
const END: &str = "-----END PGP MESSAGE-----";
const CANNOT_DECRYPT: &str = "gpg cannot decrypt a value with the keys in `gpg_keydir`";

impl Error {
    /// Drops a cause that may quote the plaintext of a file. gpg's own never does.
    pub(crate) fn without_quotes(self) -> Self {
        if self.cause.starts_with(CANNOT_DECRYPT) {
            return self;
        }
        let what = if self.outside { "saltern cannot render this" } else { "this has a mistake" };
        let cause = format!(
            "{what}; the cause is not shown, because it may quote what gpg has decrypted. To see \
            it, try a copy of the file with no secret and no `gpg`"
        );
        Self { cause, ..self }
    }
}

impl Renderer<'_> {
    /// Refuses gpg where Salt would use another module for it, or other keys.
    pub(crate) fn check_gpg(&self, pillar: &Map) -> Result<()> {
        let Some(grains) = self.salt.grains else { return unsupported("with `gpg` in a reaction") };
        if self.is_replaced("renderers", "gpg") {
            return unsupported("with the site's own `gpg`");
        }
        let names_keys =
            grains.field("gpg_keydir").is_truthy() || pillar.contains_key("gpg_keydir");
        if names_keys && self.config.gpg_keydir.is_none() {
            return unsupported("with a `gpg_keydir` from grains or pillar (set it on the master)");
        }
        Ok(())
    }

    /// Decrypts all the values at any depth, and no key. `place` says in a message where they are.
    pub(crate) fn decrypt(&self, value: &mut Value, place: &str) -> Result<()> {
        // A map that is shared is copied when it is changed, so the others are left alone.
        if !holds_message(value) {
            return Ok(());
        }
        match value {
            Value::Text(text) => *value = self.decrypt_text(text, place)?,
            Value::List(items) => {
                for item in items {
                    self.decrypt(item, place)?;
                }
            }
            Value::Map(map) => {
                for (key, inner) in map.iter_mut() {
                    self.decrypt(inner, &format!("{place}:{}", python::str(key)))?;
                }
            }
            _ => return unsupported("a PGP message inside binary data"),
        }
        Ok(())
    }

    /// The result is binary data if a plaintext is.
    pub(crate) fn decrypt_text(&self, text: &str, place: &str) -> Result<Value> {
        let mut decrypted = Vec::new();
        let mut rest = text;
        while let Some(start) = rest.find(BEGIN)
            && let Some(length) = rest[start + BEGIN.len()..].find(END)
        {
            let end = start + BEGIN.len() + length + END.len();
            decrypted.extend_from_slice(&rest.as_bytes()[..start]);
            decrypted.extend(self.decrypt_message(&rest[start..end], place)?);
            rest = &rest[end..];
        }
        if rest.len() == text.len() {
            return Ok(text.into());
        }
        decrypted.extend_from_slice(rest.as_bytes());
        while decrypted.pop_if(|byte| *byte == b'\n').is_some() {}
        Ok(Value::from_raw(&decrypted))
    }

    fn decrypt_message(&self, message: &str, place: &str) -> Result<Vec<u8>> {
        // A message on one line has a backslash and an `n` for each of its line ends.
        let message = message.replace("\\n", "\n");
        let config = self.config;
        let must_succeed = match &config.gpg_decrypt_must_succeed {
            Value::Nil => config.saltern.salt_version != Series::V3006,
            written => written.is_truthy(),
        };
        match self.helpers.decrypt(message.as_bytes()) {
            None => unsupported("with `gpg` here"),
            Some(Decryption::Plaintext(plaintext)) => {
                self.budget.spend(plaintext.len())?;
                Ok(plaintext)
            }
            Some(Decryption::NoGpg) => Err(Error::new(format!("{CANNOT_DECRYPT}: install `gpg`"))),
            Some(Decryption::Failed(cause)) => {
                let failure = format!("{CANNOT_DECRYPT}, at {place}: {cause}");
                if must_succeed {
                    return Err(Error::new(failure));
                }
                self.helpers.log(log::Level::Warn, &failure);
                Ok(message.into_bytes())
            }
        }
    }

    /// Decrypts what is at one path of `decrypt_pillar`, if anything is.
    pub(crate) fn decrypt_path(&self, pillar: &mut Value, path: &str) -> Result<()> {
        let delimiter = self.config.decrypt_pillar_delimiter.as_str();
        let found = path.split(delimiter).try_fold(pillar, |here, key| match here {
            Value::Map(map) => map.get_mut(key),
            _ => None,
        });
        found.map_or(Ok(()), |value| self.decrypt(value, path))
    }
}

/// Whether a message is inside an object of Python's, of which Salt decrypts only some kinds.
pub(crate) fn is_in_stand_in(value: &Value) -> bool {
    match value {
        Value::Ext(_, bytes) => String::from_utf8_lossy(bytes).contains(BEGIN),
        Value::List(items) => items.iter().any(is_in_stand_in),
        Value::Map(map) => map.values().any(is_in_stand_in),
        _ => false,
    }
}

fn is_message(value: &Value) -> bool {
    match value {
        Value::Text(text) => text.contains(BEGIN),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).contains(BEGIN),
        _ => false,
    }
}

fn holds_message(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().any(holds_message),
        Value::Map(map) => map.values().any(holds_message),
        other => is_message(other),
    }
}

/// Salt decrypts in place, so an alias of a list or a map is decrypted with it. Refuses a pillar in
/// which only some of the copies of one have been.
pub(crate) fn check_aliases(before: &Value, after: &Value) -> Result<()> {
    let mut left = HashMap::new();
    count_holders(after, &mut left);
    if left.is_empty() {
        return Ok(());
    }
    let mut at_first = HashMap::new();
    count_holders(before, &mut at_first);
    if left.iter().any(|(holder, count)| at_first.get(holder).is_some_and(|first| first > count)) {
        return unsupported("`decrypt_pillar` of a list or a map that is also at another path");
    }
    Ok(())
}

/// Counts the lists and maps that hold a message directly, by their content.
fn count_holders(value: &Value, counts: &mut HashMap<Vec<u8>, usize>) {
    let inside: Vec<_> = match value {
        Value::List(items) => items.iter().collect(),
        Value::Map(map) => map.values().collect(),
        _ => return,
    };
    if inside.iter().copied().any(is_message) {
        *counts.entry(msgpack::encode(value)).or_default() += 1;
    }
    for inner in inside {
        count_holders(inner, counts);
    }
}
