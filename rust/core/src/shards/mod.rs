//! Makes shards ready to read, checks them, and keeps track of those that are open.
//!
//! A reader gives a `Request` to `OpenShards`, which has the `ShardLoader` load the `Shard` unless
//! it is open already. A reader that can use only some of a shard's samples makes an `Extract`.

pub mod activity;
pub mod check;
pub mod extract;
pub mod in_place;
pub mod loader;
pub mod open;
mod recent;
pub mod request;
pub mod shard;
pub mod subset;
