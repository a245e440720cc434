//! The formats of saltern's own files, and of the hand-over of an upgrade.
//!
//! These structs are the formats, and no working type is ever stored or handed over. So a rename
//! anywhere else in the master cannot break an upgrade. Each part converts its own state, and this
//! module imports none of them.
//!
//! A released version is frozen. A struct may only gain a field that has a default and that the
//! earlier releases can do without, because an upgrade may be followed by a downgrade. Any other
//! change needs a new version beside this one. The types from `saltern_protocol` are frozen too, as
//! part of the control protocol.

pub(crate) mod index;
pub(crate) mod tokens;
pub(crate) mod v1;
pub(crate) mod v2;
