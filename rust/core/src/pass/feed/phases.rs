//! Which samples each phase takes from each shard, for a cache that cannot hold whole windows.
//!
//! A *phase* is a part of a shuffle window. The cache keeps only its samples of each shard. It
//! covers all ranks and workers, so the readers of a node share each extract.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use crate::order::{Cursors, Order, ShardKey};
use crate::shards::subset::Subset;
use crate::sys::locked;

/// One phase's samples, by shard. The first thread that needs them works them out.
type Subsets = Arc<OnceLock<FxHashMap<u32, Arc<Subset>>>>;

/// By the stream, and the draw at which the phase ends.
#[derive(Default)]
pub struct Phases(Mutex<FxHashMap<(usize, NonZeroU64), Subsets>>);

impl Phases {
    pub fn subset(&self, order: &Order, stream: usize, key: ShardKey) -> Option<Arc<Subset>> {
        let end = key.phase?;
        let phase = locked(&self.0).entry((stream, end)).or_default().clone();
        let subsets = phase.get_or_init(|| {
            let mut indices = FxHashMap::<u32, Vec<u32>>::default();
            for pick in order.phase_picks(stream, end) {
                indices.entry(pick.shard).or_default().push(pick.index);
            }
            indices.into_iter().map(|(shard, own)| (shard, Arc::new(Subset::new(own)))).collect()
        });
        subsets.get(&key.shard).cloned()
    }

    pub fn release_before(&self, cursors: &Cursors) {
        locked(&self.0).retain(|&(stream, end), _| cursors[stream] < end.get());
    }
}
