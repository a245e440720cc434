//! `{% for %}`. Jinja takes each item, and tests it, only when its turn comes.

use minijinja::machinery::ast::{ForLoop, Spanned};
use saltern_common::Value;

use super::Evaluator;
use super::cursor::Cursor;
use super::object::Object;
use super::statements::Flow;
use crate::error::{Error, Result, outside};

const DOUBTFUL: &str = "`loop` in a loop that changes what is to come";

/// The variable `loop` must know what is to come, so for its sake all items are tested first.
struct Forecast {
    items: Vec<Object>,
    verdicts: Vec<bool>,
    admitted: Vec<Object>,
    /// [`Evaluator::changes`] when it was made.
    changes: usize,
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
        let mut cursor = Cursor::over(&self.evaluate(&each.iter)?)?;
        let forecast =
            self.names_loop(each).then(|| self.forecast(each, cursor.clone())).transpose()?;
        let mut turn = 0;
        for index in 0.. {
            let Some(item) = cursor.advance()? else {
                if forecast.is_some_and(|forecast| forecast.items.len() != index) {
                    return outside(DOUBTFUL);
                }
                break;
            };
            let is_admitted = match &forecast {
                Some(forecast) => self.confirm(each, forecast, index, &item)?,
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
                    Flow::Break => {
                        if let Some(forecast) = &forecast {
                            self.confirm_rest(each, forecast, index + 1, cursor)?;
                        }
                        break;
                    }
                    _ => {}
                }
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

    fn forecast(&mut self, each: &'a ForLoop<'a>, cursor: Cursor) -> Result<Forecast> {
        // Jinja might never get as far as an item that fails.
        let doubt = |error| Error { outside: true, ..error };
        let changes = self.changes;
        let items = cursor.drain().map_err(doubt)?;
        let mut verdicts = Vec::new();
        let mut admitted = Vec::new();
        for item in &items {
            let is_admitted = self.admits(each, item).map_err(doubt)?;
            verdicts.push(is_admitted);
            admitted.extend(is_admitted.then(|| item.clone()));
        }
        if self.changes != changes {
            return outside(DOUBTFUL);
        }
        Ok(Forecast { items, verdicts, admitted, changes })
    }

    /// The forecast's verdict, unless the body has made that doubtful: Jinja reads ahead only as far as it must.
    fn confirm(
        &mut self,
        each: &'a ForLoop<'a>,
        forecast: &Forecast,
        index: usize,
        item: &Object,
    ) -> Result<bool> {
        let Some(expected) = forecast.items.get(index) else { return outside(DOUBTFUL) };
        let verdict = forecast.verdicts[index];
        let holds = self.changes == forecast.changes
            || (is_same(item, expected) && self.admits(each, item)? == verdict);
        if holds { Ok(verdict) } else { outside(DOUBTFUL) }
    }

    /// The turn that breaks may have changed the items from `start` on, and then have asked `loop` about them.
    fn confirm_rest(
        &mut self,
        each: &'a ForLoop<'a>,
        forecast: &Forecast,
        start: usize,
        cursor: Cursor,
    ) -> Result<()> {
        if self.changes == forecast.changes {
            return Ok(());
        }
        let rest = self.forecast(each, cursor)?;
        let holds = rest.verdicts == forecast.verdicts[start..]
            && rest.items.iter().zip(&forecast.items[start..]).all(|(a, b)| is_same(a, b));
        if holds { Ok(()) } else { outside(DOUBTFUL) }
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
