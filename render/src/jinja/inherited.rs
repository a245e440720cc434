//! The lists and dicts that a template is given, and that in Salt outlive it.
//!
//! Here each template gets its own copy of them. In Salt a change to one of them shows in later
//! files, in ways that differ between Salt's series, so a template that changes one is refused.

use std::collections::{HashMap, HashSet};
use std::fmt;

use saltern_common::Value;

use super::object::Object;
use crate::error::{Result, unsupported};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Grains,
    Pillar,
    Opts,
    Defaults,
    /// Python has been given it, or has returned it, and may still hold it.
    Python,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Grains => "`grains`",
            Self::Pillar => "`pillar`",
            Self::Opts => "`opts`",
            Self::Defaults => "the `defaults` of an include",
            Self::Python => "what a function in Python was given or has returned",
        })
    }
}

#[derive(Default)]
pub(super) struct Inherited {
    /// The inherited values. They are held here, so that no other value can reuse one of their
    /// addresses.
    values: Vec<(Origin, Object)>,
    /// The origin of each list and dict that has been found inside `values`. It is filled on
    /// demand, because most templates never need it.
    origins: HashMap<*const (), Origin>,
    /// The values that have yet to be searched. A dict waits here until the template looks into it.
    unsearched: Vec<(Origin, Object)>,
    opts: HashMap<String, Object>,
    /// Whether a function has returned an `OrderedDict`. Its copies are ordered too, so from then
    /// on any dict may be one.
    pub(super) may_be_ordered: bool,
}

impl Inherited {
    pub(super) fn add(&mut self, origin: Origin, value: &Object) {
        if value.address().is_some() {
            self.values.push((origin, value.clone()));
            self.unsearched.push((origin, value.clone()));
        }
    }

    /// Each setting is read once, so that it is the same value every time.
    pub(super) fn opt(
        &mut self,
        name: &str,
        read: impl FnOnce() -> Result<Option<Object>>,
    ) -> Result<Option<Object>> {
        if let Some(known) = self.opts.get(name) {
            return Ok(Some(known.clone()));
        }
        let value = read()?;
        if let Some(value) = &value {
            self.add(Origin::Opts, value);
            self.opts.insert(name.into(), value.clone());
        }
        Ok(value)
    }

    pub(super) fn check_change(&mut self, holder: &Object) -> Result<()> {
        match self.origin(holder) {
            Some(origin) => unsupported(format!("a change to {origin} (work on a `.copy()`)")),
            None => Ok(()),
        }
    }

    /// Refuses a copy whose sharing is unknown. Two equal parts of `defaults` may be one value in
    /// Salt, through an alias, and are then one value in the copy too.
    pub(super) fn check_copy(&mut self, value: &Object) -> Result<()> {
        let mut seen = HashSet::new();
        for part in self.defaults_in(value)? {
            if !seen.insert(part) {
                return unsupported("a copy of `defaults` that hold one list or dict twice");
            }
        }
        Ok(())
    }

    /// Refuses a dump whose order is unknown. In Salt the `yaml` filter sorts the keys of every
    /// dict but those from `defaults`.
    pub(super) fn check_dump(&mut self, value: &Object) -> Result<()> {
        let has_defaults = self.has_defaults();
        let is_unsorted = |part: &Value| {
            part.as_map().is_some_and(|map| !map.keys().map(Value::as_str).is_sorted())
        };
        if self.may_be_ordered && holds_dict(value)? {
            return unsupported("`yaml` of a dict that may be ordered (use `| json`)");
        }
        // A generator cannot be looked into without using it up.
        let may_hide_defaults = has_defaults && matches!(value, Object::Generator(_));
        if may_hide_defaults || self.defaults_in(value)?.iter().any(is_unsorted) {
            return unsupported(
                "`yaml` of a dict from the `defaults` of an include (use `| json`)",
            );
        }
        self.check_copy(value)
    }

    /// Whether plain data would stand for this value in Python, whatever is done with it there.
    pub(super) fn is_plain(&self, value: &Object) -> Result<bool> {
        let mut seen = HashSet::new();
        let mut waiting = vec![value.clone()];
        value.check_limits()?;
        while let Some(part) = waiting.pop() {
            let is_plain = match part {
                Object::None | Object::Bool(_) | Object::Float(_) | Object::Text(_) => true,
                Object::Int(int) => i64::try_from(int).is_ok(),
                Object::List(_) => seen.insert(part.address()),
                Object::Dict(_) => {
                    !self.may_be_ordered && !self.has_defaults() && seen.insert(part.address())
                }
                _ => false,
            };
            if !is_plain {
                return Ok(false);
            }
            if part.unopened().is_none() {
                waiting.extend(part.children());
            }
        }
        Ok(true)
    }

    /// A copy of `defaults` is ordered like them, and cannot be told from other dicts.
    pub(super) fn note_copy_of(&mut self, value: &Object) {
        self.may_be_ordered |= self.origin(value) == Some(Origin::Defaults);
    }

    fn has_defaults(&self) -> bool {
        self.values.iter().any(|(origin, _)| *origin == Origin::Defaults)
    }

    fn defaults_in(&mut self, value: &Object) -> Result<Vec<Value>> {
        if !self.has_defaults() {
            return Ok(Vec::new());
        }
        let parts = value.descendants()?.into_iter();
        let inherited = parts.filter(|part| self.origin(part) == Some(Origin::Defaults));
        inherited.map(|part| part.to_value()).collect()
    }

    fn origin(&mut self, value: &Object) -> Option<Origin> {
        let address = value.address()?;

        let mut waiting = std::mem::take(&mut self.unsearched);
        while let Some((origin, part)) = waiting.pop() {
            let Some(address) = part.address() else { continue };
            self.origins.insert(address, origin);
            if part.unopened().is_some() {
                self.unsearched.push((origin, part));
            } else {
                waiting.extend(part.children().into_iter().map(|child| (origin, child)));
            }
        }
        self.origins.get(&address).copied()
    }
}

/// A generator counts, because it cannot be looked into without using it up.
fn holds_dict(value: &Object) -> Result<bool> {
    let is_dict = |part: &Object| matches!(part, Object::Dict(_) | Object::Generator(_));
    Ok(value.descendants()?.iter().any(is_dict))
}
