//! What `saltern check` says about top files that name what is not there.
//!
//! Only plain YAML is judged, since what a template names depends on the minion.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;

use saltern_common::{Map, Value, glob, python};
use saltern_config::settings::{Backend, MergeStrategy, Roots};
use saltern_config::{Loaded, Problem, Report, yaml};
use saltern_render::{FileSource, Syntax};

use crate::files::{Root, Tree, confine};
use crate::syntax_review::read_source;

/// Returns a warning for each SLS and each environment that a top file names, and that is missing.
pub fn review_top_files(loaded: &Loaded) -> Report {
    let config = &loaded.config;
    let mut warnings = Review::new(loaded, TopKind::Pillar).run();
    // To read a git remote is to write a checkout, and what was last fetched may be out of date.
    if config.fileserver_backend.contains(&Backend::Roots)
        && config.git.files.is_empty()
        && config.plugins.file_backends.is_empty()
    {
        warnings.extend(Review::new(loaded, TopKind::States).run());
    }
    Report { errors: Vec::new(), warnings }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TopKind {
    Pillar,
    States,
}

struct Review<'a> {
    loaded: &'a Loaded,
    kind: TopKind,
    setting: &'static str,
    roots: &'a Roots,
    /// The SLS names of each environment in which a glob has been tried.
    listed: HashMap<String, Vec<String>>,
}

struct Top {
    path: PathBuf,
    /// The environment in whose roots the file is.
    environment: String,
    source: String,
    sections: Map,
    lines: yaml::Lines,
}

/// An SLS name, or a glob of them, under one target.
struct Mention<'a> {
    top: &'a Top,
    environment: &'a str,
    target: String,
    name: &'a str,
    may_be_missing: bool,
}

impl<'a> Review<'a> {
    fn new(loaded: &'a Loaded, kind: TopKind) -> Self {
        let (setting, roots) = match kind {
            TopKind::Pillar => ("pillar_roots", &loaded.config.pillar_roots),
            TopKind::States => ("file_roots", &loaded.config.file_roots),
        };
        Self { loaded, kind, setting, roots, listed: HashMap::new() }
    }

    fn run(mut self) -> Vec<Problem> {
        let tops = self.tops();
        let mut mentions: Vec<_> = tops.iter().flat_map(Top::mentions).collect();
        mentions.retain(|mention| self.is_in_effect(mention));
        // `ignore_missing` under one target holds for the whole environment, and only in pillar.
        let excused: BTreeSet<_> = mentions
            .iter()
            .filter(|mention| mention.may_be_missing && self.kind == TopKind::Pillar)
            .map(|mention| (mention.environment, mention.name))
            .collect();
        let mut warnings = Vec::new();
        for mention in &mentions {
            let is_excused = excused.contains(&(mention.environment, mention.name));
            let warning = match self.roots.of(mention.environment) {
                None if mention.environment != "base" => self.unknown_environment(mention),
                Some(dirs) if !dirs.is_empty() && !is_excused && self.is_missing(mention) => {
                    self.missing_sls(mention)
                }
                _ => continue,
            };
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        warnings
    }

    /// Returns the top file of each environment, and those that it includes by name.
    fn tops(&self) -> Vec<Top> {
        let name = self.loaded.config.state_top.trim_start_matches("salt://");
        let named = self.roots.environments().filter(|environment| *environment != "__env__");
        let mut tops = Vec::new();
        for environment in BTreeSet::from_iter(named.chain(["base"])) {
            let read = |found: io::Result<Option<PathBuf>>| {
                Top::read(self.loaded, environment, found.ok()??)
            };
            let Some(mut top) = read(self.find(environment, name.trim_start_matches('/'))) else {
                continue;
            };
            let included = top.sections.take("include");
            tops.push(top);
            for name in included.as_list().unwrap_or_default() {
                tops.extend(read(self.find_sls(environment, &python::str(name))));
            }
        }
        tops
    }

    /// Whether the settings let this top file speak for that environment.
    fn is_in_effect(&self, mention: &Mention<'_>) -> bool {
        let config = &self.loaded.config;
        let home = mention.top.environment.as_str();
        let is_own = home == mention.environment;
        // Whether `__env__` stands for another environment depends on what the minion asks for.
        let is_dynamic = self.roots.named(mention.environment).is_none()
            && self.roots.of(mention.environment).is_some();
        if is_dynamic && !is_own {
            return false;
        }
        match self.kind {
            TopKind::Pillar => {
                let reads_one = config.pillarenv.is_some()
                    || config.pillarenv_from_saltenv
                    || config.pillar_source_merging_strategy == MergeStrategy::None;
                is_own || !reads_one
            }
            TopKind::States if config.state_top_saltenv.is_truthy() => {
                python::str(&config.state_top_saltenv) == home
            }
            TopKind::States => {
                let merges = config.top_file_merging_strategy.as_str() != Some("same");
                is_own || (home == "base" && merges)
            }
        }
    }

    /// What cannot be examined does not count as missing.
    fn is_missing(&mut self, mention: &Mention<'_>) -> bool {
        let Mention { environment, name, .. } = *mention;
        if !matches!(self.find_sls(environment, name), Ok(None)) {
            return false;
        }
        if !glob::has_wildcards(name) {
            return true;
        }
        if !self.listed.contains_key(environment) {
            let Ok(names) = self.list(environment) else { return false };
            self.listed.insert(environment.into(), names);
        }
        !self.listed[environment].iter().any(|known| glob::matches(name, known))
    }

    fn roots_of(&self, environment: &str) -> Vec<Root> {
        let dirs = self.roots.of(environment).unwrap_or_default();
        dirs.into_iter().map(Root::plain).collect()
    }

    fn find(&self, environment: &str, path: &str) -> io::Result<Option<PathBuf>> {
        let Some(path) = confine(path) else { return Ok(None) };
        let found = self.roots_of(environment).iter().find_map(|root| root.find(&path).transpose());
        Ok(found.transpose()?.map(|file| file.path))
    }

    fn find_sls(&self, environment: &str, name: &str) -> io::Result<Option<PathBuf>> {
        let stem = name.replace('.', "/");
        match self.find(environment, &format!("{stem}.sls"))? {
            None => self.find(environment, &format!("{stem}/init.sls")),
            found => Ok(found),
        }
    }

    fn list(&self, environment: &str) -> io::Result<Vec<String>> {
        let environments = vec![(environment.into(), self.roots_of(environment))];
        let paths = Tree { config: &self.loaded.config, environments }.list(environment)?;
        let stems = paths
            .iter()
            .filter_map(|path| path.strip_suffix("/init.sls").or(path.strip_suffix(".sls")));
        Ok(stems.map(|stem| stem.replace('/', ".")).collect())
    }

    fn unknown_environment(&self, mention: &Mention<'_>) -> Problem {
        let Mention { top, environment, .. } = *mention;
        let line = top.lines.get(&vec![environment.to_owned()]).copied();
        let message = format!(
            "`{}` has no environment `{environment}`; add it there, or correct the name",
            self.setting
        );
        Problem::at(&top.path, line, message)
    }

    fn missing_sls(&self, mention: &Mention<'_>) -> Problem {
        let Mention { top, environment, name, .. } = *mention;
        let stem = name.replace('.', "/");
        let (fault, remedy) = if glob::has_wildcards(name) {
            (format!("no SLS matches `{name}`"), "add one".into())
        } else {
            (format!("there is no SLS `{name}`"), format!("add {stem}.sls or {stem}/init.sls"))
        };
        let affected = if self.kind == TopKind::Pillar { "pillar" } else { "highstate" };
        let message = format!(
            "{fault} in `{environment}`, so the {affected} of each minion that `{}` matches will \
            fail; {remedy} under `{}`, or correct the name",
            mention.target, self.setting
        );
        Problem::at(&top.path, mention.line(), message)
    }
}

impl Top {
    fn read(loaded: &Loaded, environment: &str, path: PathBuf) -> Option<Self> {
        let (Syntax::Yaml, source) = read_source(loaded, &path)? else { return None };
        let (document, lines) = yaml::parse_with_lines(&source).ok()?;
        let sections = document.into_map()?;
        Some(Self { path, environment: environment.into(), source, sections, lines })
    }

    fn mentions(&self) -> Vec<Mention<'_>> {
        let mut mentions = Vec::new();
        for (environment, targets) in self.sections.iter() {
            let (Value::Text(environment), Value::Map(targets)) = (environment, targets) else {
                continue;
            };
            for (target, items) in targets.iter() {
                let items = items.as_list().unwrap_or_default();
                let may_be_missing =
                    items.iter().any(|item| item.field("ignore_missing").is_truthy());
                for name in items.iter().filter_map(Value::as_str) {
                    let target = python::str(target);
                    mentions.push(Mention { top: self, environment, target, name, may_be_missing });
                }
            }
        }
        mentions
    }
}

impl Mention<'_> {
    /// The parser keeps no line for an item of a list, so the name is looked for below its target.
    fn line(&self) -> Option<usize> {
        let start = *self.top.lines.get(&vec![self.environment.to_owned(), self.target.clone()])?;
        let has_name = |text: &str| {
            let code = text.split('#').next().unwrap_or_default();
            let items = code.rsplit(':').next().unwrap_or_default();
            items.split([' ', ',', '[', ']', '\'', '"']).any(|word| word == self.name)
        };
        let offset = self.top.source.lines().skip(start.saturating_sub(1)).position(has_name);
        Some(start + offset.unwrap_or(0))
    }
}
