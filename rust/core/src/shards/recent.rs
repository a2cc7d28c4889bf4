//! Keeps the most recently opened shards mapped, up to a size.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::shard::Shard;

/// At least this many shards are kept however large they are, and at most this many however small.
const KEPT_SHARDS: RangeInclusive<usize> = 4..=2048;

#[derive(Default)]
pub struct Recent {
    shards: VecDeque<Arc<Shard>>,
    bytes: usize,
}

impl Recent {
    /// Returns the shards that no longer fit. Unmapping is slow, so drop them outside any lock.
    #[must_use]
    pub fn push(&mut self, shard: Arc<Shard>, most_bytes: usize) -> Vec<Arc<Shard>> {
        self.bytes += shard.bytes.size();
        self.shards.push_back(shard);
        let oldest = || {
            let most =
                if self.bytes > most_bytes { KEPT_SHARDS.start() } else { KEPT_SHARDS.end() };
            let is_over = self.shards.len() > *most;
            let shard = self.shards.pop_front_if(|_| is_over)?;
            self.bytes -= shard.bytes.size();
            Some(shard)
        };
        std::iter::from_fn(oldest).collect()
    }
}
