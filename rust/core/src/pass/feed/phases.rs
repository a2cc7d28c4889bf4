//! Which samples each phase takes from each shard, for a cache that cannot hold whole windows.
//!
//! A phase covers all ranks and workers, so the readers of a node share each extract.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use crate::order::{Cursors, Order, ShardKey};
use crate::shards::shard::Subset;
use crate::sys::locked;

/// By shard. The first thread that needs them works them out.
type Choices = Arc<OnceLock<FxHashMap<u32, Arc<Subset>>>>;

/// By stream and end.
#[derive(Default)]
pub struct Phases(Mutex<FxHashMap<(usize, NonZeroU64), Choices>>);

impl Phases {
    pub fn choice(&self, order: &Order, stream: usize, unit: ShardKey) -> Option<Arc<Subset>> {
        let end = unit.phase?;
        let phase = locked(&self.0).entry((stream, end)).or_default().clone();
        let choices = phase.get_or_init(|| {
            let mut indices = FxHashMap::<u32, Vec<u32>>::default();
            for pick in order.phase_picks(stream, end) {
                indices.entry(pick.shard).or_default().push(pick.index);
            }
            indices.into_iter().map(|(shard, own)| (shard, Arc::new(Subset::new(own)))).collect()
        });
        choices.get(&unit.shard).cloned()
    }

    pub fn release_before(&self, cursors: &Cursors) {
        locked(&self.0).retain(|&(stream, end), _| cursors[stream] < end.get());
    }
}
