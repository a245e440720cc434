//! Python's iterators. They read each item only when it is asked for, so they see what a template
//! has changed in the meantime.

use std::rc::Rc;
use std::vec;

use saltern_common::Value;

use super::{Dict, List, Object};
use crate::error::{Error, Result, unsupported};
use crate::jinja::budget::{ITEM_BYTES, MAX_DEPTH, check_size};

#[derive(Clone)]
pub(crate) enum Cursor {
    /// The items of something that cannot change.
    Fixed(vec::IntoIter<Object>),
    Forward {
        items: List,
        next: usize,
    },
    Backward {
        items: List,
        remaining: usize,
    },
    Entries {
        entries: Dict,
        view: fn(&Value, &Object) -> Object,
        /// The size of the dict at the start.
        size: usize,
        /// The keys to come, each with its index in the dict.
        keys: vec::IntoIter<(usize, Value)>,
    },
    /// A lazy filter, such as `map` or `select`, over another cursor.
    Staged(Box<Cursor>, Stage),
}

/// What a lazy filter, such as `map` or `select`, does with each item.
#[derive(Clone)]
pub(crate) struct Stage {
    /// Returns the output for an item, or `None` if the item is left out.
    pub(crate) apply: Rc<dyn Fn(Object) -> Result<Option<Object>>>,
    /// Whether the outputs are new values.
    pub(crate) makes_items: bool,
}

impl Cursor {
    pub(crate) fn over(collection: &Object) -> Result<Self> {
        let of_dict = |entries: &Dict, view| {
            let keys: Vec<_> = entries.borrow().keys().cloned().enumerate().collect();
            Self::Entries {
                entries: entries.clone(),
                view,
                size: keys.len(),
                keys: keys.into_iter(),
            }
        };
        Ok(match collection {
            Object::List(items) => Self::Forward { items: items.clone(), next: 0 },
            Object::Dict(entries) => of_dict(entries, |key, _| key.into()),
            Object::View(entries, view) => of_dict(entries, *view),
            Object::Generator(generator) => generator
                .take()
                .ok_or_else(|| Error::unsupported("a second use of an iterator (add `| list`)"))?,
            _ => Self::Fixed(collection.items()?.into_iter()),
        })
    }

    pub(crate) fn backward_over(collection: &Object) -> Result<Self> {
        let remaining = collection.len()?;
        Ok(match Self::over(collection)? {
            Self::Forward { items, .. } => Self::Backward { items, remaining },
            Self::Entries { entries, view, size, keys } => {
                Self::Entries { entries, view, size, keys: Vec::from_iter(keys.rev()).into_iter() }
            }
            fixed => Self::Fixed(Vec::from_iter(fixed.drain()?.into_iter().rev()).into_iter()),
        })
    }

    pub(crate) fn with_stage(self, stage: Stage) -> Result<Self> {
        let sources = std::iter::successors(Some(&self), |cursor| match cursor {
            Self::Staged(source, _) => Some(source),
            _ => None,
        });
        if sources.count() > MAX_DEPTH {
            return unsupported(format!("a chain of more than {MAX_DEPTH} iterators"));
        }
        Ok(Self::Staged(Box::new(self), stage))
    }

    pub(crate) fn advance(&mut self) -> Result<Option<Object>> {
        match self {
            Self::Fixed(items) => Ok(items.next()),
            Self::Forward { items, next } => {
                let item = items.borrow().get(*next).cloned();
                *next += 1;
                Ok(item)
            }
            Self::Backward { remaining: 0, .. } => Ok(None),
            Self::Backward { items, remaining } => {
                *remaining -= 1;
                Ok(items.borrow().get(*remaining).cloned())
            }
            Self::Entries { entries, view, size, keys } => {
                let entries = entries.borrow();
                let refusal = || unsupported("a loop over a dict whose keys have changed");
                if entries.len() != *size {
                    return refusal();
                }
                let Some((index, expected)) = keys.next() else { return Ok(None) };
                match entries.get_index(index) {
                    Some((key, value)) if *key == expected => Ok(Some(view(key, value))),
                    _ => refusal(),
                }
            }
            Self::Staged(source, stage) => {
                while let Some(item) = source.advance()? {
                    if let Some(output) = (stage.apply)(item)? {
                        return Ok(Some(output));
                    }
                }
                Ok(None)
            }
        }
    }

    /// Returns all the items that are left.
    pub(crate) fn drain(mut self) -> Result<Vec<Object>> {
        let makes_items = self.makes_items();
        let mut items = Vec::new();
        let mut size = 0;
        while let Some(item) = self.advance()? {
            if makes_items {
                size += item.shallow_size().max(ITEM_BYTES);
                check_size(size)?;
            }
            items.push(item);
        }
        Ok(items)
    }

    /// Whether the items are new values, which take memory of their own.
    fn makes_items(&self) -> bool {
        match self {
            Self::Staged(source, stage) => stage.makes_items || source.makes_items(),
            _ => false,
        }
    }
}
