//! Which sample comes where: a pure function of the shard sizes, the settings and the epoch.

mod permutation;
mod plan;
mod stream;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use permutation::derive;
pub use plan::{Plan, Share, Tail};
use stream::{StreamOrder, draws_in_lane};

/// A sample, by its shard and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pick {
    pub shard: u32,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    Off,
    /// Windows of `block_len` samples in each lane; by default, eight shards' worth.
    Windows {
        block_len: Option<u64>,
    },
    Global,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub shuffle: Shuffle,
    pub seed: u64,
    pub epoch: u64,
    /// At least 1.
    pub lanes: u64,
}

/// A stream's draw number `number`.
#[derive(Clone, Copy)]
struct Draw {
    stream: usize,
    number: u64,
}

/// How many draws each stream has given.
pub type Cursors = SmallVec<[u64; 4]>;

/// The global order of one epoch.
pub struct Order {
    streams: Vec<StreamOrder>,
    samples: u64,
    lanes: u64,
}

impl Order {
    /// `streams` holds each stream's samples per shard. Shards are numbered through all streams.
    pub fn new(streams: &[Vec<u32>], settings: Settings) -> Self {
        let Settings { shuffle, seed, epoch, lanes } = settings;
        let samples = streams.iter().flatten().map(|&size| u64::from(size)).sum();
        let epoch_key = derive(derive(0, seed), epoch);
        let mut first_shard = 0;
        let streams = streams.iter().zip(0..).map(|(sizes, number)| {
            let key = derive(epoch_key, number);
            let order = StreamOrder::new(sizes, first_shard, samples, lanes, shuffle, key);
            first_shard += sizes.len() as u32;
            order
        });
        Self { streams: streams.collect(), samples, lanes }
    }

    pub fn lanes(&self) -> u64 {
        self.lanes
    }

    /// The streams' cursors after `position` samples, by Sainte-Laguë apportionment.
    pub fn cursors(&self, position: u64) -> Cursors {
        if self.streams.len() == 1 {
            return smallvec![position];
        }
        // Rounding moves each stream by at most a half, so this start is never past `position`.
        let start = u128::from(position.saturating_sub(self.streams.len().div_ceil(2) as u64));
        let total = u128::from(self.samples.max(1));
        let rounded = |len: u64| ((2 * start * u128::from(len) + total) / (2 * total)) as u64;
        let mut cursors: Cursors = self.streams.iter().map(|s| rounded(s.samples())).collect();
        for _ in cursors.iter().sum::<u64>()..position {
            let next = cursors.iter().enumerate().map(|(stream, &number)| Draw { stream, number });
            if let Some(first) = next.min_by(|a, b| self.compare(a, b)) {
                cursors[first.stream] += 1;
            }
        }
        cursors
    }

    /// Whether nothing after `cursors` reads `shard`.
    pub fn is_spent(&self, shard: u32, cursors: &Cursors) -> bool {
        let mut streams = self.streams.iter().zip(cursors);
        streams.find_map(|(stream, &cursor)| stream.is_spent(shard, cursor)).unwrap_or(true)
    }

    /// The positions in which every lane of the quickest stream gets through about one shard.
    fn shard_period(&self) -> u64 {
        let period = |stream: &StreamOrder| {
            let draws = u128::from(stream.shard_len * self.lanes);
            (draws * u128::from(self.samples) / u128::from(stream.samples().max(1)))
                .min(self.samples.into())
        };
        self.streams.iter().map(period).min().unwrap_or(0) as u64
    }

    /// A stream's draw `k` of `n` falls due at `(k + ½) / n`; ties go to the earlier stream.
    fn compare(&self, a: &Draw, b: &Draw) -> Ordering {
        let due = |draw: &Draw, other: &Draw| {
            u128::from(2 * draw.number + 1) * u128::from(self.streams[other.stream].samples())
        };
        due(a, b).cmp(&due(b, a)).then(a.stream.cmp(&b.stream))
    }

    /// Sorts the global batch at `positions` by lane, and appends its `piece` in global order.
    fn draw_piece(&self, positions: Range<u64>, piece: Range<u64>, draws: &mut Vec<Draw>) {
        let is_whole = piece.end - piece.start == positions.end - positions.start;
        let lanes = if is_whole { 1 } else { self.lanes };
        let (from, to) = (self.cursors(positions.start), self.cursors(positions.end));
        let appended_from = draws.len();
        let mut passed = 0;
        for lane in 0..lanes {
            for stream in 0..self.streams.len() {
                let first = draws_in_lane(from[stream], lane, lanes);
                let count = draws_in_lane(to[stream], lane, lanes) - first;
                let taken = piece.start.max(passed)..piece.end.min(passed + count);
                let number = |at| (first + at - passed) * lanes + lane;
                draws.extend(taken.map(|at| Draw { stream, number: number(at) }));
                passed += count;
            }
            if passed >= piece.end {
                break;
            }
        }
        if lanes > 1 || self.streams.len() > 1 {
            draws[appended_from..].sort_unstable_by(|a, b| self.compare(a, b));
        }
    }

    #[inline]
    fn pick(&self, draw: Draw) -> Pick {
        self.streams[draw.stream].pick(draw.number)
    }
}
