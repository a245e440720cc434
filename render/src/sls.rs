//! One SLS file through its renderers.

use saltern_common::{Map, Value, map, text};
use saltern_config::Config;
use saltern_config::yaml::{self, Shared};

use crate::FileSource;
use crate::error::{Error, Result, outside};
use crate::jinja::{self, Budget, Whitespace};

/// Salt's renderers read these, and ours do not.
const OF_SALTS_RENDERERS: [&str; 3] = ["allow_undefined", "disable_renders", "use_yamlloader_old"];

/// What stays the same for all the files rendered for one minion, or for one event.
pub(crate) struct Renderer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) source: &'a dyn FileSource,
    pub(crate) salt: jinja::Salt<'a>,
    pub(crate) budget: Budget,
    /// For a reaction.
    pub(crate) guard: Option<jinja::Guard>,
}

pub(crate) struct File {
    pub(crate) environment: String,
    pub(crate) path: String,
    /// Empty for a top file.
    pub(crate) sls: String,
    pub(crate) content: Vec<u8>,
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

    /// `a.b` is `a/b.sls`, or else `a/b/init.sls`.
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

    pub(crate) fn render_shared(&self, file: &File, variables: &Map) -> Result<Shared> {
        self.run_renderers(file, variables).map_err(|error| error.at(&file.path, None))
    }

    fn run_renderers(&self, file: &File, variables: &Map) -> Result<Shared> {
        let empty = || Value::from(Map::new()).into();
        let source = decode(&file.content, &file.path)?;
        if source.trim().is_empty() {
            return Ok(empty());
        }
        let (with_jinja, format) = self.pipeline(&source)?;
        let rendered = if with_jinja {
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
        let parsed = match format {
            "json" => parse_json(
                rendered
                    .strip_prefix("#!")
                    .map_or(&*rendered, |rest| rest.split_once('\n').map_or("", |(_, rest)| rest)),
            )
            .map(Shared::from),
            _ => yaml::parse_shared(&rendered).map_err(of_yaml),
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

    fn pipeline(&self, source: &str) -> Result<(bool, &'static str)> {
        let names = renderer_names(self.config, source);
        let settings = self.salt.settings;
        if let Some(name) = OF_SALTS_RENDERERS.iter().find(|name| settings.field(name).is_truthy())
        {
            return outside(format!("with `{name}`"));
        }
        // Salt takes no pattern in this list, only the very names.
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
            return outside(format!(
                "with `{name}`, which `renderer_whitelist` or `renderer_blacklist` bars"
            ));
        }
        match names[..] {
            ["jinja", "yaml"] => Ok((true, "yaml")),
            ["jinja", "json"] => Ok((true, "json")),
            ["yaml"] => Ok((false, "yaml")),
            ["json"] => Ok((false, "json")),
            _ => outside(format!("with `{}`", names.join("|"))),
        }
    }

    fn whitespace(&self, file: &File) -> Result<Whitespace> {
        let options = if file.sls.is_empty() {
            &self.config.jinja_env.0
        } else {
            &self.config.jinja_sls_env.0
        };
        if let Some(other) = options
            .keys()
            .find(|key| !matches!(key.as_str(), Some("trim_blocks" | "lstrip_blocks")))
        {
            return outside(format!(
                "with the Jinja option {}",
                saltern_common::python::repr(other)
            ));
        }
        Ok(Whitespace {
            trim_blocks: self.config.jinja_trim_blocks || options.field("trim_blocks").is_truthy(),
            lstrip_blocks: self.config.jinja_lstrip_blocks
                || options.field("lstrip_blocks").is_truthy(),
        })
    }
}

impl File {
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

/// Those that the first line names, or else the default ones.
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

pub(crate) fn read(
    source: &dyn FileSource,
    environment: &str,
    path: &str,
) -> Result<Option<Vec<u8>>> {
    source.read(environment, path).map_err(|error| {
        Error::outside(format!("a file that it cannot read: {error}")).at(path, None)
    })
}

pub(crate) fn decode(content: &[u8], path: &str) -> Result<String> {
    text::decode_file(content)
        .map_err(|error| Error::new(error.to_string()).at(path, Some(error.line)))
}

pub(crate) fn parse_yaml(text: &str) -> Result<Value> {
    yaml::parse(text).map_err(of_yaml)
}

fn of_yaml(error: yaml::Error) -> Error {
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
        return outside("JSON that may hold a number beyond 64 bits, or one that is not finite");
    }
    let json = serde_json::from_str(text).map_err(|error| Error {
        line: Some(error.line()),
        ..Error::new(format!("not valid JSON: {error}"))
    });
    Ok(Value::from_json(&json?))
}

/// The first line that plainly needs Python, and what on it does. This only looks at the text, so
/// it cannot find everything, nor tell whether that line is ever reached.
pub fn first_use_of_python(content: &str) -> Option<(usize, String)> {
    const NATIVE_RENDERERS: [&str; 5] = ["jinja", "yaml", "json", "yaml_jinja", "json_jinja"];
    const NATIVE_FUNCTIONS: [&str; 4] =
        ["grains.get", "grains.item", "grains.filter_by", "pillar.get"];
    let on_line = |index: usize, line: &str| {
        if let Some(pipe) =
            line.strip_prefix("#!").filter(|rest| index == 0 && !rest.starts_with('/'))
        {
            let foreign =
                pipe.split('|').map(str::trim).find(|name| !NATIVE_RENDERERS.contains(name));
            return foreign.map(|name| format!("the renderer `{name}`"));
        }
        let mut names =
            line.split("salt[").skip(1).filter_map(|rest| rest.split(['\'', '"']).nth(1));
        names.find(|name| !NATIVE_FUNCTIONS.contains(name)).map(|name| format!("`salt['{name}']`"))
    };
    let mut lines = content.trim_start_matches('\u{feff}').lines().enumerate();
    lines.find_map(|(index, line)| Some((index + 1, on_line(index, line)?)))
}
