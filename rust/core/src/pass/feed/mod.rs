//! Gathers the samples of one pass in *chunks*: a batch, or a run of samples that go out singly.
//!
//! [`Feed::gather`] may run on any thread, for several chunks at once. It takes a chunk's shards
//! from those that the pass holds (`held`), loads the rest (`load`), and queues their hash checks
//! (`checks`). Other threads load shards ahead of it (`preload`). If they are larger than memory,
//! it asks the kernel for the coming samples (`paging`). When it cannot have a whole shard, it
//! works on an extract (`early`, `phases`, `stretches`).

mod checks;
mod chunk;
mod early;
mod held;
mod load;
mod paging;
mod phases;
mod preload;
mod stall;
mod stretches;

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use checks::Checks;
use chunk::{Chunk, distinct_keys};
use early::Early;
use held::Held;
use paging::Paging;
use phases::Phases;
use preload::Preloads;
use stretches::Stretches;
pub use stretches::budget_bytes as stretch_bytes;

use crate::batch::{Batch, CallerBuffer, Rows};
use crate::catalog::Catalog;
use crate::column::projection::Projection;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::order::{Node, Pick, Plan, ShardKey};
use crate::pass::meter::{Meter, timed};
use crate::shards::open::OpenShards;
use crate::sys::{locked, memory};

/// How often a chunk is gathered again because a shard vanished or changed under it.
const MAX_LOSSES: u32 = 256;
/// Samples that are handed over one at a time are gathered in chunks of up to this size.
const CHUNK_BYTES: u64 = 256 << 10;
const MAX_CHUNK_LEN: u64 = 256;
/// The samples that a reader gathers ahead take at most one part in this many of its cache room.
const AHEAD_SHARE: u64 = 64;

/// What a pass hands over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Batches {
        drop_last: bool,
        /// Whether the caller supplies the arrays' memory.
        caller_allocates: bool,
    },
    /// Each batch's samples, uncollated.
    Lists,
    Samples,
    /// Only which samples come; their shards are made ready for indexing.
    Ids,
}

pub struct Feed {
    open: Arc<OpenShards>,
    projection: Arc<Projection>,
    plan: Plan,
    chunk_len: u64,
    /// How many the pass hands over.
    samples: u64,
    output: Output,
    pub meter: Arc<Meter>,
    /// The average size of a sample, or of a group of documents.
    item_bytes: u64,
    readers_on_node: u64,
    /// The earliest sample that may still be read.
    cursor: AtomicU64,
    /// The end of the furthest chunk or probe whose shards have been asked for.
    reach: AtomicU64,
    /// The retries that count towards [`MAX_LOSSES`], since the last chunk was handed over.
    losses: AtomicU32,
    held: Mutex<Held>,
    most_held: usize,
    checks: Checks,
    preloads: Preloads,
    /// Present if the shards in use do not fit in memory.
    paging: Option<Paging>,
    early: Early,
    phases: Phases,
    stretches: Stretches,
}

impl Feed {
    pub(crate) fn new(
        open: Arc<OpenShards>,
        projection: Arc<Projection>,
        plan: Plan,
        following: Option<Plan>,
        output: Output,
        node: Node,
    ) -> Self {
        let readers_on_node = node.ranks * plan.workers();
        let item_bytes = plan.order().item_bytes(open.catalog.mean_sample_bytes());
        let most_ahead = open.cache_budget_len(item_bytes, readers_on_node) / AHEAD_SHARE;
        let chunk_len = match output {
            Output::Batches { .. } | Output::Lists => plan.batch_size(),
            // Each chunk works out the order of its whole batch, so a large batch is cut into few.
            _ => (CHUNK_BYTES / (item_bytes + slow_result_bytes(&projection)))
                .min(most_ahead)
                .clamp(1, MAX_CHUNK_LEN.max(plan.batch_size())),
        };
        let samples = match output {
            Output::Batches { drop_last: true, .. } => plan.samples() / chunk_len * chunk_len,
            _ => plan.samples(),
        };
        let projection = if output == Output::Ids { Arc::default() } else { projection };
        let stretches =
            Stretches::new(chunk_len, item_bytes, open.catalog.raw_bytes(), readers_on_node);
        let (footprint, memory_bytes) = (plan.order().footprint(node), memory::available_bytes());
        let is_needed = Paging::is_needed(&footprint, memory_bytes);
        let paging = (open.is_paged.fetch_or(is_needed, Relaxed) || is_needed).then(|| {
            Paging::new(
                &footprint,
                memory_bytes,
                chunk_len.saturating_mul(item_bytes),
                readers_on_node,
            )
        });
        let (cursor, reach, losses, held, early, phases) = Default::default();
        let most_held = held::most_held(&footprint);
        let checks = Checks::new(&plan, samples, chunk_len, open.catalog.samples, most_held / 2);
        let feed = Self {
            open,
            projection,
            plan,
            chunk_len,
            samples,
            output,
            meter: Arc::default(),
            item_bytes,
            readers_on_node,
            cursor,
            reach,
            losses,
            held,
            most_held,
            checks,
            preloads: Preloads::new(following),
            paging,
            early,
            phases,
            stretches,
        };
        feed.inherit_checks();
        feed
    }

    pub fn catalog(&self) -> &Catalog {
        &self.open.catalog
    }

    pub fn chunks(&self) -> u64 {
        self.samples.div_ceil(self.chunk_len)
    }

    pub fn chunk_bytes(&self) -> u64 {
        let positions = self.projection.row_lens().map_or(0, |(len, _)| len * size_of::<i64>());
        self.chunk_len.saturating_mul(
            self.item_bytes + positions as u64 + slow_result_bytes(&self.projection),
        )
    }

    /// Whether a chunk takes so long that the consumer should not gather one itself.
    pub fn is_slow(&self) -> bool {
        self.projection.is_slow()
    }

    /// Whether each chunk waits once for the consumer to allocate its memory.
    pub fn caller_allocates(&self) -> bool {
        matches!(self.output, Output::Batches { caller_allocates: true, .. })
    }

    /// Copies a gathered chunk's values into the memory that the consumer has allocated.
    pub fn fill<T: CallerBuffer>(
        &self,
        batch: &mut Batch<T>,
        interrupt: Option<Interrupt>,
    ) -> Result<()> {
        let interrupt = interrupt.unwrap_or(&|| false);
        timed(&self.meter.gathering, || batch.fill(self.catalog(), &self.projection, interrupt))
    }

    /// How many chunks ahead a reader can be without crowding the cache.
    pub fn most_depth(&self) -> u64 {
        self.cache_budget_len() / AHEAD_SHARE / self.chunk_len
    }

    /// Says that no chunk before `chunk` will be asked for again.
    pub fn advance_to(&self, chunk: u64) {
        self.cursor.store(chunk * self.chunk_len, Relaxed);
        self.losses.store(0, Relaxed);
    }

    /// Gathers a chunk. Without an `interrupt` it never waits, and gives `None` if it would have
    /// to.
    pub fn gather<T: CallerBuffer>(
        &self,
        number: u64,
        interrupt: Option<Interrupt>,
    ) -> Result<Option<Batch<T>>> {
        let start = number * self.chunk_len;
        let range = start..start + self.chunk_len;
        let end = range.end.min(self.samples);
        let (picks, groups) = self.plan.documents(start..end);

        let mut chunk = Chunk::new(start, picks, &self.phases(range.clone()));
        self.fill_from_held(&mut chunk);
        if chunk.missing().next().is_some() {
            self.stretches.fill(&mut chunk);
        }
        if chunk.missing().next().is_some() {
            let Some(interrupt) = interrupt else { return Ok(None) };
            self.release_finished(range.end);
            self.meter.loads_under_way.fetch_add(1, Relaxed);
            let loaded = timed(&self.meter.loading, || self.load(&mut chunk, interrupt));
            self.meter.loads_under_way.fetch_sub(1, Relaxed);
            loaded?;
            chunk.was_loaded = true;
        }
        self.page_ahead(&chunk, number, interrupt);
        if self.catalog().cache.is_some() {
            self.confirm_early()?;
        }
        if !self.queue_checks(&chunk, number, interrupt)? {
            return Ok(None);
        }
        let Chunk { picks, shard_of_pick, shards, .. } = chunk;
        let ends_in_padding = self.plan.is_padding(end - 1);
        let has_keys = self.is_slow() || self.output == Output::Ids;
        let rows = Rows {
            picks,
            places: shard_of_pick,
            shards: shards.into_iter().flatten().collect(),
            groups,
            are_collated: matches!(self.output, Output::Batches { .. }),
            caller_allocates: self.caller_allocates(),
            may_skip_stats: self.may_skip_stats(number),
            ends_in_padding,
            keys: if has_keys { self.plan.keys(start..end) } else { Vec::new() },
        };
        let interrupt = interrupt.unwrap_or(&|| false);
        let gather = || Batch::gather(rows, self.catalog(), &self.projection, interrupt);
        timed(&self.meter.gathering, gather).map(Some)
    }

    /// Whether a chunk that failed with this error is worth gathering again.
    pub fn recovers_from(&self, error: &Error) -> bool {
        error.kind == Kind::Lost && {
            locked(&self.held).shards.retain(|_, shard| !shard.is_lost());
            self.losses.fetch_add(1, Relaxed) < MAX_LOSSES
        }
    }

    fn is_read_singly(&self, key: ShardKey) -> bool {
        self.catalog().stream_of(key.shard).is_read_singly()
    }

    fn picks(&self, range: Range<u64>) -> Vec<Pick> {
        self.plan.documents(range.start..range.end.min(self.samples)).0
    }

    fn phases(&self, range: Range<u64>) -> Vec<Option<NonZeroU64>> {
        self.plan.phases(range.start..range.end.min(self.samples))
    }

    /// The shards that these samples are read from.
    fn keys(&self, range: Range<u64>) -> Vec<ShardKey> {
        distinct_keys(&self.picks(range.clone()), &self.phases(range)).0
    }

    /// How many samples fit this reader's share of the cache.
    fn cache_budget_len(&self) -> u64 {
        self.open.cache_budget_len(self.item_bytes, self.readers_on_node)
    }
}

/// The size of a sample's images once they are decoded.
fn slow_result_bytes(projection: &Projection) -> u64 {
    projection.slow_result_sizes().map(|size| size.bytes() as u64).sum()
}
