//! The job that asks a connection whose it is. Only that connection gets the nonce, so an
//! authenticated return that has it names the minion.

use crate::{Jid, Map, Value, map};

const USER: &str = "saltern-probe";
const FUNCTION: &str = "test.echo";

pub fn job(jid: &Jid, nonce: &str) -> Map {
    let mut job = map! { "fun" => FUNCTION, "arg" => Value::from_iter([nonce]), "jid" => jid.as_str(), "user" => USER };
    job.extend(map! { "tgt" => "*", "tgt_type" => "glob", "ret" => "" });
    // A proxy minion returns this, but not `user`.
    job.set("metadata", map! { USER => true });
    job
}

/// Of a job, or of its return.
pub fn is_probe(load: &Map) -> bool {
    let is_ours = load.text("user") == Some(USER) || load.field("metadata").field(USER).is_truthy();
    is_ours && load.text("fun") == Some(FUNCTION)
}

/// More minions than one may then answer for the same connection.
pub fn is_from_proxy(returned: &Map) -> bool {
    !returned.contains_key("user")
}

/// From the arguments, so that a minion which refuses to run the function still counts.
pub fn nonce(returned: &Map) -> Option<&str> {
    returned
        .field("fun_args")
        .as_list()
        .and_then(<[Value]>::first)
        .unwrap_or(returned.field("return"))
        .as_str()
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use is_probe as is_one;
