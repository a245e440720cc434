//! Pillars compiled from the files, with no master.

mod show;
mod verify;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow};
use saltern_common::ipc::Call;
use saltern_common::{Map, MinionId, Value, python};
use saltern_config::{Files, Loaded, NO_PYTHON};
use saltern_host::Host;
use saltern_render::{Compiled, Request};
use saltern_store::{Environments, MinionData};

use crate::arguments::Pillar;
use crate::output::Output;

pub(super) fn run(dir: &Path, action: Pillar, output: &Output) -> Result<bool> {
    let loaded = saltern_host::compile(Files::read(dir), dir)?;
    let compiler = Compiler { host: Host::of(&loaded, dir, &std::env::temp_dir()), loaded };
    match action {
        Pillar::Show { id, grains, saltenv, pillarenv } => show::run(
            &compiler,
            &id,
            grains.as_deref(),
            Environments { saltenv, pillarenv },
            output,
        ),
        Pillar::Verify { pattern } => verify::run(&compiler, &pattern, output),
    }
}

struct Compiler {
    loaded: Loaded,
    host: Option<Host>,
}

struct Minion {
    id: MinionId,
    grains: Value,
    environments: Environments,
}

/// What Salt made of a minion's pillar.
struct BySalt {
    pillar: Map,
    /// Why the pillar is not what its files say. Empty if it is.
    failures: Vec<String>,
    /// The errors that Salt or a plug-in logged. Many go on after one, as if all were well.
    logged: Vec<String>,
}

impl Compiler {
    fn minion_data(&self) -> MinionData<'_> {
        MinionData::new(&self.loaded.config.cachedir, self.loaded.config.saltern.salt_version)
    }

    fn natively(&self, minion: &Minion) -> Result<Compiled> {
        let compile = || {
            saltern_worker::compile_pillar(
                &self.loaded.config,
                &self.loaded.resolved,
                &minion.request(&Map::new()),
            )
        };
        let builder = thread::Builder::new().stack_size(saltern_render::STACK_SIZE);
        thread::scope(|scope| {
            builder
                .spawn_scoped(scope, compile)?
                .join()
                .map_err(|_| anyhow!("the renderer panicked"))
        })
    }

    fn with_salt(&self, minion: &Minion) -> Result<BySalt> {
        let (config, host) =
            (&self.loaded.config, self.host.as_ref().with_context(|| format!("this {NO_PYTHON}"))?);
        let arguments =
            saltern_worker::pillar_call(config, &minion.request(&Map::new()), Map::new(), "avoid")?;
        let answer = host.call(&Call::new("pillar", &arguments), config.saltern.python_timeout)?;
        let pillar = answer.field("pillar").as_map().cloned().context("Salt gave no pillar")?;
        let texts = |list: &Value| -> Vec<String> {
            list.as_list().unwrap_or_default().iter().map(python::str).collect()
        };
        let mut failures = texts(pillar.field("_errors"));
        // Without `gpg_decrypt_must_succeed`, Salt serves the ciphertext and reports nothing.
        if answer.field("undecrypted").is_truthy() {
            failures.insert(0, "gpg cannot decrypt a value with the keys in `gpg_keydir`".into());
        }
        Ok(BySalt { pillar, failures, logged: texts(answer.field("errors")) })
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
