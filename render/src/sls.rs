//! Runs one SLS file through its renderers.

use saltern_common::{Map, Value, map, python};
use saltern_config::yaml::SharedDocument;

use crate::documents::{File, decode, parse_json, parse_yaml, read};
use crate::error::{Error, Result, unsupported};
use crate::helpers::{Piece, PieceKind};
use crate::jinja::{self, Renderer, Whitespace};
use crate::parse_cache::Sameness;
use crate::pipeline::{Format, Pipeline, TextStage, renderer_names};

/// Salt's modules that match a top file's targets.
const MATCHERS: &str = "compound_match confirm_top glob_match grain_match grain_pcre_match \
    ipcidr_match list_match nodegroup_match pcre_match pillar_match pillar_pcre_match";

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

    /// Renders a file, and also says which of its maps are shared through YAML aliases. A file that
    /// is refused goes to Python.
    pub(crate) fn render_shared(&self, file: &File, variables: &Map) -> Result<SharedDocument> {
        self.pieces.begin_file();
        let is_secret = self.parses_plaintext(file);
        let place = |error: Error| {
            let error = error.at(&file.path, None);
            if is_secret { error.without_quotes() } else { error }
        };
        let rendered = match self.render_natively(file, variables) {
            Err(reason) if reason.outside => {
                let reason = place(reason);
                let piece = Piece { kind: PieceKind::File, name: file.path.clone(), reason };
                self.pieces.file(piece, &file.environment, &file.sls, variables, is_secret)
            }
            native => native,
        };
        let document = rendered.map_err(place)?;
        Ok(if document.value.is_truthy() { document } else { empty() })
    }

    /// Whether another renderer follows gpg, so that an error may quote a secret.
    fn parses_plaintext(&self, file: &File) -> bool {
        let first_line = file.content.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let first_line = String::from_utf8_lossy(first_line);
        let names =
            renderer_names(&self.config.renderer, first_line.trim_start_matches('\u{feff}'));
        names.iter().rev().skip(1).any(|name| name.starts_with("gpg"))
    }

    fn render_natively(&self, file: &File, variables: &Map) -> Result<SharedDocument> {
        if self.pieces.has_diverged() {
            return unsupported("a file after one that has changed `grains`, `pillar` or `opts`");
        }
        self.run_renderers(file, variables, &self.config.renderer)
    }

    /// `default` names the renderers for a file that names none.
    pub(crate) fn run_renderers(
        &self,
        file: &File,
        variables: &Map,
        default: &str,
    ) -> Result<SharedDocument> {
        let source = decode(&file.content, &file.path)?;
        if source.trim().is_empty() {
            return Ok(empty());
        }
        let names = renderer_names(default, &source);
        let pipeline = Pipeline::of(&names, self.config, self.salt.settings)?;
        if pipeline.format.is_none() && !self.is_nested {
            return unsupported(format!("with `{}`", names.join("|")));
        }
        let mut modules = names.iter().filter_map(|name| name.split(' ').next());
        if let Some(name) = modules.find(|name| self.is_replaced("renderers", name)) {
            return unsupported(format!("with the site's own `{name}`"));
        }
        if pipeline.has_gpg() {
            self.check_gpg(&Map::new())?;
        }

        let mut rendered = source.clone();
        for stage in pipeline.on_text {
            rendered = match stage {
                TextStage::Jinja => self.run_jinja(file, &rendered, variables)?,
                TextStage::Gpg => match self.decrypt_text(&rendered, &file.path)? {
                    Value::Text(text) => text,
                    _ => return unsupported("a file that gpg decrypts to binary data"),
                },
            };
        }
        let Some(format) = pipeline.format else { return Ok(Value::from(rendered).into()) };

        let sameness = if rendered == source { Sameness::Certain } else { Sameness::Unknown };
        let mut document = parse(format, &rendered, sameness)
            .map_err(|error| error.in_file(&file.path, sameness))?;
        if pipeline.decrypts_data {
            self.decrypt(&mut document.value, &file.path)?;
        }
        if let Some(guard) = &self.guard {
            guard.keep_model(rendered);
        }
        Ok(document)
    }

    fn run_jinja(&self, file: &File, source: &str, variables: &Map) -> Result<String> {
        let mut globals = file.variables();
        globals.extend(variables.clone());
        let template = jinja::Template { environment: &file.environment, path: &file.path, source };
        jinja::render(self, &template, &globals, self.whitespace(file)?)
    }

    pub(crate) fn has_own_matchers(&self) -> bool {
        MATCHERS.split(' ').any(|matcher| self.is_replaced("matchers", matcher))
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

impl Error {
    /// Places an error that a parser has found in the rendered text of `path`.
    fn in_file(self, path: &str, sameness: Sameness) -> Self {
        let note = match sameness {
            Sameness::Certain => "",
            Sameness::Unknown => " (the line is that of the rendered text)",
        };
        Self { cause: self.cause + note, ..self }.at(path, self.line)
    }
}

fn empty() -> SharedDocument {
    Value::from(Map::new()).into()
}

fn parse(format: Format, text: &str, sameness: Sameness) -> Result<SharedDocument> {
    match format {
        Format::Json if without_shebang(text).trim().is_empty() => Ok(empty()),
        Format::Json => parse_json(without_shebang(text)).map(SharedDocument::from),
        Format::Yaml => {
            let document = parse_yaml(text, sameness)?;
            Ok(if document.value.is_truthy() { document } else { empty() })
        }
    }
}

fn without_shebang(text: &str) -> &str {
    if !text.starts_with("#!") {
        return text;
    }
    text.split_once('\n').map_or("", |(_, rest)| rest)
}
