//! Reads mapped shards ahead from disk, when their windows are larger than memory.
//!
//! The kernel reads far around each page fault, which is a waste if that is evicted before its
//! turn. So such a pass turns that off, and asks for the samples that are coming. Within a strand
//! it asks for whole *blocks*, which are as large as memory allows.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Feed;
use super::chunk::Chunk;
use crate::error::Interrupt;
use crate::order::{Footprint, ShardKey, derive};
use crate::shards::request::Effort;
use crate::shards::shard::Shard;
use crate::storage::Outcome;

const MAX_BLOCK_BYTES: u64 = 1 << 20;
/// A block at either end of a strand is read twice, so a strand should have many.
const LEAST_BLOCKS_IN_STRAND: u64 = 16;
/// How far ahead a node asks. It keeps a fast disk busy.
const LEAD_BYTES: u64 = 32 << 20;
/// A shard's tables are asked for whole, up to this size.
const MAX_TABLE_BYTES: usize = 128 << 10;
const REMEMBERED_BLOCKS: usize = 1 << 15;

pub struct Paging {
    page_bytes: usize,
    block_bytes: usize,
    lead_chunks: u64,
    /// A block may be evicted, so it is asked for again when it is needed this many chunks later.
    chunks_per_generation: u64,
    /// The chunks from this one on have not been asked for.
    asked_to: AtomicU64,
    /// Hashes of recent blocks. Forgetting one costs only a call that finds it in memory.
    asked: Box<[AtomicU64]>,
}

impl Paging {
    /// Whether a node with so much memory needs it.
    pub fn is_needed(footprint: &Footprint, memory_bytes: u64) -> bool {
        footprint.window_bytes > memory_bytes / 2
    }

    pub fn new(footprint: &Footprint, memory_bytes: u64, chunk_bytes: u64, readers: u64) -> Self {
        let (budget, page_bytes) = (memory_bytes / 2, rustix::param::page_size());
        let strands = footprint.strands.max(1);
        let most = (budget.saturating_sub(footprint.band_bytes) / strands)
            .min(footprint.window_bytes / strands / LEAST_BLOCKS_IN_STRAND)
            .clamp(page_bytes as u64, MAX_BLOCK_BYTES);
        let chunks_in = |bytes: u64| (bytes / readers / chunk_bytes).max(1);
        Self {
            page_bytes,
            block_bytes: most as usize / page_bytes * page_bytes,
            lead_chunks: chunks_in(LEAD_BYTES.min(budget / 8)),
            chunks_per_generation: chunks_in(budget),
            asked_to: AtomicU64::new(0),
            asked: (0..REMEMBERED_BLOCKS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Asks for the blocks around a range and says so, unless that was done under the same `key`.
    fn ask(&self, shard: &Shard, key: u64, range: Range<usize>, block_bytes: usize) -> bool {
        let blocks = range.start / block_bytes..range.end.div_ceil(block_bytes);
        let is_new = |block: usize| {
            let hash = derive(key ^ block_bytes as u64, block as u64);
            let slot = &self.asked[hash as usize % REMEMBERED_BLOCKS];
            slot.load(Relaxed) != hash && slot.swap(hash, Relaxed) != hash
        };
        let is_new = match blocks.len() {
            0 => false,
            1 => is_new(blocks.start),
            // Neighbours may have asked for both ends, but not for what lies between.
            len => is_new(blocks.start) | is_new(blocks.start + len / 2) | is_new(blocks.end - 1),
        };
        if is_new {
            shard.bytes.read_ahead(blocks.start * block_bytes..blocks.end * block_bytes);
        }
        is_new
    }
}

impl Feed {
    /// Asks for the chunk that is about to be gathered, if no one has, and for those after it.
    pub(super) fn page_ahead(&self, chunk: &Chunk, number: u64, interrupt: Option<Interrupt>) {
        let Some(paging) = &self.paging else { return };
        let generation = number / paging.chunks_per_generation;
        // Shards that have only just been loaded were not open when their turn to be asked came.
        if chunk.was_loaded || number >= paging.asked_to.load(Relaxed) {
            self.ask_for(paging, chunk, generation);
        }
        // The first chunk does not share the disk.
        let end = (number + 1 + paging.lead_chunks.min(2 * number)).min(self.chunks());
        let first = paging.asked_to.fetch_max(end, Relaxed).max(number + 1);
        if first >= end {
            return;
        }
        let samples = first * self.chunk_len..end * self.chunk_len;
        let mut coming =
            Chunk::new(samples.start, self.picks(samples.clone()), &self.phases(samples.clone()));
        self.fill_from_held(&mut coming);
        if let Some(interrupt) = interrupt.filter(|_| coming.missing().next().is_some()) {
            self.release_finished(samples.end);
            self.open_ready_shards(&mut coming, interrupt);
        }
        self.ask_for(paging, &coming, generation);
    }

    /// Opens those that need no download or decoding. A failure is met again by its own chunk.
    fn open_ready_shards(&self, chunk: &mut Chunk, interrupt: Interrupt) {
        for at in Vec::from_iter(chunk.missing().filter(|&at| !self.is_read_singly(chunk.keys[at])))
        {
            let request = self.request(chunk.keys[at]);
            if let Ok(Outcome::Got(shard)) =
                self.open.preload(&request, Effort::OnlyIfPooled, interrupt)
            {
                self.hold(chunk.keys[at], chunk.shards[at].insert(shard).clone());
            }
        }
    }

    fn ask_for(&self, paging: &Paging, chunk: &Chunk, generation: u64) {
        crate::sys::mapping::install_sigbus_handler();
        let key = |at: usize| {
            let ShardKey { shard, phase } = chunk.keys[at];
            [shard.into(), phase.map_or(0, u64::from)]
                .into_iter()
                .fold(derive(0, generation), derive)
        };
        // First, so that the waits for the tables overlap. The last page shows a truncation.
        for (at, shard) in chunk.shards.iter().enumerate() {
            let Some(shard) = shard else { continue };
            let (tables, size) = (shard.tables(), shard.bytes.size());
            if tables.len() <= MAX_TABLE_BYTES {
                paging.ask(shard, key(at), tables, paging.page_bytes);
            }
            paging.ask(shard, key(at), size.saturating_sub(1)..size, paging.page_bytes);
        }
        for (&pick, &at) in chunk.picks.iter().zip(&chunk.shard_of_pick) {
            let Some(shard) = &chunk.shards[at as usize] else { continue };
            let Ok(record) = shard.record(pick.index) else { continue };
            let (key, stream) = (key(at as usize), self.catalog().stream_number(pick.shard));
            let in_block = paging.block_bytes / record.len().max(1);
            if in_block == 0 || !self.plan.order().is_in_strand(stream, pick) {
                paging.ask(shard, key, record, paging.page_bytes);
            } else if paging.ask(shard, key, record, paging.block_bytes)
                && shard.tables().len() > MAX_TABLE_BYTES
            {
                // Of a large table, only the entries for this block and the next.
                shard
                    .table_entries(pick.index, 2 * in_block as u32)
                    .for_each(|entries| shard.bytes.read_ahead(entries));
            }
        }
    }
}
