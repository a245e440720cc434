//! What the binary does with no master and no configuration.

use std::process::{Command, Output};

fn saltern(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_saltern")).args(arguments).output().expect("the binary runs")
}

fn printed(arguments: &[&str]) -> String {
    String::from_utf8_lossy(&saltern(arguments).stdout).into()
}

#[test]
fn a_mistake_in_usage_exits_with_2() {
    let mistakes: [&[&str]; 4] =
        [&[], &["frobnicate"], &["run", "*"], &["run", "-N", "-G", "web", "test.ping"]];
    for arguments in mistakes {
        assert_eq!(saltern(arguments).status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn the_settings_page_is_what_the_table_says() {
    assert!(
        printed(&["generate", "settings"]) == include_str!("../../docs/settings.md"),
        "run `saltern generate settings > docs/settings.md`"
    );
}

#[test]
fn help_completions_and_the_man_page_cover_the_commands() {
    assert!(printed(&["--help"]).contains("3 no master is running"));
    assert!(printed(&["generate", "man"]).contains(".SS \"saltern config rollback\""));
    for shell in ["bash", "zsh", "fish"] {
        assert!(printed(&["generate", "completions", shell]).contains("dry-run"), "{shell}");
    }
}
