//! Which columns are read, and what is done to their values.

pub mod code_points;
pub mod image;
pub mod operation;
pub mod projection;
pub mod widening;
