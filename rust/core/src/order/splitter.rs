//! Which of a global batch's draws go to which rank.
//!
//! Every lane of every stream is assigned one of the order's lanes, its *sort lane*. A batch is
//! sorted by that and cut into one piece per rank, so that neighbouring ranks keep to the same
//! shards.

use std::ops::Range;

use smallvec::SmallVec;

use super::cycle::draws_in_lane;
use super::permutation::{GOLDEN_RATIO, derive, permute};
use super::schedule::{Cursors, Draw};
use super::{Share, Stream, Version};

/// A piece of a mixture that is shorter than this goes round some neighbouring ranks.
const FAIR_PIECE_LEN: u64 = 16;
/// Those are on one node, and so read the same shards anyway.
const MOST_NEIGHBOURS: u64 = 8;

pub(super) struct BatchSplitter {
    /// In order of sort lane.
    stream_lanes: Vec<StreamLane>,
    key: u64,
    version: Version,
}

/// The draws of a stream that read one of its lanes.
struct StreamLane {
    sort_lane: u64,
    stream: usize,
    lane: u64,
    lanes: u64,
    offset: u64,
}

impl StreamLane {
    /// Its draws between the cursors, as counted within the lane.
    #[inline]
    fn span(&self, from: &Cursors, to: &Cursors) -> Range<u64> {
        let count =
            |at: &Cursors| draws_in_lane(self.offset + at[self.stream], self.lane, self.lanes);
        count(from)..count(to)
    }

    #[inline]
    fn draw(&self, in_lane: u64) -> Draw {
        Draw { stream: self.stream, number: in_lane * self.lanes + self.lane - self.offset }
    }
}

impl BatchSplitter {
    pub fn new(version: Version, streams: &[Stream], sort_lanes: u64, seed: u64) -> Self {
        let mut stream_lanes = Vec::new();
        for (number, stream) in streams.iter().enumerate().filter(|(_, s)| s.weight > 0) {
            let lanes = if stream.shape.is_global() { sort_lanes } else { stream.shape.lanes };
            stream_lanes.extend((0..lanes).map(|lane| {
                let sort_lane = sort_lane(version, stream, (lane, lanes), sort_lanes);
                StreamLane { sort_lane, stream: number, lane, lanes, offset: stream.offset }
            }));
        }
        stream_lanes.sort_by_key(|stream_lane| stream_lane.sort_lane);
        Self { stream_lanes, key: derive(1, seed), version }
    }

    /// Simple weights repeat their pattern every few steps, so a short piece at one place of the
    /// sorted batch may have much more or less of a stream than its weight.
    pub fn piece_of(&self, share: &Share, position: u64) -> u64 {
        let Share { rank, world_size, batch_size: piece_len, .. } = *share;
        if self.version == Version::First || piece_len >= FAIR_PIECE_LEN {
            return rank;
        }
        let neighbours =
            FAIR_PIECE_LEN.div_ceil(piece_len).next_power_of_two().min(MOST_NEIGHBOURS);
        let first = rank - rank % neighbours;
        let neighbours = neighbours.min(world_size - first);
        first + (rank + derive(self.key, position) % neighbours) % neighbours
    }

    /// Sorts the draws between the cursors, and appends that `piece` of them.
    pub fn split(&self, from: &Cursors, to: &Cursors, piece: Range<u64>, draws: &mut Vec<Draw>) {
        let appended_from = draws.len();
        let mut spans = SmallVec::<[Range<u64>; 8]>::new();
        let mut passed = 0;
        for sort_lane in self.stream_lanes.chunk_by(|a, b| a.sort_lane == b.sort_lane) {
            spans.clear();
            spans.extend(sort_lane.iter().map(|stream_lane| stream_lane.span(from, to)));
            let count: u64 = spans.iter().map(|span| span.end - span.start).sum();
            let taken = piece.start.max(passed) - passed..piece.end.min(passed + count) - passed;
            // Ranks that share a sort lane must not each get a stream of their own.
            let is_mixed = sort_lane.len() > 1 && taken != (0..count);
            let key = is_mixed.then(|| derive(derive(self.key, from.iter().sum()), passed));
            for index in taken {
                let mut index = key.map_or(index, |key| permute(key, count, index));
                for (stream_lane, span) in sort_lane.iter().zip(&spans) {
                    if index < span.end - span.start {
                        draws.push(stream_lane.draw(span.start + index));
                        break;
                    }
                    index -= span.end - span.start;
                }
            }
            passed += count;
            if passed >= piece.end {
                break;
            }
        }
        match from.len() {
            1 => draws[appended_from..].sort_unstable_by_key(|draw| draw.number),
            _ => draws[appended_from..].sort_unstable_by_key(|&Draw { stream, number }| {
                (sort_key(number - from[stream], to[stream] - from[stream]), stream)
            }),
        }
    }

    /// Like [`Self::split`], when each stream has whole pieces between the cursors and none may be
    /// mixed.
    pub fn split_unmixed(
        &self,
        from: &Cursors,
        to: &Cursors,
        piece: Range<u64>,
        draws: &mut Vec<Draw>,
    ) {
        let len = piece.end - piece.start;
        let mut pieces: Vec<_> = (0..from.len())
            .map(|stream| (stream, (to[stream] - from[stream]) / len))
            .flat_map(|(stream, count)| (0..count).map(move |nth| (sort_key(nth, count), stream)))
            .collect();
        pieces.sort_unstable();
        let rank = (piece.start / len) as usize;
        // The same rank would get the same stream at every step, so the pattern is rotated. A
        // stream's pieces still go to its ranks in order, which keeps them near their lanes.
        let turn = match self.version {
            Version::First => 0,
            Version::Second => derive(self.key, from.iter().sum()) % pieces.len() as u64,
        };
        pieces.rotate_left(turn as usize);
        let stream = pieces[rank].1;
        let nth = pieces[..rank].iter().filter(|earlier| earlier.1 == stream).count() as u64;
        let mut only = from.clone();
        only[stream] = to[stream];
        self.split(from, &only, nth * len..(nth + 1) * len, draws);
    }
}

fn sort_lane(version: Version, stream: &Stream, (lane, lanes): (u64, u64), sort_lanes: u64) -> u64 {
    let shift = |turn: u64| ((turn.wrapping_mul(GOLDEN_RATIO) >> 32) * sort_lanes) >> 32;
    if version == Version::First || lanes != sort_lanes {
        // Streams with few lanes spread out over the sort lanes, and move on with each round.
        return (lane * sort_lanes + shift(stream.number.wrapping_add(stream.round))) / lanes;
    }
    // Streams of equal weight are in the same lanes at every step, and would crowd the same ranks.
    // So each is rotated by another amount, in a way that keeps lanes with shared shards together.
    let spread = stream.shape.spread;
    let rotated = (lane + shift(stream.number)) % lanes;
    let run = (lane / spread + shift(stream.number) / spread) % (lanes / spread);
    run * spread + rotated % spread
}

/// Sorts as `(nth + ½) / count` does.
fn sort_key(nth: u64, count: u64) -> u64 {
    ((nth as f64 + 0.5) / count as f64).to_bits()
}
