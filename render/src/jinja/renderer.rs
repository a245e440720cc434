//! What a template can reach beyond its own variables.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use saltern_config::Config;

use super::templates::Import;
use super::{Budget, Guard, Imports, Salt, Whitespace};
use crate::FileSource;
use crate::error::Result;
use crate::helpers::{Helpers, NoHelpers};
use crate::pieces::Pieces;

/// What stays the same for all the files rendered for one minion, or for one event.
pub(crate) struct Renderer<'a> {
    pub(crate) config: &'a Config,
    pub(crate) source: &'a dyn FileSource,
    pub(crate) salt: Salt<'a>,
    pub(crate) budget: Rc<Budget>,
    pub(crate) helpers: &'a dyn Helpers,
    pub(crate) pieces: Pieces<'a>,
    pub(crate) imports: Imports,
    /// Only a reaction has a guard.
    pub(crate) guard: Option<Guard>,
    /// Whether this renders a file for a template's call of `slsutil.renderer`.
    pub(crate) is_nested: bool,
    /// The site's own modules by their kind, each kind listed when it first matters.
    pub(crate) own_modules: RefCell<HashMap<&'static str, HashSet<String>>>,
}

impl<'a> Renderer<'a> {
    /// Makes a renderer that has no helpers.
    pub(crate) fn new(config: &'a Config, source: &'a dyn FileSource, salt: Salt<'a>) -> Self {
        Self {
            config,
            source,
            salt,
            budget: Rc::new(Budget::new()),
            helpers: &NoHelpers,
            pieces: Pieces::new(&NoHelpers, 0),
            imports: Imports::default(),
            guard: None,
            is_nested: false,
            own_modules: RefCell::default(),
        }
    }

    /// Whether Salt would load the site's own module in place of the one that saltern imitates.
    /// Without Python, and in a reaction, saltern's stands.
    pub(crate) fn is_replaced(&self, kind: &'static str, module: &str) -> bool {
        if self.config.saltern.python.is_none() || self.salt.grains.is_none() {
            return false;
        }
        let list = || saltern_config::own_modules(self.config, self.salt.settings, kind);
        self.own_modules.borrow_mut().entry(kind).or_insert_with(list).contains(module)
    }

    pub(super) fn import(
        &self,
        environment: &str,
        path: &str,
        whitespace: Whitespace,
    ) -> Result<Option<Rc<Import>>> {
        self.imports.get(self.source, &self.budget, environment, path, whitespace)
    }
}
