//! Documents that derive from the code, so that they cannot drift from it.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use saltern_config::Config;
use saltern_config::settings::{Applies, Declaration, Own};

use crate::arguments::{Arguments, Generate};
use crate::output::Output;

const SETTINGS_INTRODUCTION: &str = "\
# Settings

These are the settings that saltern serves, under Salt's own names. All but the five marked *restart* change with a
reload. For Salt's other keys, `saltern check` says what becomes of each; see [Migrating](migrating.md).

This page is the output of `saltern generate settings`.
";

pub(super) fn run(what: &Generate, output: &Output) -> Result<bool> {
    let mut text = Vec::new();
    match what {
        Generate::Completions { shell } => {
            clap_complete::generate(*shell, &mut Arguments::command(), "saltern", &mut text)
        }
        Generate::Man => man_page(&mut text)?,
        Generate::Settings => {
            writeln!(text, "{SETTINGS_INTRODUCTION}\n## Salt's settings\n")?;
            table(Config::TABLE, "", &mut text)?;
            writeln!(text, "\n## Under `saltern`\n")?;
            table(Own::TABLE, "saltern.", &mut text)?;
        }
    }
    let text = String::from_utf8(text)?;
    output.line(text.trim_end());
    output.document(&serde_json::json!({ "text": text }));
    Ok(true)
}

fn table(settings: &[Declaration], prefix: &str, out: &mut Vec<u8>) -> io::Result<()> {
    writeln!(out, "| Setting | Default | Value | Meaning |\n|---|---|---|---|")?;
    for setting in settings {
        let restart = if setting.applies == Applies::Restart { " (*restart*)" } else { "" };
        let [default, kind, help] = [setting.default, &(setting.kind)(), setting.help.trim()]
            .map(|cell| cell.replace('|', "\\|"));
        writeln!(out, "| `{prefix}{}`{restart} | `{default}` | {kind} | {help} |", setting.name)?;
    }
    Ok(())
}

/// One page for all the commands, with a section for each.
fn man_page(out: &mut Vec<u8>) -> io::Result<()> {
    let command = Arguments::command();
    let page = Man::new(command.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    sections(&command, "saltern", out)?;
    let notes = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    writeln!(out, ".SH NOTES\n.nf\n{}\n.fi", notes.replace('-', "\\-"))
}

fn sections(parent: &Command, path: &str, out: &mut Vec<u8>) -> io::Result<()> {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let path = format!("{path} {}", command.get_name());
        if command.has_subcommands() {
            sections(command, &path, out)?;
            continue;
        }
        let (page, mut section) =
            (Man::new(command.clone().bin_name(&path).disable_help_flag(true)), Vec::new());
        page.render_synopsis_section(&mut section)?;
        page.render_description_section(&mut section)?;
        page.render_options_section(&mut section)?;
        writeln!(out, ".SS \"{path}\"")?;
        for line in
            String::from_utf8_lossy(&section).lines().filter(|line| !line.contains(".ds Aq"))
        {
            writeln!(out, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    Ok(())
}
