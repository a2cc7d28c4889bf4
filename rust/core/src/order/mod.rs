//! Which sample comes where: a pure function of the shard sizes and the settings.
//!
//! Checkpoints depend on this function, so for given settings it must never change.

mod cycle;
mod dealer;
mod permutation;
mod plan;
mod schedule;
mod selection;
mod stream;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use cycle::{Shape, Shuffle};
use dealer::Dealer;
pub use plan::{Plan, Share, Tail};
use schedule::Draw;
pub use schedule::{Cursors, Schedule};
pub use selection::Selection;
pub use stream::Stream;
use stream::StreamOrder;

/// A sample, by its shard and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pick {
    pub shard: u32,
    pub index: u32,
}

#[derive(Clone)]
pub struct Settings {
    pub streams: Vec<Stream>,
    pub is_shuffled: bool,
    pub seed: u64,
    /// At least 1.
    pub lanes: u64,
    /// The positions that a stream gets at a time. At least 1.
    pub turn_len: u64,
    /// What to read of the schedule.
    pub positions: Range<u64>,
}

/// The global order of what is left of an epoch.
pub struct Order {
    streams: Vec<StreamOrder>,
    schedule: Schedule,
    dealer: Dealer,
    positions: Range<u64>,
    lanes: u64,
}

impl Order {
    pub fn new(settings: Settings) -> Self {
        let Settings { streams, is_shuffled, seed, lanes, turn_len, positions } = settings;
        let weights: Vec<_> = streams.iter().map(|stream| stream.weight).collect();
        let dealer = Dealer::new(&streams, lanes, seed);
        let streams = streams.into_iter().zip(0..);
        let streams = streams.map(|(s, n)| StreamOrder::new(s, n, seed, is_shuffled)).collect();
        Self { streams, schedule: Schedule::new(&weights, turn_len), dealer, positions, lanes }
    }

    pub fn lanes(&self) -> u64 {
        self.lanes
    }

    /// Whether a draw between the cursors may read `shard`.
    pub fn may_read(&self, shard: u32, cursors: &Range<Cursors>) -> bool {
        let mut streams = self.streams.iter().zip(cursors.start.iter().zip(&cursors.end));
        streams.find_map(|(stream, (&from, &to))| stream.may_read(shard, from..to)) == Some(true)
    }

    /// The positions in which every lane of the quickest stream gets through about one shard.
    fn shard_period(&self) -> u64 {
        let streams = || self.streams.iter().map(|order| &order.stream).filter(|s| s.weight > 0);
        let total: u64 = streams().map(|stream| stream.weight).sum();
        let period = |stream: &Stream| {
            let draws = cycle::shard_len(&stream.selection) * stream.shape.lanes;
            let positions = u128::from(draws) * u128::from(total) / u128::from(stream.weight);
            // A stream that is read all at once never moves on to other shards.
            (stream.shape.is_global(), positions.min(self.positions.end.into()) as u64)
        };
        streams().map(period).min().map_or(0, |(_, positions)| positions)
    }

    /// Sorts the global batch at `positions` by lane, and appends its `piece`.
    fn draw_piece(&self, positions: Range<u64>, piece: Range<u64>, draws: &mut Vec<Draw>) {
        let len = positions.end - positions.start;
        if piece.end - piece.start == len {
            return self.schedule.draws(positions, draws);
        }
        let [from, to] = [positions.start, positions.end].map(|at| self.schedule.cursors(at));
        match (2..len).contains(&self.schedule.turn_len) {
            true => self.dealer.deal_unmixed(&from, &to, piece, draws),
            false => self.dealer.deal(&from, &to, piece, draws),
        }
    }
}
