//! `{% for %}`. Jinja takes each item, and tests it, only when its turn comes.

use minijinja::machinery::ast::ForLoop;
use saltern_common::Value;

use super::Evaluator;
use super::object::{Object, has_resized};
use super::statements::Flow;
use crate::error::{Result, outside};

impl<'a> Evaluator<'a, '_> {
    pub(super) fn repeat(&mut self, each: &'a ForLoop<'a>, out: &mut String) -> Result<()> {
        if each.recursive {
            return outside("a recursive loop");
        }
        let collection = self.evaluate(&each.iter)?;
        let (items, source, before_tests) =
            (collection.items()?, collection.source(), self.changes);
        // `loop` must know what is to come, so all are tested first, and again if the body changes things.
        let forecast: Vec<_> =
            items.iter().map(|item| self.admits(each, item)).collect::<Result<_>>()?;
        let after_tests = self.changes;
        let admitted = items.iter().zip(&forecast).filter(|(_, is_admitted)| **is_admitted);
        let admitted: Vec<_> = admitted.map(|(item, _)| item.clone()).collect();
        if admitted.is_empty() {
            return self.scoped(self.scope, |this| this.block(&each.else_body, out)).map(drop);
        }

        let mut turn = 0;
        for (index, (mut item, mut is_admitted)) in items.into_iter().zip(forecast).enumerate() {
            if self.changes != after_tests {
                if before_tests != after_tests {
                    return outside("a loop whose `if` and whose body both change things");
                }
                item = collection.current_item(index).unwrap_or(item);
                let expected = std::mem::replace(&mut is_admitted, self.admits(each, &item)?);
                if is_admitted != expected && self.unit.mentions_loop {
                    return outside("`loop` beside a loop whose body changes what its `if` admits");
                }
            }
            if !is_admitted {
                continue;
            }
            let flow = self.scoped(self.scope, |this| {
                if this.unit.mentions_loop {
                    this.define("loop", loop_variable(&admitted, turn));
                }
                this.assign(&each.target, item)?;
                this.block(&each.body, out)
            })?;
            turn += 1;
            match flow {
                // Jinja runs the `else` unless some turn reached the end of the body.
                Flow::Break | Flow::Continue if !each.else_body.is_empty() => {
                    return outside("`break` or `continue` in a loop with `else`");
                }
                Flow::Break => break,
                _ if has_resized(&source) => {
                    return outside("a loop that changes the size of what it loops over");
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn admits(&mut self, each: &'a ForLoop<'a>, item: &Object) -> Result<bool> {
        let Some(condition) = &each.filter_expr else { return Ok(true) };
        self.scoped(self.scope, |this| {
            this.assign(&each.target, item.clone()).and_then(|()| this.holds(condition))
        })
    }
}

fn loop_variable(items: &[Object], index: usize) -> Object {
    let neighbour = |index: Option<usize>| {
        index
            .and_then(|index| items.get(index))
            .cloned()
            .unwrap_or(Object::Undefined("the item".into()))
    };
    let fields = [
        ("index", (index + 1).into()),
        ("index0", index.into()),
        ("revindex", (items.len() - index).into()),
        ("revindex0", (items.len() - index - 1).into()),
        ("first", (index == 0).into()),
        ("last", (index + 1 == items.len()).into()),
        ("length", items.len().into()),
        ("depth", Object::Int(1)),
        ("depth0", Object::Int(0)),
        ("previtem", neighbour(index.checked_sub(1))),
        ("nextitem", neighbour(Some(index + 1))),
    ];
    Object::Namespace(std::rc::Rc::new(
        fields
            .into_iter()
            .map(|(name, value)| (Value::from(name), value))
            .collect::<indexmap::IndexMap<_, _>>()
            .into(),
    ))
}
