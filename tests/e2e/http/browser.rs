//! Sets the scenes for the scripts in `tests/console`, which drive Chromium.

use std::process::Command;

use saltern_common::map;
use saltern_tests::{Site, binary, has, identity, locate, repository, run};

use super::{Client, new_token, settings};
use crate::rollouts::scripted::{Scripted, verdict};

const NEEDS: [&str; 2] = ["node", "chromium"];
const MARKUP: &str = "<img src=x onerror=alert(1)><b id=injected>\u{202e}";

fn drive(script: &str, arguments: &[&str]) {
    let mut node = Command::new("node");
    node.arg(repository().join("tests/console").join(script)).args(arguments);
    run(node.env("CHROMIUM", locate("chromium").unwrap())).ok();
}

#[test]
fn an_operator_does_a_days_work_in_the_demos_console() {
    if !has(&NEEDS) {
        return;
    }
    let scratch = tempfile::tempdir_in("/tmp").unwrap();
    let mut demo = Command::new(binary());
    let kept = run(demo.args(["demo", "--keep"]).env("TMPDIR", scratch.path())).ok().out;
    let after = |words: &str| kept.split_once(words).unwrap().1.split_whitespace();
    let pids = Vec::from_iter(after("  kill ").map_while(|pid| pid.parse::<i32>().ok()));
    let _kept = Kept(pids);
    drive("tour.js", &[after("signed in:").next().unwrap(), after(" -c ").next().unwrap()]);
}

/// Ends the processes that the demo has left running.
struct Kept(Vec<i32>);

impl Drop for Kept {
    fn drop(&mut self) {
        for pid in &self.0 {
            saltern_tests::signal(*pid, nix::sys::signal::Signal::SIGTERM);
        }
    }
}

#[test]
fn all_that_a_minion_says_stays_text() {
    if !has(&NEEDS) {
        return;
    }
    let site = Site::new(&settings("services: {app: {target: '*', command: start}}"));
    let master = site.start();
    let id = "<b id=injected>é#?%&'\"";
    let mut minion = Scripted::join(&master, id);
    minion.answer_check("owed", "1");
    let turn = minion.expect("saltern_service.turn");
    minion.answer(&turn, map! { "outcome" => "failed", "reason" => MARKUP });
    assert_eq!(verdict(&site, "app")["state"], "paused");
    minion.minion.pillar(map! { MARKUP => MARKUP });
    let jid = master.publish("glob", "*", "state.apply", Vec::new()).jid;
    let job = minion.expect("state.apply");
    let state =
        map! { "result" => false, "comment" => MARKUP, "changes" => map! { "diff" => MARKUP } };
    let odd = map! {
        "result" => true,
        "comment" => map! { "toString" => 1 },
        "changes" => map! { "diff" => 1 },
    };
    minion.answer(
        &job,
        map! { format!("a_|-{MARKUP}_|-b_|-c") => state, "__proto___|-b_|-c_|-d" => odd },
    );
    site.saltern(&["member", "leave", id, "--reason", "<b id=injected>"]).ok();
    site.write("pki/minions_pre/<b id=injected>", &identity(0).public_pem);

    let tokens = ["admin", "viewer"].map(|role| new_token(&site, role, role));
    drive("hostile.js", &[&Client::stranger(&site).url, &tokens[0], &tokens[1], id, &jid]);
}
