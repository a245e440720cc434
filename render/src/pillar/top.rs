//! Top files: which SLS files a minion gets.

use std::collections::VecDeque;

use indexmap::IndexMap;
use saltern_common::target::{Dialect, Subject, Target};
use saltern_common::{Map, Series, Value, python};
use saltern_config::settings::MergeStrategy;

use super::Compiler;
use crate::error::{Error, Result, outside};
use crate::sls::File;

/// The SLS names, or globs of them, that a minion gets from one environment.
pub(super) struct Assignment {
    pub(super) environment: String,
    pub(super) names: Vec<String>,
    pub(super) may_be_missing: Vec<String>,
}

#[derive(Default)]
struct Section {
    /// By target. A later top file replaces an earlier one's rule for the same target.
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
        let mut sections = IndexMap::new();
        for (path, top) in self.top_files()? {
            add_rules(&mut sections, &path, top).map_err(|error| error.at(&path, None))?;
        }
        sections.retain(|environment, _| self.pillarenv.is_none_or(|only| only == environment));
        let mut assignments = Vec::new();
        for (environment, Section { mut rules, may_be_missing }) in sections {
            rules.sort_by(|_, a, _, b| a.order.cmp(&b.order));
            let mut names = indexmap::IndexSet::new();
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
        let dialect = Dialect::new(&self.renderer.config.nodegroups);
        match Target::parse(&rule.matcher, &target.into(), dialect) {
            Ok(parsed) => Ok(parsed.matches(self)),
            Err(saltern_common::target::Error::UnknownNodegroup(name))
                if rule.matcher == "nodegroup" || target == format!("N@{name}") =>
            {
                log::debug!("{}: there is no nodegroup `{name}`, so it matches nobody", rule.file);
                Ok(false)
            }
            Err(error) => {
                Err(Error::outside(format!("the target `{target}`: {error}")).at(&rule.file, None))
            }
        }
    }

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
            let mut waiting = VecDeque::from_iter(self.renderer.read(&environment, path, "")?);
            let mut is_primary = true;
            while let Some(file) = waiting.pop_front() {
                let mut top = match self.renderer.render(&file, &Map::new()) {
                    Ok(top) => top.into_map().ok_or_else(|| {
                        Error::outside("a top file that is not a map").at(&file.path, None)
                    })?,
                    Err(error) if is_primary => {
                        // Salt reads no further top file after this.
                        self.fail(
                            format!("Rendering Primary Top file failed, render error:\n{error}"),
                            error,
                        )?;
                        return Ok(tops);
                    }
                    Err(error) => return Err(Error { outside: true, ..error }),
                };
                // Only the primary top file can include others.
                let included = top.take("include");
                for name in included.as_list().filter(|_| is_primary).unwrap_or_default() {
                    let found = self.renderer.find(&environment, &python::str(name))?;
                    waiting.extend(found.map(|file| File { sls: String::new(), ..file }));
                }
                tops.push((file.path, top));
                is_primary = false;
            }
        }
        Ok(tops)
    }
}

fn add_rules(sections: &mut IndexMap<String, Section>, file: &str, top: Map) -> Result<()> {
    for (environment, targets) in top {
        let (Value::Text(environment), Value::Map(targets)) = (environment, targets) else {
            return outside(
                "a top file in which an environment is not a name with a map of targets",
            );
        };
        for (target, items) in targets {
            let (Value::Text(target), Value::List(items)) = (target, items) else {
                return outside(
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

impl Subject for Compiler<'_> {
    fn id(&self) -> &str {
        self.request.minion.as_str()
    }

    fn grains(&self) -> &Value {
        self.request.grains
    }

    /// There is none yet. 3006 matches against the setting `ext_pillar` in its place.
    fn pillar(&self) -> &Value {
        match self.renderer.config.saltern.salt_version {
            Series::V3006 => self.renderer.salt.settings.field("ext_pillar"),
            Series::V3008 => &Value::Nil,
        }
    }
}
