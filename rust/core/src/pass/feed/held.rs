//! The shards that a pass keeps open, for as long as its order may still read them.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Feed;
use super::chunk::Chunk;
use crate::order::{Footprint, ShardKey};
use crate::shards::shard::Shard;
use crate::sys::locked;

/// A process may have about 65,000 mappings, and a global shuffle never finishes with a shard.
const HELD_SHARDS: RangeInclusive<u64> = 8192..=32_768;

/// Each strand is in one shard, and about to be in another.
pub fn most_held(footprint: &Footprint) -> usize {
    (3 * footprint.strands).clamp(*HELD_SHARDS.start(), *HELD_SHARDS.end()) as usize
}

#[derive(Default)]
pub struct Held {
    pub shards: FxHashMap<ShardKey, Arc<Shard>>,
    /// Calls of [`Feed::hold`] and [`Feed::release_finished`] since shards were last released.
    calls_since_release: usize,
}

impl Feed {
    pub(super) fn fill_from_held(&self, chunk: &mut Chunk) {
        let held = locked(&self.held);
        for (key, shard) in chunk.keys.iter().zip(&mut chunk.shards) {
            if shard.is_none() {
                *shard = held.shards.get(key).cloned();
            }
        }
    }

    pub(super) fn hold(&self, key: ShardKey, shard: Arc<Shard>) {
        self.early.compare(key, &shard);
        if self.paging.is_some() {
            shard.bytes.begin_paging();
        }
        let mut held = locked(&self.held);
        held.shards.insert(key, shard);
        held.calls_since_release += 1;
    }

    /// Lets go of the shards that the order is done with for now, so that they can be evicted.
    /// The caller is about to take those of the samples before `reach`.
    pub(super) fn release_finished(&self, reach: u64) {
        let reach = self.reach.fetch_max(reach, Relaxed).max(reach);
        let cursor = self.cursor.load(Relaxed);
        let cursors = self.plan.cursors(cursor..reach);
        let may_read = |key: ShardKey| {
            self.plan.order().may_read(self.catalog().stream_number(key.shard), key, &cursors)
        };
        self.stretches.release_before(cursor, may_read);
        self.phases.release_before(&cursors.start);
        self.plan.order().release_block_orders(&cursors);
        let released: Vec<_> = {
            let mut held = locked(&self.held);
            // Releasing goes through all shards, so with very many it is not done on every call.
            held.calls_since_release += 1;
            if held.calls_since_release <= held.shards.len() / 256 {
                return;
            }
            held.calls_since_release = 0;
            let mut excess = held.shards.len().saturating_sub(self.most_held);
            let is_unwanted = |&key: &ShardKey, _: &mut _| {
                excess = excess.saturating_sub(1);
                excess > 0 || !may_read(key)
            };
            held.shards.extract_if(is_unwanted).collect()
        };
        released.iter().for_each(|(_, shard)| self.queue_stat(shard));
    }
}
