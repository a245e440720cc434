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
    findings
        .python
        .values_mut()
        .chain([&mut findings.same, &mut findings.unknown])
        .for_each(|ids| ids.sort());
    print(findings, output);
    output.document(findings);
    Ok(findings.different.is_empty() && findings.failed.is_empty())
}

fn compare(compiler: &Compiler, id: &MinionId, findings: &Mutex<Findings>) -> Result<()> {
    let store = compiler.minion_data();
    let minion =
        Minion { id: id.clone(), grains: store.grains(id)?, environments: store.environments(id)? };
    if minion.grains.is_nil() {
        lock(findings).unknown.push(minion.id);
        return Ok(());
    }
    let (ours, (theirs, errors)) = (compiler.natively(&minion)?, compiler.with_salt(&minion)?);
    let mut findings = lock(findings);
    findings.failed.extend(errors.into_iter().next().map(|error| (id.clone(), error)));
    if let Some(reason) = ours.failures.iter().find(|failure| failure.outside) {
        findings.python.entry(reason.to_string()).or_default().push(minion.id);
        return Ok(());
    }
    // Each words its errors in its own way.
    let comparable = |mut pillar: Map| {
        pillar.get_mut("_errors").into_iter().for_each(|errors| *errors = true.into());
        pillar.into()
    };
    match saltern_worker::changed_keys(&comparable(ours.pillar), &comparable(theirs)) {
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
    if !findings.unknown.is_empty() {
        output.line(format!(
            "{}: {}",
            paint(NOTABLE, "no cached grains"),
            names(&findings.unknown)
        ));
    }
    let (different, fallen_back) =
        (findings.different.len(), findings.python.values().map(Vec::len).sum::<usize>());
    let verdict = paint(if different == 0 { GOOD } else { BAD }, format!("{different} different"));
    output
        .line(format!("{verdict}, {} the same, {fallen_back} through Python", findings.same.len()));
}
