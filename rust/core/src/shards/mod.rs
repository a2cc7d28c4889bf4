//! Makes shards ready to read, checks them, and keeps track of those that are open.

pub mod check;
pub mod in_place;
pub mod loader;
pub mod open;
pub mod shard;
