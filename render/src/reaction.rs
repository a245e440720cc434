//! A reaction file, rendered for one event.

use saltern_common::{Map, Value, map};
use saltern_config::Config;

use crate::jinja::{Budget, Guard, Salt};
use crate::sls::{File, Renderer};
use crate::{Error, FileSource};

pub struct Rendered {
    pub reactions: Map,
    /// Each text that the template printed, with those of its characters that the event has.
    pub inserted: Vec<(String, String)>,
}

/// `source` is the file server, from whose `base` the file can import.
pub fn render_reaction(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    file: (&str, Vec<u8>),
    tag: &str,
    data: &Map,
) -> Result<Rendered, Error> {
    let ((path, content), variables) = (file, map! { "tag" => tag, "data" => data.clone() });
    let guard = Some(Guard::new(tag, data, &content));
    let renderer = Renderer {
        config,
        source,
        salt: Salt { grains: None, settings, own_opts: Map::new() },
        budget: Budget::new(),
        guard,
    };
    let rendered = renderer.render(
        &File { environment: "base".into(), path: path.into(), sls: String::new(), content },
        &variables,
    )?;
    Ok(Rendered {
        reactions: rendered
            .into_map()
            .ok_or_else(|| Error::new("it does not render to a map").at(path, None))?,
        inserted: renderer.guard.map(Guard::into_inserted).unwrap_or_default(),
    })
}

/// Holds what Salt rendered to the same rules. `answer` is that of the host's `render_reaction`.
pub fn vet_reaction(
    file: (&str, &[u8]),
    tag: &str,
    data: &Map,
    answer: &Value,
) -> Result<Rendered, Error> {
    let ((path, content), reactions) = (file, answer.field("reactions"));
    let guard = Guard::new(tag, data, content);
    let vet = || {
        for printed in answer.field("printed").as_list().unwrap_or_default() {
            guard.check_printed(printed.field("text"), printed.field("quoted").is_truthy())?;
        }
        guard.check_document(answer.field("text").as_str().unwrap_or_default(), reactions)?;
        reactions.as_map().cloned().ok_or_else(|| Error::new("it does not render to a map"))
    };
    Ok(Rendered {
        reactions: vet().map_err(|error| error.at(path, None))?,
        inserted: guard.into_inserted(),
    })
}
