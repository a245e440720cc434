//! What the minions of `demo --keep` answer, so that its console has something to show.

use saltern_common::{Map, Value, map};

const DIFF: &str = "--- \n+++ \n@@ -1,3 +1,3 @@\n worker_processes auto;\n\
                    -keepalive_timeout 65;\n+keepalive_timeout 30;\n gzip on;\n";
const CONFIG: &str = "/etc/nginx/nginx.conf";
/// The turn of the minion with this number fails.
const FAILS_ITS_TURN: u32 = 3;

pub(super) fn highstate(number: u32) -> Value {
    let is_changed = number.is_multiple_of(8);
    let has_failed = number % 20 == 7;
    let config = if is_changed {
        state(1, true, "File /etc/nginx/nginx.conf updated", map! { "diff" => DIFF })
    } else {
        state(1, true, "File /etc/nginx/nginx.conf is in the correct state", Map::new())
    };
    let package = if has_failed {
        state(0, false, "No package matching 'nginx-extras' is available", Map::new())
    } else {
        state(0, true, "All specified packages are already installed", Map::new())
    };
    Value::Map(map! {
        "pkg_|-nginx_|-nginx-extras_|-installed" => package,
        format!("file_|-nginx-config_|-{CONFIG}_|-managed") => config,
        "service_|-nginx_|-nginx_|-running" => state(2, true, "It is running", Map::new()),
    })
}

fn state(order: u32, result: bool, comment: &str, changes: Map) -> Map {
    map! { "result" => result, "comment" => comment, "changes" => changes, "__run_num__" => order }
}

pub(super) fn check(is_current: bool) -> Value {
    if is_current {
        return map! { "outcome" => "current", "revision" => "demo" }.into();
    }
    Value::Map(map! {
        "outcome" => "owed",
        "revision" => "demo",
        "reason" => format!("changed: {CONFIG}"),
        "diffs" => map! { CONFIG => DIFF },
    })
}

/// `tries` counts this turn too. One minion fails its first, so that `resume` has something to
/// mend.
pub(super) fn turn(number: u32, tries: u32) -> Value {
    if number != FAILS_ITS_TURN || tries > 1 {
        return map! { "outcome" => "healthy", "reason" => "reloaded" }.into();
    }
    let reason = "check exited with 1. nginx: [emerg] bind() to 0.0.0.0:443 failed (98: Address \
        already in use)";
    map! { "outcome" => "failed", "untouched" => true, "reason" => reason }.into()
}

pub(super) fn is_current(number: u32, tries: u32) -> bool {
    tries > if number == FAILS_ITS_TURN { 1 } else { 0 }
}
