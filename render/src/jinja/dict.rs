//! The entries of a template's dict.
//!
//! Grains and imported maps are large, and a template reads little of them. So a dict that is made
//! from data stays that data until it is first looked into, and so does each dict inside it.

use std::cell::{OnceCell, Ref, RefCell, RefMut};

use indexmap::IndexMap;
use saltern_common::{Map, Value, python};

use super::object::Object;

type Opened = IndexMap<Value, Object>;

pub(super) struct Entries {
    data: Option<Map>,
    opened: OnceCell<RefCell<Opened>>,
}

impl Entries {
    pub(super) fn new(entries: impl IntoIterator<Item = (Value, Object)>) -> Self {
        Self { data: None, opened: RefCell::new(collect(entries)).into() }
    }

    pub(super) fn of_data(data: Map) -> Self {
        Self { data: Some(data), opened: OnceCell::new() }
    }

    /// Returns the data, if nothing has looked into it, and so nothing can have changed it.
    pub(super) fn unopened(&self) -> Option<&Map> {
        self.data.as_ref().filter(|_| self.opened.get().is_none())
    }

    pub(super) fn len(&self) -> usize {
        self.unopened().map_or_else(|| self.borrow().len(), |data| data.len())
    }

    pub(super) fn borrow(&self) -> Ref<'_, Opened> {
        self.open().borrow()
    }

    pub(super) fn borrow_mut(&self) -> RefMut<'_, Opened> {
        self.open().borrow_mut()
    }

    fn open(&self) -> &RefCell<Opened> {
        self.opened.get_or_init(|| {
            let data = self.data.clone().unwrap_or_default();
            RefCell::new(collect(data.iter().map(|(key, value)| (key.clone(), value.into()))))
        })
    }
}

fn collect(entries: impl IntoIterator<Item = (Value, Object)>) -> Opened {
    let entries = entries.into_iter();
    let mut dict = IndexMap::with_capacity(entries.size_hint().0);
    for (key, value) in entries {
        set_entry(&mut dict, key, value);
    }
    dict
}

/// Stores `value` under `key`, or under a key that Python takes to be equal, such as `1` for
/// `True`.
pub(super) fn set_entry(entries: &mut Opened, key: Value, value: Object) {
    entries.insert(python::dict_key(entries, key), value);
}
