//! The last resort, for shards that neither memory nor disk has room for.
//!
//! Decoding a shard for every sample would be very slow. Instead the plan is cut into *stretches*
//! that fit in private memory, and each decode keeps the samples that the current stretch needs.
//! The cost rises in proportion to the shortfall.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::Feed;
use super::chunk::Chunk;
use crate::order::{Pick, ShardKey};
use crate::shards::extract::{Extract, Input};
use crate::shards::shard::Shard;
use crate::shards::subset::Subset;
use crate::sys::{locked, memory};

const MAX_STRETCH_BYTES: u64 = 1 << 30;
/// Two stretches overlap at a boundary, so together the readers take up to a quarter of the
/// headroom.
const HEADROOM_SHARE: u64 = 8;
const BOOKKEEPING_BYTES_PER_SAMPLE: u64 = 16;
/// The length of the one stretch of a dataset that fits whole. It needs no extracts.
const WHOLE_PASS: u64 = 1 << 62;

/// What one stretch may take of a reader's memory.
pub fn budget_bytes(readers_on_node: u64) -> u64 {
    (memory::available_bytes() / HEADROOM_SHARE / readers_on_node).min(MAX_STRETCH_BYTES)
}

pub struct Stretches {
    chunk_len: u64,
    sample_bytes: u64,
    dataset_bytes: u64,
    readers_on_node: u64,
    /// The samples in a stretch, which are whole chunks. It is chosen when it is first needed.
    len: OnceLock<u64>,
    /// By the sample that each starts at.
    by_start: Mutex<BTreeMap<u64, Arc<Stretch>>>,
}

#[derive(Default)]
struct Stretch {
    sorted_picks: OnceLock<Vec<Pick>>,
    shards: Mutex<FxHashMap<ShardKey, Arc<Shard>>>,
}

impl Stretches {
    pub fn new(
        chunk_len: u64,
        sample_bytes: u64,
        dataset_bytes: u64,
        readers_on_node: u64,
    ) -> Self {
        let (len, by_start) = Default::default();
        Self { chunk_len, sample_bytes, dataset_bytes, readers_on_node, len, by_start }
    }

    /// Gives the chunk the extracts that its stretch has of its missing shards.
    pub fn fill(&self, chunk: &mut Chunk) {
        let Some(len) = self.len.get() else { return };
        let start = chunk.start - chunk.start % len;
        let Some(stretch) = locked(&self.by_start).get(&start).cloned() else { return };
        let kept = locked(&stretch.shards);
        for (key, shard) in chunk.keys.iter().zip(&mut chunk.shards).filter(|(_, s)| s.is_none()) {
            *shard = kept.get(key).cloned();
        }
    }

    /// Forgets the stretches before sample `at`, and the extracts of phases that are over.
    pub fn release_before(&self, at: u64, may_read: impl Fn(ShardKey) -> bool) {
        let Some(len) = self.len.get() else { return };
        let mut by_start = locked(&self.by_start);
        by_start.retain(|start, _| start + len > at);
        for stretch in by_start.values() {
            locked(&stretch.shards).retain(|&key, _| key.phase.is_none() || may_read(key));
        }
    }

    /// The stretch that holds sample `at`, and its samples.
    fn around(&self, at: u64) -> (Arc<Stretch>, Range<u64>) {
        let len = *self.len.get_or_init(|| {
            let budget = budget_bytes(self.readers_on_node);
            if self.dataset_bytes <= budget {
                return WHOLE_PASS;
            }
            let samples = budget / (self.sample_bytes + BOOKKEEPING_BYTES_PER_SAMPLE);
            (samples / self.chunk_len).max(1) * self.chunk_len
        });
        let start = at - at % len;
        (locked(&self.by_start).entry(start).or_default().clone(), start..start + len)
    }
}

impl Feed {
    /// Keeps what the stretch around sample `at` needs of `whole`.
    pub(super) fn keep_for_stretch(&self, at: u64, key: ShardKey, whole: Shard) -> Arc<Shard> {
        let (stretch, samples) = self.stretches.around(at);
        let kept = match samples.end {
            WHOLE_PASS => Arc::new(whole),
            _ => Arc::new(self.extract_for(&stretch, samples, key.shard, whole)),
        };
        locked(&stretch.shards).insert(key, kept.clone());
        kept
    }

    fn extract_for(
        &self,
        stretch: &Stretch,
        samples: Range<u64>,
        number: u32,
        whole: Shard,
    ) -> Shard {
        let picks = stretch.sorted_picks.get_or_init(|| {
            let mut picks = self.picks(samples);
            picks.sort_unstable();
            picks
        });
        let from_shard = picks[picks.partition_point(|pick| pick.shard < number)..].iter();
        let indices = from_shard.take_while(|pick| pick.shard == number).map(|pick| pick.index);
        let indices = indices.filter(|&index| whole.holds(index));
        let extract =
            Extract { number, subset: &Subset::new(indices), input: Input::Whole(&whole) };
        // A damaged shard stays whole, so that the error comes with the damaged sample.
        extract.open(self.catalog(), &|| false).unwrap_or(whole)
    }
}
