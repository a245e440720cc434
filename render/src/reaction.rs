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
    let guard = Some(Guard::new(&vec![Value::from(tag), data.clone().into()].into()));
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
