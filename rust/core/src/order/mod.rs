//! Which sample comes where: a pure function of the shard sizes and the settings.
//!
//! Checkpoints depend on this function, so for given settings it must never change. Its terms:
//!
//! - A *position* counts the samples of all ranks. The `Schedule` gives each position to a stream.
//! - A *draw* counts the samples of one stream.
//! - A *cycle* reads each of a stream's samples once. It permutes the shards, and cuts their
//!   sequence into *lanes*, which are read in turn.
//! - A *window* is a run of a lane whose samples are shuffled among each other.
//! - A *strand* is a run of a window that is read forwards, a *strip* at a time. A *band* mixes one
//!   strip of each strand.
//! - A *phase* is a part of a window. Phases change what a small cache keeps, never the order.
//! - A `Plan` is the part of the order that one worker of one rank reads.

mod cycle;
mod grouping;
mod permutation;
mod plan;
mod schedule;
mod selection;
mod shape;
mod space;
mod splitter;
mod stream;
#[cfg(test)]
mod tests;
mod window;

use std::num::NonZeroU64;
use std::ops::Range;

pub use grouping::{Grouping, Groups, Piece, Rule};
pub(crate) use permutation::derive;
pub use plan::{Plan, Share, Tail};
use schedule::Draw;
pub use schedule::{Cursors, Schedule};
pub use selection::{Selection, Sizes};
pub use shape::{Shape, Shuffle, Version, Weight};
use space::Phasing;
pub use space::{Fit, Footprint, Node, Space};
use splitter::BatchSplitter;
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
    /// The end of the phase, as the number of the stream's next draw. `None` for a whole shard.
    pub phase: Option<NonZeroU64>,
}

#[derive(Clone)]
pub struct Settings {
    pub version: Version,
    pub streams: Vec<Stream>,
    pub is_shuffled: bool,
    pub seed: u64,
    /// At least 1.
    pub lanes: u64,
    /// The positions that a stream gets at a time. At least 1.
    pub turn_len: u64,
    /// Whether each stream has all its turns before the next has any.
    pub is_chained: bool,
    /// What to read of the schedule.
    pub positions: Range<u64>,
}

/// The global order of what is left of an epoch.
pub struct Order {
    streams: Vec<StreamOrder>,
    schedule: Schedule,
    splitter: BatchSplitter,
    positions: Range<u64>,
    lanes: u64,
}

impl Order {
    pub fn new(settings: Settings) -> Self {
        let Settings { version, streams, is_shuffled, seed, lanes, positions, .. } = settings;
        let weights: Vec<_> = streams.iter().map(|stream| stream.weight).collect();
        let schedule = Schedule::new(&weights, settings.turn_len, settings.is_chained);
        let splitter = BatchSplitter::new(version, &streams, lanes, seed);
        let streams = streams.into_iter().zip(0..);
        let streams = streams.map(|(s, n)| StreamOrder::new(s, n, seed, is_shuffled)).collect();
        Self { streams, schedule, splitter, positions, lanes }
    }

    pub fn lanes(&self) -> u64 {
        self.lanes
    }

    /// Whether a draw between the cursors may read the shard, which is of that stream.
    pub fn may_read(&self, stream: usize, key: ShardKey, cursors: &Range<Cursors>) -> bool {
        let draws = cursors.start[stream]..cursors.end[stream];
        match key.phase {
            Some(end) => draws.start < end.get(),
            None => self.streams[stream].may_read(key.shard, draws),
        }
    }

    /// Whether the sample's neighbours in its shard come at about the same time.
    pub fn is_in_strand(&self, stream: usize, pick: Pick) -> bool {
        let Stream { selection, shape, round_len, .. } = &self.streams[stream].stream;
        let documents = selection.grouping.as_ref().map_or(selection, |g| &g.documents);
        // A round of less than a cycle reads a random part of each shard.
        *round_len >= selection.samples()
            && (shape.strands > 1 || shape.window_len == 1)
            && documents.has_neighbours(pick)
    }

    pub fn phase_picks(&self, stream: usize, end: NonZeroU64) -> impl Iterator<Item = Pick> {
        self.streams[stream].phase_picks(end)
    }

    pub fn is_grouped(&self) -> bool {
        self.streams.iter().any(|order| order.stream.selection.grouping.is_some())
    }

    /// The average size of what one position gives: a sample, or a group of documents.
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

    pub fn release_block_orders(&self, cursors: &Range<Cursors>) {
        let streams = self.streams.iter().enumerate();
        for (stream, order) in
            streams.filter(|(_, order)| order.stream.selection.grouping.is_some())
        {
            order.release_block_orders(cursors.start[stream]..cursors.end[stream]);
        }
    }

    pub fn has_phases(&self) -> bool {
        self.streams.iter().any(|order| order.phasing.is_some())
    }

    /// Whether some stream has been read before this order begins.
    pub fn is_repeat(&self) -> bool {
        self.streams.iter().any(|order| order.stream.round > 0)
    }

    /// The positions in which every lane of the quickest stream gets through an eighth of a window.
    fn period(&self) -> u64 {
        let streams = || self.streams.iter().filter(|order| order.stream.weight > 0);
        let total: u64 = streams().map(|order| order.stream.weight).sum();
        let period = |StreamOrder { stream, phasing, .. }: &StreamOrder| {
            let Shape { lanes, window_len, strands, .. } = stream.shape;
            let wide_len = if strands > 1 { window_len } else { 0 };
            let wide_len = wide_len.min(stream.selection.samples() / lanes);
            let len = shape::narrow_window_len(&stream.selection).max(wide_len);
            // There is room to look only a little way into the next phase.
            let part = phasing.filter(|_| window_len > 1).map(|p| p.most_len.div_ceil(16));
            let draws = len.div_ceil(shape::WINDOW_SHARDS).min(part.unwrap_or(u64::MAX)) * lanes;
            let positions = u128::from(draws) * u128::from(total) / u128::from(stream.weight);
            // A stream that is read all at once never moves on to other shards.
            (stream.shape.is_global(), positions.min(self.positions.end.into()) as u64)
        };
        streams().map(period).min().map_or(0, |(_, positions)| positions)
    }

    /// Which of the equal pieces of the global batch that starts at `position` goes to the rank.
    fn piece_of(&self, share: &Share, position: u64) -> u64 {
        match self.schedule.is_mixing() && self.lanes > 1 {
            true => self.splitter.piece_of(share, position),
            false => share.rank,
        }
    }

    /// Sorts the global batch at `positions` by lane, and appends its `piece`.
    fn draw_piece(&self, positions: Range<u64>, piece: Range<u64>, draws: &mut Vec<Draw>) {
        let len = positions.end - positions.start;
        if piece.end - piece.start == len {
            return self.schedule.draws(positions, draws);
        }
        // Chained streams are read like one, so that the ranks' results line up with the data.
        if self.schedule.is_chained && self.lanes == 1 {
            let at = |offset| positions.start + offset;
            return self.schedule.draws(at(piece.start)..at(piece.end), draws);
        }
        let [from, to] = [positions.start, positions.end].map(|at| self.schedule.cursors(at));
        match (2..len).contains(&self.schedule.turn_len) {
            true => self.splitter.split_unmixed(&from, &to, piece, draws),
            false => self.splitter.split(&from, &to, piece, draws),
        }
    }
}
