//! Probes: the jobs with which the master finds out which minion is behind a connection.
//!
//! Only that connection is sent the probe's nonce, so an authenticated return that holds the nonce
//! identifies the minion.

use crate::{Jid, Map, Value, map};

const USER: &str = "saltern-probe";
const FUNCTION: &str = "test.echo";

/// Returns a probe that carries `nonce`.
pub fn job(jid: &Jid, nonce: &str) -> Map {
    map! {
        "fun" => FUNCTION,
        "arg" => Value::from_iter([nonce]),
        "jid" => jid.as_str(),
        "user" => USER,
        "tgt" => "*",
        "tgt_type" => "glob",
        "ret" => "",
        // A proxy minion's return has the metadata, but not `user`.
        "metadata" => map! { USER => true },
    }
}

/// Returns a probe that no minion below a syndic runs. A syndic passes every job on, but without
/// its delimiter, and then this target matches nobody.
#[doc(hidden)]
pub fn job_above_syndics(jid: &Jid, nonce: &str) -> Map {
    let mut job = job(jid, nonce);
    job.extend(map! { "tgt" => "id=*", "tgt_type" => "grain", "delimiter" => "=" });
    job
}

/// Returns whether `load` is a probe, or the return of one.
pub fn is_probe(load: &Map) -> bool {
    let is_ours = load.text("user") == Some(USER) || load.field("metadata").field(USER).is_truthy();
    is_ours && load.text("fun") == Some(FUNCTION)
}

/// Returns whether a proxy minion sent this return. Several of them may share one connection.
pub fn is_from_proxy(returned: &Map) -> bool {
    !returned.contains_key("user")
}

/// Returns the nonce in a probe's return. It is taken from the arguments if they are there, so that
/// a minion which refuses to run the function is still identified.
pub fn nonce(returned: &Map) -> Option<&str> {
    let first_argument = returned.field("fun_args").as_list().and_then(<[Value]>::first);
    first_argument.unwrap_or(returned.field("return")).as_str()
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use is_probe as is_one;
