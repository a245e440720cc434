//! `saltern pillar verify`: compares saltern's pillar with Salt's, for each accepted minion.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use saltern_common::{Map, MinionId, Value, glob, lock, msgpack};
use saltern_config::NO_PYTHON;
use saltern_render::Error;
use saltern_store::{KeyState, KeyStore};
use saltern_worker::PieceCost;
use serde::Serialize;

use super::costs::Costs;
use super::{Compiler, Minion, reason_for_python};
use crate::output::{BAD, GOOD, NOTABLE, Output, paint, plain, short_list};

#[derive(Default, Serialize)]
struct Findings {
    same: Vec<MinionId>,
    /// The keys that differ, by minion.
    different: BTreeMap<MinionId, Vec<String>>,
    /// The minions whose pillar Python has a part in, by the first reason that each met.
    python: BTreeMap<String, Vec<MinionId>>,
    /// Those of them whose whole pillar goes to Python, by the reason for that.
    whole: BTreeMap<String, Vec<MinionId>>,
    pieces: Costs,
    /// The minions whose pillar Salt cannot compile, each with Salt's first error.
    failed: BTreeMap<MinionId, String>,
    /// The minions with no cached grains.
    unknown: Vec<MinionId>,
    /// The minions for which Salt gave a pillar, and logged an error on the way.
    logged_errors: Vec<MinionId>,
}

impl Findings {
    fn compared(&self) -> usize {
        self.same.len() + self.different.len()
    }

    fn by_salt_alone(&self) -> impl Iterator<Item = &MinionId> {
        self.whole.values().flatten()
    }

    /// `whole` is the reason why the whole pillar goes to Python, if it does.
    fn note_python(&mut self, id: &MinionId, pieces: &[PieceCost], whole: Option<&Error>) {
        self.pieces.add(pieces);
        if let Some(reason) = whole {
            self.whole.entry(reason.to_string()).or_default().push(id.clone());
        }
        if let Some(first) = pieces.first().map(|cost| &cost.piece.reason).or(whole) {
            self.python.entry(first.to_string()).or_default().push(id.clone());
        }
    }

    /// The threads finish in any order, and the output should not depend on it.
    fn sort(&mut self) {
        self.same.sort();
        self.unknown.sort();
        self.logged_errors.sort();
        for ids in self.python.values_mut().chain(self.whole.values_mut()) {
            ids.sort();
        }
        self.pieces.sort_by_cost();
    }

    fn is_success(&self) -> bool {
        let compiled = self.compared() + self.by_salt_alone().count();
        compiled > 0 && self.different.is_empty() && self.failed.is_empty()
    }
}

pub(super) fn run(compiler: &Compiler, pattern: &str, output: &Output) -> Result<bool> {
    let config = &compiler.loaded.config;
    ensure!(compiler.host.is_some(), "`pillar verify` {NO_PYTHON}");
    let mut ids = KeyStore::new(&config.pki_dir).list(KeyState::Accepted)?;
    ids.retain(|id| glob::matches(pattern, id.as_str()));
    ensure!(!ids.is_empty(), "no accepted minion matches");

    let mut findings = compare_all(compiler, ids);
    findings.sort();
    print(&findings, output);
    output.document(&findings);
    Ok(findings.is_success())
}

/// Compares the pillars on as many threads as `saltern.python_renders` allows.
fn compare_all(compiler: &Compiler, ids: Vec<MinionId>) -> Findings {
    let progress = ProgressBar::new(ids.len() as u64);
    let waiting = Mutex::new(ids.into_iter());
    let findings = Mutex::new(Findings::default());

    let next_id = || lock(&waiting).next();
    let compare_waiting = || {
        while let Some(id) = next_id() {
            if let Err(error) = compare(compiler, &id, &findings) {
                lock(&findings).failed.insert(id, format!("{error:#}"));
            }
            progress.inc(1);
        }
    };
    thread::scope(|scope| {
        for _ in 0..compiler.loaded.config.saltern.python_renders.count() {
            scope.spawn(compare_waiting);
        }
    });

    progress.finish_and_clear();
    findings.into_inner().unwrap_or_else(PoisonError::into_inner)
}

fn compare(compiler: &Compiler, id: &MinionId, findings: &Mutex<Findings>) -> Result<()> {
    let cache = compiler.minion_data();
    let minion =
        Minion { id: id.clone(), grains: cache.grains(id)?, environments: cache.environments(id)? };
    if minion.grains.is_nil() {
        lock(findings).unknown.push(minion.id);
        return Ok(());
    }

    let ours = compiler.compile(&minion)?;
    let python_reason = reason_for_python(&ours.compiled);
    lock(findings).note_python(id, &ours.pieces, python_reason);

    let salt = compiler.compile_with_salt(&minion)?;
    let mut findings = lock(findings);
    if let Some(failure) = salt.failures.into_iter().next() {
        findings.failed.insert(id.clone(), failure);
    } else if !salt.logged.is_empty() {
        findings.logged_errors.push(id.clone());
    }
    if python_reason.is_some() {
        return Ok(());
    }

    let keys =
        saltern_worker::changed_keys(&comparable(ours.compiled.pillar), &comparable(salt.pillar));
    if keys.is_empty() {
        findings.same.push(minion.id);
    } else {
        findings.different.insert(minion.id, keys);
    }
    Ok(())
}

/// saltern and Salt word their errors differently, so only the presence of errors is compared.
fn comparable(mut pillar: Map) -> Value {
    if let Some(errors) = pillar.get_mut("_errors") {
        *errors = true.into();
    }
    // A number beyond 64 bits reaches a minion as its digits.
    msgpack::decode(&msgpack::encode_map(&pillar)).unwrap_or_else(|_| pillar.into())
}

fn print(findings: &Findings, output: &Output) {
    if !findings.pieces.is_empty() {
        output.line(paint(NOTABLE, "Python did these pieces:"));
    }
    for line in findings.pieces.lines() {
        output.line(plain(line));
    }
    for (reason, ids) in &findings.whole {
        output.line(format!(
            "{}: {}",
            paint(NOTABLE, format!("Python, because {reason}")),
            short_list(ids)
        ));
    }
    for (id, keys) in &findings.different {
        output.line(format!("{}: {}", paint(BAD, format!("{id} differs in")), short_list(keys)));
    }
    for (id, error) in &findings.failed {
        output.line(paint(BAD, format!("{id} fails in Salt: {error}")));
    }
    for (what, ids) in [
        ("Salt logged errors, and the pillar may lack something", &findings.logged_errors),
        ("not compiled, because no grains are cached", &findings.unknown),
    ] {
        if !ids.is_empty() {
            output.line(format!("{}: {}", paint(NOTABLE, what), short_list(ids)));
        }
    }
    if !findings.failed.is_empty() || !findings.logged_errors.is_empty() {
        output.line("`saltern pillar show ID` gives a minion's errors in full");
    }
    output.line(summary(findings));
}

fn summary(findings: &Findings) -> String {
    let different = findings.different.len();
    let comparison = match findings.compared() {
        0 => paint(if findings.is_success() { NOTABLE } else { BAD }, "nothing was compared"),
        compared => {
            let style = if different == 0 { GOOD } else { BAD };
            let verdict = paint(style, format!("{different} different"));
            format!("{compared} compared: {verdict}, {} the same", findings.same.len())
        }
    };

    let mut parts = vec![comparison];
    let by_salt = findings.by_salt_alone().filter(|id| !findings.failed.contains_key(id)).count();
    if by_salt > 0 {
        parts.push(format!("{by_salt} compiled by Salt alone"));
    }
    if !findings.failed.is_empty() {
        parts.push(paint(BAD, format!("{} failed in Salt", findings.failed.len())));
    }
    if !findings.unknown.is_empty() {
        parts.push(paint(NOTABLE, format!("{} not compiled", findings.unknown.len())));
    }
    parts.join("; ")
}
