//! A minion's pillar: the files that the top files assign to it, merged.

mod top;
mod tree;

use saltern_common::{Map, MinionId, Value, map};
use saltern_config::Config;
use saltern_config::settings::MergeStrategy;

use crate::FileSource;
use crate::error::{Error, Result};
use crate::jinja::{Budget, Salt};
use crate::sls::Renderer;

pub struct Request<'a> {
    pub minion: &'a MinionId,
    pub grains: &'a Value,
    pub saltenv: Option<&'a str>,
    pub pillarenv: Option<&'a str>,
    /// From `pillar=` on the command line. It wins over the files.
    pub overrides: &'a Map,
}

#[derive(Debug, Default)]
pub struct Compiled {
    /// With `_errors` if anything failed, which makes a minion refuse to run states.
    pub pillar: Map,
    /// The reasons in full, for the operator.
    pub failures: Vec<Error>,
}

/// `settings` is what templates see as `opts`.
pub fn compile(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    request: &Request<'_>,
) -> Compiled {
    let saltenv = request.saltenv.or(config.saltenv.as_deref());
    let by_default =
        if config.pillarenv_from_saltenv { request.saltenv } else { config.pillarenv.as_deref() };
    let pillarenv = request.pillarenv.or(by_default);
    let own_opts = map! { "id" => request.minion, "minion_id" => request.minion, "saltenv" => saltenv, "pillarenv" => pillarenv };
    let salt = Salt { grains: request.grains, settings, own_opts };
    let mut compiler = Compiler {
        renderer: Renderer { config, source, salt, budget: Budget::new() },
        request,
        environments: environments(config, pillarenv.or(saltenv).unwrap_or("base")),
        pillarenv,
        messages: Vec::new(),
        failures: Vec::new(),
    };
    match compiler.compile() {
        Ok(pillar) => Compiled { pillar, failures: compiler.failures },
        // The rest may depend on what is missing, so none of it can be vouched for.
        Err(error) => Compiled {
            pillar: map! { "_errors" => Value::from_iter([error.to_string()]) },
            failures: vec![error],
        },
    }
}

/// `base` first. `__env__` stands in for the environment that was asked for, and for no other.
fn environments(config: &Config, wanted: &str) -> Vec<String> {
    let named =
        config.pillar_roots.environments().filter(|name| !matches!(*name, "base" | "__env__"));
    let mut names: Vec<String> = ["base"].into_iter().chain(named).map(Into::into).collect();
    if !names.iter().any(|name| name == wanted) && config.pillar_roots.of(wanted).is_some() {
        names.push(wanted.into());
    }
    names
}

struct Compiler<'a> {
    renderer: Renderer<'a>,
    request: &'a Request<'a>,
    environments: Vec<String>,
    pillarenv: Option<&'a str>,
    /// What the minion is told, in `_errors`.
    messages: Vec<String>,
    failures: Vec<Error>,
}

impl Compiler<'_> {
    fn compile(&mut self) -> Result<Map> {
        let config = self.renderer.config;
        let mut assigned = self.assignments()?;
        let top_messages = std::mem::take(&mut self.messages);
        assigned.sort_by_key(|each| {
            config.env_order.iter().position(|name| *name == each.environment).unwrap_or(usize::MAX)
        });
        let mut pillar = self.request.overrides.clone();
        for assignment in &assigned {
            for data in self.render_environment(assignment)? {
                merge(config, &mut pillar, data);
            }
        }
        merge(config, &mut pillar, self.request.overrides.clone());
        self.messages.extend(top_messages);
        if !self.messages.is_empty() {
            pillar.set("_errors", self.messages.iter().collect::<Value>());
        }
        Ok(pillar)
    }

    /// Whether an environment has directories, by name or through `__env__`.
    fn has_roots(&self, environment: &str) -> bool {
        let roots = &self.renderer.config.pillar_roots;
        let wanted =
            self.pillarenv.or(self.renderer.salt.own_opts.text("saltenv")).unwrap_or("base");
        match roots.named(environment) {
            Some(dirs) => !dirs.is_empty() && environment != "__env__",
            None => {
                environment == wanted && roots.of(environment).is_some_and(|dirs| !dirs.is_empty())
            }
        }
    }

    /// Notes a failure that Salt would have too, and goes on as Salt does.
    fn fail(&mut self, message: String, error: Error) -> Result<()> {
        if error.outside {
            return Err(error);
        }
        self.messages.push(message);
        self.failures.push(error);
        Ok(())
    }

    fn complain(&mut self, message: String) {
        self.failures.push(Error::new(&message));
        self.messages.push(message);
    }
}

fn merge(config: &Config, pillar: &mut Map, data: Map) {
    match config.pillar_source_merging_strategy {
        MergeStrategy::Recurse => pillar.merge(data, config.pillar_merge_lists),
        MergeStrategy::None => pillar.merge(data, false),
        MergeStrategy::Overwrite => pillar.extend(data),
    }
}
