//! What `saltern run` prints, and its ways to send a job.

use std::process::Command;
use std::thread;

use indoc::indoc;
use saltern_common::{Value, map};
use saltern_tests::{Site, Stock, binary, block_on, has, on_both_series, run};
use serde_json::json;

on_both_series!(a_state_run_is_printed_as_salt_prints_it);

const STATES: &str = indoc! {r#"
    motd:
      file.managed:
        - name: $ROOT/motd
        - contents: "{{ pillar.word }}\nsame"
    calm: test.succeed_without_changes
    broken:
      test.configurable_test_state:
        - result: false
        - changes: {list: [1, [a, b], {c: null}], 2: true}
        - comment: "first line\nsecond line"
        - warnings: mind this
"#};

/// Prints a stored return with Salt's own outputter. The arguments are the settings and the JSON.
const SALTS_PRINTER: &str = indoc! {"
    import json, sys, salt.config, salt.output
    opts = salt.config.master_config(sys.argv[1])
    opts.update(color=False)
    salt.output.display_output(json.loads(sys.argv[3]), sys.argv[2], opts)
"};

fn a_state_run_is_printed_as_salt_prints_it(stock: Stock) {
    let site = stock.site("auto_accept: true");
    site.write("states/a.sls", STATES);
    site.write("motd", "old\nsame\n");
    let master = site.start();
    let _minion = stock.minion(&site, "web", "");
    master.wait_for_presence("web", "alive");
    let start = |arguments: &[&str]| {
        let ran =
            site.saltern(&[&["run", "--timeout=60", "web", "state.apply"], arguments].concat());
        ran.err.lines().find_map(|line| line.strip_prefix("jid: ")).unwrap().to_owned()
    };
    let rehearsal = start(&["a", "pillar={word: new}", "test=true"]);
    let real = start(&["a", "pillar={word: new}"]);
    let missing = start(&["missing"]);

    for (jid, format, settings) in [
        (&real, "highstate", ""),
        (&real, "highstate", "state_output: mixed_id\nstate_verbose: false"),
        (&real, "highstate", "state_output: changes\nstate_output_profile: false"),
        (&real, "nested", ""),
        (&rehearsal, "highstate", ""),
        (&missing, "highstate", ""),
    ] {
        site.write("etc/master.d/output.conf", settings);
        let returns = site.json(&["jobs", "show", jid])["returns"].to_string();
        let mut python = stock.command("python");
        python.args(["-c", SALTS_PRINTER]).arg(site.path("etc/master")).args([format, &returns]);
        let lines =
            |text: String| Vec::from_iter(text.lines().map(|line| line.trim_end().to_owned()));
        let ours = site.saltern(&["jobs", "show", jid, "--out", format]).ok().out;
        assert_eq!(lines(ours), lines(run(&mut python).ok().out), "{format} with {settings}");
    }
}

#[test]
fn on_a_terminal_results_are_folded_failures_grouped_and_the_silent_totalled() {
    if !has(&["script"]) {
        return;
    }
    let site = Site::new("");
    let master = site.start();
    let mut members: Vec<_> =
        (1..=8).map(|number| master.member(&format!("web{number}"))).collect();
    for number in 0..30 {
        site.write(&format!("pki/minions/away{number}"), "");
    }
    let line =
        format!("{} run -c {} '*' state.apply", binary().display(), site.path("etc").display());
    let mut script = Command::new("script");
    script.args(["-qec", &line, "/dev/null"]).env("TERM", "xterm").env_remove("NO_COLOR");
    let ran = thread::scope(|scope| {
        let ran = scope.spawn(|| run(&mut script));
        for (index, (minion, jobs)) in members.iter_mut().enumerate() {
            let succeeds = index < 6;
            let comment =
                if succeeds { "fine".into() } else { format!("\x1b[2Jno {} here", minion.0.id) };
            let state =
                map! { "result" => succeeds, "comment" => comment, "duration" => index as u32 };
            minion.answer(
                jobs,
                map! { "pkg_|-nginx_|-nginx_|-installed" => state },
                if succeeds { 0 } else { 2 },
            );
        }
        ran.join().unwrap().exits(1)
    });
    assert_eq!(ran.out.matches("Summary for").count(), 3, "{}", ran.out);
    assert!(ran.out.contains("\x1b[31m") && !ran.out.contains("\x1b[2J"));
    assert_eq!(ran.out.matches("never seen").count(), 1);
    ran.says("jid: 20")
        .says("of 8 have returned")
        .says("6 minions: no changes")
        .says("2 minions: pkg.installed nginx: ")
        .says("38 minions: 6 succeeded, 2 failed, 30 silent");
}

#[test]
fn a_batch_of_tagged_members_keeps_its_size_and_one_jid() {
    let site = Site::new("");
    let master = site.start();
    let mut members = ["a", "b", "c", "other"].map(|id| master.member(id));
    for id in ["a", "b", "c"] {
        site.saltern(&["member", "tag", id, "rack=7"]).ok();
    }
    let [a, b, c, other] = &mut members;
    let arguments = ["run", "-t60", "-b", "2", "--tag", "rack=7", "--out=txt", "*", "cmd.run", "x"];
    let (ran, jid) = thread::scope(|scope| {
        let ran = scope.spawn(|| site.saltern(&arguments));
        for (minion, jobs) in [&mut *a, &mut *b, &mut *c] {
            assert_eq!(minion.answer(jobs, true, 0).text("fun"), Some("test.ping"));
        }
        let first = block_on(a.1.next_job()).unwrap();
        assert_eq!(first.field("tgt").to_json(), json!(["a", "b"]));
        b.0.answer(&mut b.1, "one\ntwo", 0);
        let last = c.0.answer(&mut c.1, "three", 0);
        assert_eq!(last.field("jid"), first.field("jid"));
        a.0.ask("_return", map! { "jid" => first.field("jid"), "return" => Value::Nil });
        (ran.join().unwrap().ok(), first.text("jid").unwrap().to_owned())
    });
    assert_eq!(ran.out, "b: one\nb: two\nc: three\na: None\n");
    let job = &site.json(&["jobs", "list", "--function=cmd.run"])["jobs"][0];
    assert_eq!(
        json!([job["jid"], job["target"], job["succeeded"]]),
        json!([jid, "*", ["a", "b", "c"]])
    );
    assert_eq!(site.saltern(&["jobs", "show", &jid, "--minion=c", "--out=yaml"]).out, "c: three\n");

    master.ping("other");
    assert_eq!(block_on(other.1.next_job()).unwrap().field("tgt"), &"other".into());
    site.saltern(&["run", "--tag", "rack=8", "*", "test.ping"]).exits(1).says("has those tags");
    site.saltern(&["run", "-b", "0", "*", "test.ping"]).exits(2);
}
