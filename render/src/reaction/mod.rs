//! A reaction file, rendered for one event.

mod scan;

use saltern_common::{Map, Value, map};
use saltern_config::Config;

use crate::documents::File;
use crate::jinja::{Guard, Renderer, Salt};
use crate::{Error, FileSource};
pub use scan::refusable_prints;

/// A reaction file that has been rendered, and checked against injection by the event.
pub struct Rendered {
    pub reactions: Map,
    /// Each printed text that may be in a target, paired with those of its characters that also
    /// occur in the event.
    pub inserted: Vec<(String, String)>,
}

/// Renders `file`, which is a path and its content. `source` is the file server, from whose `base`
/// environment the file can import.
pub fn render_reaction(
    config: &Config,
    settings: &Map,
    source: &dyn FileSource,
    file: (&str, Vec<u8>),
    tag: &str,
    data: &Map,
) -> Result<Rendered, Error> {
    let (path, content) = file;
    let variables = map! { "tag" => tag, "data" => data.clone() };
    let renderer = |guard| {
        let salt = Salt { grains: None, settings, own_opts: Map::new() };
        Renderer { guard, ..Renderer::new(config, source, salt) }
    };

    // The guarded rendering gives the model. If that needed no placeholder, it is the document.
    let guarded = renderer(Some(Guard::new(tag, data, &content)));
    let file = File { environment: "base".into(), path: path.into(), sls: String::new(), content };
    let model = guarded.render(&file, &variables);
    let document = match guarded.guard.as_ref().filter(|guard| guard.has_placeholders()) {
        None => model?,
        Some(guard) => match (renderer(None).render(&file, &variables), model) {
            (Ok(document), Ok(model)) => {
                guard.check(&document, &model)?;
                document
            }
            (Err(error), model) if error.outside || model.is_err() => return Err(error),
            (_, Err(error)) if error.outside => return Err(error),
            // Only one of the two renderings failed, so the event has changed the structure.
            _ => return Err(guard.refusal()),
        },
    };
    Ok(Rendered {
        reactions: document.into_map().ok_or_else(|| not_a_map(path))?,
        inserted: guarded.guard.map(Guard::into_inserted).unwrap_or_default(),
    })
}

/// Checks a reaction that Salt has rendered by the same rules as [`render_reaction`]. `answer` is
/// the result of the plug-in host's `render_reaction` call.
pub fn vet_reaction(
    file: (&str, &[u8]),
    tag: &str,
    data: &Map,
    answer: &Value,
) -> Result<Rendered, Error> {
    let (path, content) = file;
    let reactions = answer.field("reactions");
    let loaded = answer.field("loaded").as_list().unwrap_or_default();
    let loaded = loaded.iter().map(|block| (block.field("value"), block.field("parts")));

    let mut inserted = Vec::new();
    for (document, parts) in loaded.chain([(reactions, answer.field("parts"))]) {
        let guard = Guard::new(tag, data, content);
        let Some(parts) = parts.as_list() else {
            return Err(Error::new("Python did not say what it printed").at(path, None));
        };
        guard.check_parts(document, parts).map_err(|error| error.at(path, None))?;
        inserted.extend(guard.into_inserted());
    }

    let reactions = reactions.as_map().cloned().ok_or_else(|| not_a_map(path))?;
    Ok(Rendered { reactions, inserted })
}

fn not_a_map(path: &str) -> Error {
    Error::new("it does not render to a map").at(path, None)
}
