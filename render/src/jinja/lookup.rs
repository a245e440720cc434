//! Looks up a key, an index or an attribute.

use super::object::Object;
use crate::error::{Result, unsupported};

const DICT_METHODS: &str =
    "clear copy fromkeys get items keys move_to_end pop popitem setdefault update values";

const LIST_METHODS: &str = "append clear copy count extend index insert pop remove reverse sort";
const TEXT_METHODS: &str = "capitalize casefold center count encode endswith expandtabs find \
    format format_map index isalnum isalpha isascii isdecimal isdigit isidentifier islower \
    isnumeric isprintable isspace istitle isupper join ljust lower lstrip maketrans partition \
    removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split \
    splitlines startswith strip swapcase title translate upper zfill";

/// Whether Python has this attribute, implemented here or not.
pub(super) fn has_attribute(holder: &Object, name: &str) -> bool {
    let names = match holder {
        Object::Dict(_) => DICT_METHODS,
        Object::List(_) | Object::Tuple(_) => LIST_METHODS,
        Object::Text(_) => TEXT_METHODS,
        Object::Namespace(_) => "cycle changed",
        _ => "",
    };
    name.starts_with("__") || names.split(' ').any(|known| known == name)
}

/// Resolves a negative index, which in Python counts from the end.
pub(super) fn from_start(index: i128, len: usize) -> i128 {
    if index < 0 { index + len as i128 } else { index }
}

/// Returns `holder[key]`.
pub(super) fn item(holder: &Object, key: &Object) -> Result<Object> {
    let at = |index: i128, len: usize| usize::try_from(from_start(index, len)).ok();
    let found = match (holder, key) {
        (Object::Dict(entries) | Object::Namespace(entries), _) => entries.get(key.as_key()?),
        (Object::List(items), Object::Int(index)) => {
            at(*index, holder.len()?).and_then(|index| items.borrow().get(index).cloned())
        }
        (Object::Tuple(items), Object::Int(index)) => {
            at(*index, items.len()).and_then(|index| items.get(index).cloned())
        }
        (Object::Text(text), Object::Int(index)) => at(*index, holder.len()?)
            .and_then(|index| text.chars().nth(index))
            .map(|c| c.to_string().into()),
        (Object::None | Object::Text(_) | Object::List(_) | Object::Tuple(_), Object::Text(_)) => {
            None
        }
        _ => return holder.refuse("a lookup"),
    };

    match (found, key) {
        (Some(found), _) => Ok(found),
        (None, Object::Text(name)) if has_attribute(holder, name) => {
            unsupported(format!("the attribute `{name}`, other than to call it"))
        }
        (None, _) => Ok(Object::Undefined(format!("the key or index `{}`", key.to_text()?).into())),
    }
}
