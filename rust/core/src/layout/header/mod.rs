//! The headers in which arrays state their own type and shape, one for each `Framing`.

pub(crate) mod litdata;
pub mod mds;
pub(crate) mod npy;
