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

impl<'a> Request<'a> {
    /// `saltenv` and `pillarenv`, with the master's settings for what the minion leaves out.
    pub fn environments(&self, config: &'a Config) -> (Option<&'a str>, Option<&'a str>) {
        let by_default =
            if config.pillarenv_from_saltenv { self.saltenv } else { config.pillarenv.as_deref() };
        (self.saltenv.or(config.saltenv.as_deref()), self.pillarenv.or(by_default))
    }
}

#[derive(Debug, Default)]
pub struct Compiled {
    /// With `_errors` if anything failed, which makes a minion refuse to run states.
    pub pillar: Map,
    /// The reasons in full, for the operator.
    pub failures: Vec<Error>,
}

impl Compiled {
    pub fn refused(cause: String) -> Self {
        Error { outside: true, ..Error::new(cause) }.into()
    }

    pub fn is_refused(&self) -> bool {
        self.failures.iter().any(|failure| failure.outside)
    }
}

/// The rest of a pillar may depend on what is missing, so none of it can be vouched for.
impl From<Error> for Compiled {
    fn from(error: Error) -> Self {
        Self {
            pillar: map! { "_errors" => Value::from_iter([error.to_string()]) },
            failures: vec![error],
        }
    }
}

/// `settings` is what templates see as `opts`.
pub fn compile(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    request: &Request<'_>,
) -> Compiled {
    let (saltenv, pillarenv) = request.environments(config);
    let own_opts = map! { "id" => request.minion, "minion_id" => request.minion, "saltenv" => saltenv, "pillarenv" => pillarenv };
    let salt = Salt { grains: Some(request.grains), settings, own_opts };
    let mut compiler = Compiler {
        renderer: Renderer { config, source, salt, budget: Budget::new(), guard: None },
        request,
        environments: ["base"]
            .into_iter()
            .chain(
                source
                    .environments()
                    .into_iter()
                    .map(|(name, _)| name)
                    .filter(|name| *name != "base"),
            )
            .map(Into::into)
            .collect(),
        pillarenv,
        messages: Vec::new(),
        failures: Vec::new(),
    };
    match compiler.compile() {
        Ok(pillar) => Compiled { pillar, failures: compiler.failures },
        Err(error) => error.into(),
    }
}

struct Compiler<'a> {
    renderer: Renderer<'a>,
    request: &'a Request<'a>,
    /// `base` first.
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

    fn has_roots(&self, environment: &str) -> bool {
        self.renderer.source.environments().contains(&(environment, true))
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

/// By `pillar_source_merging_strategy`.
pub fn merge(config: &Config, pillar: &mut Map, data: Map) {
    match config.pillar_source_merging_strategy {
        MergeStrategy::Recurse | MergeStrategy::Aggregate => {
            pillar.merge(data, config.pillar_merge_lists)
        }
        MergeStrategy::None => pillar.merge(data, false),
        MergeStrategy::Overwrite => pillar.extend(data),
    }
}
