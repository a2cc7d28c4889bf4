//! A stream's endless sequence of draws: one cycle through its samples after another.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::cycle::Cycle;
use super::grouping::{BlockOrder, Group};
use super::permutation::derive;
use super::{Phasing, Pick, Selection, Shape};
use crate::sys::locked;

/// A reader and those who look ahead of it are seldom in more cycles than this.
const KEPT_CYCLES: usize = 3;

/// The first thread that needs the order of a block works it out.
type BlockOrderSlot = Arc<OnceLock<Arc<BlockOrder>>>;

/// Where a stream stands, and how it goes on.
#[derive(Clone)]
pub struct Stream {
    pub selection: Arc<Selection>,
    /// Keys its shuffle. It stays the same when a mixture's streams are added, removed or reordered.
    pub number: u64,
    pub weight: u64,
    /// The draws in a round: whole cycles, and then the same random part of the stream each time.
    /// It is positive if the weight is.
    pub round_len: u64,
    /// The first draw is number `offset` of this round.
    pub round: u64,
    pub offset: u64,
    /// The shape of the first draw's cycle, which a checkpoint may have begun with other weights.
    pub shape: Shape,
    pub later_shape: Shape,
    /// Makes the samples' random choices differ from those of other data. It changes no order.
    pub salt: u64,
}

pub(super) struct StreamOrder {
    pub stream: Stream,
    /// `None` if the node keeps whole shards.
    pub phasing: Option<Phasing>,
    /// Among the order's streams.
    pub index: usize,
    seed: u64,
    is_shuffled: bool,
    cycles: Mutex<VecDeque<CycleSpan>>,
}

/// A cycle, and its draws as counted from the start of the stream's first round.
#[derive(Clone)]
pub(super) struct CycleSpan {
    draws: Range<u64>,
    cycle: Arc<Cycle>,
    /// What shuffles the documents of each block, and the blocks that are in use.
    block_key: Option<u64>,
    block_orders: Arc<Mutex<FxHashMap<usize, BlockOrderSlot>>>,
}

impl StreamOrder {
    pub fn new(stream: Stream, index: usize, seed: u64, is_shuffled: bool) -> Self {
        Self { stream, phasing: None, index, seed, is_shuffled, cycles: Mutex::default() }
    }

    /// The sample of draw number `draw`. `last` saves looking up the cycle again.
    #[inline]
    pub fn pick(&self, draw: u64, last: &mut Option<CycleSpan>) -> Pick {
        let draw = self.stream.offset + draw;
        let span = self.span(draw, last);
        span.cycle.pick(draw - span.draws.start)
    }

    /// A random number that no other draw has, in any epoch, and that resuming does not change.
    pub fn key(&self, draw: u64, _: &mut Option<CycleSpan>) -> u64 {
        let Stream { round, round_len, offset, salt, .. } = &self.stream;
        let (round, draw) =
            (round.wrapping_add((offset + draw) / round_len), (offset + draw) % round_len);
        [*salt, self.stream.number, round, draw].into_iter().fold(!self.seed, derive)
    }

    /// Candidate number `attempt` among the samples of the draw's cycle, or `None` after the last.
    ///
    /// The first is `gap` draws on in the same lane, and so in a shard that is being read anyway.
    /// The distance then doubles, to get out of a damaged shard. In the end each sample comes up.
    pub fn pick_near(&self, draw: u64, gap: u64, attempt: u64) -> Option<Pick> {
        let draw = self.stream.offset + draw;
        let CycleSpan { draws, cycle, .. } = self.cycle_at(draw);
        let (len, gap) = (draws.end - draws.start, gap.next_multiple_of(cycle.shape.lanes));
        let doublings = u64::from(((len - 1) / gap).checked_ilog2().map_or(0, |log| log + 1));
        let distance = attempt.checked_sub(doublings).unwrap_or_else(|| gap << attempt);
        (distance < len).then(|| cycle.pick((draw - draws.start + distance) % len))
    }

    /// The group that the draw gives, if the stream has groups.
    pub fn group(&self, draw: u64, last: &mut Option<CycleSpan>) -> Option<Group<'_>> {
        let (Pick { shard, index }, selection) = (self.pick(draw, last), &self.stream.selection);
        let (grouping, span) = (selection.grouping.as_ref()?, last.as_ref()?);
        let block = (shard - selection.first_shard) as usize;
        let slot = locked(&span.block_orders).entry(block).or_default().clone();
        let order = || grouping.order_block(block, span.block_key, span.cycle.shape.strands > 1);
        let block_order = slot.get_or_init(|| order().into()).clone();
        Some(Group { grouping, block_order, index: index as usize })
    }

    /// Forgets the orders of the blocks that `draws` do not read.
    pub fn release_block_orders(&self, draws: Range<u64>) {
        let offset = self.stream.offset;
        for CycleSpan { draws: own, cycle, block_orders, .. } in locked(&self.cycles).iter() {
            let in_cycle = |draw: u64| (offset + draw).clamp(own.start, own.end) - own.start;
            locked(block_orders).retain(|&block, _| {
                cycle.may_read(block, in_cycle(draws.start)..in_cycle(draws.end))
            });
        }
    }

    /// What names the phase of draw number `draw`, if it is in one: the draw after its last.
    pub fn phase_end(&self, draw: u64, last: &mut Option<CycleSpan>) -> Option<NonZeroU64> {
        let (phasing, offset) = (self.phasing?, self.stream.offset);
        let CycleSpan { draws, cycle, .. } = self.span(offset + draw, last);
        let (_, last) = cycle.phase_at(offset + draw - draws.start, phasing)?;
        NonZeroU64::new(draws.start + last + 1 - offset)
    }

    /// The samples of the phase that ends there, for all ranks.
    pub fn phase_picks(&self, end: NonZeroU64) -> impl Iterator<Item = Pick> {
        let draw = self.stream.offset + end.get() - 1;
        let CycleSpan { draws, cycle, .. } = self.cycle_at(draw);
        let phase = self.phasing.and_then(|phasing| cycle.phase_at(draw - draws.start, phasing));
        let (first, last) = phase.expect("a phase ends there");
        (first..=last).step_by(cycle.shape.lanes as usize).map(move |draw| cycle.pick(draw))
    }

    pub fn lane_working_set(&self) -> u64 {
        self.cycle_at(self.stream.offset).cycle.lane_working_set()
    }

    #[inline]
    fn span<'a>(&self, draw: u64, last: &'a mut Option<CycleSpan>) -> &'a CycleSpan {
        last.take_if(|span| !span.draws.contains(&draw));
        last.get_or_insert_with(|| self.cycle_at(draw))
    }

    /// Whether one of `draws`, or the next, may read `shard`.
    pub fn may_read(&self, shard: u32, draws: Range<u64>) -> bool {
        let Stream { selection, offset, weight, .. } = &self.stream;
        let shard = (shard - selection.first_shard) as usize;
        let shard = selection.grouping.as_ref().map_or(shard, |grouping| grouping.block_of(shard));
        let (mut start, end) = (offset + draws.start, offset + draws.end);
        // A whole cycle reads every shard.
        if *weight == 0 || end - start >= selection.samples() {
            return *weight > 0;
        }
        loop {
            let CycleSpan { draws, cycle, .. } = self.cycle_at(start);
            let may = cycle.may_read(shard, start - draws.start..end.min(draws.end) - draws.start);
            if may || end <= draws.end {
                return may;
            }
            start = draws.end;
        }
    }

    fn cycle_at(&self, draw: u64) -> CycleSpan {
        let mut cycles = locked(&self.cycles);
        if let Some(span) = cycles.iter().find(|span| span.draws.contains(&draw)) {
            return span.clone();
        }
        let Stream { selection, round_len, round, offset, shape, later_shape, .. } = &self.stream;
        let (samples, in_round) = (selection.samples(), draw % round_len);
        let start = draw - in_round % samples;
        let len = samples.min(round_len - in_round / samples * samples);
        let draws = start..start + len;

        let round = round.wrapping_add(draw / round_len);
        let cycle =
            round.wrapping_mul(round_len.div_ceil(samples)).wrapping_add(in_round / samples);
        let key = |cycle| derive(derive(derive(0, self.seed), cycle), self.stream.number);
        let selection = match len < samples {
            true => Arc::new(selection.part(key(u64::MAX), &[len], 0)),
            false => selection.clone(),
        };
        // The part that ends a round has the same documents every time.
        let block_key = derive(key(if len < samples { u64::MAX } else { cycle }), u64::MAX - 2);
        let block_key = self.is_shuffled.then_some(block_key);
        let shape = if draws.contains(offset) { shape } else { later_shape };
        let cycle = Arc::new(Cycle::new(selection, *shape, self.is_shuffled.then(|| key(cycle))));
        cycles.truncate(KEPT_CYCLES - 1);
        cycles.push_front(CycleSpan { draws, cycle, block_key, block_orders: Arc::default() });
        cycles[0].clone()
    }
}
