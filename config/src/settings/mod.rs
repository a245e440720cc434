//! Every setting that saltern serves, declared once. The parser, `check`, the diff and the
//! settings page all derive from the tables in this module.

mod compile;
mod table;

use std::sync::LazyLock;

use saltern_common::Map;

pub use table::{Config, SalternSettings};

pub use crate::parsing::{
    Backend, Bounded, Hours, Interface, Invalid, JinjaOptions, LogFormat, LogLevel, LogTarget,
    MergeStrategy, Port, Roots, Seconds, Setting,
};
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
