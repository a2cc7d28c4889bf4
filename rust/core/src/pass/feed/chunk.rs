//! The samples of one chunk, and the shards that they are read from.

use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::order::{Pick, ShardKey};
use crate::shards::shard::Shard;

pub struct Chunk {
    /// The number of its first sample in the plan.
    pub start: u64,
    pub picks: Vec<Pick>,
    /// For each pick, an index into `keys` and `shards`.
    pub shard_of_pick: Vec<u32>,
    pub keys: Vec<ShardKey>,
    /// For each key, its shard once that is open.
    pub shards: Vec<Option<Arc<Shard>>>,
    /// Whether the pass did not hold all of them when the chunk's turn came.
    pub was_loaded: bool,
}

impl Chunk {
    pub fn new(start: u64, picks: Vec<Pick>, phases: &[Option<NonZeroU64>]) -> Self {
        let (keys, shard_of_pick) = distinct_keys(&picks, phases);
        Self {
            start,
            picks,
            shard_of_pick,
            shards: vec![None; keys.len()],
            keys,
            was_loaded: false,
        }
    }

    /// The indices of the keys that have no shard yet.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.shards.len()).filter(|&at| self.shards[at].is_none())
    }

    /// The samples that are read from shard `at`, by their indices in it.
    pub fn indices_in(&self, at: usize) -> impl Iterator<Item = u32> {
        let picks = self.picks.iter().zip(&self.shard_of_pick);
        picks.filter(move |(_, shard)| **shard as usize == at).map(|(pick, _)| pick.index)
    }

    /// A sample of shard `at`, for an error to name.
    pub fn first_pick_in(&self, at: usize) -> Pick {
        let index = self.indices_in(at).next().expect("each key has a pick");
        Pick { shard: self.keys[at].shard, index }
    }
}

/// The keys of `picks` in order of first use, and for each pick the index of its key.
pub fn distinct_keys(picks: &[Pick], phases: &[Option<NonZeroU64>]) -> (Vec<ShardKey>, Vec<u32>) {
    let capacity = picks.len().min(256);
    let mut keys = Vec::with_capacity(capacity);
    let mut known = FxHashMap::with_capacity_and_hasher(capacity, Default::default());
    let index_of_key = |(at, pick): (usize, &Pick)| {
        let key = ShardKey { shard: pick.shard, phase: phases.get(at).copied().flatten() };
        *known.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() as u32 - 1
        })
    };
    let indices = picks.iter().enumerate().map(index_of_key).collect();
    (keys, indices)
}
