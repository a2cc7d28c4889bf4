//! Documents of varying length as rows of a fixed length, or as batches under a token budget.
//!
//! Shards are put together in *blocks*. A block has the same number of groups however its documents
//! are shuffled, so the order treats groups as samples and blocks as shards. Checkpoints depend on
//! all of this.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::permutation::derive;
use super::shape::{DOCUMENT_STRANDS, STRIP_BYTES, WINDOW_SHARDS};
use super::window::Window;
use super::{Pick, Selection};

/// With fewer groups, a block's last row, or the spread of lengths in a batch, would waste much.
const LEAST_GROUPS: u64 = 256;
/// Lengths that agree in this many leading bits are shuffled among each other.
const LENGTH_BITS: u32 = 6;

/// The numbers are at least 1, except the overlap.
#[derive(Clone, Copy)]
pub enum Rule {
    /// Each row also has the first `overlap` tokens of the next. A block's last row is padded,
    /// or else dropped.
    Pack { row_len: u64, overlap: u64, drops_rest: bool },
    /// A batch's documents, padded to a multiple, hold at most `max_tokens`.
    Budget { max_tokens: u64, multiple: u64 },
}

pub struct Grouping {
    pub(super) documents: Arc<Selection>,
    /// Of all of the stream's documents, by their numbers in `whole`.
    lengths: Arc<[u32]>,
    whole: Arc<Selection>,
    rule: Rule,
    /// The stream's shards in each block, and the block of each shard.
    blocks: Vec<Vec<u32>>,
    block_of: Vec<u32>,
}

/// A block's documents in one cycle's sequence.
pub(super) struct BlockOrder {
    /// Each with its length.
    documents: Vec<(Pick, u32)>,
    /// The document that each group begins with, and the token there that a row begins with.
    starts: Vec<(u32, u32)>,
}

/// A group, and what it takes to list its documents.
pub(super) struct Group<'a> {
    pub grouping: &'a Grouping,
    pub block_order: Arc<BlockOrder>,
    pub index: usize,
}

/// Some groups, whose documents are listed apart.
#[derive(Default)]
pub struct Groups {
    /// Where each ends among the documents.
    pub ends: Vec<usize>,
    pub pieces: Vec<Piece>,
}

/// A document's part in a group.
pub struct Piece {
    /// What the order took its length to be.
    pub length: u32,
    pub taken: Range<u32>,
}

impl Grouping {
    /// The selection of the groups. `documents` narrows `whole`, for which there are `lengths`.
    pub fn select(
        documents: Arc<Selection>,
        whole: Arc<Selection>,
        lengths: Arc<[u32]>,
        rule: Rule,
    ) -> Selection {
        let (blocks, block_of) = (Vec::new(), vec![0; documents.shards()]);
        let mut grouping = Self { documents, lengths, whole, rule, blocks, block_of };
        let shards = 0..grouping.documents.shards() as u32;
        let tokens: Vec<u64> =
            shards.map(|s| grouping.lengths_in(&[s]).map(u64::from).sum()).collect();
        grouping.blocks = grouping.form_blocks(&tokens);
        for (block, number) in grouping.blocks.iter().zip(0..) {
            block.iter().for_each(|&shard| grouping.block_of[shard as usize] = number);
        }
        let groups = |block: &Vec<u32>| match rule {
            Rule::Pack { row_len, overlap, drops_rest } => {
                let tokens: u64 = block.iter().map(|&shard| tokens[shard as usize]).sum();
                let tokens = tokens.saturating_sub(overlap);
                (if drops_rest { tokens / row_len } else { tokens.div_ceil(row_len) }) as u32
            }
            Rule::Budget { .. } => grouping.batch_ends(block).len() as u32,
        };
        let sizes: Vec<_> = grouping.blocks.iter().map(groups).collect();
        Selection::of_groups(grouping, sizes)
    }

    /// How many blocks have about as many shards as a window has otherwise.
    pub(super) fn window_blocks(&self) -> u64 {
        let shards = self.documents.shards_in_use().max(1);
        (WINDOW_SHARDS * self.blocks.len() as u64).div_ceil(shards).max(1)
    }

    pub(super) fn packs(&self) -> bool {
        matches!(self.rule, Rule::Pack { .. })
    }

    pub(super) fn block_of(&self, shard: usize) -> usize {
        self.block_of[shard] as usize
    }

    fn form_blocks(&self, tokens: &[u64]) -> Vec<Vec<u32>> {
        let shards = (0..tokens.len() as u32).filter(|&s| self.documents.size_of(s as usize) > 0);
        let (shards, mut left) = (Vec::from_iter(shards), tokens.iter().sum::<u64>());
        match self.rule {
            // Neighbours, so that an unshuffled pass keeps the stored order.
            Rule::Pack { row_len, .. } => {
                let (mut blocks, mut filled) = (vec![Vec::new()], 0);
                for shard in shards {
                    if filled.min(left) >= LEAST_GROUPS * row_len {
                        blocks.push(Vec::new());
                        filled = 0;
                    }
                    blocks.last_mut().expect("there is a block").push(shard);
                    (filled, left) =
                        (filled + tokens[shard as usize], left - tokens[shard as usize]);
                }
                blocks
            }
            // From all over the stream, because a batch draws on only one block.
            Rule::Budget { max_tokens, .. } => {
                let count =
                    (shards.len() as u64 / WINDOW_SHARDS).min(left / max_tokens / LEAST_GROUPS);
                let count = count.max(1) as usize;
                let block = |first| shards.iter().copied().skip(first).step_by(count).collect();
                (0..count).map(block).collect()
            }
        }
    }

    fn picks_in<'a>(&'a self, shards: &'a [u32], is_near: bool) -> impl Iterator<Item = Pick> {
        shards.iter().flat_map(move |&shard| {
            let shard = shard as usize;
            (0..self.documents.size_of(shard))
                .map(move |index| self.documents.pick_in(shard, index, is_near))
        })
    }

    fn lengths_in<'a>(&'a self, shards: &'a [u32]) -> impl Iterator<Item = u32> {
        self.picks_in(shards, false).map(|pick| self.length_of(pick))
    }

    #[inline]
    fn length_of(&self, pick: Pick) -> u32 {
        let start = self.whole.start_of((pick.shard - self.whole.first_shard) as usize);
        self.lengths[start as usize + pick.index as usize]
    }

    /// Where each batch ends among the block's documents, which are sorted longest first. A
    /// document that is above the budget is a batch of its own.
    fn batch_ends(&self, block: &[u32]) -> Vec<u64> {
        let Rule::Budget { max_tokens, multiple } = self.rule else { return Vec::new() };
        let mut counts = rustc_hash::FxHashMap::<u64, u64>::default();
        self.lengths_in(block).for_each(|length| *counts.entry(rounded(length)).or_default() += 1);
        let (mut ends, mut documents) = (Vec::new(), 0);
        for (length, count) in BTreeMap::from_iter(counts).into_iter().rev() {
            documents += count;
            let rows = (max_tokens / length.next_multiple_of(multiple)).max(1);
            while let Some(start) =
                Some(ends.last().copied().unwrap_or(0)).filter(|&s| s < documents)
            {
                ends.push(start + rows);
            }
        }
        ends.last_mut().into_iter().for_each(|end| *end = documents);
        ends
    }

    /// Shuffles a block's documents and cuts them into groups. No `key` keeps the stored order.
    pub(super) fn order_block(
        &self,
        block: usize,
        key: Option<u64>,
        in_strands: bool,
    ) -> BlockOrder {
        let picks = self.picks_in(&self.blocks[block], in_strands);
        let mut documents = Vec::from_iter(picks.map(|pick| (pick, self.length_of(pick))));
        let key = key.map(|key| derive(key, block as u64));
        if let Some(key) = key.filter(|_| in_strands) {
            let (len, strip_len) = (documents.len() as u64, STRIP_BYTES / self.whole.item_bytes());
            let (strands, strip_len) = (DOCUMENT_STRANDS, strip_len.max(1));
            let window = Window { key, len, spread: 1, member: 0, strands, strip_len };
            documents = (0..len).map(|draw| documents[window.place(draw) as usize]).collect();
        } else if let Some(key) = key {
            for last in (1..documents.len()).rev() {
                let other = (u128::from(derive(key, last as u64)) * (last as u128 + 1)) >> 64;
                documents.swap(last, other as usize);
            }
        }
        let mut starts = Vec::new();
        match self.rule {
            Rule::Pack { row_len, .. } => {
                documents.retain(|&(_, length)| length > 0);
                let mut next = 0;
                for (&(_, length), at) in documents.iter().zip(0..) {
                    while next < u64::from(length) {
                        starts.push((at, next as u32));
                        next += row_len;
                    }
                    next -= u64::from(length);
                }
            }
            Rule::Budget { .. } => {
                documents.sort_by_cached_key(|&(_, length)| Reverse(rounded(length)));
                let ends = self.batch_ends(&self.blocks[block]);
                starts.extend([0].iter().chain(&ends).map(|&at| (at as u32, 0)));
            }
        }
        BlockOrder { documents, starts }
    }
}

/// Lists the groups' documents.
pub(super) fn expand(groups: &[Group]) -> (Vec<Pick>, Groups) {
    // In a loop of their own, the cache misses overlap.
    for Group { block_order, index, .. } in groups {
        std::hint::black_box(block_order.documents[block_order.starts[*index].0 as usize]);
    }
    let (mut picks, mut out) = (Vec::new(), Groups::default());
    for Group { grouping, block_order, index } in groups {
        let (first, mut start) = block_order.starts[*index];
        let (end, mut left) = match grouping.rule {
            Rule::Pack { row_len, overlap, .. } => (block_order.documents.len(), row_len + overlap),
            Rule::Budget { .. } => (block_order.starts[index + 1].0 as usize, u64::MAX),
        };
        for &(pick, length) in &block_order.documents[first as usize..end] {
            let len = left.min((length - start).into());
            picks.push(pick);
            out.pieces.push(Piece { length, taken: start..start + len as u32 });
            (start, left) = (0, left - len);
            if left == 0 {
                break;
            }
        }
        out.ends.push(picks.len());
    }
    (picks, out)
}

/// Rounds a length up to its leading [`LENGTH_BITS`], and to at least 1.
#[inline]
fn rounded(length: u32) -> u64 {
    let spare_bits = (u32::BITS - length.leading_zeros()).saturating_sub(LENGTH_BITS);
    u64::from(length.max(1)).next_multiple_of(1 << spare_bits)
}
