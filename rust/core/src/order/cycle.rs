//! One reading of a stream: shards permuted, cut into lanes, each lane shuffled in windows.

use std::ops::Range;
use std::sync::Arc;

use super::permutation::{derive, permute};
use super::window::Window;
use super::{Phasing, Pick, Selection, Shape};

pub(super) struct Cycle {
    selection: Arc<Selection>,
    pub shape: Shape,
    /// The stream's shards in this cycle's sequence, and where each starts in it.
    shards: Vec<u32>,
    starts: Vec<u64>,
    /// For each of the stream's shards, its index in `shards`.
    indices: Vec<u32>,
    lanes: Vec<Lane>,
    /// `None` leaves the windows unshuffled.
    key: Option<u64>,
}

/// A run of the sequence, in windows of `window_len` draws. The first window is longer by
/// `stagger`, so that lanes move on to new shards at different times, and the last takes the
/// remainder.
struct Lane {
    /// With a spread, several lanes share the run, and this is number `member` among them.
    run: Range<u64>,
    member: u64,
    /// Its own draws.
    len: u64,
    stagger: u64,
    window_len: u64,
    windows: u64,
}

impl Lane {
    fn new(number: u64, samples: u64, shape: Shape) -> Self {
        let Shape { lanes, spread, .. } = shape;
        let start = |lane: u64| lane * (samples / lanes) + lane.min(samples % lanes);
        let (member, first) = (number % spread, number - number % spread);
        let least_window_len = shape.window_len.min(samples).max(1);
        let stagger = (u128::from(least_window_len) * u128::from(first) / u128::from(lanes)) as u64;
        let evenly_cut = (start(first + 1) - start(first)).saturating_sub(stagger);
        let windows = (evenly_cut / least_window_len).max(1);
        let (run, len) = (start(first)..start(first + spread), start(number + 1) - start(number));
        Self { run, member, len, stagger, window_len: (evenly_cut / windows).max(1), windows }
    }

    /// The lane's draws in the window that has its draw number `offset`.
    #[inline]
    fn window_at(&self, offset: u64) -> Range<u64> {
        if self.windows == 1 {
            return 0..self.len;
        }
        let window = (offset.saturating_sub(self.stagger) / self.window_len).min(self.windows - 1);
        let boundary = |window| self.stagger + window * self.window_len;
        let start = if window == 0 { 0 } else { boundary(window) };
        start..if window + 1 == self.windows { self.len } else { boundary(window + 1) }
    }

    /// The part of the sequence that a window covers.
    #[inline]
    fn covered_by(&self, window: &Range<u64>, spread: u64) -> Range<u64> {
        let at = |offset| self.run.start + offset * spread;
        // The lane may be one draw shorter than others of its run.
        let is_last = window.end == self.len && window.start == self.window_at(u64::MAX).start;
        at(window.start)..if is_last { self.run.end } else { at(window.end) }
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
        let shape = if key.is_some() { shape } else { Shape { spread: 1, strands: 1, ..shape } };
        let lanes = (0..shape.lanes).map(|lane| Lane::new(lane, len, shape)).collect();
        Self { selection, shape, shards, starts, indices, lanes, key }
    }

    /// The sample that the cycle gives as its draw number `draw`.
    #[inline]
    pub fn pick(&self, draw: u64) -> Pick {
        let Shape { lanes, spread, strands, strip_len, .. } = self.shape;
        let (lane, offset) = (&self.lanes[(draw % lanes) as usize], draw / lanes);
        let Some(key) = self.key else { return self.selection.pick(lane.run.start + offset) };
        let draws = lane.window_at(offset);
        let Range { start, end } = lane.covered_by(&draws, spread);
        let (key, len, member) = (derive(key, start), end - start, lane.member);
        let window = Window { key, len, spread, member, strands, strip_len };
        let position = start + window.place(offset - draws.start);
        let index = self.starts.partition_point(|&start| start <= position) - 1;
        let (shard, index) = (self.shards[index] as usize, position - self.starts[index]);
        self.selection.pick_in(shard, index, strands > 1)
    }

    /// The most samples that the shards of a lane's window hold, on average over the lanes. Lanes
    /// that share their windows count an equal part each.
    pub fn lane_working_set(&self) -> u64 {
        let total = self.lanes.iter().map(|lane| self.working_set(lane, &lane.window_at(0)));
        total.sum::<u64>().div_ceil(self.shape.lanes)
    }

    fn working_set(&self, lane: &Lane, window: &Range<u64>) -> u64 {
        let window_len = self.key.map_or(0, |_| window.end - window.start);
        (window_len + self.selection.shard_len().div_ceil(self.shape.spread)).min(lane.len)
    }

    /// The first and last draw of the *phase* that `draw` is in: one of the parts of its window.
    /// `None` if the window's whole shards will do.
    pub fn phase_at(&self, draw: u64, phasing: Phasing) -> Option<(u64, u64)> {
        let Shape { lanes, strands, strip_len, .. } = self.shape;
        let (number, offset) = (draw % lanes, draw / lanes);
        let lane = &self.lanes[number as usize];
        let window @ Range { start, end } = &self.key.map(|_| lane.window_at(offset))?;
        if self.working_set(lane, window) <= phasing.most_len && !phasing.is_node_part {
            return None;
        }
        // A phase of whole bands takes one run of each strand.
        let unit = Some(strands * strip_len).filter(|&band| band <= phasing.most_len).unwrap_or(1);
        let units = (end - start).div_ceil(unit);
        let phase_units = units.div_ceil(units.div_ceil(phasing.most_len / unit));
        // Lanes with one window would all need their next phases at once.
        let is_staggered = lane.windows == 1 && phase_units < units;
        let shift = if is_staggered { phase_units as u128 * u128::from(number) } else { 0 };
        let (len, shift) = (phase_units * unit, (shift / u128::from(lanes)) as u64 * unit);
        let passed = (offset - start + shift) % len;
        let (first, next) = (offset.saturating_sub(passed).max(*start), offset + (len - passed));
        Some((first * lanes + number, (next.min(*end) - 1) * lanes + number))
    }

    /// Whether one of `draws` may read the stream's shard number `shard`.
    pub fn may_read(&self, shard: usize, draws: Range<u64>) -> bool {
        if self.key.is_none() && self.selection.sequence.is_some() {
            return true;
        }
        let index = self.indices[shard] as usize;
        let (start, end) = (self.starts[index], self.starts[index + 1]);
        let first_lane = self.lanes.partition_point(|lane| lane.run.end <= start);
        let lanes = self.lanes.iter().zip(0..).skip(first_lane);
        lanes.take_while(|(lane, _)| lane.run.start < end).any(|(lane, number)| {
            let offset = |draw| draws_in_lane(draw, number, self.shape.lanes);
            let covered = |offset| lane.covered_by(&lane.window_at(offset), self.shape.spread);
            let first = offset(draws.start);
            // A lane that has no draw just now is still in its window.
            let last = offset(draws.end).saturating_sub(1).max(first);
            first < lane.len && covered(first).start < end && covered(last).end > start
        })
    }
}

/// How many of the draws `0..cursor` read `lane`.
#[inline]
pub(super) fn draws_in_lane(cursor: u64, lane: u64, lanes: u64) -> u64 {
    cursor / lanes + u64::from(cursor % lanes > lane)
}
