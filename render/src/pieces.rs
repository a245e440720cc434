//! Asks Python for the pieces of one tree of pillar files, and reads its answers.
//!
//! `python/saltern_host/pieces.py` is the other side.

use std::cell::Cell;

use saltern_common::{Map, Value, map, msgpack, python};
use saltern_config::yaml::SharedDocument;

use crate::error::{Error, Result, unsupported};
use crate::helpers::{Helpers, Piece, PieceKind};

/// The msgpack extension that stands for an object which only Python can hold, such as a tuple or a
/// date. It has Python's number for the object, and then the object as a minion would be sent it.
const STAND_IN: i8 = 99;
const NUMBER_BYTES: usize = 4;

pub(crate) struct Pieces<'a> {
    helpers: &'a dyn Helpers,
    /// 0 for `pillar_roots`, and then a number for each git tree. Each has its own loaders in Salt.
    tree: u32,
    /// The number of the file that is being rendered.
    file: Cell<u32>,
    /// Whether a piece has changed the grains, the pillar or the settings that later files see.
    has_diverged: Cell<bool>,
    has_stand_ins: Cell<bool>,
    /// What files have put in the variable `pillar`. In Salt 3008, that becomes part of the pillar.
    added: Cell<Option<SharedDocument>>,
}

/// The result of a call or a filter.
pub(crate) struct Returned {
    pub(crate) value: Value,
    /// Whether it holds an `OrderedDict`, which some filters treat differently.
    pub(crate) is_ordered: bool,
}

/// What an external pillar has done.
#[derive(Default)]
pub(crate) struct External {
    /// The pillar that it was given, if it has changed that in place.
    pub(crate) changed: Option<SharedDocument>,
    pub(crate) data: Option<SharedDocument>,
    /// What the minion is to be told, if it has failed.
    pub(crate) errors: Vec<String>,
    pub(crate) is_missing: bool,
}

impl<'a> Pieces<'a> {
    pub(crate) fn new(helpers: &'a dyn Helpers, tree: u32) -> Self {
        Self {
            helpers,
            tree,
            file: Cell::default(),
            has_diverged: Cell::default(),
            has_stand_ins: Cell::default(),
            added: Cell::default(),
        }
    }

    pub(crate) fn begin_file(&self) {
        self.file.set(self.file.get() + 1);
    }

    pub(crate) fn has_diverged(&self) -> bool {
        self.has_diverged.get()
    }

    pub(crate) fn has_stand_ins(&self) -> bool {
        self.has_stand_ins.get()
    }

    pub(crate) fn take_added(&self) -> Option<Map> {
        self.added.take()?.value.into_map()
    }

    /// Runs a function or a filter. If the template cannot go on natively with what that has done,
    /// this is refused. Python then renders the file, and reuses the results that it has so far.
    pub(crate) fn call(
        &self,
        piece: Piece,
        positional: Vec<Value>,
        named: Map,
    ) -> Result<Returned> {
        let name = piece.name.clone();
        let mut answer = self.ask(piece, map! { "positional" => positional, "named" => named })?;
        if let Some(cause) = answer.text("unusable") {
            return unsupported(format!("`{name}`, because {cause}"));
        }
        Ok(Returned {
            value: answer.take("value"),
            is_ordered: answer.field("ordered").is_truthy(),
        })
    }

    /// If the file `is_secret`, Python logs nothing about it.
    pub(crate) fn file(
        &self,
        piece: Piece,
        environment: &str,
        sls: &str,
        defaults: &Map,
        is_secret: bool,
    ) -> Result<SharedDocument> {
        let request = map! {
            "environment" => environment,
            "sls" => sls,
            "defaults" => defaults.clone(),
            "is_secret" => is_secret,
        };
        let mut answer = self.ask(piece, request)?;
        if answer.field("changed_defaults").is_truthy() {
            return unsupported("a change to the `defaults` of an include");
        }
        Ok(self.document(answer.take("data")).unwrap_or_else(|| Value::Nil.into()))
    }

    /// Runs the entry of `ext_pillar` at `position`. Python keeps the latest pillar that it was
    /// sent, so `pillar` is `None` if that still holds. Salt 3008 also shows the pillar of the
    /// files alone to plug-ins; `from_files` has that, unless it is the same as `pillar`.
    pub(crate) fn external(
        &self,
        piece: Piece,
        position: u32,
        pillar: Option<SharedDocument>,
        from_files: Option<SharedDocument>,
    ) -> Result<External> {
        let request = map! {
            "position" => position,
            "pillar" => pillar.map(packed),
            "from_files" => from_files.map(packed),
        };
        let mut answer = self.ask(piece, request)?;
        let errors = answer.field("errors").as_list().unwrap_or_default();
        Ok(External {
            errors: errors.iter().map(python::str).collect(),
            is_missing: answer.field("missing").is_truthy(),
            changed: self.document(answer.take("changed")),
            data: self.document(answer.take("data")),
        })
    }

    fn ask(&self, piece: Piece, mut request: Map) -> Result<Map> {
        request.extend(map! {
            "kind" => piece.kind.name(),
            "name" => &piece.name,
            "tree" => self.tree,
            "file" => self.file.get(),
        });
        let name = piece.name.clone();
        let reason = piece.reason.clone();
        let is_file = piece.kind == PieceKind::File;
        let answer = self.helpers.ask_python(piece, &request).ok_or_else(|| reason.clone())?;
        if let Some(cause) = answer.text("refused") {
            return unsupported(format!("`{name}`, because {cause}"));
        }
        if answer.field("diverged").is_truthy() {
            self.has_diverged.set(true);
            self.added.set(self.document(answer.field("added").clone()));
        }
        match answer.text("error") {
            Some(error) if is_file => Err(Error::new(format!("in Python: {error}"))),
            Some(error) => {
                Err(Error { cause: format!("in Python: {error}"), outside: false, ..reason })
            }
            None => Ok(answer),
        }
    }

    fn document(&self, exported: Value) -> Option<SharedDocument> {
        let mut exported = exported.into_map()?;
        if exported.field("stand_ins").is_truthy() {
            self.has_stand_ins.set(true);
        }
        let identities = exported.field("identities").as_list().unwrap_or_default();
        let identities = identities.iter().filter_map(Value::as_int).collect();
        Some(SharedDocument { value: exported.take("value"), identities })
    }
}

fn packed(document: SharedDocument) -> Map {
    let identities = document.identities.iter().map(|identity| *identity as u64);
    let identities = Value::from_iter(identities);
    map! { "packed" => msgpack::encode(&document.value), "identities" => identities }
}

/// Replaces each stand-in with what a minion would be sent for its object.
pub(crate) fn resolve_stand_ins(value: Value) -> Value {
    match value {
        Value::Ext(STAND_IN, bytes) => {
            msgpack::decode(bytes.get(NUMBER_BYTES..).unwrap_or_default()).unwrap_or_default()
        }
        Value::List(items) => items.into_iter().map(resolve_stand_ins).collect(),
        Value::Map(map) => {
            let entry = |(key, inner)| (resolve_stand_ins(key), resolve_stand_ins(inner));
            Value::Map(map.into_iter().map(entry).collect())
        }
        other => other,
    }
}
