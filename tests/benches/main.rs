//! The figures of the manual's performance page. All load goes to loopback, and ends by itself.

#![expect(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod contender;
mod costs;
mod fleet;
mod floors;
mod large;
mod measure;
mod pillars;
mod plot;
mod real;
mod reload;

use std::process::ExitCode;

const PARTS: [(&str, fn()); 22] = [
    ("highstate", real::highstate::run),
    ("pillars", pillars::run),
    ("returns", real::returns::run),
    ("downloads", real::downloads::run),
    ("overload", real::overload::run),
    ("targeting", real::targeting::run),
    ("records", real::records::run),
    ("rollout", real::rollout::run),
    ("dry-run", real::dry_run::run),
    ("keys", real::keys::run),
    ("jobs", real::jobs::run),
    ("console", real::console::run),
    ("backends", real::backends::run),
    ("huge", real::huge::run),
    ("cluster", real::cluster::run),
    ("costs", costs::run),
    ("reload", reload::run),
    ("fleet", fleet::run),
    ("upgrade", fleet::run_upgrades),
    ("large", large::run),
    ("soak", || large::on_new_master(large::soak)),
    ("expiry", || large::on_new_master(large::expiry)),
];

/// Whether this word is on the command line.
fn is_asked(word: &str) -> bool {
    std::env::args().any(|argument| argument == word)
}

fn main() -> ExitCode {
    // The part `huge` runs this program as its master, which runs it as its workers.
    match std::env::args().nth(1).as_deref() {
        Some("worker") => return saltern::main(),
        Some(real::memory_fleet::COMMAND) => return real::memory_fleet::run_master(),
        _ => {}
    }
    saltern_tests::allow_many_descriptors();
    let runs_all = !PARTS.iter().any(|(name, _)| is_asked(name));
    for (name, run) in PARTS {
        if runs_all || is_asked(name) {
            println!("\n# {name}");
            run();
        }
    }
    ExitCode::SUCCESS
}
