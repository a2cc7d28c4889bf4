//! Which sample comes where: a pure function of the shard sizes and the settings.
//!
//! Checkpoints depend on this function, so for given settings it must never change.

mod cycle;
mod dealer;
mod grouping;
mod permutation;
mod plan;
mod schedule;
mod selection;
mod stream;
#[cfg(test)]
mod tests;

use std::num::NonZeroU64;
use std::ops::Range;

pub use cycle::{Shape, Shuffle};
use dealer::Dealer;
pub use grouping::{Grouping, Groups, Piece, Rule};
pub(crate) use permutation::derive;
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

/// What a reader holds at a time: a shard, or those of its samples that one phase draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardKey {
    pub shard: u32,
    /// The stream's draw after the phase's last.
    pub phase: Option<NonZeroU64>,
}

/// The space that a node has for the shards that it reads.
pub struct Room {
    /// 0 if it is not known.
    pub bytes: u64,
    /// For each stream, or 0 if it takes none of that.
    pub sample_bytes: Vec<u64>,
    pub ranks_on_node: u64,
    pub world_size: u64,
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

    /// Cuts windows into phases if their shards do not fit, and returns the bytes that those take.
    /// It changes what readers keep, never the order.
    pub fn fit(&mut self, room: &Room) -> u64 {
        if room.bytes == 0 {
            return 0;
        }
        let working_set = |order: &StreamOrder, sample_bytes: u64| {
            let lanes = order.stream.shape.lanes;
            let share = lanes * room.ranks_on_node;
            // A node that has part of a lane at one end may have part of another at the other.
            let parts = 2 * u64::from(!share.is_multiple_of(room.world_size));
            let own = (share / room.world_size + parts).min(lanes);
            // Lanes take turns to move on, and then need two windows.
            let windows = if order.stream.shape.is_global() { 1 } else { own + own.div_ceil(8) };
            let samples = windows.saturating_mul(order.lane_working_set());
            samples.min(order.stream.selection.samples()).saturating_mul(sample_bytes)
        };
        let is_grouped = self.is_grouped();
        let streams = self.streams.iter_mut().zip(&room.sample_bytes);
        let mut streams: Vec<_> =
            streams.filter(|(s, b)| s.stream.weight > 0 && **b > 0 && !is_grouped).collect();
        let needed = streams.iter().map(|(s, b)| working_set(s, **b)).fold(0, u64::saturating_add);
        for (order, _) in streams.iter_mut().filter(|_| needed > room.bytes) {
            let mut len = order.lane_working_set() as f64 * room.bytes as f64 / needed as f64;
            if order.stream.shape.is_global() {
                len /= 2.0;
            }
            order.phase_len = Some((len as u64).max(1));
        }
        needed
    }

    /// Whether a draw between the cursors may read the unit, which is of that stream.
    pub fn may_read(&self, stream: usize, unit: ShardKey, cursors: &Range<Cursors>) -> bool {
        let draws = cursors.start[stream]..cursors.end[stream];
        match unit.phase {
            Some(end) => draws.start < end.get(),
            None => self.streams[stream].may_read(unit.shard, draws),
        }
    }

    pub fn phase_picks(&self, stream: usize, end: NonZeroU64) -> impl Iterator<Item = Pick> {
        self.streams[stream].phase_picks(end)
    }

    pub fn is_grouped(&self) -> bool {
        self.streams.iter().any(|order| order.stream.selection.grouping.is_some())
    }

    /// Of a sample or a group.
    pub fn item_bytes(&self, sample_bytes: u64) -> u64 {
        let sum = |count: fn(&Selection) -> u64| {
            self.streams
                .iter()
                .map(|order| u128::from(count(&order.stream.selection)))
                .sum::<u128>()
        };
        let bytes = u128::from(sample_bytes) * sum(Selection::documents);
        bytes.div_ceil(sum(Selection::samples).max(1)).max(1) as u64
    }

    pub fn release_layouts(&self, cursors: &Range<Cursors>) {
        let streams = self.streams.iter().enumerate();
        for (stream, order) in
            streams.filter(|(_, order)| order.stream.selection.grouping.is_some())
        {
            order.release_layouts(cursors.start[stream]..cursors.end[stream]);
        }
    }

    pub fn has_phases(&self) -> bool {
        self.streams.iter().any(|order| order.phase_len.is_some())
    }

    /// Whether some stream has been read before this order begins.
    pub fn is_repeat(&self) -> bool {
        self.streams.iter().any(|order| order.stream.round > 0)
    }

    /// The positions in which every lane of the quickest stream gets through about one shard.
    fn shard_period(&self) -> u64 {
        let streams = || self.streams.iter().filter(|order| order.stream.weight > 0);
        let total: u64 = streams().map(|order| order.stream.weight).sum();
        let period = |StreamOrder { stream, phase_len, .. }: &StreamOrder| {
            // There is room to look only a little way into the next phase.
            let part =
                phase_len.filter(|_| stream.shape.window_len > 1).map(|len| len.div_ceil(16));
            let window_len =
                cycle::shard_len(&stream.selection) * cycle::window_shards(&stream.selection);
            let len = window_len.div_ceil(cycle::WINDOW_SHARDS).min(part.unwrap_or(u64::MAX));
            let draws = len * stream.shape.lanes;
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
