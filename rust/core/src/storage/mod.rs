//! What the processes of a node share: each job's directories and pool, and the user's cache.
//!
//! - A *region* is a job's directory on one file system. It is removed when the job ends.
//! - The *pool* keeps a job's decoded shards in its regions.
//! - The *cache* keeps downloaded shards on disk, for all of the user's jobs.
//!
//! The pool and the cache both fill a *partial file*, rename it when it is complete, and evict
//! files to stay within a *budget*. A file in use has a *pin*, and a process that waits for
//! another's work takes it over after a *stall*. They differ in what they can rely on: the pool
//! has working locks and counters in shared memory, while the cache has only its files, and may
//! lie on a network.

mod budget;
pub mod cache;
mod pin;
pub mod pool;
pub mod region;
pub mod shared_build;
pub mod stall;

pub use budget::rounded_down;

use crate::error::Result;

/// What came of asking the pool or the cache for a shard.
pub enum Outcome<T> {
    Got(T),
    /// Another thread or process is filling it, or the caller did not allow that. Ask again soon.
    Later,
    /// The budget is taken by files that are in use.
    NoRoom,
}

impl<T> Outcome<T> {
    pub fn and_then<U>(self, convert: impl FnOnce(T) -> Result<U>) -> Result<Outcome<U>> {
        match self {
            Self::Got(value) => convert(value).map(Outcome::Got),
            Self::Later => Ok(Outcome::Later),
            Self::NoRoom => Ok(Outcome::NoRoom),
        }
    }
}
