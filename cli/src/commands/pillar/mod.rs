//! `saltern pillar`, which compiles pillars from the files and needs no master.

mod costs;
mod show;
mod verify;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use saltern_common::ipc::{Call, PIECES_CALL};
use saltern_common::{Map, MinionId, Value, python};
use saltern_config::{Files, Loaded, NO_PYTHON};
use saltern_host::{CallUpdate, Host};
use saltern_render::{Compiled, Error, Request};
use saltern_store::{Environments, MinionData};
use saltern_worker::{Outcome, compile_with_pieces};

use crate::arguments::PillarCommand;
use crate::output::Output;

const UNDECRYPTED: &str = "gpg cannot decrypt a value with the keys in `gpg_keydir`";

pub(super) fn run(dir: &Path, action: PillarCommand, output: &Output) -> Result<bool> {
    let loaded = saltern_host::compile(Files::read(dir), dir)?;
    let roots = loaded.config.pillar_roots.all_dirs();
    for root in roots.iter().filter(|root| root.is_symlink() && !root.exists()) {
        output.note_warning(format!(
            "{} is a link to nothing, so it counts as empty",
            root.display()
        ));
    }
    let host = Host::of(&loaded, dir, &std::env::temp_dir());
    let compiler =
        Compiler { settings: loaded.resolved_in(&std::path::absolute(dir)?), loaded, host };
    match action {
        PillarCommand::Show { id, grains, saltenv, pillarenv } => {
            let environments = Environments { saltenv, pillarenv };
            show::run(&compiler, &id, grains.as_deref(), environments, output)
        }
        PillarCommand::Verify { pattern } => verify::run(&compiler, &pattern, output),
    }
}

/// Compiles pillars with saltern's own renderer or with Salt's.
struct Compiler {
    loaded: Loaded,
    /// The settings as a worker has them.
    settings: Map,
    /// This is `None` if no Python with Salt was found.
    host: Option<Host>,
}

/// The facts about a minion that its pillar depends on.
struct Minion {
    id: MinionId,
    grains: Value,
    environments: Environments,
}

/// A minion's pillar as Salt compiled it.
struct SaltPillar {
    pillar: Map,
    /// The reasons why the pillar is not what its files say, if there are any.
    failures: Vec<String>,
    /// The errors that Salt or a plug-in logged. Many plug-ins log an error and carry on.
    logged: Vec<String>,
}

impl Compiler {
    fn host(&self) -> Result<&Host> {
        self.host.as_ref().with_context(|| format!("this {NO_PYTHON}"))
    }

    fn minion_data(&self) -> MinionData<'_> {
        MinionData::new(&self.loaded.config.cachedir, self.loaded.config.saltern.salt_version)
    }

    /// Compiles as a master does, with Python for the pieces that need it.
    fn compile(&self, minion: &Minion) -> Result<Outcome> {
        let config = &self.loaded.config;
        let compile = || {
            // A call's process lives for as long as the call is kept.
            let mut calls = Vec::new();
            let start_python = |arguments: &Map| {
                let mut call = self.host()?.open(&Call::new(PIECES_CALL, arguments))?;
                let CallUpdate::Note(address) = call.listen(config.saltern.python_timeout)? else {
                    bail!("Python does not take the pieces of a pillar");
                };
                calls.push(call);
                Ok(address)
            };
            let overrides = Map::new();
            compile_with_pieces(config, &self.settings, &minion.request(&overrides), start_python)
        };

        // The renderer's limits on nesting assume a stack of this size.
        let builder = thread::Builder::new().stack_size(saltern_render::STACK_SIZE);
        thread::scope(|scope| {
            let renderer = builder.spawn_scoped(scope, compile)?;
            renderer.join().map_err(|_| anyhow!("the renderer panicked"))?
        })
    }

    fn compile_with_salt(&self, minion: &Minion) -> Result<SaltPillar> {
        let config = &self.loaded.config;
        let host = self.host()?;
        let arguments =
            saltern_worker::pillar_call(config, &minion.request(&Map::new()), Map::new(), "avoid")?;
        let answer = host.call(&Call::new("pillar", &arguments), config.saltern.python_timeout)?;

        let pillar = answer.field("pillar").as_map().cloned().context("Salt gave no pillar")?;
        let mut failures = messages(pillar.field("_errors"));
        // Without `gpg_decrypt_must_succeed`, Salt serves the ciphertext and reports nothing.
        if answer.field("undecrypted").is_truthy() {
            failures.insert(0, UNDECRYPTED.into());
        }
        Ok(SaltPillar { pillar, failures, logged: messages(answer.field("errors")) })
    }
}

impl Minion {
    fn request<'a>(&'a self, overrides: &'a Map) -> Request<'a> {
        let Environments { saltenv, pillarenv } = &self.environments;
        Request {
            minion: &self.id,
            grains: &self.grains,
            saltenv: saltenv.as_deref(),
            pillarenv: pillarenv.as_deref(),
            overrides,
        }
    }
}

/// Returns the first reason why saltern's own renderer has to leave this whole pillar to Python.
fn reason_for_python(compiled: &Compiled) -> Option<&Error> {
    compiled.failures.iter().find(|failure| failure.outside)
}

fn messages(list: &Value) -> Vec<String> {
    list.as_list().unwrap_or_default().iter().map(python::str).collect()
}
