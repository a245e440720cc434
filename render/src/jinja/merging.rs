//! Salt's `dictupdate`, on the values of a template.

use saltern_common::python;

use super::object::{Object, set_entry};
use super::{Evaluator, operators};
use crate::error::{Result, unsupported};

/// What a merge does where both sides have a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lists {
    Replace,
    Join,
}

impl Evaluator<'_> {
    /// Merges `over` into `under` in place, at every depth.
    pub(super) fn overlay(&mut self, under: &Object, over: &Object, lists: Lists) -> Result<()> {
        let (Object::Dict(ours), Object::Dict(theirs)) = (under, over) else {
            return unsupported("a merge of anything but dicts");
        };
        let keys: Vec<_> = theirs.borrow().keys().cloned().collect();
        for key in keys {
            let present = python::dict_get(&ours.borrow(), &key).cloned();
            let mut incoming = theirs.borrow()[&key].clone();
            match (&present, &incoming) {
                (Some(inner @ Object::Dict(_)), Object::Dict(_)) => {
                    self.nested(|this| this.overlay(inner, &incoming, lists))?;
                    continue;
                }
                (Some(known @ Object::List(_)), Object::List(_)) if lists == Lists::Join => {
                    incoming = self.joined(known, &incoming)?;
                }
                _ => {}
            }
            self.inherited.check_change(under)?;
            incoming.check_storable_in(under)?;
            self.changes += 1;
            set_entry(&mut ours.borrow_mut(), key, incoming);
        }
        Ok(())
    }

    /// Returns a copy of `known`, followed by the items of `new` that it lacks.
    fn joined(&mut self, known: &Object, new: &Object) -> Result<Object> {
        let known = self.deep_copy(known)?.items()?;
        let mut joined = known.clone();
        for item in new.items()? {
            self.renderer.budget.step()?;
            if operators::position(&known, &item)?.is_none() {
                joined.push(item);
            }
        }
        Ok(Object::list(joined))
    }

    pub(super) fn deep_copy(&mut self, value: &Object) -> Result<Object> {
        self.inherited.check_copy(value)?;
        value.deep_copy()
    }
}
