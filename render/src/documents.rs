//! Reads a file, and parses its text as YAML or JSON.

use saltern_common::{Value, text};
use saltern_config::yaml::{self, SharedDocument};

use crate::FileSource;
use crate::error::{Error, Result, unsupported};
use crate::parse_cache::{self, Sameness};

/// Salt passes a file's variables as keyword arguments, through functions that have parameters of
/// these names.
const RESERVED_NAMES: &str = "_pillar_rend argline blacklist context default encoding env \
    fileclient from_str grains input_data json_data opts pillar proxy renderers salt saltenv self \
    sls template template_file tmplpath tmplsrc to_str translate_newlines whitelist yaml_data";

pub(crate) struct File {
    pub(crate) environment: String,
    pub(crate) path: String,
    /// The dotted SLS name, which is empty for a top file.
    pub(crate) sls: String,
    pub(crate) content: Vec<u8>,
}

/// Whether a variable of this name would not reach the template in Salt.
pub(crate) fn is_reserved(name: &Value) -> bool {
    name.as_str().is_none_or(|name| RESERVED_NAMES.split_whitespace().any(|other| other == name))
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

pub(crate) fn parse_yaml(text: &str, sameness: Sameness) -> Result<SharedDocument> {
    parse_cache::parse_yaml(text, sameness).map_err(from_yaml_error)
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
