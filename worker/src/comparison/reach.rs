//! Whether a change of settings can alter a pillar other than by way of the top files.
//!
//! The answer errs on the safe side: whatever is not known to be harmless reaches everything.

use std::fs;

use saltern_config::diff::{self, Change};
use saltern_config::{Config, Support, support};

use super::ConfigVersion;
use crate::files;

/// Rendering does not depend on these, unless a template looks them up.
const ONLY_LOOKED_UP: [&str; 5] =
    ["nodegroups", "interface", "publish_port", "ret_port", "file_roots"];
/// What may follow the word `salt` in a template that cannot see the master's settings.
const HARMLESS_AFTER_SALT: [&str; 7] = [
    "://",
    "['grains.",
    "[\"grains.",
    ".grains.",
    "['pillar.get'",
    "[\"pillar.get\"",
    ".pillar.get(",
];
/// With these settings, a file could be a template though it does not look like one.
const CHOOSE_THE_SYNTAX: [&str; 2] = ["jinja_env", "jinja_sls_env"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// A minion that the top files give the same SLS files as before has the same pillar.
    TopFiles,
    Everything,
}

impl Reach {
    pub(super) fn of(before: &[ConfigVersion], after: &ConfigVersion) -> Self {
        let mut changes =
            before.iter().flat_map(|old| diff::changes(&old.settings, &after.settings));
        let is_contained = changes.all(|change| !alters_rendering(&change))
            && has_only_local_jinja(after)
            && before.iter().all(has_only_local_jinja)
            && !any_file_sees_settings(&after.config);
        if is_contained { Self::TopFiles } else { Self::Everything }
    }
}

fn alters_rendering(change: &Change) -> bool {
    let setting = change.setting.as_str();
    let is_looked_up = ONLY_LOOKED_UP.contains(&setting) || support(setting) == Support::FreeForm;
    change.touches_pillar() && !is_looked_up
}

/// Whether every pillar is made of Jinja and YAML files in `pillar_roots`, and of nothing else.
fn has_only_local_jinja(ConfigVersion { config, settings }: &ConfigVersion) -> bool {
    config.ext_pillar.is_empty()
        && config.plugins.takes_every_pillar.is_none()
        && config.renderer == "jinja|yaml"
        && !config.pillar_roots.environments().any(|name| name == "__env__")
        && !CHOOSE_THE_SYNTAX.iter().any(|name| settings.field(name).is_truthy())
}

fn any_file_sees_settings(config: &Config) -> bool {
    files::pillar_files(config).iter().any(|path| match fs::read(path) {
        Ok(content) => may_see_settings(&String::from_utf8_lossy(&content)),
        Err(_) => true,
    })
}

fn may_see_settings(text: &str) -> bool {
    let chooses_renderer = text.trim_start_matches('\u{feff}').starts_with("#!");
    let is_template = text.contains("{{") || text.contains("{%");
    let uses_salt = after_word(text, "salt")
        .any(|rest| !HARMLESS_AFTER_SALT.iter().any(|harmless| rest.starts_with(harmless)));
    let uses_opts =
        ["opts", "show_full_context"].iter().any(|word| after_word(text, word).count() > 0);
    chooses_renderer || (is_template && (uses_salt || uses_opts))
}

/// Returns the rest of the text after each place where `word` stands as a whole word.
fn after_word<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = &'a str> {
    let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
    text.match_indices(word).filter_map(move |(at, _)| {
        let rest = &text[at + word.len()..];
        (!text[..at].ends_with(is_in_word) && !rest.starts_with(is_in_word)).then_some(rest)
    })
}

#[cfg(test)]
mod tests {
    use saltern_common::msgpack;
    use saltern_config::Loaded;

    use super::*;

    fn reach(file: &str, change: &str) -> Reach {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().display();
        fs::create_dir(dir.path().join("pillar")).unwrap();
        fs::write(dir.path().join("pillar/a.sls"), file).unwrap();
        let [before, after] = ["", change].map(|extra| {
            let text =
                format!("root_dir: {root}\npillar_roots: {{base: [{root}/pillar]}}\n{extra}");
            fs::write(dir.path().join("master"), text).unwrap();
            let settings = Loaded::read(dir.path()).unwrap().resolved;
            ConfigVersion::unpack(&msgpack::encode_map(&settings)).unwrap()
        });
        Reach::of(&[before], &after)
    }

    #[test]
    fn a_nodegroup_reaches_only_the_top_files_unless_a_template_could_look_it_up() {
        let change = "nodegroups: {web: 'web*'}";
        for plain in
            ["opts: salt", "a: {{ salt['grains.get']('os') }}\nb: salt://b", "{{ saltenv }}"]
        {
            assert_eq!(reach(plain, change), Reach::TopFiles, "{plain}");
        }
        for prying in [
            "a: {{ opts.nodegroups }}",
            "a: {{ salt['config.get']('nodegroups') }}",
            "{% set functions = salt %}",
            "#!py",
        ] {
            assert_eq!(reach(prying, change), Reach::Everything, "{prying}");
        }
    }

    #[test]
    fn a_setting_that_rendering_depends_on_reaches_everything() {
        assert_eq!(reach("a: 1", "pillar_merge_lists: true"), Reach::Everything);
        assert_eq!(reach("a: 1", "a_key_of_the_site: 1\ntimeout: 9"), Reach::TopFiles);
    }
}
