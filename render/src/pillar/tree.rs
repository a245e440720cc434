//! The SLS files of one environment, and their includes.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use saltern_common::{Map, Value, glob, map};

use super::top::Assignment;
use super::{Compiler, merge};
use crate::error::{Error, Result, outside};
use crate::sls::File;

const MAX_INCLUDE_DEPTH: usize = 64;

struct Tree<'a> {
    assignment: &'a Assignment,
    /// Every SLS name that there is. Listed only if a glob needs it.
    names: OnceCell<BTreeSet<String>>,
    /// Each file's own data. Salt renders a file for its first include, and reuses that.
    rendered: HashMap<String, Rc<Map>>,
}

struct Include {
    name: String,
    /// Nests the included data under this path.
    key: Option<String>,
    defaults: Option<Map>,
}

impl Compiler<'_> {
    pub(super) fn render_environment(&mut self, assignment: &Assignment) -> Result<Vec<Map>> {
        let mut tree = Tree { assignment, names: OnceCell::new(), rendered: HashMap::new() };
        let mut names = Vec::new();
        for pattern in &assignment.names {
            if !self.environments.contains(&assignment.environment) {
                self.complain(format!(
                    "No matching pillar environment for environment '{}' found",
                    assignment.environment
                ));
            }
            let matching = if glob::has_wildcards(pattern) {
                self.matching(&tree, pattern)?
            } else {
                Vec::new()
            };
            names.extend(if matching.is_empty() { vec![pattern.clone()] } else { matching });
        }
        let files = names.iter().map(|name| self.render_sls(&mut tree, name, &Map::new(), 0));
        let files = files.collect::<Result<Vec<_>>>()?;
        // Now that nothing can include them any more, most need no copy.
        drop(tree);
        Ok(files.into_iter().map(Rc::unwrap_or_clone).collect())
    }

    fn render_sls(
        &mut self,
        tree: &mut Tree<'_>,
        name: &str,
        defaults: &Map,
        depth: usize,
    ) -> Result<Rc<Map>> {
        let environment = &tree.assignment.environment;
        if !self.has_roots(environment) {
            return Ok(Rc::default());
        }
        let Some(file) = self.renderer.find(environment, name)? else {
            if !tree.assignment.may_be_missing.iter().any(|ignored| ignored == name) {
                self.complain(format!("Specified SLS '{name}' in environment '{environment}' is not available on the salt master"));
                tree.rendered.insert(name.into(), Rc::default());
            }
            return Ok(Rc::default());
        };
        let mut own = self.own_data(&file, defaults)?;
        let includes = match own.get("include") {
            Some(Value::List(_)) => own.take("include"),
            Some(_) => {
                self.complain(format!(
                    "Include Declaration in SLS '{name}' is not formed as a list"
                ));
                Value::Nil
            }
            None => Value::Nil,
        };
        let own = Rc::new(own);
        tree.rendered.insert(name.into(), Rc::clone(&own));
        let included = self.included_data(
            tree,
            &file,
            includes.as_list().unwrap_or_default(),
            defaults,
            depth,
        );
        let mut layers = included.map_err(|error| error.at(&file.path, None))?;
        if layers.is_empty() {
            return Ok(own);
        }
        layers.insert(
            if self.renderer.config.pillar_includes_override_sls { 0 } else { layers.len() },
            Map::clone(&own),
        );
        let mut data = Map::new();
        layers.into_iter().for_each(|layer| merge(self.renderer.config, &mut data, layer));
        Ok(data.into())
    }

    fn own_data(&mut self, file: &File, defaults: &Map) -> Result<Map> {
        let name = &file.sls;
        match self.renderer.render(file, defaults) {
            Ok(Value::Map(data)) => return Ok(data),
            Ok(_) => self.complain(format!("SLS '{name}' does not render to a dictionary")),
            Err(error) if self.renderer.config.pillar_safe_render_error => {
                self.fail(
                    format!("Rendering SLS '{name}' failed. Please see master log for details."),
                    error,
                )?;
            }
            Err(error) => {
                self.fail(format!("Rendering SLS '{name}' failed, render error:\n{error}"), error)?
            }
        }
        Ok(Map::new())
    }

    fn included_data(
        &mut self,
        tree: &mut Tree<'_>,
        file: &File,
        includes: &[Value],
        defaults: &Map,
        depth: usize,
    ) -> Result<Vec<Map>> {
        if depth > MAX_INCLUDE_DEPTH {
            return outside(format!("includes that nest deeper than {MAX_INCLUDE_DEPTH} files"));
        }
        // As in Salt, one include's defaults carry over to the plain ones after it.
        let mut defaults = defaults.clone();
        let mut layers = Vec::new();
        for include in includes {
            let include = Include::parse(include)?;
            defaults = include.defaults.unwrap_or(defaults);
            for name in self.included_names(tree, file, &include.name)? {
                let data = match tree.rendered.get(&name) {
                    Some(data) => Rc::clone(data),
                    None => self.render_sls(tree, &name, &defaults, depth + 1)?,
                };
                if !data.is_empty() {
                    let path = include.key.iter().flat_map(|key| key.rsplit(':'));
                    layers.push(
                        path.fold(Rc::unwrap_or_clone(data), |inner, key| map! { key => inner }),
                    );
                }
            }
        }
        Ok(layers)
    }

    /// Salt looks for a relative name both from the root and beside the file, and takes all it finds.
    fn included_names(&self, tree: &Tree<'_>, file: &File, name: &str) -> Result<Vec<String>> {
        let mut names = self.matching(tree, &name.trim_start_matches('.').replace('/', "."))?;
        let package = if file.path.ends_with("/init.sls") {
            Some(&*file.sls)
        } else {
            file.sls.rsplit_once('.').map(|(package, _)| package)
        };
        let full_name = match (name.strip_prefix('.'), package) {
            (Some(relative), Some(package)) => format!("{package}.{relative}"),
            (relative, _) => relative.unwrap_or(name).into(),
        };
        names.extend(self.matching(tree, &full_name)?);
        Ok(if names.is_empty() { vec![full_name] } else { names })
    }

    fn matching(&self, tree: &Tree<'_>, pattern: &str) -> Result<Vec<String>> {
        let environment = &tree.assignment.environment;
        if !self.has_roots(environment) {
            return Ok(Vec::new());
        }
        if !glob::has_wildcards(pattern) {
            let exists =
                !pattern.contains('/') && self.renderer.find(environment, pattern)?.is_some();
            return Ok(exists.then(|| pattern.into()).into_iter().collect());
        }
        if tree.names.get().is_none() {
            let paths =
                self.renderer.source.list(environment).map_err(|error| {
                    Error::outside(format!("a tree that it cannot list: {error}"))
                })?;
            let stems = paths
                .iter()
                .filter_map(|path| path.strip_suffix("/init.sls").or(path.strip_suffix(".sls")));
            tree.names.get_or_init(|| stems.map(|stem| stem.replace('/', ".")).collect());
        }
        Ok(tree
            .names
            .get()
            .into_iter()
            .flatten()
            .filter(|name| glob::matches(pattern, name))
            .cloned()
            .collect())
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
            return outside("an include that is neither a name nor a name with options");
        };
        match (options.field("key"), options.field("defaults")) {
            (key @ (Value::Nil | Value::Text(_)), defaults @ (Value::Nil | Value::Map(_))) => {
                Ok(Self {
                    name: name.clone(),
                    key: key.as_str().filter(|key| !key.is_empty()).map(Into::into),
                    defaults: Some(defaults.as_map().cloned().unwrap_or_default()),
                })
            }
            _ => outside("an include whose `key` is not text, or whose `defaults` is not a map"),
        }
    }
}
