//! Salt's functions of the modules `file`, `log` and `slsutil`, where their result is plain.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use saltern_common::{Map, Value};

use super::arguments::{Arguments, flag, given, text_or};
use super::inherited::Origin;
use super::merging::Lists;
use super::object::Object;
use super::{Evaluator, Renderer, Salt, budget};
use crate::FileSource;
use crate::documents::{self, File};
use crate::error::Result;

pub(super) const NAMES: [&str; 10] = [
    "file.directory_exists",
    "file.file_exists",
    "log.critical",
    "log.debug",
    "log.error",
    "log.exception",
    "log.info",
    "log.warning",
    "slsutil.merge",
    "slsutil.renderer",
];

/// A file of `slsutil.renderer` imports from the file server, which is left to Salt.
struct NoImports;

impl Evaluator<'_> {
    /// Returns `None`, having changed nothing, if only Python can make this call.
    pub(super) fn call_function(&mut self, arguments: Arguments) -> Result<Option<Object>> {
        match arguments.callee.as_str() {
            "file.file_exists" => Ok(self.path_in(arguments).map(|path| path.is_file().into())),
            "file.directory_exists" => Ok(self.path_in(arguments).map(|path| path.is_dir().into())),
            "slsutil.merge" => self.merge(arguments),
            "slsutil.renderer" => self.render_nested(arguments),
            _ => self.log(arguments).map(Some),
        }
    }

    fn path_in(&self, arguments: Arguments) -> Option<PathBuf> {
        let [path] = arguments.required(["path"]).ok()?;
        self.local_path(path.as_text().ok()?)
    }

    /// Any other path depends on the directory or the home of Salt's process.
    fn local_path(&self, path: &str) -> Option<PathBuf> {
        path.starts_with('/').then(|| self.renderer.helpers.in_release(Path::new(path)))
    }

    fn log(&self, arguments: Arguments) -> Result<Object> {
        let level = match arguments.callee.as_str() {
            "log.debug" => log::Level::Debug,
            "log.info" => log::Level::Info,
            "log.warning" => log::Level::Warn,
            _ => log::Level::Error,
        };
        let [message] = arguments.required(["message"])?;
        let message = if message.is_defined() { message.printed()? } else { "".into() };
        self.renderer.helpers.log(level, &message);
        Ok(true.into())
    }

    fn merge(&mut self, arguments: Arguments) -> Result<Option<Object>> {
        let ([under, over], [strategy, renderer, joins_lists]) =
            arguments.bind(["obj_a", "obj_b"], ["strategy", "renderer", "merge_lists"])?;
        let is_of_dicts = matches!((&under, &over), (Object::Dict(_), Object::Dict(_)));
        let lists = if flag(joins_lists)? { Lists::Join } else { Lists::Replace };
        let lists = match text_or(strategy, "smart")?.as_str() {
            _ if !is_of_dicts => return Ok(None),
            "smart" if !text_or(renderer, "yaml")?.contains("yamlex") => lists,
            "recurse" => lists,
            "none" => Lists::Replace,
            _ => return Ok(None),
        };
        self.inherited.note_copy_of(&under);
        let merged = self.deep_copy(&under)?;
        self.overlay(&merged, &over, lists)?;
        Ok(Some(merged))
    }

    fn render_nested(&mut self, mut arguments: Arguments) -> Result<Option<Object>> {
        let parameters = ["path", "string", "default_renderer", "saltenv"];
        let is_variable = |(name, _): &mut (String, Object)| !parameters.contains(&name.as_str());
        let mut variables = Map::new();
        for (name, value) in arguments.named.extract_if(.., is_variable) {
            if !self.inherited.is_plain(&value)? || documents::is_reserved(&name.as_str().into()) {
                return Ok(None);
            }
            variables.set(name, value.to_value()?);
        }
        let [path, string, default, environment] = arguments.optional(parameters)?;
        let environment = text_or(environment, "base")?;
        let Some(file) = self.nested_file(given(path), given(string), environment) else {
            return Ok(None);
        };

        let outer = self.renderer;
        // The series differ in whose `id` such a file finds in `opts`, so it is given none.
        let salt = Salt { own_opts: Map::new(), ..outer.salt };
        let renderer = Renderer {
            budget: Rc::clone(&outer.budget),
            helpers: outer.helpers,
            is_nested: true,
            ..Renderer::new(outer.config, &NoImports, salt)
        };
        let default = text_or(default, "jinja|yaml")?;
        let document = match renderer.run_renderers(&file, &variables, &default) {
            Err(error) if error.outside => return Ok(None),
            rendered => rendered.map_err(|error| error.at(&file.path, None))?,
        };
        // Salt gives a text its file's line ends back.
        let may_have_crlf =
            matches!(document.value, Value::Text(_)) && file.content.contains(&b'\r');
        if may_have_crlf || !document.identities.is_empty() {
            return Ok(None);
        }

        let result = Object::from(&document.value);
        self.inherited.may_be_ordered |= result.address().is_some();
        // A list with an anchor may stand in two places, and would change in both.
        if file.content.contains(&b'&') {
            self.inherited.add(Origin::Python, &result);
        }
        Ok(Some(result))
    }

    fn nested_file(
        &self,
        path: Option<Object>,
        string: Option<Object>,
        environment: String,
    ) -> Option<File> {
        let (path, content) = match (path, string) {
            _ if self.renderer.is_nested => return None,
            (Some(Object::Text(path)), None) => {
                (path.to_string(), self.read_url(&path, &environment)?)
            }
            (None, Some(Object::Text(text) | Object::Markup(text))) => {
                // In a string, Salt takes only the first word for the line that names the
                // renderers.
                let is_plain =
                    text.split_whitespace().next().is_some_and(|word| !word.starts_with("#!"));
                (":string:".into(), is_plain.then(|| text.as_bytes().to_vec())?)
            }
            _ => return None,
        };
        Some(File { environment, path, sls: String::new(), content })
    }

    fn read_url(&self, url: &str, environment: &str) -> Option<Vec<u8>> {
        // Salt reads these characters as parts of a URL.
        if url.contains(['?', '#', ';', '|']) {
            return None;
        }
        if let Some(path) = url.strip_prefix("salt://") {
            return self.renderer.helpers.served_file(environment, path);
        }
        let path = self.local_path(url).filter(|_| !url.starts_with("//"))?;
        let metadata = path.metadata().ok().filter(fs::Metadata::is_file)?;
        budget::check_size(metadata.len() as usize).ok()?;
        fs::read(path).ok()
    }
}

impl FileSource for NoImports {
    fn environments(&self) -> Vec<(&str, bool)> {
        Vec::new()
    }

    fn read(&self, _environment: &str, _path: &str) -> io::Result<Option<Vec<u8>>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn list(&self, _environment: &str) -> io::Result<Vec<String>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
