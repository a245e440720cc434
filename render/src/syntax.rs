//! What is known about a file's syntax without rendering it.

use minijinja::machinery::{parse, tokenize};
use minijinja::syntax::SyntaxConfig;
use saltern_common::Map;
use saltern_config::Config;

use crate::{jinja, pipeline};

/// Salt has these tags in forms that our parser does not know.
const SALT_TAGS: [&str; 4] = ["profile", "import_yaml", "import_json", "import_text"];

/// The first parser that could reject a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// The text reaches the YAML parser as it is.
    Yaml,
    Jinja,
    /// Another renderer, or one with options that change what it reads.
    Other,
}

impl Syntax {
    /// Finds the syntax of `source` from its renderers and the settings.
    pub fn of(config: &Config, settings: &Map, source: &str) -> Self {
        let mut options = config.jinja_env.0.keys().chain(config.jinja_sls_env.0.keys());
        let is_usual_jinja = !source.contains("#jinja2:")
            && options.all(|key| matches!(key.as_str(), Some("trim_blocks" | "lstrip_blocks")));
        let has_tags = ["{{", "{%", "{#"].iter().any(|mark| source.contains(mark));
        let is_usual_yaml = !settings.field("use_yamlloader_old").is_truthy();

        match pipeline::renderer_names(&config.renderer, source)[..] {
            ["jinja", ..] if !is_usual_jinja => Self::Other,
            ["jinja", ..] if has_tags => Self::Jinja,
            ["jinja", "yaml", ..] | ["yaml", ..] if is_usual_yaml => Self::Yaml,
            _ => Self::Other,
        }
    }
}

/// Returns the line at which saltern's Jinja parser gives up, and why. Salt's parser accepts a
/// little more.
pub fn jinja_syntax_error(source: &str) -> Option<(Option<usize>, String)> {
    let syntax = SyntaxConfig::builder().build().ok()?;
    let error = match jinja::standardize(source, "", &syntax) {
        Ok(standard) => parse(&standard, "", syntax).err()?,
        // `standardize` also refuses some valid Jinja, so only the tokenizer's errors count.
        Err(_) => tokenize(source, false, syntax).find_map(Result::err)?,
    };

    let cause = error.detail().unwrap_or("unexpected input");
    let unknown_tag = cause.strip_prefix("unknown statement ");
    let is_salt_tag = unknown_tag.is_some_and(|tag| SALT_TAGS.contains(&tag));
    (!is_salt_tag).then(|| (error.line(), cause.into()))
}
