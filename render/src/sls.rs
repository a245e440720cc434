//! Runs one SLS file through its renderers.

use saltern_common::{Map, Value, map, python, text};
use saltern_config::Config;
use saltern_config::yaml::{self, SharedDocument};

use crate::error::{Error, Result, unsupported};
use crate::jinja::{self, Budget, Whitespace};
use crate::{FileSource, parse_cache};

/// Salt's renderers read these settings, and ours do not.
const UNSUPPORTED_SETTINGS: [&str; 3] =
    ["allow_undefined", "disable_renders", "use_yamlloader_old"];

/// What stays the same for all the files rendered for one minion, or for one event.
pub(crate) struct Renderer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) source: &'a dyn FileSource,
    pub(crate) salt: jinja::Salt<'a>,
    pub(crate) budget: Budget,
    /// Only a reaction has a guard.
    pub(crate) guard: Option<jinja::Guard>,
}

pub(crate) struct File {
    pub(crate) environment: String,
    pub(crate) path: String,
    /// The dotted SLS name, which is empty for a top file.
    pub(crate) sls: String,
    pub(crate) content: Vec<u8>,
}

/// A chain of renderers that saltern has.
struct Pipeline {
    has_jinja: bool,
    format: Format,
}

enum Format {
    Yaml,
    Json,
}

impl Renderer<'_> {
    pub(crate) fn read(&self, environment: &str, path: &str, sls: &str) -> Result<Option<File>> {
        let content = read(self.source, environment, path)?;
        Ok(content.map(|content| File {
            environment: environment.into(),
            path: path.into(),
            sls: sls.into(),
            content,
        }))
    }

    /// Looks for the SLS `a.b` in `a/b.sls`, and then in `a/b/init.sls`.
    pub(crate) fn find(&self, environment: &str, sls: &str) -> Result<Option<File>> {
        let stem = sls.replace('.', "/");
        match self.read(environment, &format!("{stem}.sls"), sls)? {
            None => self.read(environment, &format!("{stem}/init.sls"), sls),
            found => Ok(found),
        }
    }

    pub(crate) fn render(&self, file: &File, variables: &Map) -> Result<Value> {
        self.render_shared(file, variables).map(|document| document.value)
    }

    /// Renders a file, and also says which of its maps are shared through YAML aliases.
    pub(crate) fn render_shared(&self, file: &File, variables: &Map) -> Result<SharedDocument> {
        self.run_renderers(file, variables).map_err(|error| error.at(&file.path, None))
    }

    fn run_renderers(&self, file: &File, variables: &Map) -> Result<SharedDocument> {
        let empty = || Value::from(Map::new()).into();
        let source = decode(&file.content, &file.path)?;
        if source.trim().is_empty() {
            return Ok(empty());
        }

        let pipeline = self.pipeline(&source)?;
        let rendered = if pipeline.has_jinja {
            let mut globals = file.variables();
            globals.extend(variables.clone());
            let template = jinja::Template {
                environment: &file.environment,
                path: &file.path,
                source: &source,
            };
            jinja::render(self, &template, &globals, self.whitespace(file)?)?
        } else {
            source.clone()
        };

        let parsed = match pipeline.format {
            Format::Json => parse_json(without_shebang(&rendered)).map(SharedDocument::from),
            Format::Yaml => parse_cache::parse_yaml(&rendered).map_err(from_yaml_error),
        };
        let note = if rendered == source { "" } else { " (the line is that of the rendered text)" };
        let document = parsed.map_err(|error| {
            Error { cause: error.cause + note, ..error }.at(&file.path, error.line)
        })?;

        if let Some(guard) = &self.guard {
            guard.keep_model(rendered);
        }
        Ok(if document.value.is_truthy() { document } else { empty() })
    }

    fn pipeline(&self, source: &str) -> Result<Pipeline> {
        let names = renderer_names(self.config, source);
        let settings = self.salt.settings;
        if let Some(name) =
            UNSUPPORTED_SETTINGS.iter().find(|name| settings.field(name).is_truthy())
        {
            return unsupported(format!("with `{name}`"));
        }

        // Salt takes only exact names in this list, and no patterns.
        let allowed = settings.field("renderer_whitelist");
        let is_allowed = |name: &str| {
            !allowed.is_truthy()
                || allowed.as_str() == Some(name)
                || allowed.as_list().is_some_and(|names| names.contains(&name.into()))
        };
        let is_barred = |name: &str| {
            !is_allowed(name)
                || self.config.renderer_blacklist.iter().any(|rule| rule.may_match(name))
        };
        if let Some(name) = names.iter().find(|name| is_barred(name)) {
            return unsupported(format!(
                "with `{name}`, which `renderer_whitelist` or `renderer_blacklist` bars"
            ));
        }

        match names[..] {
            ["jinja", "yaml"] => Ok(Pipeline { has_jinja: true, format: Format::Yaml }),
            ["jinja", "json"] => Ok(Pipeline { has_jinja: true, format: Format::Json }),
            ["yaml"] => Ok(Pipeline { has_jinja: false, format: Format::Yaml }),
            ["json"] => Ok(Pipeline { has_jinja: false, format: Format::Json }),
            _ => unsupported(format!("with `{}`", names.join("|"))),
        }
    }

    fn whitespace(&self, file: &File) -> Result<Whitespace> {
        let options = if file.sls.is_empty() {
            &self.config.jinja_env.0
        } else {
            &self.config.jinja_sls_env.0
        };
        let is_known = |key: &Value| matches!(key.as_str(), Some("trim_blocks" | "lstrip_blocks"));
        if let Some(other) = options.keys().find(|key| !is_known(key)) {
            return unsupported(format!("with the Jinja option {}", python::repr(other)));
        }

        Ok(Whitespace {
            trim_blocks: self.config.jinja_trim_blocks || options.field("trim_blocks").is_truthy(),
            lstrip_blocks: self.config.jinja_lstrip_blocks
                || options.field("lstrip_blocks").is_truthy(),
        })
    }
}

impl File {
    /// Returns the variables by which Salt tells a template where it is.
    fn variables(&self) -> Map {
        let path = if self.sls.is_empty() {
            self.path.rsplit('/').next().unwrap_or_default()
        } else {
            &self.path
        };
        let dir = path.rsplit_once('/').map_or("", |(dir, _)| dir);

        let mut variables = jinja::location(path, dir);
        variables.extend(map! {
            "saltenv" => &self.environment,
            "sls" => &self.sls,
            "slspath" => dir,
            "slsdotpath" => dir.replace('/', "."),
            "slscolonpath" => dir.replace('/', ":"),
            "sls_path" => dir.replace('/', "_"),
        });
        variables
    }
}

/// Returns the renderers that the first line names, or else the default ones.
pub(crate) fn renderer_names<'a>(config: &'a Config, source: &'a str) -> Vec<&'a str> {
    let shebang = source
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"))
        .filter(|rest| !rest.starts_with('/'));
    match shebang.unwrap_or(&config.renderer).trim() {
        "yaml_jinja" => vec!["jinja", "yaml"],
        "json_jinja" => vec!["jinja", "json"],
        pipe => pipe.split('|').map(str::trim).collect(),
    }
}

fn without_shebang(text: &str) -> &str {
    if !text.starts_with("#!") {
        return text;
    }
    text.split_once('\n').map_or("", |(_, rest)| rest)
}

pub(crate) fn read(
    source: &dyn FileSource,
    environment: &str,
    path: &str,
) -> Result<Option<Vec<u8>>> {
    source.read(environment, path).map_err(|error| {
        Error::unsupported(format!("a file that it cannot read: {error}")).at(path, None)
    })
}

pub(crate) fn decode(content: &[u8], path: &str) -> Result<String> {
    text::decode_file(content)
        .map_err(|error| Error::new(error.to_string()).at(path, Some(error.line)))
}

pub(crate) fn parse_yaml(text: &str) -> Result<Value> {
    yaml::parse(text).map_err(from_yaml_error)
}

fn from_yaml_error(error: yaml::Error) -> Error {
    Error { file: None, line: Some(error.line), cause: error.message, outside: error.unsupported }
}

pub(crate) fn parse_json(text: &str) -> Result<Value> {
    if text.trim().is_empty() {
        return Ok(Value::Nil);
    }

    // Python also reads `NaN` and numbers of any size.
    let is_long_number = |run: &str| run.len() > 18;
    if text.contains("NaN")
        || text.contains("Infinity")
        || text.split(|c: char| !c.is_ascii_digit()).any(is_long_number)
    {
        return unsupported(
            "JSON that may hold a number beyond 64 bits, or one that is not finite",
        );
    }

    let json = serde_json::from_str(text).map_err(|error| Error {
        line: Some(error.line()),
        ..Error::new(format!("not valid JSON: {error}"))
    })?;
    Ok(Value::from_json(&json))
}

/// Returns the first line that plainly needs Python, and the renderer or function that needs it.
///
/// This only looks at the text, so it cannot find every use, nor tell whether a line is reached.
pub fn first_use_of_python(content: &str) -> Option<(usize, String)> {
    let mut lines = content.trim_start_matches('\u{feff}').lines().enumerate();
    lines.find_map(|(index, line)| Some((index + 1, use_of_python(index, line)?)))
}

fn use_of_python(index: usize, line: &str) -> Option<String> {
    const NATIVE_RENDERERS: [&str; 5] = ["jinja", "yaml", "json", "yaml_jinja", "json_jinja"];
    const NATIVE_FUNCTIONS: [&str; 4] =
        ["grains.get", "grains.item", "grains.filter_by", "pillar.get"];

    if index == 0
        && let Some(pipe) = line.strip_prefix("#!")
        && !pipe.starts_with('/')
    {
        let name = pipe.split('|').map(str::trim).find(|name| !NATIVE_RENDERERS.contains(name))?;
        return Some(format!("the renderer `{name}`"));
    }

    let mut names = line.split("salt[").skip(1).filter_map(|rest| rest.split(['\'', '"']).nth(1));
    let name = names.find(|name| !NATIVE_FUNCTIONS.contains(name))?;
    Some(format!("`salt['{name}']`"))
}
