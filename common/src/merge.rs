//! Merges one map into another.

use crate::{Map, Value, python};

impl Map {
    /// Merges maps at every depth. Lists are replaced, or with `join_lists` joined without repeats.
    pub fn merge(&mut self, other: Map, join_lists: bool) {
        for (key, incoming) in other {
            let key = python::dict_key(self, key);
            match (self.entry(key).or_default(), incoming) {
                (Value::Map(ours), Value::Map(theirs)) => ours.merge(theirs, join_lists),
                (Value::List(ours), Value::List(mut theirs)) if join_lists => {
                    theirs.retain(|item| !ours.iter().any(|known| python::equal(known, item)));
                    ours.extend(theirs);
                }
                (ours, theirs) => *ours = theirs,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::map;

    #[test]
    fn a_change_to_a_clone_copies_only_the_maps_on_its_path() {
        let original = map! { "a" => map! { "x" => 1 }, "b" => map! { "y" => 2 } };
        let mut clone = original.clone();
        clone.merge(map! { "a" => map! { "x" => 3 } }, false);

        assert_eq!(original.field("a").field("x"), &1.into());
        assert_eq!(clone.field("a").field("x"), &3.into());
        assert!(std::ptr::eq(original.field("b").field("y"), clone.field("b").field("y")));
    }
}
