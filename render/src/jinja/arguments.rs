//! Binds the arguments of a call to parameters, as Python does.

use super::object::Object;
use crate::error::{Result, unsupported};

/// The arguments of a call to the function, filter or method `callee`.
#[derive(Clone, Default)]
pub(super) struct Arguments {
    pub(super) callee: String,
    pub(super) positional: Vec<Object>,
    pub(super) named: Vec<(String, Object)>,
}

impl Arguments {
    /// Gives each parameter its argument, as Python would. Any other argument is refused.
    pub(super) fn bind_all(self, parameters: &[&str]) -> Result<Vec<Option<Object>>> {
        let mut bound: Vec<_> = self.positional.into_iter().map(Some).collect();
        if bound.len() > parameters.len() {
            return unsupported(format!("`{}` with {} arguments", self.callee, bound.len()));
        }
        bound.resize(parameters.len(), None);
        for (name, argument) in self.named {
            match parameters.iter().position(|parameter| *parameter == name) {
                Some(index) if bound[index].is_none() => bound[index] = Some(argument),
                _ => return unsupported(format!("`{}` with the argument `{name}`", self.callee)),
            }
        }
        Ok(bound)
    }

    /// Returns the required and the optional arguments. A parameter whose name is empty can only be
    /// given by position.
    pub(super) fn bind<const R: usize, const O: usize>(
        self,
        required: [&str; R],
        optional: [&str; O],
    ) -> Result<([Object; R], [Option<Object>; O])> {
        let callee = self.callee.clone();
        let mut bound = self.bind_all(&[&required[..], &optional].concat())?.into_iter();

        let present: Vec<_> = bound.by_ref().take(R).flatten().collect();
        let Ok(required) = present.try_into() else {
            return unsupported(format!("`{callee}` with an argument missing"));
        };
        let optional = std::array::from_fn(|_| bound.next().flatten());
        Ok((required, optional))
    }

    pub(super) fn required<const N: usize>(self, names: [&str; N]) -> Result<[Object; N]> {
        Ok(self.bind(names, [])?.0)
    }

    pub(super) fn optional<const N: usize>(self, names: [&str; N]) -> Result<[Option<Object>; N]> {
        Ok(self.bind([], names)?.1)
    }

    /// Fails if there is any argument.
    pub(super) fn none(self) -> Result<()> {
        self.required([]).map(drop)
    }
}

/// Reads a switch that is off unless it is given.
pub(super) fn flag(argument: Option<Object>) -> Result<bool> {
    argument.map_or(Ok(false), |argument| argument.truth())
}

/// Treats an explicit `None` as not given.
pub(super) fn given(argument: Option<Object>) -> Option<Object> {
    argument.filter(|argument| !matches!(argument, Object::None))
}

pub(super) fn text_or(argument: Option<Object>, default: &str) -> Result<String> {
    argument.map_or(Ok(default.into()), |argument| argument.as_text().map(Into::into))
}
