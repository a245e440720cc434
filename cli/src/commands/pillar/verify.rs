use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use saltern_common::{Map, MinionId, glob, lock};
use saltern_config::NO_PYTHON;
use saltern_store::{KeyState, KeyStore};
use serde::Serialize;

use super::{Compiler, Minion};
use crate::output::{BAD, GOOD, NOTABLE, Output, names, paint};

#[derive(Default, Serialize)]
struct Findings {
    same: Vec<MinionId>,
    /// The keys that differ.
    different: BTreeMap<MinionId, Vec<String>>,
    /// The minions that fall back to Python, by the first reason that each met.
    python: BTreeMap<String, Vec<MinionId>>,
    /// Those whose pillar Salt cannot compile.
    failed: BTreeMap<MinionId, String>,
    /// Those with no cached grains.
    unknown: Vec<MinionId>,
    /// Those for which Salt gave a pillar, and logged an error on the way.
    logged_errors: Vec<MinionId>,
}

impl Findings {
    fn compared(&self) -> usize {
        self.same.len() + self.different.len()
    }

    fn through_python(&self) -> impl Iterator<Item = &MinionId> {
        self.python.values().flatten()
    }

    fn is_success(&self) -> bool {
        let compiled = self.compared() + self.through_python().count();
        compiled > 0 && self.different.is_empty() && self.failed.is_empty()
    }
}

pub(super) fn run(compiler: &Compiler, pattern: &str, output: &Output) -> Result<bool> {
    let config = &compiler.loaded.config;
    ensure!(compiler.host.is_some(), "`pillar verify` {NO_PYTHON}");
    let mut ids = KeyStore::new(&config.pki_dir).list(KeyState::Accepted)?;
    ids.retain(|id| glob::matches(pattern, id.as_str()));
    ensure!(!ids.is_empty(), "no accepted minion matches");

    let progress = ProgressBar::new(ids.len() as u64);
    let (waiting, findings) = (Mutex::new(ids.into_iter()), Mutex::new(Findings::default()));
    let work = || {
        while let Some(id) = { lock(&waiting).next() } {
            if let Err(error) = compare(compiler, &id, &findings) {
                lock(&findings).failed.insert(id, format!("{error:#}"));
            }
            progress.inc(1);
        }
    };
    thread::scope(|scope| {
        (0..config.saltern.python_renders.count()).for_each(|_| _ = scope.spawn(work))
    });
    progress.finish_and_clear();

    let findings = &mut *lock(&findings);
    let lists = [&mut findings.same, &mut findings.unknown, &mut findings.logged_errors];
    for ids in findings.python.values_mut().chain(lists) {
        ids.sort();
    }
    print(findings, output);
    output.document(findings);
    Ok(findings.is_success())
}

fn compare(compiler: &Compiler, id: &MinionId, findings: &Mutex<Findings>) -> Result<()> {
    let store = compiler.minion_data();
    let minion =
        Minion { id: id.clone(), grains: store.grains(id)?, environments: store.environments(id)? };
    if minion.grains.is_nil() {
        lock(findings).unknown.push(minion.id);
        return Ok(());
    }
    let ours = compiler.natively(&minion)?;
    let reason = ours.failures.iter().find(|failure| failure.outside);
    if let Some(reason) = reason {
        lock(findings).python.entry(reason.to_string()).or_default().push(id.clone());
    }
    let theirs = compiler.with_salt(&minion)?;
    let mut findings = lock(findings);
    match theirs.failures.into_iter().next() {
        Some(failure) => _ = findings.failed.insert(id.clone(), failure),
        None if !theirs.logged.is_empty() => findings.logged_errors.push(id.clone()),
        None => {}
    }
    if reason.is_some() {
        return Ok(());
    }
    // Each words its errors in its own way.
    let comparable = |mut pillar: Map| {
        pillar.get_mut("_errors").into_iter().for_each(|errors| *errors = true.into());
        pillar.into()
    };
    match saltern_worker::changed_keys(&comparable(ours.pillar), &comparable(theirs.pillar)) {
        keys if keys.is_empty() => findings.same.push(minion.id),
        keys => _ = findings.different.insert(minion.id, keys),
    }
    Ok(())
}

fn print(findings: &Findings, output: &Output) {
    for (reason, ids) in &findings.python {
        output.line(format!(
            "{}: {}",
            paint(NOTABLE, format!("Python, because {reason}")),
            names(ids)
        ));
    }
    for (id, keys) in &findings.different {
        output.line(format!("{}: {}", paint(BAD, format!("{id} differs in")), names(keys)));
    }
    for (id, error) in &findings.failed {
        output.line(paint(BAD, format!("{id} fails in Salt: {error}")));
    }
    for (what, ids) in [
        ("Salt logged errors, and the pillar may lack something", &findings.logged_errors),
        ("not compiled, because no grains are cached", &findings.unknown),
    ] {
        if !ids.is_empty() {
            output.line(format!("{}: {}", paint(NOTABLE, what), names(ids)));
        }
    }
    if !findings.failed.is_empty() || !findings.logged_errors.is_empty() {
        output.line("`saltern pillar show ID` gives a minion's errors in full");
    }
    output.line(summary(findings));
}

fn summary(findings: &Findings) -> String {
    let different = findings.different.len();
    let mut parts = vec![match findings.compared() {
        0 => paint(if findings.is_success() { NOTABLE } else { BAD }, "nothing was compared"),
        compared => {
            let style = if different == 0 { GOOD } else { BAD };
            let verdict = paint(style, format!("{different} different"));
            format!("{compared} compared: {verdict}, {} the same", findings.same.len())
        }
    }];
    let by_salt = findings.through_python().filter(|id| !findings.failed.contains_key(id)).count();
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
