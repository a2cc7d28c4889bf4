//! Which columns are read, and what is done to their values.

pub mod image;
pub mod projection;
pub(crate) mod widening;
