//! The core of shmstream. Data moves one way through it:
//!
//! `source` → `origin` → `pool` or `cache` → `loader` → `store` → `feed` → `batch` → `ring`
//!
//! `order` says which samples a feed reads, and `format` where they are in a shard.

pub mod batch;
pub mod buffer;
pub mod cache;
pub mod catalog;
mod check;
pub mod compression;
pub mod dataset;
mod error;
pub mod feed;
pub mod format;
pub mod hash;
pub mod image;
mod in_place;
mod loader;
pub mod meter;
pub mod order;
pub mod origin;
pub mod parallel;
mod pinned;
pub mod pool;
pub mod projection;
pub mod region;
pub mod ring;
pub mod schema;
mod shard;
pub mod source;
mod store;
pub mod sys;
pub mod workshop;

pub use error::{Error, INTERRUPT_INTERVAL, Interrupt, Kind as ErrorKind, Result};
