//! `saltern pillar`, which compiles pillars from the files and needs no master.

mod show;
mod verify;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow};
use saltern_common::ipc::Call;
use saltern_common::{Map, MinionId, Value, python};
use saltern_config::{Files, Loaded, NO_PYTHON};
use saltern_host::Host;
use saltern_render::{Compiled, Error, Request};
use saltern_store::{Environments, MinionData};

use crate::arguments::PillarCommand;
use crate::output::Output;

pub(super) fn run(dir: &Path, action: PillarCommand, output: &Output) -> Result<bool> {
    let loaded = saltern_host::compile(Files::read(dir), dir)?;
    let host = Host::of(&loaded, dir, &std::env::temp_dir());
    let compiler = Compiler { loaded, host };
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
    fn minion_data(&self) -> MinionData<'_> {
        MinionData::new(&self.loaded.config.cachedir, self.loaded.config.saltern.salt_version)
    }

    fn compile_natively(&self, minion: &Minion) -> Result<Compiled> {
        let Loaded { config, resolved, .. } = &self.loaded;
        let compile =
            || saltern_worker::compile_pillar(config, resolved, &minion.request(&Map::new()));

        // The renderer's limits on nesting assume a stack of this size.
        let builder = thread::Builder::new().stack_size(saltern_render::STACK_SIZE);
        thread::scope(|scope| {
            let renderer = builder.spawn_scoped(scope, compile)?;
            renderer.join().map_err(|_| anyhow!("the renderer panicked"))
        })
    }

    fn compile_with_salt(&self, minion: &Minion) -> Result<SaltPillar> {
        let config = &self.loaded.config;
        let host = self.host.as_ref().with_context(|| format!("this {NO_PYTHON}"))?;
        let arguments =
            saltern_worker::pillar_call(config, &minion.request(&Map::new()), Map::new(), "avoid")?;
        let answer = host.call(&Call::new("pillar", &arguments), config.saltern.python_timeout)?;

        let pillar = answer.field("pillar").as_map().cloned().context("Salt gave no pillar")?;
        let mut failures = messages(pillar.field("_errors"));
        // Without `gpg_decrypt_must_succeed`, Salt serves the ciphertext and reports nothing.
        if answer.field("undecrypted").is_truthy() {
            failures.insert(0, "gpg cannot decrypt a value with the keys in `gpg_keydir`".into());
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

/// Returns the first reason why saltern's own renderer has to leave this pillar to Python.
fn reason_for_python(compiled: &Compiled) -> Option<&Error> {
    compiled.failures.iter().find(|failure| failure.outside)
}

fn messages(list: &Value) -> Vec<String> {
    list.as_list().unwrap_or_default().iter().map(python::str).collect()
}
