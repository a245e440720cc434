//! `{% for %}`. Jinja takes each item, and tests it, only when its turn comes.

use std::rc::Rc;

use minijinja::machinery::ast::{ForLoop, Spanned};
use saltern_common::Value;

use super::Evaluator;
use super::object::{Cursor, Entries, Object};
use super::statements::Flow;
use crate::error::{Error, Result, unsupported};

const CHANGED_AHEAD: &str = "`loop` in a loop that changes what is to come";

/// The items of a loop, read and tested before its first iteration, because the variable `loop`
/// must know what is to come.
struct Lookahead {
    items: Vec<Object>,
    /// For each item, whether it passes the loop's `if`.
    passes: Vec<bool>,
    /// The items that pass.
    selected: Vec<Object>,
    /// The value of [`Evaluator::changes`] when the items were read.
    changes: usize,
}

impl<'a> Evaluator<'a> {
    pub(super) fn run_loop(
        &mut self,
        for_loop: &'a Spanned<ForLoop<'a>>,
        out: &mut String,
    ) -> Result<()> {
        if for_loop.recursive {
            return unsupported("a recursive loop");
        }
        let mut cursor = Cursor::over(&self.evaluate(&for_loop.iter)?)?;
        let lookahead = if self.uses_loop_variable(for_loop) {
            Some(self.look_ahead(for_loop, cursor.clone())?)
        } else {
            None
        };

        let mut iterations = 0;
        for index in 0.. {
            let Some(item) = cursor.advance()? else {
                if lookahead.is_some_and(|lookahead| lookahead.items.len() != index) {
                    return unsupported(CHANGED_AHEAD);
                }
                break;
            };
            let passes = match &lookahead {
                Some(lookahead) => self.confirm(for_loop, lookahead, index, &item)?,
                None => self.passes_condition(for_loop, &item)?,
            };
            if !passes {
                continue;
            }

            let flow = self.scoped(self.scope, |this| {
                if let Some(lookahead) = &lookahead {
                    this.define("loop", loop_variable(&lookahead.selected, iterations));
                }
                this.assign(&for_loop.target, item)?;
                this.block(&for_loop.body, out)
            })?;
            iterations += 1;

            // Jinja runs the `else` unless some iteration reached the end of the body.
            if flow != Flow::Normal && !for_loop.else_body.is_empty() {
                return unsupported("`break` or `continue` in a loop with `else`");
            }
            if flow == Flow::Break {
                if let Some(lookahead) = &lookahead {
                    self.confirm_rest(for_loop, lookahead, index + 1, cursor)?;
                }
                break;
            }
        }

        if iterations == 0 {
            self.scoped(self.scope, |this| this.block(&for_loop.else_body, out))?;
        }
        Ok(())
    }

    /// As in Jinja, a loop makes the variable `loop` only if its text mentions it.
    fn uses_loop_variable(&self, for_loop: &Spanned<ForLoop<'_>>) -> bool {
        let span = for_loop.span().start_offset as usize..for_loop.span().end_offset as usize;
        let text = self.source.text.get(span).unwrap_or(self.source.text);
        text.contains("loop")
            && text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "loop")
    }

    fn look_ahead(&mut self, for_loop: &'a ForLoop<'a>, cursor: Cursor) -> Result<Lookahead> {
        let changes = self.changes;
        // Jinja might never get as far as an item that fails, so a failure here is a refusal.
        let items = cursor.drain().map_err(Error::into_unsupported)?;

        let mut passes = Vec::new();
        let mut selected = Vec::new();
        for item in &items {
            let is_selected =
                self.passes_condition(for_loop, item).map_err(Error::into_unsupported)?;
            passes.push(is_selected);
            if is_selected {
                selected.push(item.clone());
            }
        }

        if self.changes != changes {
            return unsupported(CHANGED_AHEAD);
        }
        Ok(Lookahead { items, passes, selected, changes })
    }

    /// Returns whether the item passes the loop's `if`. If the body has changed the item or that
    /// answer, the loop is refused, because Jinja reads ahead only as far as it must.
    fn confirm(
        &mut self,
        for_loop: &'a ForLoop<'a>,
        lookahead: &Lookahead,
        index: usize,
        item: &Object,
    ) -> Result<bool> {
        let Some(expected) = lookahead.items.get(index) else { return unsupported(CHANGED_AHEAD) };
        let passed = lookahead.passes[index];
        let is_unchanged = self.changes == lookahead.changes
            || (is_same(item, expected) && self.passes_condition(for_loop, item)? == passed);
        if is_unchanged { Ok(passed) } else { unsupported(CHANGED_AHEAD) }
    }

    /// Checks the items from `start` on after a `break`. The last iteration may have changed them,
    /// and then have asked `loop` about them.
    fn confirm_rest(
        &mut self,
        for_loop: &'a ForLoop<'a>,
        lookahead: &Lookahead,
        start: usize,
        cursor: Cursor,
    ) -> Result<()> {
        if self.changes == lookahead.changes {
            return Ok(());
        }
        let rest = self.look_ahead(for_loop, cursor)?;
        let is_unchanged = rest.passes == lookahead.passes[start..]
            && rest.items.iter().zip(&lookahead.items[start..]).all(|(a, b)| is_same(a, b));
        if is_unchanged { Ok(()) } else { unsupported(CHANGED_AHEAD) }
    }

    fn passes_condition(&mut self, for_loop: &'a ForLoop<'a>, item: &Object) -> Result<bool> {
        let Some(condition) = &for_loop.filter_expr else { return Ok(true) };
        self.scoped(self.scope, |this| {
            this.assign(&for_loop.target, item.clone())?;
            this.is_true(condition)
        })
    }
}

/// Compares lists and dicts by identity, and other objects by value.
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
    let neighbour = |index: Option<usize>| match index.and_then(|index| items.get(index)) {
        Some(item) => item.clone(),
        None => Object::Undefined("the item".into()),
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
    let entries = fields.into_iter().map(|(name, value)| (Value::from(name), value));
    Object::Namespace(Rc::new(Entries::new(entries)))
}
