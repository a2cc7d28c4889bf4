//! One process's part of an epoch.

use std::ops::Range;

use super::{Cursors, Draw, Order, Pick};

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
}

/// The sequence of samples that one worker of one rank reads.
pub struct Plan {
    order: Order,
    share: Share,
    samples: u64,
}

impl Plan {
    pub fn new(order: Order, share: Share) -> Self {
        let Share { rank, world_size, batch_size, tail, worker, workers, turn_len } = share;
        let rank_len = tail.rank_len(order.samples, rank, world_size, batch_size);
        let round = workers * turn_len;
        let last_turn = (rank_len % round).saturating_sub(worker * turn_len).min(turn_len);
        Self { samples: rank_len / round * turn_len + last_turn, order, share }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    pub fn order(&self) -> &Order {
        &self.order
    }

    /// The samples at `range` of this sequence, cut off at its end.
    pub fn picks(&self, range: Range<u64>) -> Vec<Pick> {
        let Share { batch_size, turn_len, .. } = self.share;
        let (mut at, end) = (range.start, range.end.min(self.samples));
        let mut picks = Vec::with_capacity(end.saturating_sub(at) as usize);
        let (mut draws, mut drawn_step) = (Vec::new(), None);
        while at < end {
            let in_rank = self.place_in_rank(at);
            let (step, in_batch) = (in_rank / batch_size, in_rank % batch_size);
            if drawn_step.replace(step) != Some(step) {
                self.draw_step(step, &mut draws);
            }
            let run = (end - at).min(turn_len - at % turn_len).min(batch_size - in_batch);
            let run_draws = &draws[in_batch as usize..][..run as usize];
            picks.extend(run_draws.iter().map(|&draw| self.order.pick(draw)));
            at += run;
        }
        picks
    }

    /// The streams' cursors at the start of the step that holds sample `at` of this sequence.
    pub fn cursors(&self, at: u64) -> Cursors {
        let step = self.place_in_rank(at) / self.share.batch_size;
        self.order.cursors(self.step_start(step))
    }

    /// The samples of this sequence in which every lane gets through about one shard.
    pub fn shard_period(&self) -> u64 {
        self.order.shard_period() / (self.share.world_size * self.share.workers)
    }

    fn place_in_rank(&self, at: u64) -> u64 {
        let Share { worker, workers, turn_len, .. } = self.share;
        (at / turn_len * workers + worker) * turn_len + at % turn_len
    }

    fn step_start(&self, step: u64) -> u64 {
        step.saturating_mul(self.share.batch_size * self.share.world_size).min(self.order.samples)
    }

    fn draw_step(&self, step: u64, draws: &mut Vec<Draw>) {
        let Share { rank, world_size, tail, .. } = self.share;
        let positions = self.step_start(step)..self.step_start(step + 1);
        let len = positions.end - positions.start;
        let (each, extra) = (len / world_size, len % world_size);
        let cut = |rank: u64| rank * each + rank.min(extra);
        draws.clear();
        self.order.draw_piece(positions, cut(rank)..cut(rank + 1), draws);
        if tail == Tail::Pad && extra > 0 && rank >= extra {
            let repeated = (rank - extra) % self.order.samples;
            self.order.draw_piece(repeated..repeated + 1, 0..1, draws);
        }
    }
}
