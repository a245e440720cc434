//! The SLS files of one environment, and their includes.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use saltern_common::{Map, Value, glob, python};
use saltern_config::yaml::SharedDocument;

use super::Compiler;
use super::cache::{Data, Part, RenderCache};
use super::layer::Layer;
use super::top::Assignment;
use crate::documents::{File, is_reserved};
use crate::error::{Error, Result, unsupported};

const MAX_INCLUDE_DEPTH: usize = 64;

/// One environment, while its files are being rendered.
struct Environment<'a> {
    assignment: &'a Assignment,
    /// Every SLS name in the environment. The files are listed only if a glob needs them.
    names: OnceCell<BTreeSet<String>>,
    cache: RenderCache,
}

struct Include {
    name: String,
    /// The path under which the included data is nested.
    key: Option<String>,
    defaults: Option<Map>,
}

impl Compiler<'_> {
    /// Returns the path and the data of each assigned file.
    pub(super) fn render_environment(
        &mut self,
        assignment: &Assignment,
    ) -> Result<Vec<(String, Layer)>> {
        let mut env =
            Environment { assignment, names: OnceCell::new(), cache: RenderCache::default() };
        let mut names = Vec::new();
        for pattern in &assignment.names {
            if !self.environments.contains(&assignment.environment) {
                self.record_message(format!(
                    "No matching pillar environment for environment '{}' found",
                    assignment.environment
                ));
            }
            let matching = if glob::has_wildcards(pattern) {
                self.matching(&env, pattern)?
            } else {
                Vec::new()
            };
            if matching.is_empty() {
                names.push(pattern.clone());
            } else {
                names.extend(matching);
            }
        }
        let mut files = Vec::new();
        for name in &names {
            if let Some(file) = self.find_sls(&mut env, name)? {
                let data = self.render_sls(&mut env, &file, &Map::new(), 0)?;
                files.push((file.path, env.cache.snapshot(data)));
            }
        }

        // Once the cache is gone, most layers have one owner and need no copy.
        drop(env);
        Ok(files.into_iter().map(|(path, data)| (path, Rc::unwrap_or_clone(data))).collect())
    }

    fn find_sls(&mut self, env: &mut Environment<'_>, name: &str) -> Result<Option<File>> {
        let environment = &env.assignment.environment;
        if !self.has_roots(environment) {
            return Ok(None);
        }
        let file = self.renderer.find(environment, name)?;
        let may_be_missing = || env.assignment.may_be_missing.iter().any(|other| other == name);
        if file.is_none() && !may_be_missing() {
            self.record_message(format!(
                "Specified SLS '{name}' in environment '{environment}' is not available on the \
                 salt master"
            ));
            env.cache.add(name, Layer::default());
        }
        Ok(file)
    }

    fn render_sls(
        &mut self,
        env: &mut Environment<'_>,
        file: &File,
        defaults: &Map,
        depth: usize,
    ) -> Result<Data> {
        let name = &file.sls;
        let (data, identities) = self.own_data(file, defaults)?;
        let includes = data.get("include").cloned();
        let mut own = Layer::new(self.renderer.config, data, &identities);
        let includes = match includes {
            Some(Value::List(includes)) => {
                own.remove("include");
                includes
            }
            Some(_) => {
                self.record_message(format!(
                    "Include Declaration in SLS '{name}' is not formed as a list"
                ));
                Vec::new()
            }
            None => Vec::new(),
        };

        let own = env.cache.add(name, own);
        self.with_includes(env, file, own, &includes, defaults, depth)
            .map_err(|error| error.at(&file.path, None))
    }

    /// Returns a file's data without its includes, and the identities of its maps. A file that
    /// fails counts as empty.
    fn own_data(&mut self, file: &File, defaults: &Map) -> Result<(Map, Vec<usize>)> {
        let name = &file.sls;
        match self.renderer.render_shared(file, defaults) {
            Ok(SharedDocument { value: Value::Map(data), identities }) => {
                return Ok((data, identities));
            }
            Ok(_) => self.record_message(format!("SLS '{name}' does not render to a dictionary")),
            Err(error) => {
                let message = if self.renderer.config.pillar_safe_render_error {
                    format!("Rendering SLS '{name}' failed. Please see master log for details.")
                } else {
                    format!("Rendering SLS '{name}' failed, render error:\n{error}")
                };
                self.record_failure(message, error)?;
            }
        }
        Ok((Map::new(), Vec::new()))
    }

    fn with_includes(
        &mut self,
        env: &mut Environment<'_>,
        file: &File,
        mut own: Data,
        includes: &[Value],
        defaults: &Map,
        depth: usize,
    ) -> Result<Data> {
        if depth > MAX_INCLUDE_DEPTH {
            return unsupported(format!(
                "includes that nest deeper than {MAX_INCLUDE_DEPTH} files"
            ));
        }

        let config = self.renderer.config;
        // As in Salt, one include's defaults carry over to the plain ones after it.
        let mut defaults = defaults.clone();
        let mut beneath = Vec::new();
        for include in includes {
            let include = Include::parse(include)?;
            defaults = include.defaults.unwrap_or(defaults);
            for name in self.included_names(env, file, &include.name)? {
                let Some(data) = self.included_data(env, &name, &defaults, depth)? else {
                    continue;
                };
                let part = Part { data, key: include.key.clone() };
                if config.pillar_includes_override_sls {
                    own = env.cache.merge(own.into(), part, config, &self.renderer.budget)?;
                } else {
                    beneath.push(part);
                }
            }
        }

        let mut beneath = beneath.into_iter();
        let Some(mut under) = beneath.next() else { return Ok(own) };
        for part in beneath {
            under = env.cache.merge(under, part, config, &self.renderer.budget)?.into();
        }
        env.cache.merge(under, own.into(), config, &self.renderer.budget)
    }

    /// Returns the data of an included file, or `None` if there is nothing to merge.
    fn included_data(
        &mut self,
        env: &mut Environment<'_>,
        name: &str,
        defaults: &Map,
        depth: usize,
    ) -> Result<Option<Data>> {
        let data = match env.cache.get(name) {
            Some(data) => data,
            None => match self.find_sls(env, name)? {
                Some(file) => self.render_sls(env, &file, defaults, depth + 1)?,
                None => return Ok(None),
            },
        };
        Ok((!env.cache.is_empty(&data)).then_some(data))
    }

    /// Salt looks for a relative name both from the root and beside the file, and takes all that it
    /// finds.
    fn included_names(
        &self,
        env: &Environment<'_>,
        file: &File,
        name: &str,
    ) -> Result<Vec<String>> {
        let mut names = self.matching(env, &name.trim_start_matches('.').replace('/', "."))?;

        let package = if file.path.ends_with("/init.sls") {
            Some(&*file.sls)
        } else {
            file.sls.rsplit_once('.').map(|(package, _)| package)
        };
        let full_name = match (name.strip_prefix('.'), package) {
            (Some(relative), Some(package)) => format!("{package}.{relative}"),
            (relative, _) => relative.unwrap_or(name).into(),
        };
        names.extend(self.matching(env, &full_name)?);
        Ok(if names.is_empty() { vec![full_name] } else { names })
    }

    /// Returns the SLS names that exist and match `pattern`.
    fn matching(&self, env: &Environment<'_>, pattern: &str) -> Result<Vec<String>> {
        let environment = &env.assignment.environment;
        if !self.has_roots(environment) {
            return Ok(Vec::new());
        }
        if !glob::has_wildcards(pattern) {
            let exists =
                !pattern.contains('/') && self.renderer.find(environment, pattern)?.is_some();
            return Ok(if exists { vec![pattern.into()] } else { Vec::new() });
        }

        let names = match env.names.get() {
            Some(names) => names,
            None => {
                let names = self.list_sls_names(environment)?;
                env.names.get_or_init(|| names)
            }
        };
        Ok(names.iter().filter(|name| glob::matches(pattern, name)).cloned().collect())
    }

    fn list_sls_names(&self, environment: &str) -> Result<BTreeSet<String>> {
        let cannot_list =
            |error| Error::unsupported(format!("a tree that it cannot list: {error}"));
        let paths = self.renderer.source.list(environment).map_err(cannot_list)?;
        let stems = paths
            .iter()
            .filter_map(|path| path.strip_suffix("/init.sls").or(path.strip_suffix(".sls")));
        Ok(stems.map(|stem| stem.replace('/', ".")).collect())
    }
}

impl Include {
    fn parse(entry: &Value) -> Result<Self> {
        if let Value::Text(name) = entry {
            return Ok(Self { name: name.clone(), key: None, defaults: None });
        }
        let Some((Value::Text(name), Value::Map(options))) =
            entry.as_map().and_then(|map| map.first())
        else {
            return unsupported("an include that is neither a name nor a name with options");
        };

        let mut names = options.field("defaults").as_map().into_iter().flat_map(|map| map.keys());
        if let Some(name) = names.find(|name| is_reserved(name)) {
            return unsupported(format!("an include with a default named {}", python::repr(name)));
        }

        match (options.field("key"), options.field("defaults")) {
            (key @ (Value::Nil | Value::Text(_)), defaults @ (Value::Nil | Value::Map(_))) => {
                Ok(Self {
                    name: name.clone(),
                    key: key.as_str().filter(|key| !key.is_empty()).map(Into::into),
                    defaults: Some(defaults.as_map().cloned().unwrap_or_default()),
                })
            }
            _ => {
                unsupported("an include whose `key` is not text, or whose `defaults` is not a map")
            }
        }
    }
}
