//! Parses each template once for each content, and reads each import once for each pillar.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use minijinja::machinery::ast::Stmt;
use minijinja::machinery::parse;
use minijinja::syntax::SyntaxConfig;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use saltern_common::Value;
use saltern_common::crypto::sha256;

use super::{Budget, Whitespace, tags};
use crate::error::Result;
use crate::parse_cache::Sameness;
use crate::{FileSource, documents};

/// The estimated size of a syntax tree, for each byte of its source.
const PARSED_BYTES_PER_BYTE: usize = 8;
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// The least that a kept template counts as.
const ENTRY_BYTES: usize = 1 << 10;

static TEMPLATES: LazyLock<Cache<Key, Arc<Parsed>, BySize>> =
    LazyLock::new(|| Cache::with_weighter(4096, MAX_KEPT_BYTES, BySize));

type Key = ([u8; 32], Whitespace);

self_cell::self_cell!(
    /// A template in standard Jinja, and its syntax tree.
    pub(super) struct Parsed {
        owner: String,
        #[covariant]
        dependent: Stmt,
    }
);

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Arc<Parsed>> for BySize {
    fn weight(&self, _: &Key, parsed: &Arc<Parsed>) -> u64 {
        ENTRY_BYTES.max(parsed.borrow_owner().len() * PARSED_BYTES_PER_BYTE) as u64
    }
}

/// The budget is charged whether or not the template was kept, so no result depends on that.
pub(super) fn parse_once(
    path: &str,
    source: &str,
    whitespace: Whitespace,
    budget: &Budget,
) -> Result<Arc<Parsed>> {
    budget.spend(source.len() * PARSED_BYTES_PER_BYTE)?;
    TEMPLATES.get_or_insert_with(&(sha256(source.as_bytes()), whitespace), || {
        let mut syntax = SyntaxConfig::builder();
        syntax.trim_blocks(whitespace.trim_blocks);
        syntax.lstrip_blocks(whitespace.lstrip_blocks);
        let syntax = syntax.build().map_err(|error| tags::parse_error(&error, path))?;

        let standard = tags::standardize(source, path, &syntax)?;
        let parsed = Parsed::try_new(standard, |standard| parse(standard, "", syntax));
        parsed.map(Arc::new).map_err(|error| tags::parse_error(&error, path))
    })
}

/// The files that the templates of one pillar have loaded.
#[derive(Default)]
pub(crate) struct Imports(RefCell<HashMap<ImportKey, Option<Rc<Import>>>>);

/// An environment, a path, and the options that the file is parsed with.
type ImportKey = (String, String, Whitespace);

pub(super) struct Import {
    pub(super) template: Arc<Parsed>,
    /// Its first output that was read as YAML, and the data. Most files always give the same.
    yaml: OnceCell<(Rc<str>, Value)>,
}

impl Imports {
    pub(super) fn get(
        &self,
        source: &dyn FileSource,
        budget: &Budget,
        environment: &str,
        path: &str,
        whitespace: Whitespace,
    ) -> Result<Option<Rc<Import>>> {
        let key = (environment.into(), path.into(), whitespace);
        if let Some(known) = self.0.borrow().get(&key) {
            return Ok(known.clone());
        }
        let parse = |content: Vec<u8>| {
            let text = documents::decode(&content, path)?;
            let template = parse_once(path, &text, whitespace, budget)?;
            Ok(Rc::new(Import { template, yaml: OnceCell::new() }))
        };
        let import = documents::read(source, environment, path)?.map(parse).transpose()?;
        self.0.borrow_mut().insert(key, import.clone());
        Ok(import)
    }
}

impl Import {
    pub(super) fn load_yaml(&self, output: &Rc<str>) -> Result<Value> {
        if let Some((known, data)) = self.yaml.get()
            && known == output
        {
            return Ok(data.clone());
        }
        let is_own_content = self.template.borrow_owner().trim_end() == output.trim_end();
        let sameness = if is_own_content { Sameness::Certain } else { Sameness::Unknown };
        let data = documents::parse_yaml(output, sameness)?.value;
        let _ = self.yaml.set((Rc::clone(output), data.clone()));
        Ok(data)
    }
}
