//! One reading of a stream: shards permuted, cut into lanes, each lane shuffled in windows.

use std::ops::Range;
use std::sync::Arc;

use super::permutation::{derive, permute};
use super::{Pick, Selection};

pub(super) const WINDOW_SHARDS: u64 = 8;
/// A window reaches into one more shard than it fills, so shorter ones would waste memory.
const LEAST_WINDOW_SHARDS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    Off,
    /// Windows of `block_len` samples in each lane; by default, eight shards' worth.
    Windows {
        block_len: Option<u64>,
    },
    Global,
}

/// Both are at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub lanes: u64,
    pub window_len: u64,
}

impl Shape {
    const GLOBAL: Self = Self { lanes: 1, window_len: 1 << 52 };

    /// For a stream with `weight` of the `total`. It gets that share of the working set: shorter
    /// windows, and then fewer lanes.
    pub fn new(stream: &Selection, shuffle: Shuffle, lanes: u64, weight: u64, total: u64) -> Self {
        let block_len = match shuffle {
            Shuffle::Off => return Self { lanes, window_len: 1 },
            Shuffle::Global => return Self::GLOBAL,
            Shuffle::Windows { block_len } => block_len,
        };
        let (len, shard_len) = (stream.samples(), shard_len(stream));
        let block_len =
            block_len.unwrap_or(window_shards(stream) * shard_len).min(Self::GLOBAL.window_len);
        let least_len = u128::from(block_len.min(LEAST_WINDOW_SHARDS * shard_len));
        let share = u128::from(block_len) * u128::from(lanes) * u128::from(weight)
            / u128::from(total.max(1));
        let lanes = (share / least_len).clamp(1, lanes.into());
        let (lanes, window_len) = (lanes as u64, (share / lanes).max(least_len) as u64);
        // Lanes inside one shard would keep its order visible and save no reading.
        let is_small = stream.shards_in_use() <= lanes && window_len >= len / lanes;
        if is_small { Self::GLOBAL } else { Self { lanes, window_len } }
    }

    pub(super) fn is_global(self) -> bool {
        self == Self::GLOBAL
    }
}

pub(super) fn window_shards(stream: &Selection) -> u64 {
    stream.grouping.as_ref().map_or(WINDOW_SHARDS, |grouping| grouping.window_blocks())
}

/// The samples in an average shard, and at least 1.
pub(super) fn shard_len(stream: &Selection) -> u64 {
    stream.samples().div_ceil(stream.shards_in_use().max(1)).max(1)
}

pub(super) struct Cycle {
    selection: Arc<Selection>,
    /// The stream's shards in this cycle's sequence, and where each starts in it.
    shards: Vec<u32>,
    starts: Vec<u64>,
    /// For each of the stream's shards, its index in `shards`.
    indices: Vec<u32>,
    lanes: Vec<Lane>,
    /// `None` leaves the windows unshuffled.
    key: Option<u64>,
}

/// A run of the sequence, in windows of `window_len`. The first window is longer by `stagger`,
/// so that lanes move on to new shards at different times, and the last takes the remainder.
struct Lane {
    start: u64,
    len: u64,
    stagger: u64,
    window_len: u64,
    windows: u64,
}

impl Lane {
    fn new(start: u64, len: u64, stagger: u64, least_window_len: u64) -> Self {
        let evenly_cut = len.saturating_sub(stagger);
        let windows = (evenly_cut / least_window_len).max(1);
        Self { start, len, stagger, window_len: (evenly_cut / windows).max(1), windows }
    }

    #[inline]
    fn window_at(&self, offset: u64) -> Range<u64> {
        let window = (offset.saturating_sub(self.stagger) / self.window_len).min(self.windows - 1);
        let boundary = |window| self.stagger + window * self.window_len;
        let start = if window == 0 { 0 } else { boundary(window) };
        start..if window + 1 == self.windows { self.len } else { boundary(window + 1) }
    }
}

impl Cycle {
    pub fn new(selection: Arc<Selection>, shape: Shape, key: Option<u64>) -> Self {
        let count = selection.shards();
        let shard_key = key.map(|key| derive(key, u64::MAX - 1));
        let shard_at = |index| shard_key.map_or(index, |key| permute(key, count as u64, index));
        let shards: Vec<_> = (0..count as u64).map(|index| shard_at(index) as u32).collect();
        let (mut indices, mut starts, mut len) = (vec![0; count], Vec::with_capacity(count + 1), 0);
        for (&shard, index) in shards.iter().zip(0..) {
            indices[shard as usize] = index;
            starts.push(len);
            len += selection.size_of(shard as usize);
        }
        starts.push(len);

        let (lanes, window_len) = (shape.lanes, shape.window_len.min(len).max(1));
        let lanes = (0..lanes).map(|lane| {
            let start = |lane: u64| lane * (len / lanes) + lane.min(len % lanes);
            let stagger = (u128::from(window_len) * u128::from(lane) / u128::from(lanes)) as u64;
            Lane::new(start(lane), start(lane + 1) - start(lane), stagger, window_len)
        });
        Self { selection, shards, starts, indices, lanes: lanes.collect(), key }
    }

    /// The sample that the cycle gives as its draw number `draw`.
    #[inline]
    pub fn pick(&self, draw: u64) -> Pick {
        let lanes = self.lanes.len() as u64;
        let (lane, mut offset) = (&self.lanes[(draw % lanes) as usize], draw / lanes);
        let Some(key) = self.key else { return self.selection.pick(lane.start + offset) };
        let Range { start, end } = lane.window_at(offset);
        offset = start + permute(derive(key, lane.start + start), end - start, offset - start);
        let position = lane.start + offset;
        let index = self.starts.partition_point(|&start| start <= position) - 1;
        self.selection.pick_in(self.shards[index] as usize, position - self.starts[index])
    }

    /// The most samples that the shards of a lane's window hold, on average over the lanes.
    pub fn lane_working_set(&self) -> u64 {
        let shard_len = shard_len(&self.selection);
        let most = |lane: &Lane| match self.key {
            Some(_) => (lane.window_at(0).end + shard_len).min(lane.len),
            None => shard_len.min(lane.len),
        };
        self.lanes.iter().map(most).sum::<u64>().div_ceil(self.lanes.len() as u64)
    }

    /// The first and last draw of the *phase* that `draw` is in: one of the equal parts of its
    /// window, of at most `most_len` draws. `None` if the window's whole shards are no larger.
    pub fn phase_at(&self, draw: u64, most_len: u64) -> Option<(u64, u64)> {
        let lanes = self.lanes.len() as u64;
        let (number, offset) = (draw % lanes, draw / lanes);
        let lane = &self.lanes[number as usize];
        let Range { start, end } = self.key.map(|_| lane.window_at(offset))?;
        if (end - start + shard_len(&self.selection)).min(lane.len) <= most_len {
            return None;
        }
        let len = (end - start).div_ceil((end - start).div_ceil(most_len));
        let first = offset - (offset - start) % len;
        Some((first * lanes + number, ((first + len).min(end) - 1) * lanes + number))
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    /// Whether one of `draws` may read the stream's shard number `shard`.
    pub fn may_read(&self, shard: usize, draws: Range<u64>) -> bool {
        if self.key.is_none() && self.selection.sequence.is_some() {
            return true;
        }
        let index = self.indices[shard] as usize;
        let (start, end) = (self.starts[index], self.starts[index + 1]);
        let first_lane = self.lanes.partition_point(|lane| lane.start + lane.len <= start);
        let lanes = self.lanes.iter().zip(0..).skip(first_lane);
        lanes.take_while(|(lane, _)| lane.start < end).any(|(lane, number)| {
            let offset = |draw| draws_in_lane(draw, number, self.lanes.len() as u64);
            let first = offset(draws.start);
            // A lane that has no draw just now is still in its window.
            let last = offset(draws.end).saturating_sub(1).max(first);
            first < lane.len
                && lane.start + lane.window_at(first).start < end
                && lane.start + lane.window_at(last).end > start
        })
    }
}

/// How many of the draws `0..cursor` read `lane`.
#[inline]
pub(super) fn draws_in_lane(cursor: u64, lane: u64, lanes: u64) -> u64 {
    cursor / lanes + u64::from(cursor % lanes > lane)
}
