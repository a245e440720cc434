//! The calls and filters of a template that go to Python.

use minijinja::machinery::ast::{CallArg, Expr};
use saltern_common::Map;

use super::Evaluator;
use super::arguments::Arguments;
use super::inherited::Origin;
use super::object::Object;
use crate::error::{Error, Result};
use crate::helpers::{Piece, PieceKind};

impl Evaluator<'_> {
    /// `refusal` says why this is not done natively. It stands if the arguments are more than plain
    /// data, and the whole file then goes to Python.
    pub(super) fn ask_python(
        &mut self,
        kind: PieceKind,
        arguments: Arguments,
        refusal: Error,
    ) -> Result<Object> {
        let Arguments { callee: name, positional, named } = arguments;
        let given =
            Object::list(positional.iter().chain(named.iter().map(|(_, value)| value)).cloned());
        if !self.inherited.is_plain(&given)? {
            return Err(refusal);
        }
        let positional = positional.iter().map(Object::to_value).collect::<Result<_>>()?;
        let named = named.iter().map(|(name, value)| Ok((name.into(), value.to_value()?)));
        let named = named.collect::<Result<Map>>()?;

        let piece = Piece { kind, name, reason: refusal };
        let returned = self.renderer.pieces.call(piece, positional, named)?;
        let result = Object::from(&returned.value);
        self.inherited.may_be_ordered |= returned.is_ordered;
        for value in given.children().iter().chain([&result]) {
            self.inherited.add(Origin::Python, value);
        }
        Ok(result)
    }

    /// Jinja runs a filter on constants once, when it compiles the template. That shows if the
    /// filter is random.
    pub(super) fn filter_in_python(
        &mut self,
        syntax: &Expr<'_>,
        input: &Object,
        mut arguments: Arguments,
        refusal: Error,
    ) -> Result<Object> {
        let address = std::ptr::from_ref(syntax).cast();
        if let Some(known) = self.folded.get(&address) {
            return Ok(known.into());
        }
        arguments.positional.insert(0, input.clone());
        // Jinja's own `random` is marked so that it is not folded.
        let is_folded = is_constant(syntax) && arguments.callee != "random";
        let result = self.ask_python(PieceKind::Filter, arguments, refusal)?;
        if is_folded {
            self.folded.insert(address, result.to_value()?);
        }
        Ok(result)
    }
}

fn is_constant(expression: &Expr<'_>) -> bool {
    let is_constant_argument = |argument: &CallArg<'_>| match argument {
        CallArg::Pos(value) | CallArg::Kwarg(_, value) => is_constant(value),
        _ => false,
    };
    match expression {
        Expr::Const(_) => true,
        Expr::List(list) => list.items.iter().all(is_constant),
        Expr::Map(map) => map.keys.iter().chain(&map.values).all(is_constant),
        Expr::UnaryOp(unary) => is_constant(&unary.expr),
        Expr::BinOp(binary) => is_constant(&binary.left) && is_constant(&binary.right),
        Expr::Filter(filter) => {
            filter.expr.as_ref().is_some_and(is_constant)
                && filter.args.iter().all(is_constant_argument)
        }
        _ => false,
    }
}
