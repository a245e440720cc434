//! The entries of a template's dict.
//!
//! Grains and imported maps are large, and a template reads little of them. So a dict that is made
//! from data stays that data for as long as it can, and so does each dict inside it.

use std::cell::{OnceCell, Ref, RefCell, RefMut};

use indexmap::IndexMap;
use saltern_common::{Map, Value, python};

use super::Object;

type Opened = IndexMap<Value, Object>;

pub(crate) struct Entries {
    data: Option<Map>,
    /// The entries of `data` that have been looked up one by one. A second lookup must give the
    /// same list or dict, because the template may have changed it.
    picked: RefCell<Opened>,
    opened: OnceCell<RefCell<Opened>>,
}

impl Entries {
    pub(crate) fn new(entries: impl IntoIterator<Item = (Value, Object)>) -> Self {
        Self {
            data: None,
            picked: RefCell::default(),
            opened: RefCell::new(collect(entries)).into(),
        }
    }

    pub(crate) fn of_data(data: Map) -> Self {
        Self { data: Some(data), picked: RefCell::default(), opened: OnceCell::new() }
    }

    /// Returns the data, if nothing has looked into it, and so nothing can have changed it.
    pub(crate) fn unopened(&self) -> Option<&Map> {
        self.closed().filter(|_| self.picked.borrow().is_empty())
    }

    fn closed(&self) -> Option<&Map> {
        self.data.as_ref().filter(|_| self.opened.get().is_none())
    }

    pub(crate) fn len(&self) -> usize {
        self.closed().map_or_else(|| self.borrow().len(), |data| data.len())
    }

    /// Looks up one key as Python does, without touching the other entries.
    pub(crate) fn get(&self, key: Value) -> Option<Object> {
        let Some(data) = self.closed() else {
            return python::dict_get(&self.borrow(), &key).cloned();
        };
        let key = python::dict_key(data, key);
        match data.get(&key)? {
            inner @ (Value::List(_) | Value::Map(_)) => {
                Some(self.picked.borrow_mut().entry(key).or_insert_with(|| inner.into()).clone())
            }
            scalar => Some(scalar.into()),
        }
    }

    pub(crate) fn borrow(&self) -> Ref<'_, Opened> {
        self.open().borrow()
    }

    pub(crate) fn borrow_mut(&self) -> RefMut<'_, Opened> {
        self.open().borrow_mut()
    }

    fn open(&self) -> &RefCell<Opened> {
        self.opened.get_or_init(|| {
            let data = self.data.clone().unwrap_or_default();
            let mut picked = self.picked.take();
            let entry = |(key, value): (&Value, &Value)| {
                (key.clone(), picked.swap_remove(key).unwrap_or_else(|| value.into()))
            };
            RefCell::new(collect(data.iter().map(entry)))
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
pub(crate) fn set_entry(entries: &mut Opened, key: Value, value: Object) {
    entries.insert(python::dict_key(entries, key), value);
}
