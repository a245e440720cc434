//! The chain of renderers that a file goes through.

use saltern_common::Map;
use saltern_config::Config;

use crate::error::{Error, Result, unsupported};

/// Salt's renderers read these settings, and ours do not.
const UNSUPPORTED_SETTINGS: [&str; 3] =
    ["allow_undefined", "disable_renders", "use_yamlloader_old"];

/// A chain of renderers that saltern has.
pub(crate) struct Pipeline {
    pub(crate) on_text: Vec<TextStage>,
    /// Without a format, the result is text.
    pub(crate) format: Option<Format>,
    pub(crate) decrypts_data: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextStage {
    Jinja,
    Gpg,
}

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Yaml,
    Json,
}

impl Pipeline {
    pub(crate) fn of(names: &[&str], config: &Config, settings: &Map) -> Result<Self> {
        use TextStage::{Gpg, Jinja};
        check_settings(names, config, settings)?;

        let format_at = names.iter().position(|name| matches!(*name, "yaml" | "json"));
        let (before, rest) = names.split_at(format_at.unwrap_or(names.len()));
        let refusal = || unsupported(format!("with `{}`", names.join("|")));
        let on_text = match before {
            [] => vec![],
            ["jinja"] => vec![Jinja],
            ["gpg"] => vec![Gpg],
            ["jinja", "gpg"] => vec![Jinja, Gpg],
            ["gpg", "jinja -s"] => vec![Gpg, Jinja],
            ["gpg", "jinja"] => {
                let cause =
                    "after `gpg`, `jinja` takes the text for a file's name; write `jinja -s`";
                return Err(Error::new(cause));
            }
            _ => return refusal(),
        };
        let format =
            rest.first().map(|name| if *name == "yaml" { Format::Yaml } else { Format::Json });
        match rest {
            [] | [_] => Ok(Self { on_text, format, decrypts_data: false }),
            [_, "gpg"] => Ok(Self { on_text, format, decrypts_data: true }),
            _ => refusal(),
        }
    }

    pub(crate) fn has_gpg(&self) -> bool {
        self.decrypts_data || self.on_text.contains(&TextStage::Gpg)
    }
}

fn check_settings(names: &[&str], config: &Config, settings: &Map) -> Result<()> {
    if let Some(name) = UNSUPPORTED_SETTINGS.iter().find(|name| settings.field(name).is_truthy()) {
        return unsupported(format!("with `{name}`"));
    }
    let mut without_options = names.iter().filter_map(|name| name.split(' ').next());
    match without_options.find(|name| is_barred(name, config, settings)) {
        Some(name) => unsupported(format!(
            "with `{name}`, which `renderer_whitelist` or `renderer_blacklist` bars"
        )),
        None => Ok(()),
    }
}

fn is_barred(name: &str, config: &Config, settings: &Map) -> bool {
    // Salt takes only exact names in this list, and no patterns.
    let allowed = settings.field("renderer_whitelist");
    let is_allowed = !allowed.is_truthy()
        || allowed.as_str() == Some(name)
        || allowed.as_list().is_some_and(|names| names.contains(&name.into()));
    !is_allowed || config.renderer_blacklist.iter().any(|rule| rule.may_match(name))
}

/// Returns the renderers that the first line names, or else the `default` ones.
pub(crate) fn renderer_names<'a>(default: &'a str, source: &'a str) -> Vec<&'a str> {
    let shebang = source
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"))
        .filter(|rest| !rest.starts_with('/'));
    match shebang.unwrap_or(default).trim() {
        "yaml_jinja" => vec!["jinja", "yaml"],
        "json_jinja" => vec!["jinja", "json"],
        pipe => pipe.split('|').map(str::trim).collect(),
    }
}
