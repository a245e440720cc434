//! The SLS files of one environment, and their includes.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use saltern_common::{Map, Value, glob, python};
use saltern_config::yaml::Shared;

use super::Compiler;
use super::layer::Layer;
use super::rendered::{Data, Part, Rendered};
use super::top::Assignment;
use crate::error::{Error, Result, outside};
use crate::sls::File;

const MAX_INCLUDE_DEPTH: usize = 64;
/// Salt passes `defaults` as keyword arguments, through functions that have parameters of these names.
const NO_DEFAULTS: &str = "_pillar_rend argline blacklist context default env fileclient from_str grains input_data \
    json_data opts pillar proxy renderers salt saltenv self sls template template_file tmplpath tmplsrc to_str \
    whitelist yaml_data";

struct Tree<'a> {
    assignment: &'a Assignment,
    /// Every SLS name that there is. Listed only if a glob needs it.
    names: OnceCell<BTreeSet<String>>,
    rendered: Rendered,
}

struct Include {
    name: String,
    /// Nests the included data under this path.
    key: Option<String>,
    defaults: Option<Map>,
}

impl Compiler<'_> {
    /// The path and the data of each file.
    pub(super) fn render_environment(
        &mut self,
        assignment: &Assignment,
    ) -> Result<Vec<(String, Layer)>> {
        let mut tree = Tree { assignment, names: OnceCell::new(), rendered: Rendered::default() };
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
        let mut files = Vec::new();
        for name in &names {
            if let Some(file) = self.find_sls(&mut tree, name)? {
                let data = self.render_sls(&mut tree, &file, &Map::new(), 0)?;
                files.push((file.path, tree.rendered.snapshot(data)));
            }
        }
        // Now that nothing can include them any more, most need no copy.
        drop(tree);
        Ok(files.into_iter().map(|(path, data)| (path, Rc::unwrap_or_clone(data))).collect())
    }

    fn find_sls(&mut self, tree: &mut Tree<'_>, name: &str) -> Result<Option<File>> {
        let environment = &tree.assignment.environment;
        if !self.has_roots(environment) {
            return Ok(None);
        }
        let file = self.renderer.find(environment, name)?;
        if file.is_none() && !tree.assignment.may_be_missing.iter().any(|ignored| ignored == name) {
            self.complain(format!("Specified SLS '{name}' in environment '{environment}' is not available on the salt master"));
            tree.rendered.add(name, Layer::default());
        }
        Ok(file)
    }

    fn render_sls(
        &mut self,
        tree: &mut Tree<'_>,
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
                self.complain(format!(
                    "Include Declaration in SLS '{name}' is not formed as a list"
                ));
                Vec::new()
            }
            None => Vec::new(),
        };
        let own = tree.rendered.add(name, own);
        self.with_includes(tree, file, own, &includes, defaults, depth)
            .map_err(|error| error.at(&file.path, None))
    }

    /// With the identities of its maps.
    fn own_data(&mut self, file: &File, defaults: &Map) -> Result<(Map, Vec<usize>)> {
        let name = &file.sls;
        match self.renderer.render_shared(file, defaults) {
            Ok(Shared { value: Value::Map(data), identities }) => return Ok((data, identities)),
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
        Ok(Default::default())
    }

    fn with_includes(
        &mut self,
        tree: &mut Tree<'_>,
        file: &File,
        mut own: Data,
        includes: &[Value],
        defaults: &Map,
        depth: usize,
    ) -> Result<Data> {
        if depth > MAX_INCLUDE_DEPTH {
            return outside(format!("includes that nest deeper than {MAX_INCLUDE_DEPTH} files"));
        }
        let config = self.renderer.config;
        // As in Salt, one include's defaults carry over to the plain ones after it.
        let mut defaults = defaults.clone();
        let mut beneath = Vec::new();
        for include in includes {
            let include = Include::parse(include)?;
            defaults = include.defaults.unwrap_or(defaults);
            for name in self.included_names(tree, file, &include.name)? {
                let Some(data) = self.included_data(tree, &name, &defaults, depth)? else {
                    continue;
                };
                let part = Part { data, key: include.key.clone() };
                if config.pillar_includes_override_sls {
                    own = tree.rendered.merge(own.into(), part, config, &self.renderer.budget)?;
                } else {
                    beneath.push(part);
                }
            }
        }
        let mut beneath = beneath.into_iter();
        let Some(mut under) = beneath.next() else { return Ok(own) };
        for part in beneath {
            under = tree.rendered.merge(under, part, config, &self.renderer.budget)?.into();
        }
        tree.rendered.merge(under, own.into(), config, &self.renderer.budget)
    }

    /// `None` if there is nothing to merge.
    fn included_data(
        &mut self,
        tree: &mut Tree<'_>,
        name: &str,
        defaults: &Map,
        depth: usize,
    ) -> Result<Option<Data>> {
        let data = match tree.rendered.get(name) {
            Some(data) => data,
            None => match self.find_sls(tree, name)? {
                Some(file) => self.render_sls(tree, &file, defaults, depth + 1)?,
                None => return Ok(None),
            },
        };
        Ok((!tree.rendered.is_empty(&data)).then_some(data))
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
        let is_taken = |name: &Value| {
            name.as_str()
                .is_none_or(|name| NO_DEFAULTS.split_whitespace().any(|taken| taken == name))
        };
        let mut names = options.field("defaults").as_map().into_iter().flat_map(|map| map.keys());
        if let Some(name) = names.find(|name| is_taken(name)) {
            return outside(format!("an include with a default named {}", python::repr(name)));
        }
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
