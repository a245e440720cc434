//! Top files: which SLS files a minion gets.

use indexmap::{IndexMap, IndexSet};
use saltern_common::target::{MinionView, ParseOptions, Target};
use saltern_common::{Map, Series, Value, python};
use saltern_config::settings::MergeStrategy;

use super::Compiler;
use crate::documents::File;
use crate::error::{Error, Result, unsupported};

/// The SLS names, or globs of them, that a minion gets from one environment.
#[derive(PartialEq, Eq)]
pub(super) struct Assignment {
    pub(super) environment: String,
    pub(super) names: Vec<String>,
    /// The names that `ignore_missing` covers.
    pub(super) may_be_missing: Vec<String>,
}

/// What the top files say about one environment.
#[derive(Default)]
struct Section {
    /// The rules by target. A later top file replaces an earlier one's rule for the same target.
    rules: IndexMap<String, Rule>,
    may_be_missing: Vec<String>,
}

struct Rule {
    file: String,
    matcher: String,
    order: i64,
    names: Vec<String>,
}

impl Compiler<'_> {
    pub(super) fn assignments(&mut self) -> Result<Vec<Assignment>> {
        if self.renderer.has_own_matchers() {
            return unsupported("a top file with the site's own matchers");
        }
        let mut sections = IndexMap::new();
        for (path, top) in self.top_files()? {
            add_rules(&mut sections, &path, top).map_err(|error| error.at(&path, None))?;
        }
        sections.retain(|environment, _| self.pillarenv.is_none_or(|only| only == environment));

        let mut assignments = Vec::new();
        for (environment, Section { mut rules, may_be_missing }) in sections {
            rules.sort_by(|_, a, _, b| a.order.cmp(&b.order));
            let mut names = IndexSet::new();
            for (target, rule) in rules {
                if self.selects(&target, &rule)? {
                    names.extend(rule.names);
                }
            }
            assignments.push(Assignment {
                environment,
                names: names.into_iter().collect(),
                may_be_missing,
            });
        }
        Ok(assignments)
    }

    fn selects(&self, target: &str, rule: &Rule) -> Result<bool> {
        let options = ParseOptions::new(&self.renderer.config.nodegroups);
        match Target::parse(&rule.matcher, &target.into(), options) {
            Ok(parsed) => Ok(parsed.matches(self)),
            Err(saltern_common::target::Error::UnknownNodegroup(name))
                if rule.matcher == "nodegroup" || target == format!("N@{name}") =>
            {
                log::debug!("{}: there is no nodegroup `{name}`, so it matches nobody", rule.file);
                Ok(false)
            }
            Err(error) => {
                Err(Error::unsupported(format!("the target `{target}`: {error}"))
                    .at(&rule.file, None))
            }
        }
    }

    /// Returns the path and the data of each top file, in the order in which Salt reads them.
    fn top_files(&mut self) -> Result<Vec<(String, Map)>> {
        let config = self.renderer.config;
        let reads_one = config.pillar_source_merging_strategy == MergeStrategy::None;
        let only = self.pillarenv.or(reads_one.then(|| self.request.saltenv.unwrap_or("base")));
        let path = config.state_top.trim_start_matches("salt://").trim_start_matches('/');

        let mut tops = Vec::new();
        for environment in self.environments.clone() {
            if only.is_some_and(|only| only != environment) || !self.has_roots(&environment) {
                continue;
            }
            let Some(primary) = self.renderer.read(&environment, path, "")? else { continue };
            let mut top = match self.renderer.render(&primary, &Map::new()) {
                Ok(top) => top_as_map(top, &primary)?,
                Err(error) => {
                    let message =
                        format!("Rendering Primary Top file failed, render error:\n{error}");
                    self.record_failure(message, error)?;
                    // Salt reads no further top file after this failure.
                    break;
                }
            };

            let includes = top.take("include");
            tops.push((primary.path, top));
            tops.extend(self.included_top_files(&environment, &includes)?);
        }
        Ok(tops)
    }

    fn included_top_files(&self, environment: &str, names: &Value) -> Result<Vec<(String, Map)>> {
        let mut files = Vec::new();
        for name in names.as_list().unwrap_or_default() {
            if let Some(file) = self.renderer.find(environment, &python::str(name))? {
                files.push(File { sls: String::new(), ..file });
            }
        }

        let mut tops = Vec::new();
        for file in files {
            let top = self.renderer.render(&file, &Map::new()).map_err(Error::into_unsupported)?;
            let mut top = top_as_map(top, &file)?;
            // Only the primary top file can include others.
            top.take("include");
            tops.push((file.path, top));
        }
        Ok(tops)
    }
}

fn top_as_map(top: Value, file: &File) -> Result<Map> {
    top.into_map()
        .ok_or_else(|| Error::unsupported("a top file that is not a map").at(&file.path, None))
}

fn add_rules(sections: &mut IndexMap<String, Section>, file: &str, top: Map) -> Result<()> {
    for (environment, targets) in top {
        let (Value::Text(environment), Value::Map(targets)) = (environment, targets) else {
            return unsupported(
                "a top file in which an environment is not a name with a map of targets",
            );
        };
        for (target, items) in targets {
            let items = if items == Map::new().into() { Value::List(Vec::new()) } else { items };
            let (Value::Text(target), Value::List(items)) = (target, items) else {
                return unsupported(
                    "a top file in which a target is not text with a list of SLS names",
                );
            };

            let option = |name| items.iter().rev().find_map(|item| item.as_map()?.get(name));
            let rule = Rule {
                file: file.into(),
                matcher: option("match").map_or("compound".into(), python::str),
                order: option("order")
                    .and_then(|order| python::str(order).trim().parse().ok())
                    .unwrap_or(0),
                names: items.iter().filter_map(Value::as_str).map(Into::into).collect(),
            };

            let section = sections.entry(environment.clone()).or_default();
            if items.iter().any(|item| item.field("ignore_missing").is_truthy()) {
                section.may_be_missing.extend(rule.names.clone());
            }
            section.rules.insert(target, rule);
        }
    }
    Ok(())
}

impl MinionView for Compiler<'_> {
    fn id(&self) -> &str {
        self.request.minion.as_str()
    }

    fn grains(&self) -> &Value {
        self.request.grains
    }

    /// A minion has no pillar yet. Salt 3006 matches against the setting `ext_pillar` in its place.
    fn pillar(&self) -> &Value {
        match self.renderer.config.saltern.salt_version {
            Series::V3006 => self.renderer.salt.settings.field("ext_pillar"),
            Series::V3008 => &Value::Nil,
        }
    }
}
