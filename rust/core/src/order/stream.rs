//! A stream's endless sequence of draws: one cycle through its samples after another.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::cycle::{Cycle, Shape};
use super::permutation::derive;
use super::{Pick, Selection};
use crate::sys::locked;

/// A reader and those who look ahead of it are seldom in more cycles than this.
const KEPT_CYCLES: usize = 3;

/// Where a stream stands, and how it goes on.
#[derive(Clone)]
pub struct Stream {
    pub selection: Arc<Selection>,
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
}

pub(super) struct StreamOrder {
    pub stream: Stream,
    number: u64,
    seed: u64,
    is_shuffled: bool,
    cycles: Mutex<VecDeque<Placed>>,
}

/// A cycle, and its draws as counted from the start of the stream's first round.
#[derive(Clone)]
pub(super) struct Placed {
    draws: Range<u64>,
    cycle: Arc<Cycle>,
}

impl StreamOrder {
    pub fn new(stream: Stream, number: u64, seed: u64, is_shuffled: bool) -> Self {
        Self { stream, number, seed, is_shuffled, cycles: Mutex::default() }
    }

    /// The sample of draw number `draw`. `last` saves looking up the cycle again.
    #[inline]
    pub fn pick(&self, draw: u64, last: &mut Option<Placed>) -> Pick {
        let draw = self.stream.offset + draw;
        let placed = match last {
            Some(placed) if placed.draws.contains(&draw) => placed,
            _ => last.insert(self.cycle_at(draw)),
        };
        placed.cycle.pick(draw - placed.draws.start)
    }

    /// Whether one of `draws`, or the next, may read `shard`. `None` if it is another stream's.
    pub fn may_read(&self, shard: u32, draws: Range<u64>) -> Option<bool> {
        let Stream { selection, offset, weight, .. } = &self.stream;
        let shard = shard.checked_sub(selection.first_shard)? as usize;
        if shard >= selection.shards() {
            return None;
        }
        let (mut start, end) = (offset + draws.start, offset + draws.end);
        // A whole cycle reads every shard.
        if *weight == 0 || end - start >= selection.samples() {
            return Some(*weight > 0);
        }
        loop {
            let Placed { draws, cycle } = self.cycle_at(start);
            let may = cycle.may_read(shard, start - draws.start..end.min(draws.end) - draws.start);
            if may || end <= draws.end {
                return Some(may);
            }
            start = draws.end;
        }
    }

    fn cycle_at(&self, draw: u64) -> Placed {
        let mut cycles = locked(&self.cycles);
        if let Some(placed) = cycles.iter().find(|placed| placed.draws.contains(&draw)) {
            return placed.clone();
        }
        let Stream { selection, round_len, round, offset, shape, later_shape, .. } = &self.stream;
        let (samples, in_round) = (selection.samples(), draw % round_len);
        let start = draw - in_round % samples;
        let len = samples.min(round_len - in_round / samples * samples);
        let draws = start..start + len;

        let round = round.wrapping_add(draw / round_len);
        let cycle =
            round.wrapping_mul(round_len.div_ceil(samples)).wrapping_add(in_round / samples);
        let key = |cycle| derive(derive(derive(0, self.seed), cycle), self.number);
        let selection = match len < samples {
            true => Arc::new(selection.part(key(u64::MAX), &[len], 0)),
            false => selection.clone(),
        };
        let shape = if draws.contains(offset) { shape } else { later_shape };
        let cycle = Arc::new(Cycle::new(selection, *shape, self.is_shuffled.then(|| key(cycle))));
        cycles.truncate(KEPT_CYCLES - 1);
        cycles.push_front(Placed { draws, cycle });
        cycles[0].clone()
    }
}
