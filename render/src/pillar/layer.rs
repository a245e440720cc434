//! The data of one file, or of several that have been merged.

use saltern_common::{Map, Value, map, python};
use saltern_config::Config;
use saltern_config::settings::MergeStrategy;
use saltern_config::yaml::SharedDocument;

use super::graph::Graph;
use crate::error::Result;
use crate::jinja::Budget;

/// A layer stays a tree, which merges fastest, until it takes in a map that YAML aliases share.
#[derive(Clone)]
pub(super) enum Layer {
    Tree(Map),
    Graph(Graph),
}

impl Default for Layer {
    fn default() -> Self {
        Self::Tree(Map::new())
    }
}

impl Layer {
    /// Makes a layer from one file. `identities` are those of
    /// [`saltern_config::yaml::SharedDocument`].
    pub(super) fn new(config: &Config, data: Map, identities: &[usize]) -> Self {
        // The `overwrite` strategy replaces whole top-level keys, so it never changes a shared map.
        if identities.is_empty() || overwrites(config) {
            Self::Tree(data)
        } else {
            Self::Graph(Graph::new(data, identities))
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Tree(data) => data.is_empty(),
            Self::Graph(graph) => graph.is_empty(),
        }
    }

    pub(super) fn remove(&mut self, key: &str) {
        match self {
            Self::Tree(data) => _ = data.take(key),
            Self::Graph(graph) => graph.remove(key),
        }
    }

    pub(super) fn set(&mut self, key: &str, value: Value) {
        match self {
            Self::Tree(data) => data.set(key, value),
            Self::Graph(graph) => graph.set(key, value),
        }
    }

    pub(super) fn nested_under(self, key: &str) -> Self {
        match self {
            Self::Tree(data) => Self::Tree(map! { key => data }),
            Self::Graph(mut graph) => {
                graph.nest_under(key);
                Self::Graph(graph)
            }
        }
    }

    pub(super) fn merged(self, over: Self, config: &Config, budget: &Budget) -> Result<Self> {
        match (self, over) {
            (under, over) if under.is_empty() => Ok(over),
            (Self::Tree(mut under), Self::Tree(over)) => {
                merge(config, &mut under, over);
                Ok(Self::Tree(under))
            }
            (under, over) => {
                let mut graph = under.into_graph();
                graph.merge(over.into_graph(), joins_lists(config), budget)?;
                Ok(Self::Graph(graph))
            }
        }
    }

    pub(super) fn into_map(self, budget: &Budget) -> Result<Map> {
        match self {
            Self::Tree(data) => Ok(data),
            Self::Graph(graph) => graph.expand(budget),
        }
    }

    pub(super) fn to_document(&self, budget: &Budget) -> Result<SharedDocument> {
        Ok(match self {
            Self::Tree(data) => Value::from(data.clone()).into(),
            Self::Graph(graph) => SharedDocument {
                value: graph.expand(budget)?.into(),
                identities: graph.identities(),
            },
        })
    }

    fn into_graph(self) -> Graph {
        match self {
            Self::Tree(data) => Graph::new(data, &[]),
            Self::Graph(graph) => graph,
        }
    }
}

/// Merges `data` into `pillar`, by `pillar_source_merging_strategy`.
pub fn merge(config: &Config, pillar: &mut Map, data: Map) {
    if overwrites(config) {
        for (key, value) in data {
            let key = python::dict_key(pillar, key);
            pillar.insert(key, value);
        }
    } else {
        pillar.merge(data, joins_lists(config));
    }
}

pub(super) fn overwrites(config: &Config) -> bool {
    config.pillar_source_merging_strategy == MergeStrategy::Overwrite
}

fn joins_lists(config: &Config) -> bool {
    config.pillar_merge_lists && config.pillar_source_merging_strategy != MergeStrategy::None
}
