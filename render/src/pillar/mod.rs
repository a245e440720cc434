//! A minion's pillar: the files that the top files assign to it, merged.

mod cache;
mod graph;
mod includes;
mod layer;
#[cfg(test)]
mod tests;
mod top;

use saltern_common::{Map, MinionId, Value, map};
use saltern_config::Config;

use self::layer::Layer;
pub use self::layer::merge;
use crate::FileSource;
use crate::error::{Error, Result, unsupported};
use crate::jinja::{Budget, Salt};
use crate::sls::Renderer;

/// The minion whose pillar is wanted, and the options that it sent.
pub struct Request<'a> {
    pub minion: &'a MinionId,
    pub grains: &'a Value,
    pub saltenv: Option<&'a str>,
    pub pillarenv: Option<&'a str>,
    /// The data of `pillar=` on the command line, which wins over the files.
    pub overrides: &'a Map,
}

impl<'a> Request<'a> {
    /// Returns `saltenv` and `pillarenv`, with the master's settings for what the minion leaves
    /// out.
    pub fn environments(&self, config: &'a Config) -> (Option<&'a str>, Option<&'a str>) {
        let by_default =
            if config.pillarenv_from_saltenv { self.saltenv } else { config.pillarenv.as_deref() };
        (self.saltenv.or(config.saltenv.as_deref()), self.pillarenv.or(by_default))
    }
}

/// A compiled pillar, and what went wrong on the way.
#[derive(Debug, Default)]
pub struct Compiled {
    /// The pillar. It has `_errors` if anything failed, which makes a minion refuse to run states.
    pub pillar: Map,
    /// The reasons in full, for the operator.
    pub failures: Vec<Error>,
}

impl Compiled {
    /// Makes the result for a pillar that only Salt can compile.
    pub fn refused(cause: String) -> Self {
        Error::new(cause).into_unsupported().into()
    }

    /// Whether only Salt can compile this pillar.
    pub fn is_refused(&self) -> bool {
        self.failures.iter().any(|failure| failure.outside)
    }
}

/// The rest of a pillar may depend on the part that failed, so the result holds only the error.
impl From<Error> for Compiled {
    fn from(error: Error) -> Self {
        Self {
            pillar: map! { "_errors" => Value::from_iter([error.to_string()]) },
            failures: vec![error],
        }
    }
}

/// Compiles a minion's pillar from `source`. Templates see `settings` as `opts`.
pub fn compile(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    request: &Request<'_>,
) -> Compiled {
    compile_with_git(config, settings, source, &[], request)
}

/// Compiles a minion's pillar from `local`, and then from `git`. That has the trees of each `git`
/// entry in `ext_pillar`, and each tree has one environment.
pub fn compile_with_git(
    config: &Config,
    settings: &Map,
    local: &dyn FileSource,
    git: &[Vec<&dyn FileSource>],
    request: &Request<'_>,
) -> Compiled {
    let mut compiler = Compiler::new(config, settings, local, request);
    match compiler.compile(git) {
        Ok(pillar) => Compiled { pillar, failures: compiler.failures },
        Err(error) => error.into(),
    }
}

/// The SLS files that the top files assign to a minion, for comparing.
#[derive(PartialEq, Eq)]
pub struct TopMatches(Vec<top::Assignment>);

/// Renders only the top files. Returns `None` if any of them fails.
pub fn top_matches(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    request: &Request<'_>,
) -> Option<TopMatches> {
    let mut compiler = Compiler::new(config, settings, source, request);
    let assignments = compiler.assignments().ok()?;
    compiler.failures.is_empty().then_some(TopMatches(assignments))
}

struct Compiler<'a> {
    renderer: Renderer<'a>,
    request: &'a Request<'a>,
    /// The names of all environments, with `base` first.
    environments: Vec<String>,
    pillarenv: Option<&'a str>,
    /// What the minion is told, in `_errors`.
    messages: Vec<String>,
    failures: Vec<Error>,
}

impl<'a> Compiler<'a> {
    fn new(
        config: &'a Config,
        settings: &'a Map,
        source: &'a dyn FileSource,
        request: &'a Request<'a>,
    ) -> Self {
        let (saltenv, pillarenv) = request.environments(config);
        let own_opts = map! {
            "id" => request.minion,
            "minion_id" => request.minion,
            "saltenv" => saltenv,
            "pillarenv" => pillarenv,
        };
        let salt = Salt { grains: Some(request.grains), settings, own_opts };

        let others = source.environments().into_iter().map(|(name, _)| name);
        let environments = ["base"].into_iter().chain(others.filter(|name| *name != "base"));
        Self {
            renderer: Renderer { config, source, salt, budget: Budget::new(), guard: None },
            request,
            environments: environments.map(Into::into).collect(),
            pillarenv,
            messages: Vec::new(),
            failures: Vec::new(),
        }
    }

    fn compile(&mut self, git: &[Vec<&dyn FileSource>]) -> Result<Map> {
        self.check_strategy()?;
        let mut pillar = self.render_files()?;
        pillar = self.merged(pillar, self.overrides())?;

        for trees in git {
            let mut from_git = Layer::default();
            for tree in trees {
                let part = self.compile_git_tree(*tree)?;
                from_git = self.merged(from_git, part)?;
            }
            pillar = self.merged(pillar, from_git)?;
        }

        self.add_messages(&mut pillar);
        self.merged(pillar, self.overrides())?.into_map(&self.renderer.budget)
    }

    /// Under `smart`, the default renderer decides how all files merge, whichever they name.
    fn check_strategy(&self) -> Result<()> {
        let renderer = &self.renderer.config.renderer;
        let strategy = self.renderer.salt.settings.text("pillar_source_merging_strategy");
        if strategy == Some("smart") && renderer.contains("yamlex") {
            return unsupported("the merging of `yamlex`");
        }
        Ok(())
    }

    fn compile_git_tree(&mut self, tree: &dyn FileSource) -> Result<Layer> {
        let request = Request {
            saltenv: tree.environments().first().map(|(name, _)| *name),
            pillarenv: self.pillarenv,
            overrides: &Map::new(),
            ..*self.request
        };
        let settings = self.renderer.salt.settings;
        let mut compiler = Compiler::new(self.renderer.config, settings, tree, &request);

        let mut part = compiler.render_files()?;
        compiler.add_messages(&mut part);
        self.failures.append(&mut compiler.failures);
        Ok(part)
    }

    fn render_files(&mut self) -> Result<Layer> {
        let config = self.renderer.config;
        let mut assigned = self.assignments()?;
        let top_messages = std::mem::take(&mut self.messages);
        assigned.sort_by_key(|assignment| {
            let place = config.env_order.iter().position(|name| *name == assignment.environment);
            place.unwrap_or(usize::MAX)
        });
        let mut pillar = self.overrides();
        for assignment in &assigned {
            for (path, data) in self.render_environment(assignment)? {
                pillar = self.merged(pillar, data).map_err(|error| error.at(&path, None))?;
            }
        }
        self.messages.extend(top_messages);
        Ok(pillar)
    }

    fn add_messages(&self, pillar: &mut Layer) {
        if !self.messages.is_empty() {
            pillar.set("_errors", self.messages.iter().collect());
        }
    }

    fn overrides(&self) -> Layer {
        Layer::Tree(self.request.overrides.clone())
    }

    fn merged(&self, under: Layer, over: Layer) -> Result<Layer> {
        under.merged(over, self.renderer.config, &self.renderer.budget)
    }

    fn has_roots(&self, environment: &str) -> bool {
        self.renderer.source.environments().contains(&(environment, true))
    }

    /// Records a failure that Salt would have too, and goes on as Salt does. A refusal ends the
    /// compilation.
    fn record_failure(&mut self, message: String, error: Error) -> Result<()> {
        if error.outside {
            return Err(error);
        }
        self.messages.push(message);
        self.failures.push(error);
        Ok(())
    }

    /// Records a failure for which the minion and the operator get the same message.
    fn record_message(&mut self, message: String) {
        self.failures.push(Error::new(&message));
        self.messages.push(message);
    }
}
