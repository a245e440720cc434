//! Data in which one map stands in several places, as YAML's aliases leave it in Python.
//!
//! Salt merges into a map in place, so a change that is made under one name shows under all of
//! them.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexMap;
use saltern_common::{Map, Value, python};

use crate::error::{Result, unsupported};
use crate::jinja::{Budget, ITEM_BYTES, MAX_DEPTH};

/// An index into [`Graph::maps`].
type MapId = usize;

/// The maps of a document, which refer to each other by index. A clone has the same sharing inside
/// it as the original, and shares nothing with the original.
#[derive(Clone)]
pub(super) struct Graph {
    maps: Vec<IndexMap<Value, Node>>,
    root: MapId,
}

#[derive(Clone, PartialEq)]
enum Node {
    /// A scalar, or a copy inside a list, where no merge can reach it.
    Fixed(Value),
    List(Vec<Node>),
    Map(MapId),
}

impl Graph {
    /// Makes the graph of `data`. `identities` are those of
    /// [`saltern_config::yaml::SharedDocument`].
    pub(super) fn new(data: Map, identities: &[usize]) -> Self {
        let mut graph = Self { maps: Vec::new(), root: 0 };
        graph.add(data.into(), &mut identities.iter().copied());
        graph
    }

    fn add(&mut self, value: Value, identities: &mut impl Iterator<Item = usize>) -> Node {
        match value {
            Value::List(items) => {
                Node::List(items.into_iter().map(|item| self.add(item, identities)).collect())
            }
            Value::Map(map) => {
                let id = identities.next().unwrap_or(usize::MAX).min(self.maps.len());
                if id == self.maps.len() {
                    self.maps.push(IndexMap::new());
                    let entry = |(key, inner)| (key, self.add(inner, identities));
                    self.maps[id] = map.into_iter().map(entry).collect();
                }
                Node::Map(id)
            }
            scalar => Node::Fixed(scalar),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.maps[self.root].is_empty()
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.maps[self.root].shift_remove(key);
    }

    pub(super) fn set(&mut self, key: &str, value: Value) {
        let node = self.add(value, &mut std::iter::empty());
        self.maps[self.root].insert(key.into(), node);
    }

    pub(super) fn nest_under(&mut self, key: &str) {
        self.maps.push(IndexMap::from([(key.into(), Node::Map(self.root))]));
        self.root = self.maps.len() - 1;
    }

    pub(super) fn merge(&mut self, other: Self, join_lists: bool, budget: &Budget) -> Result<()> {
        let offset = self.maps.len();
        for mut map in other.maps {
            for node in map.values_mut() {
                node.renumber(offset);
            }
            self.maps.push(map);
        }

        let root = self.root;
        let incoming = offset..self.maps.len();
        let mut merge = Merge { graph: self, incoming, join_lists, budget };
        merge.update(root, other.root + offset, 0)
    }

    /// Returns the data as a tree, with a copy of each shared map in each of its places.
    pub(super) fn expand(&self, budget: &Budget) -> Result<Map> {
        self.expand_map(self.root, 0, budget)
    }

    /// Returns the identities that [`new`](Self::new) would need beside the expanded data.
    pub(super) fn identities(&self) -> Vec<usize> {
        let mut identities = Vec::new();
        let mut numbers = HashMap::new();
        let root = Node::Map(self.root);
        let mut waiting = vec![&root];
        while let Some(node) = waiting.pop() {
            match node {
                Node::Fixed(value) => {
                    for _ in 0..count_maps(value) {
                        identities.push(numbers.len());
                        numbers.insert(self.maps.len() + numbers.len(), numbers.len());
                    }
                }
                Node::List(items) => waiting.extend(items.iter().rev()),
                Node::Map(id) => {
                    let next = numbers.len();
                    let identity = *numbers.entry(*id).or_insert(next);
                    identities.push(identity);
                    if identity == next {
                        waiting.extend(self.maps[*id].values().rev());
                    }
                }
            }
        }
        identities
    }

    fn expand_map(&self, id: MapId, depth: usize, budget: &Budget) -> Result<Map> {
        let entry = |(key, node): (&Value, &Node)| {
            budget.spend(size_of_copy(key))?;
            Ok((key.clone(), self.expand_node(node, depth + 1, budget)?))
        };
        self.maps[id].iter().map(entry).collect()
    }

    fn expand_node(&self, node: &Node, depth: usize, budget: &Budget) -> Result<Value> {
        check_depth(depth)?;
        budget.spend(ITEM_BYTES)?;
        match node {
            Node::Fixed(value) => {
                budget.spend(size_of_copy(value))?;
                Ok(value.clone())
            }
            Node::List(items) => {
                items.iter().map(|item| self.expand_node(item, depth + 1, budget)).collect()
            }
            Node::Map(id) => self.expand_map(*id, depth, budget).map(Value::Map),
        }
    }
}

impl Node {
    fn renumber(&mut self, offset: usize) {
        match self {
            Self::Fixed(_) => {}
            Self::List(items) => {
                for item in items {
                    item.renumber(offset);
                }
            }
            Self::Map(id) => *id += offset,
        }
    }
}

struct Merge<'a> {
    graph: &'a mut Graph,
    /// The maps of the data that is being merged in.
    incoming: Range<MapId>,
    join_lists: bool,
    budget: &'a Budget,
}

impl Merge<'_> {
    /// Merges the map `theirs` into the map `ours`, in place.
    fn update(&mut self, ours: MapId, theirs: MapId, depth: usize) -> Result<()> {
        check_depth(depth)?;
        for (key, new) in self.graph.maps[theirs].clone() {
            self.budget.step()?;
            let key = python::dict_key(&self.graph.maps[ours], key);
            let new = match (self.graph.maps[ours].get(&key), new) {
                (Some(&Node::Map(known)), Node::Map(new)) => {
                    self.update(known, new, depth + 1)?;
                    continue;
                }
                (Some(Node::List(known)), Node::List(new)) if self.join_lists => {
                    self.join(known, new)?
                }
                (_, new) => new,
            };

            // In Salt this would also change the file's data for whoever includes it later.
            if self.incoming.contains(&ours) && self.graph.maps[ours].get(&key) != Some(&new) {
                return unsupported(
                    "two different maps that are added to one map through its aliases",
                );
            }
            self.graph.maps[ours].insert(key, new);
        }
        Ok(())
    }

    /// Salt joins to a deep copy of the known list, whose maps are then shared with nothing.
    fn join(&self, known: &[Node], new: Vec<Node>) -> Result<Node> {
        let copy = |node: &Node| match node {
            Node::Fixed(value) => Ok(value.clone()),
            _ => self.graph.expand_node(node, 0, self.budget),
        };
        let known = known.iter().map(copy).collect::<Result<Vec<_>>>()?;

        let mut added = Vec::new();
        for node in new {
            let value = copy(&node)?;
            if !known.iter().any(|item| python::equal(item, &value)) {
                added.push(node);
            }
        }
        Ok(Node::List(known.into_iter().map(Node::Fixed).chain(added).collect()))
    }
}

fn count_maps(value: &Value) -> usize {
    match value {
        Value::List(items) => items.iter().map(count_maps).sum(),
        Value::Map(map) => 1 + map.values().map(count_maps).sum::<usize>(),
        _ => 0,
    }
}

/// Returns the memory that a copy of `value` takes.
fn size_of_copy(value: &Value) -> usize {
    match value {
        Value::List(items) => items.iter().map(|item| ITEM_BYTES + size_of_copy(item)).sum(),
        Value::Map(map) => map
            .iter()
            .map(|(key, inner)| 2 * ITEM_BYTES + size_of_copy(key) + size_of_copy(inner))
            .sum(),
        _ => value.as_bytes().map_or(0, <[u8]>::len),
    }
}

fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return unsupported(format!("a pillar whose aliases nest deeper than {MAX_DEPTH} levels"));
    }
    Ok(())
}
