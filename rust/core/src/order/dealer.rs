//! Which of a global batch's draws go to which rank.
//!
//! Every lane of every stream has a home among the order's lanes. A batch is sorted by home and cut
//! into pieces, so that neighbouring ranks keep to the same shards.

use std::ops::Range;

use smallvec::SmallVec;

use super::Stream;
use super::cycle::draws_in_lane;
use super::permutation::{GOLDEN_RATIO, derive, permute};
use super::schedule::{Cursors, Draw};

pub(super) struct Dealer {
    /// In order of home.
    tracks: Vec<Track>,
    key: u64,
}

/// The draws of a stream that read one of its lanes.
struct Track {
    home: u64,
    stream: usize,
    lane: u64,
    lanes: u64,
    offset: u64,
}

impl Track {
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

impl Dealer {
    pub fn new(streams: &[Stream], homes: u64, seed: u64) -> Self {
        let mut tracks = Vec::new();
        for (number, stream) in streams.iter().enumerate().filter(|(_, s)| s.weight > 0) {
            let lanes = if stream.shape.is_global() { homes } else { stream.shape.lanes };
            // Streams with few lanes spread out over the homes, and move on with each round.
            let turn = (number as u64).wrapping_add(stream.round).wrapping_mul(GOLDEN_RATIO);
            let shift = ((turn >> 32) * homes) >> 32;
            tracks.extend((0..lanes).map(|lane| {
                let home = (lane * homes + shift) / lanes;
                Track { home, stream: number, lane, lanes, offset: stream.offset }
            }));
        }
        tracks.sort_by_key(|track| track.home);
        Self { tracks, key: derive(1, seed) }
    }

    /// Sorts the draws between the cursors, and appends that `piece` of them.
    pub fn deal(&self, from: &Cursors, to: &Cursors, piece: Range<u64>, draws: &mut Vec<Draw>) {
        let appended_from = draws.len();
        let mut spans = SmallVec::<[Range<u64>; 8]>::new();
        let mut passed = 0;
        for home in self.tracks.chunk_by(|a, b| a.home == b.home) {
            spans.clear();
            spans.extend(home.iter().map(|track| track.span(from, to)));
            let count: u64 = spans.iter().map(|span| span.end - span.start).sum();
            let taken = piece.start.max(passed) - passed..piece.end.min(passed + count) - passed;
            // Ranks that share a home must not each get a stream of their own.
            let is_mixed = home.len() > 1 && taken != (0..count);
            let key = is_mixed.then(|| derive(derive(self.key, from.iter().sum()), passed));
            for place in taken {
                let mut place = key.map_or(place, |key| permute(key, count, place));
                for (track, span) in home.iter().zip(&spans) {
                    if place < span.end - span.start {
                        draws.push(track.draw(span.start + place));
                        break;
                    }
                    place -= span.end - span.start;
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
                (due(number - from[stream], to[stream] - from[stream]), stream)
            }),
        }
    }

    /// The same, when each stream has whole pieces between the cursors and none may be mixed.
    pub fn deal_unmixed(
        &self,
        from: &Cursors,
        to: &Cursors,
        piece: Range<u64>,
        draws: &mut Vec<Draw>,
    ) {
        let len = piece.end - piece.start;
        let mut pieces: Vec<_> = (0..from.len())
            .map(|stream| (stream, (to[stream] - from[stream]) / len))
            .flat_map(|(stream, count)| (0..count).map(move |nth| (due(nth, count), stream, nth)))
            .collect();
        let (_, stream, nth) = *pieces.select_nth_unstable((piece.start / len) as usize).1;
        let mut only = from.clone();
        only[stream] = to[stream];
        self.deal(from, &only, nth * len..(nth + 1) * len, draws);
    }
}

/// Sorts as `(nth + ½) / count` does.
fn due(nth: u64, count: u64) -> u64 {
    ((nth as f64 + 0.5) / count as f64).to_bits()
}
