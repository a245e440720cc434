//! `{% for %}`. Jinja takes each item, and tests it, only when its turn comes.

use minijinja::machinery::ast::{ForLoop, Spanned};
use saltern_common::Value;

use super::Evaluator;
use super::object::{Object, Sources};
use super::statements::Flow;
use crate::error::{Result, outside};

/// What a loop goes over, and what that held at the start.
struct Walk {
    collection: Object,
    items: Vec<Object>,
    keys: Vec<Value>,
}

/// The variable `loop` must know what is to come, so for its sake all items are tested first.
struct Forecast {
    verdicts: Vec<bool>,
    admitted: Vec<Object>,
    /// [`Evaluator::changes`] before and after the tests.
    changes: [usize; 2],
}

impl Walk {
    fn new(collection: Object) -> Result<Self> {
        let keys = match &collection {
            Object::Dict(entries) | Object::View(entries, _) => {
                entries.borrow().keys().cloned().collect()
            }
            _ => Vec::new(),
        };
        Ok(Self { items: collection.items()?, collection, keys })
    }

    fn current_item(&self, index: usize) -> Result<Object> {
        let item = match &self.collection {
            Object::List(items) => items.borrow().get(index).cloned(),
            Object::Dict(entries) | Object::View(entries, _) => {
                let entries = entries.borrow();
                let entry = entries.get_index(index).filter(|(key, _)| **key == self.keys[index]);
                entry.map(|(key, value)| match &self.collection {
                    Object::View(_, view) => view(key, value),
                    _ => key.into(),
                })
            }
            _ => self.items.get(index).cloned(),
        };
        item.map_or_else(|| outside("a loop that changes the keys of its dict"), Ok)
    }
}

impl<'a> Evaluator<'a, '_> {
    pub(super) fn repeat(
        &mut self,
        each: &'a Spanned<ForLoop<'a>>,
        out: &mut String,
    ) -> Result<()> {
        if each.recursive {
            return outside("a recursive loop");
        }
        let walk = Walk::new(self.evaluate(&each.iter)?)?;
        let sources = Sources::of([&walk.collection]);
        let forecast = self.names_loop(each).then(|| self.forecast(each, &walk)).transpose()?;
        let mut turn = 0;
        for index in 0..walk.items.len() {
            let item = walk.current_item(index)?;
            let is_admitted = match &forecast {
                Some(forecast) => self.confirm(each, forecast, &walk, index, &item)?,
                None => self.admits(each, &item)?,
            };
            if is_admitted {
                let flow = self.scoped(self.scope, |this| {
                    if let Some(forecast) = &forecast {
                        this.define("loop", loop_variable(&forecast.admitted, turn));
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
                    _ => {}
                }
            }
            if sources.have_resized() {
                return outside("a loop that changes the size of what it loops over");
            }
        }
        if turn == 0 {
            self.scoped(self.scope, |this| this.block(&each.else_body, out))?;
        }
        Ok(())
    }

    /// As in Jinja, only then does a loop make that variable.
    fn names_loop(&self, each: &Spanned<ForLoop<'_>>) -> bool {
        let span = each.span().start_offset as usize..each.span().end_offset as usize;
        let text = self.unit.source.get(span).unwrap_or(self.unit.source);
        text.contains("loop")
            && text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "loop")
    }

    fn forecast(&mut self, each: &'a ForLoop<'a>, walk: &Walk) -> Result<Forecast> {
        let (before, mut verdicts, mut admitted) = (self.changes, Vec::new(), Vec::new());
        for item in &walk.items {
            let is_admitted = self.admits(each, item)?;
            verdicts.push(is_admitted);
            admitted.extend(is_admitted.then(|| item.clone()));
        }
        Ok(Forecast { verdicts, admitted, changes: [before, self.changes] })
    }

    /// The forecast's verdict, unless the body has made that doubtful: Jinja reads ahead only as far as it must.
    fn confirm(
        &mut self,
        each: &'a ForLoop<'a>,
        forecast: &Forecast,
        walk: &Walk,
        index: usize,
        item: &Object,
    ) -> Result<bool> {
        let (verdict, [before, after]) = (forecast.verdicts[index], forecast.changes);
        let holds = self.changes == after
            || (before == after
                && is_same(item, &walk.items[index])
                && self.admits(each, item)? == verdict);
        if holds {
            Ok(verdict)
        } else {
            outside("`loop` in a loop whose body changes what is to come")
        }
    }

    fn admits(&mut self, each: &'a ForLoop<'a>, item: &Object) -> Result<bool> {
        let Some(condition) = &each.filter_expr else { return Ok(true) };
        self.scoped(self.scope, |this| {
            this.assign(&each.target, item.clone()).and_then(|()| this.holds(condition))
        })
    }
}

/// Lists and dicts by identity, and the rest by value.
fn is_same(a: &Object, b: &Object) -> bool {
    match (a, b) {
        (Object::Tuple(a), Object::Tuple(b)) => {
            a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| is_same(a, b))
        }
        _ if a.address().is_some() || b.address().is_some() => a.address() == b.address(),
        _ => a.to_value().ok() == b.to_value().ok(),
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
