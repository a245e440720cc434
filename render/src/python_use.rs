//! Finds what plainly needs Python in a file, without rendering it.

use crate::jinja::has_function;

const TEXT_RENDERERS: [&str; 5] = ["jinja", "yaml", "json", "yaml_jinja", "json_jinja"];

/// Returns the first line that plainly needs Python, and the renderer or function that needs it.
///
/// This only looks at the text, so it cannot find every use, nor tell whether a line is reached.
pub fn first_use_of_python(content: &str) -> Option<(usize, String)> {
    let has_renderer =
        |name: &str| TEXT_RENDERERS.contains(&name) || ["gpg", "jinja -s"].contains(&name);
    first_use(content, has_renderer, has_function)
}

/// Does as [`first_use_of_python`] for a reaction, which has no gpg and no `salt[...]` of
/// saltern's.
pub fn first_use_of_python_in_reaction(content: &str) -> Option<(usize, String)> {
    first_use(content, |name| TEXT_RENDERERS.contains(&name), |_| false)
}

fn first_use(
    content: &str,
    has_renderer: impl Fn(&str) -> bool,
    has_function: impl Fn(&str) -> bool,
) -> Option<(usize, String)> {
    let content = content.trim_start_matches('\u{feff}');
    if let Some(pipe) = content.lines().next()?.strip_prefix("#!")
        && !pipe.starts_with('/')
        && let Some(name) = pipe.split('|').map(str::trim).find(|name| !has_renderer(name))
    {
        return Some((1, format!("the renderer `{name}`")));
    }

    content.lines().zip(1..).find_map(|(line, number)| {
        let calls = line.split("salt[").skip(1);
        let mut names = calls.filter_map(|rest| rest.split(['\'', '"']).nth(1));
        let name = names.find(|name| !has_function(name))?;
        Some((number, format!("`salt['{name}']`")))
    })
}
