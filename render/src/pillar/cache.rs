//! The files of one environment that have been rendered. Salt renders a file for its first include,
//! and hands that same data to all later includes.

use std::collections::HashMap;
use std::rc::Rc;

use saltern_common::python;
use saltern_config::Config;

use super::layer::{Layer, overwrites};
use crate::error::{Result, unsupported};
use crate::jinja::Budget;

#[derive(Default)]
pub(super) struct RenderCache {
    files: Vec<CachedFile>,
    by_name: HashMap<String, usize>,
}

/// A file's own data, without what it includes.
struct CachedFile {
    data: Rc<Layer>,
    /// Whether the file has been included under a `key`, so that in Salt other data may hold it.
    is_nested: bool,
}

/// The data of a file: its own, or the result of merging its includes.
pub(super) enum Data {
    /// An index into [`RenderCache::files`]. The data may still change before it is merged.
    Own(usize),
    Merged(Layer),
}

/// One input to the merge of a file and its includes.
pub(super) struct Part {
    pub(super) data: Data,
    /// The path under which the data is nested.
    pub(super) key: Option<String>,
}

impl From<Data> for Part {
    fn from(data: Data) -> Self {
        Self { data, key: None }
    }
}

impl RenderCache {
    pub(super) fn add(&mut self, name: &str, data: Layer) -> Data {
        let index = self.files.len();
        self.files.push(CachedFile { data: Rc::new(data), is_nested: false });
        self.by_name.insert(name.into(), index);
        Data::Own(index)
    }

    pub(super) fn get(&self, name: &str) -> Option<Data> {
        self.by_name.get(name).copied().map(Data::Own)
    }

    pub(super) fn is_empty(&self, data: &Data) -> bool {
        match data {
            Data::Own(index) => self.files[*index].data.is_empty(),
            Data::Merged(layer) => layer.is_empty(),
        }
    }

    /// Returns the data as it is at this moment.
    pub(super) fn snapshot(&self, data: Data) -> Rc<Layer> {
        match data {
            Data::Own(index) => Rc::clone(&self.files[index].data),
            Data::Merged(layer) => Rc::new(layer),
        }
    }

    pub(super) fn merge(
        &mut self,
        under: Part,
        over: Part,
        config: &Config,
        budget: &Budget,
    ) -> Result<Data> {
        let over = self.copy(over);
        if let Part { data: Data::Own(index), key: None } = under
            && overwrites(config)
        {
            self.files[index].overwrite(&over)?;
        }
        self.copy(under).merged(over, config, budget).map(Data::Merged)
    }

    fn copy(&mut self, part: Part) -> Layer {
        let mut layer = match part.data {
            Data::Own(index) => {
                let own = &mut self.files[index];
                own.is_nested |= part.key.is_some();
                Layer::clone(&own.data)
            }
            Data::Merged(layer) => layer,
        };

        if let Some(path) = &part.key {
            for key in path.rsplit(':') {
                layer = layer.nested_under(key);
            }
        }
        layer
    }
}

impl CachedFile {
    /// Salt's `overwrite` replaces the keys of the earlier data in place, and later includes see
    /// the change.
    fn overwrite(&mut self, over: &Layer) -> Result<()> {
        let (Layer::Tree(own), Layer::Tree(over)) = (Rc::make_mut(&mut self.data), over) else {
            return Ok(());
        };
        for (key, new) in over.iter() {
            let key = python::dict_key(own, key.clone());
            match own.get_mut(&key) {
                Some(known) if self.is_nested && known != new => {
                    return unsupported(
                        "`overwrite` of a file that is also included under a `key`",
                    );
                }
                Some(known) => known.clone_from(new),
                None => {}
            }
        }
        Ok(())
    }
}
