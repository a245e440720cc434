//! A minion's pillar: the files that the top files assign to it, merged.

mod cache;
mod external;
mod graph;
mod includes;
mod layer;
#[cfg(test)]
mod tests;
mod top;

use saltern_common::{Map, MinionId, Value, map};
use saltern_config::{Config, plugins};

use self::layer::Layer;
pub use self::layer::merge;
use crate::error::{Error, Result, unsupported};
use crate::helpers::{Helpers, NoHelpers};
use crate::jinja::{Renderer, Salt};
use crate::pieces::{self, Pieces};
use crate::{FileSource, gpg};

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
    compile_with_helpers(config, settings, local, git, request, &NoHelpers)
}

/// Does as [`compile_with_git`], and has `helpers` do the pieces that would be refused.
pub fn compile_with_helpers(
    config: &Config,
    settings: &Map,
    local: &dyn FileSource,
    git: &[Vec<&dyn FileSource>],
    request: &Request<'_>,
    helpers: &dyn Helpers,
) -> Compiled {
    let mut compiler = Compiler::new(config, settings, local, request).with_helpers(helpers, 0);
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
    /// The messages about the top files, which come after the others.
    top_messages: Vec<String>,
    /// The messages about external pillars that do not load, which come last of all.
    missing: Vec<String>,
    failures: Vec<Error>,
    git_has_stand_ins: bool,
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
            renderer: Renderer::new(config, source, salt),
            request,
            environments: environments.map(Into::into).collect(),
            pillarenv,
            messages: Vec::new(),
            top_messages: Vec::new(),
            missing: Vec::new(),
            failures: Vec::new(),
            git_has_stand_ins: false,
        }
    }

    /// `tree` is the number by which Python knows these files.
    fn with_helpers(mut self, helpers: &'a dyn Helpers, tree: u32) -> Self {
        self.renderer.helpers = helpers;
        self.renderer.pieces = Pieces::new(helpers, tree);
        self
    }

    fn compile(&mut self, git: &[Vec<&dyn FileSource>]) -> Result<Map> {
        self.check_strategy()?;
        // Salt then shows the overrides to the templates, as `pillar`.
        let is_ext_first = self.renderer.salt.settings.field("ext_pillar_first").is_truthy();
        if is_ext_first && !self.request.overrides.is_empty() {
            return unsupported("`pillar=` with `ext_pillar_first`");
        }
        let from_files = self.render_files()?;
        let mut pillar = self.add_external(from_files, git)?;
        self.add_messages(&mut pillar);

        let mut pillar =
            self.merged(pillar, self.overrides())?.into_map(&self.renderer.budget)?.into();
        if self.has_stand_ins() {
            let decrypts = self.renderer.salt.settings.field("decrypt_pillar").is_truthy();
            if decrypts && gpg::is_in_stand_in(&pillar) {
                return unsupported("`decrypt_pillar` of bytes or a tuple");
            }
            pillar = pieces::resolve_stand_ins(pillar);
        }
        self.decrypt_pillar(&mut pillar)?;
        for message in std::mem::take(&mut self.missing) {
            self.record_message(message);
        }

        let mut pillar = pillar.into_map().unwrap_or_default();
        if !self.messages.is_empty() {
            let earlier = pillar.field("_errors").as_list().unwrap_or_default().iter().cloned();
            let all: Value = earlier.chain(self.messages.iter().map(Value::from)).collect();
            pillar.set("_errors", all);
        }
        Ok(pillar)
    }

    fn has_stand_ins(&self) -> bool {
        self.renderer.pieces.has_stand_ins() || self.git_has_stand_ins
    }

    fn decrypt_pillar(&mut self, pillar: &mut Value) -> Result<()> {
        let Some(paths) = plugins::gpg_paths(self.renderer.salt.settings) else {
            return unsupported("`decrypt_pillar` with a renderer other than `gpg`");
        };
        if paths.is_empty() {
            return Ok(());
        }
        self.renderer.check_gpg(pillar.as_map().unwrap_or(&Map::new()))?;
        let before = pillar.clone();
        for path in paths {
            if let Err(error) = self.renderer.decrypt_path(pillar, &path) {
                let message = format!("Failed to decrypt pillar key '{path}': {}", error.cause);
                self.record_failure(message.clone(), Error { cause: message, ..error })?;
            }
        }
        gpg::check_aliases(&before, pillar)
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

    fn render_files(&mut self) -> Result<Layer> {
        let config = self.renderer.config;
        let mut assigned = self.assignments()?;
        if self.renderer.pieces.has_diverged() {
            return unsupported("a top file that changes `grains`, `pillar` or `opts`");
        }
        self.top_messages = std::mem::take(&mut self.messages);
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
        let Some(mut added) = self.renderer.pieces.take_added() else { return Ok(pillar) };
        let rendered = pillar.clone().into_map(&self.renderer.budget)?;
        added.retain(|key, _| !rendered.contains_key(key));
        self.merged(Layer::Tree(added), pillar)
    }

    /// Moves the messages so far into `_errors`.
    fn add_messages(&mut self, pillar: &mut Layer) {
        self.messages.append(&mut self.top_messages);
        if !self.messages.is_empty() {
            pillar.set("_errors", self.messages.drain(..).collect());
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
