//! `saltern generate`: documents that are made from the code, so that they cannot drift from it.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use saltern_config::Config;
use saltern_config::settings::{Applies, Declaration, SalternSettings};

use crate::arguments::{Arguments, GenerateCommand};
use crate::output::Output;

const SETTINGS_INTRODUCTION: &str = "\
# Settings

These are the settings that saltern serves, under Salt's own names. A reload changes all but \
those marked *restart*, and
part of `saltern.cluster`. For Salt's other keys, `saltern check` says what becomes of each; see \
[Migrating](migrating.md).

This page is the output of `saltern generate settings`.
";

pub(super) fn run(what: &GenerateCommand, output: &Output) -> Result<bool> {
    let mut text = Vec::new();
    match what {
        GenerateCommand::Completions { shell } => {
            clap_complete::generate(*shell, &mut Arguments::command(), "saltern", &mut text);
        }
        GenerateCommand::Openapi => {
            serde_json::to_writer_pretty(&mut text, &saltern_master::openapi())?;
        }
        GenerateCommand::Man => write_man_page(&mut text)?,
        GenerateCommand::Settings => {
            writeln!(text, "{SETTINGS_INTRODUCTION}\n## Salt's settings\n")?;
            write_table(Config::TABLE, "", &mut text)?;
            writeln!(text, "\n## Under `saltern`\n")?;
            write_table(SalternSettings::TABLE, "saltern.", &mut text)?;
        }
    }

    let text = String::from_utf8(text)?;
    output.line(text.trim_end());
    output.document(&serde_json::json!({ "text": text }));
    Ok(true)
}

fn write_table(settings: &[Declaration], prefix: &str, out: &mut Vec<u8>) -> io::Result<()> {
    writeln!(out, "| Setting | Default | Value | Meaning |\n|---|---|---|---|")?;
    for setting in settings {
        let restart = if setting.applies == Applies::Restart { " (*restart*)" } else { "" };
        let default = escape_cell(setting.default);
        let kind = escape_cell(&(setting.kind)());
        let help = escape_cell(setting.help.trim());
        writeln!(out, "| `{prefix}{}`{restart} | `{default}` | {kind} | {help} |", setting.name)?;
    }
    Ok(())
}

fn escape_cell(text: &str) -> String {
    text.replace('|', "\\|")
}

/// Writes one page for all the commands, with a section for each.
fn write_man_page(out: &mut Vec<u8>) -> io::Result<()> {
    let command = Arguments::command();
    let page = Man::new(command.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;

    writeln!(out, ".SH COMMANDS")?;
    write_sections(&command, "saltern", out)?;

    let notes = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    writeln!(out, ".SH NOTES\n.nf\n{}\n.fi", notes.replace('-', "\\-"))
}

fn write_sections(parent: &Command, path: &str, out: &mut Vec<u8>) -> io::Result<()> {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let path = format!("{path} {}", command.get_name());
        if command.has_subcommands() {
            write_sections(command, &path, out)?;
        } else {
            write_section(command, &path, out)?;
        }
    }
    Ok(())
}

/// Renders one command as a page of its own, and turns that page into a subsection.
fn write_section(command: &Command, path: &str, out: &mut Vec<u8>) -> io::Result<()> {
    let page = Man::new(command.clone().bin_name(path).disable_help_flag(true));
    let mut roff = Vec::new();
    page.render_synopsis_section(&mut roff)?;
    page.render_description_section(&mut roff)?;
    page.render_options_section(&mut roff)?;

    writeln!(out, ".SS \"{path}\"")?;
    for line in String::from_utf8_lossy(&roff).lines() {
        // Each rendered part defines the apostrophe again, which the whole page has done already.
        if line.contains(".ds Aq") {
            continue;
        }
        let is_heading = line.starts_with(".SH");
        writeln!(out, "{}", if is_heading { ".PP" } else { line })?;
    }
    Ok(())
}
