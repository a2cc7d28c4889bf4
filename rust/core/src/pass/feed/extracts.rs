//! The last resort, for shards that neither memory nor disk has room for.
//!
//! Decoding a shard for every sample would be a cliff. Instead the plan is cut into stretches that
//! fit a private budget, and each decode keeps the samples that the current stretch needs. The cost
//! rises in proportion to the shortfall.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use crate::order::{Pick, ShardKey};
use crate::shards::shard::{Shard, Subset};
use crate::sys::{locked, memory};

const MAX_STRETCH_BYTES: u64 = 1 << 30;
/// Two stretches overlap at a boundary, so together the readers take up to a quarter of the headroom.
const HEADROOM_SHARE: u64 = 8;
const BOOKKEEPING_BYTES_PER_SAMPLE: u64 = 16;

pub struct Extracts {
    chunk_len: u64,
    sample_bytes: u64,
    readers_on_node: u64,
    /// In samples, and a whole number of chunks. Chosen when first needed.
    stretch_len: OnceLock<u64>,
    /// By the sample that each starts at.
    stretches: Mutex<BTreeMap<u64, Arc<Stretch>>>,
}

#[derive(Default)]
struct Stretch {
    sorted_picks: OnceLock<Vec<Pick>>,
    shards: Mutex<FxHashMap<u32, Arc<Shard>>>,
}

impl Extracts {
    pub fn new(chunk_len: u64, sample_bytes: u64, readers_on_node: u64) -> Self {
        let (stretch_len, stretches) = Default::default();
        Self { chunk_len, sample_bytes, readers_on_node, stretch_len, stretches }
    }

    /// Fills the gaps in `shards` with the extracts that serve the chunk at sample `at`.
    pub fn look_up(&self, at: u64, units: &[ShardKey], shards: &mut [Option<Arc<Shard>>]) {
        let Some(len) = self.stretch_len.get() else { return };
        let Some(stretch) = locked(&self.stretches).get(&(at - at % len)).cloned() else { return };
        let kept = locked(&stretch.shards);
        for (unit, shard) in units.iter().zip(shards).filter(|(_, shard)| shard.is_none()) {
            *shard = kept.get(&unit.shard).cloned();
        }
    }

    /// Keeps what the stretch around sample `at` needs of `shard`.
    pub fn keep(
        &self,
        at: u64,
        number: u32,
        shard: Shard,
        picks: impl FnOnce(Range<u64>) -> Vec<Pick>,
    ) -> Arc<Shard> {
        let len = *self.stretch_len.get_or_init(|| {
            let budget = memory::headroom_bytes() / HEADROOM_SHARE / self.readers_on_node;
            let samples =
                budget.min(MAX_STRETCH_BYTES) / (self.sample_bytes + BOOKKEEPING_BYTES_PER_SAMPLE);
            (samples / self.chunk_len).max(1) * self.chunk_len
        });
        let start = at - at % len;
        let stretch = locked(&self.stretches).entry(start).or_default().clone();
        let picks = stretch.sorted_picks.get_or_init(|| {
            let mut picks = picks(start..start + len);
            picks.sort_unstable();
            picks
        });
        let from_shard = picks[picks.partition_point(|pick| pick.shard < number)..].iter();
        let indices = from_shard.take_while(|pick| pick.shard == number).map(|pick| pick.index);
        // A damaged shard stays whole, so that the error comes with the sample that is damaged.
        let kept = Arc::new(shard.extract(&Subset::new(indices)).unwrap_or(shard));
        locked(&stretch.shards).insert(number, kept.clone());
        kept
    }

    pub fn release_before(&self, at: u64) {
        if let Some(len) = self.stretch_len.get() {
            locked(&self.stretches).retain(|start, _| start + len > at);
        }
    }
}
