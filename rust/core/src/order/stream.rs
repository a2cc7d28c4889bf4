//! The order of one stream: shards permuted, cut into lanes, each lane shuffled in windows.

use std::ops::Range;

use super::permutation::{derive, permute};
use super::{Pick, Shuffle};

const WINDOW_SHARDS: u64 = 8;

pub struct StreamOrder {
    /// The stream's shards in this epoch's sequence, and where each starts in it.
    shards: Vec<u32>,
    starts: Vec<u64>,
    /// For each shard, counted from `first_shard`, its place in `shards`.
    places: Vec<u32>,
    first_shard: u32,
    lanes: Vec<Lane>,
    /// `None` leaves the windows unshuffled.
    key: Option<u64>,
    /// The samples in an average shard.
    pub shard_len: u64,
}

/// A stretch of the sequence, in windows of `window_len`. The first window is longer by `phase`,
/// so that lanes move on to new shards at different times, and the last takes the remainder.
struct Lane {
    start: u64,
    len: u64,
    phase: u64,
    window_len: u64,
    windows: u64,
}

impl Lane {
    fn new(start: u64, len: u64, phase: u64, least_window_len: u64) -> Self {
        let evenly_cut = len.saturating_sub(phase);
        let windows = (evenly_cut / least_window_len).max(1);
        Self { start, len, phase, window_len: (evenly_cut / windows).max(1), windows }
    }

    #[inline]
    fn window_at(&self, offset: u64) -> Range<u64> {
        let window = (offset.saturating_sub(self.phase) / self.window_len).min(self.windows - 1);
        let boundary = |window| self.phase + window * self.window_len;
        let start = if window == 0 { 0 } else { boundary(window) };
        start..if window + 1 == self.windows { self.len } else { boundary(window + 1) }
    }
}

impl StreamOrder {
    /// `sizes` are the samples in the shards from `first_shard` on, out of `epoch_len` in all streams.
    pub fn new(
        sizes: &[u32],
        first_shard: u32,
        epoch_len: u64,
        lanes: u64,
        shuffle: Shuffle,
        key: u64,
    ) -> Self {
        let key = (shuffle != Shuffle::Off).then_some(key);
        let count = sizes.len() as u64;
        let mut places = vec![0; sizes.len()];
        let mut shards = Vec::with_capacity(sizes.len());
        let mut starts = Vec::with_capacity(sizes.len() + 1);
        let mut len = 0;
        for place in 0..count {
            let shard = key.map_or(place, |key| permute(derive(key, u64::MAX - 1), count, place));
            places[shard as usize] = place as u32;
            shards.push(first_shard + shard as u32);
            starts.push(len);
            len += u64::from(sizes[shard as usize]);
        }
        starts.push(len);

        let shard_len = len.div_ceil(count.max(1));
        let (lanes, window_len) = match shuffle {
            Shuffle::Off => (lanes, 1),
            Shuffle::Global => (1, len),
            Shuffle::Windows { block_len } => {
                // Scaled by the stream's share, so that the working set does not grow with streams.
                let block_len = u128::from(block_len.unwrap_or(WINDOW_SHARDS * shard_len));
                let window_len =
                    (block_len * u128::from(len) / u128::from(epoch_len.max(1))) as u64;
                // Lanes inside one shard would keep its order visible and save no reading.
                let is_small = count <= lanes && window_len >= len / lanes;
                if is_small { (1, len) } else { (lanes, window_len.min(len)) }
            }
        };
        let lanes = (0..lanes).map(|lane| {
            let start = |lane: u64| lane * (len / lanes) + lane.min(len % lanes);
            let phase = (u128::from(window_len) * u128::from(lane) / u128::from(lanes)) as u64;
            Lane::new(start(lane), start(lane + 1) - start(lane), phase, window_len.max(1))
        });
        Self { shards, starts, places, first_shard, lanes: lanes.collect(), key, shard_len }
    }

    pub fn samples(&self) -> u64 {
        self.starts[self.shards.len()]
    }

    /// The sample that the stream gives as its draw number `draw`.
    #[inline]
    pub fn pick(&self, draw: u64) -> Pick {
        let lanes = self.lanes.len() as u64;
        let (lane, mut offset) = (&self.lanes[(draw % lanes) as usize], draw / lanes);
        if let Some(key) = self.key {
            let Range { start, end } = lane.window_at(offset);
            offset = start + permute(derive(key, lane.start + start), end - start, offset - start);
        }
        let position = lane.start + offset;
        let place = self.starts.partition_point(|&start| start <= position) - 1;
        Pick { shard: self.shards[place], index: (position - self.starts[place]) as u32 }
    }

    /// Whether no draw from `cursor` on can read `shard`. `None` if it is another stream's.
    pub fn is_spent(&self, shard: u32, cursor: u64) -> Option<bool> {
        let place = *self.places.get(shard.checked_sub(self.first_shard)? as usize)? as usize;
        let (start, end) = (self.starts[place], self.starts[place + 1]);
        let first_lane = self.lanes.partition_point(|lane| lane.start + lane.len <= start);
        let lanes = self.lanes.iter().enumerate().skip(first_lane);
        Some(lanes.take_while(|(_, lane)| lane.start < end).all(|(number, lane)| {
            let offset = draws_in_lane(cursor, number as u64, self.lanes.len() as u64);
            offset >= lane.len || lane.start + lane.window_at(offset).start >= end
        }))
    }
}

/// How many of the draws `0..cursor` read `lane`.
#[inline]
pub fn draws_in_lane(cursor: u64, lane: u64, lanes: u64) -> u64 {
    cursor / lanes + u64::from(cursor % lanes > lane)
}
