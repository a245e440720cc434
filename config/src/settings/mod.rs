//! Every setting that saltern serves, declared once. The parser, `check`, the diff and the
//! settings page all derive from the tables in this module.

mod compile;
mod general;
mod particular;
mod table;

use std::fmt;
use std::sync::LazyLock;

use saltern_common::{Map, Value};

pub use general::{Bounded, Port, Seconds};
pub(crate) use general::{Fields, entries, fields};
pub use particular::{
    Backend, Hours, Interface, JinjaOptions, LogFormat, LogLevel, LogTarget, MergeStrategy, Roots,
};
pub use table::{Config, SalternSettings};

use crate::yaml;

/// How a change to a setting takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applies {
    Live,
    Restart,
}

/// One row of the table of settings.
#[derive(Debug)]
pub struct Declaration {
    pub name: &'static str,
    /// Describes the values that the setting takes.
    pub kind: fn() -> String,
    /// The default, as YAML.
    pub default: &'static str,
    pub applies: Applies,
    pub help: &'static str,
}

/// A type that a setting can have.
pub trait Setting: Sized {
    /// Describes the values of this type, in words that complete "must be ...".
    fn kind() -> String;

    fn parse(value: &Value) -> Result<Self, Invalid>;

    /// Returns the error for a value of the wrong type.
    fn mismatch(found: &Value) -> Invalid {
        Invalid::new(format!("must be {}, but here it is {}", Self::kind(), found.kind()))
    }

    /// Returns the error for a value of the right type that is not allowed.
    fn out_of_range() -> Invalid {
        Invalid::new(format!("must be {}", Self::kind()))
    }
}

/// A wrong value, and the keys that lead to it.
#[derive(Debug, thiserror::Error)]
pub struct Invalid {
    pub path: Vec<String>,
    cause: String,
}

impl Invalid {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { path: Vec::new(), cause: cause.into() }
    }

    pub(crate) fn cause(&self) -> &str {
        &self.cause
    }

    /// Puts `key` in front of the path, as the error passes up through a map.
    pub fn inside(mut self, key: impl Into<String>) -> Self {
        self.path.insert(0, key.into());
        self
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`: {}", self.path.join("."), self.cause)
    }
}

pub fn declaration(name: &str) -> Option<&'static Declaration> {
    Config::TABLE.iter().find(|declaration| declaration.name == name)
}

pub(crate) fn defaults() -> Map {
    fn of(table: &[Declaration]) -> Map {
        let default = |row: &Declaration| yaml::parse(row.default).expect("every default is YAML");
        table.iter().map(|row| (row.name.into(), default(row))).collect()
    }
    static DEFAULTS: LazyLock<Map> = LazyLock::new(|| {
        let mut defaults = of(Config::TABLE);
        defaults.set("saltern", of(SalternSettings::TABLE));
        defaults
    });
    DEFAULTS.clone()
}

/// Declares a struct of settings, with its table and its parser.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {$(
            $(#[doc = $help:literal])+
            $field:ident: $kind:ty = $default:literal, $applies:ident $(, $pillar:ident)?;
        )*}
        $(derived {$( $(#[$derived_meta:meta])* $derived:ident: $derived_kind:ty, )*})?
    ) => {
        $(#[$meta])*
        #[derive(Debug)]
        pub struct $name {$(
            $(#[doc = $help])+
            pub $field: $kind,
        )* $($($(#[$derived_meta])* pub $derived: $derived_kind,)*)?}

        impl $name {
            pub const TABLE: &[Declaration] = &[$(Declaration {
                name: stringify!($field),
                kind: <$kind as Setting>::kind,
                default: $default,
                applies: Applies::$applies,
                help: concat!($($help),+),
            }),*];

            /// Returns whether the row of this name is marked `Pillar`, or `None` if there is none.
            pub(crate) fn touches_pillar(name: &str) -> Option<bool> {
                match name {
                    $(stringify!($field) => Some(is_pillar_mark!($($pillar)?)),)*
                    _ => None,
                }
            }

            /// Reports every wrong value, not only the first.
            pub(super) fn parse_fields(settings: &Map) -> Result<Self, Vec<Invalid>> {
                let mut errors = Vec::new();
                $(let $field = <$kind as Setting>::parse(settings.field(stringify!($field)))
                    .map_err(|invalid| errors.push(invalid.inside(stringify!($field))));)*
                let all = || Some(Self {
                    $($field: $field.ok()?,)*
                    $($($derived: Default::default(),)*)?
                });
                all().ok_or(errors)
            }
        }
    };
}
use settings;

/// Reads the optional last column of a row. Any word but `Pillar` fails to compile.
macro_rules! is_pillar_mark {
    () => {
        false
    };
    (Pillar) => {
        true
    };
}
use is_pillar_mark;

// These names were released, so they keep working.
#[doc(hidden)]
pub use SalternSettings as Own;
