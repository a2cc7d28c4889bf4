//! One process's part of an epoch.

use std::num::NonZeroU64;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::grouping::expand;
use super::stream::{CycleSpan, StreamOrder};
use super::{Cursors, Draw, Groups, Order, Pick};

/// What happens to the samples that do not fill a global batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    /// Repeat fewer than `world_size` samples, so that the ranks are equal.
    Pad,
    Drop,
    Exact,
}

impl Tail {
    /// How many of an epoch's `samples` a rank reads.
    pub fn rank_len(self, samples: u64, rank: u64, world_size: u64, batch_size: u64) -> u64 {
        match self {
            Self::Pad => samples.div_ceil(world_size),
            Self::Drop => samples / world_size / batch_size * batch_size,
            Self::Exact => samples / world_size + u64::from(rank < samples % world_size),
        }
    }
}

/// Who is reading. Every count is at least 1 and below 2³², and every index below its count.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub rank: u64,
    pub world_size: u64,
    pub batch_size: u64,
    pub tail: Tail,
    pub worker: u64,
    pub workers: u64,
    /// The rank's samples go to its workers in turns of this many.
    pub turn_len: u64,
    /// How many of its samples the worker has read already.
    pub skipped: u64,
}

impl Share {
    /// Where sample `at` of the worker's sequence is in that of its rank.
    pub fn index_in_rank(&self, at: u64) -> u64 {
        let at = self.skipped + at;
        (at / self.turn_len * self.workers + self.worker) * self.turn_len + at % self.turn_len
    }
}

/// The sequence of samples that one worker of one rank reads.
pub struct Plan {
    order: Order,
    share: Share,
    samples: u64,
}

impl Plan {
    pub fn new(order: Order, share: Share) -> Self {
        let Share { rank, world_size, batch_size, tail, worker, workers, turn_len, .. } = share;
        let len = order.positions.end - order.positions.start;
        let rank_len = tail.rank_len(len, rank, world_size, batch_size);
        let round = workers * turn_len;
        let last_turn = (rank_len % round).saturating_sub(worker * turn_len).min(turn_len);
        let samples = (rank_len / round * turn_len + last_turn).saturating_sub(share.skipped);
        Self { samples, order, share }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    pub fn batch_size(&self) -> u64 {
        self.share.batch_size
    }

    pub fn workers(&self) -> u64 {
        self.share.workers
    }

    pub fn order(&self) -> &Order {
        &self.order
    }

    /// Whether sample `at` of this sequence is a repeat that makes the ranks equal.
    pub fn is_padding(&self, at: u64) -> bool {
        let Share { rank, world_size, batch_size, .. } = self.share;
        let len = self.order.positions.end - self.order.positions.start;
        self.share.index_in_rank(at) >= Tail::Exact.rank_len(len, rank, world_size, batch_size)
    }

    /// The samples at `range` of this sequence, cut off at its end.
    pub fn picks(&self, range: Range<u64>) -> Vec<Pick> {
        self.map_draws(range, StreamOrder::pick)
    }

    /// Like [`Plan::picks`]. If the samples are groups, it gives their documents.
    pub fn documents(&self, range: Range<u64>) -> (Vec<Pick>, Option<Groups>) {
        if !self.order.is_grouped() {
            return (self.picks(range), None);
        }
        let groups = self.map_draws(range, StreamOrder::group).into_iter().flatten();
        let (picks, groups) = expand(&Vec::from_iter(groups));
        (picks, Some(groups))
    }

    /// For each sample at `range`, the key that its random choices are made from.
    pub fn keys(&self, range: Range<u64>) -> Vec<u64> {
        self.map_draws(range, StreamOrder::key)
    }

    /// A sample that may replace a bad one at `at`: candidate `attempt` of the stream that comes
    /// `streams_on` after its own. It depends on the position and the global batch size alone.
    pub fn replacement(&self, at: u64, streams_on: usize, attempt: u64) -> Option<Pick> {
        let drawn = self.map_draws(at..at + 1, |order, draw, _| (order.index, draw));
        let (own, draw) = *drawn.first()?;
        let stream = (own + streams_on) % self.order.streams.len();
        let draw = if stream == own { draw } else { self.cursors(at..at).start[stream] };
        let order = Some(&self.order.streams[stream]).filter(|order| order.stream.weight > 0)?;
        order.pick_near(draw, self.share.batch_size * self.share.world_size, attempt)
    }

    /// The phase of each sample at `range`, or nothing if the order has no phases.
    pub fn phases(&self, range: Range<u64>) -> Vec<Option<NonZeroU64>> {
        match self.order.has_phases() {
            true => self.map_draws(range, StreamOrder::phase_end),
            false => Vec::new(),
        }
    }

    #[inline]
    fn map_draws<'a, T>(
        &'a self,
        range: Range<u64>,
        convert: impl Fn(&'a StreamOrder, u64, &mut Option<CycleSpan>) -> T,
    ) -> Vec<T> {
        let Share { world_size, batch_size, workers, turn_len, skipped, .. } = self.share;
        let (mut at, end) = (range.start, range.end.min(self.samples));
        let mut converted = Vec::with_capacity(end.saturating_sub(at) as usize);
        let mut cycles: SmallVec<[_; 4]> = smallvec![None; self.order.streams.len()];
        let (mut draws, mut drawn_step) = (Vec::new(), None);
        while at < end {
            let in_rank = self.share.index_in_rank(at);
            let in_turn =
                if workers == 1 { u64::MAX } else { turn_len - (skipped + at) % turn_len };
            let run = (end - at).min(in_turn);
            let run_draws = if world_size == 1 {
                let start = self.order.positions.start + in_rank;
                draws.clear();
                self.order.schedule.draws(start..start + run, &mut draws);
                &draws
            } else {
                let (step, in_batch) = (in_rank / batch_size, in_rank % batch_size);
                if drawn_step.replace(step) != Some(step) {
                    self.draw_step(step, &mut draws);
                }
                &draws[in_batch as usize..][..run.min(batch_size - in_batch) as usize]
            };
            converted.extend(run_draws.iter().map(|&Draw { stream, number }| {
                convert(&self.order.streams[stream], number, &mut cycles[stream])
            }));
            at += run_draws.len() as u64;
        }
        converted
    }

    /// The streams' cursors around the steps that hold this `range` of the sequence.
    pub fn cursors(&self, range: Range<u64>) -> Range<Cursors> {
        let step = |at| self.share.index_in_rank(at) / self.share.batch_size;
        let cursors = |step| self.order.schedule.cursors(self.step_start(step));
        cursors(step(range.start))..cursors(step(range.end.max(range.start)) + 1)
    }

    /// The samples of this sequence in which every lane gets through an eighth of a window.
    pub fn period(&self) -> u64 {
        self.order.period() / (self.share.world_size * self.share.workers)
    }

    fn step_start(&self, step: u64) -> u64 {
        let Range { start, end } = self.order.positions;
        start + step.saturating_mul(self.share.batch_size * self.share.world_size).min(end - start)
    }

    fn draw_step(&self, step: u64, draws: &mut Vec<Draw>) {
        let Share { rank, world_size, tail, .. } = self.share;
        let positions = self.step_start(step)..self.step_start(step + 1);
        let len = positions.end - positions.start;
        let (each, extra) = (len / world_size, len % world_size);
        let cut = |rank: u64| rank * each + rank.min(extra);
        let piece = match extra {
            0 => self.order.piece_of(&self.share, positions.start),
            _ => rank,
        };
        draws.clear();
        self.order.draw_piece(positions.clone(), cut(piece)..cut(piece + 1), draws);
        // From the same batch, which thus holds the same samples on any number of ranks.
        if tail == Tail::Pad && extra > 0 && rank >= extra {
            let repeated = if each > 0 { cut(rank) } else { rank % len };
            self.order.draw_piece(positions, repeated..repeated + 1, draws);
        }
    }
}
