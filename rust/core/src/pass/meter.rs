//! Where a pass's time goes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// The times are nanoseconds, summed over threads.
#[derive(Default)]
pub struct Meter {
    /// Getting shards: downloading, decompressing and rewriting them, or waiting for that.
    pub loading: AtomicU64,
    /// How many threads are getting shards now. Their time is not in `loading` yet.
    pub loads_under_way: AtomicU64,
    /// Copying values and decoding images.
    pub gathering: AtomicU64,
    /// The consumer waiting for a batch.
    pub waiting: AtomicU64,
    /// The size of the values that were handed over.
    pub bytes: AtomicU64,
}

pub fn timed<T>(total: &AtomicU64, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let value = work();
    total.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
    value
}
