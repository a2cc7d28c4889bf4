//! Fits what a node keeps of the order's shards to its space. That never changes the order.

use super::shape::DOCUMENT_STRANDS;
use super::stream::StreamOrder;
use super::{Order, Shape, Stream};

/// For a shorter run, the request and the offsets cost more than the samples.
const LEAST_RUN_BYTES: u64 = 4096;

/// The rest is for the cache's margin, and for extracts that are larger than average.
const PHASES_SHARE: f64 = 0.9;

/// The space that a node has for shards in its cache, or in its pool.
pub struct Space {
    /// 0 if it is not known.
    pub bytes: u64,
    /// For each stream whose shards go there, the least of one that can be fetched at a time.
    pub grain_bytes: Vec<Option<u64>>,
}

/// The ranks that share a [`Space`].
#[derive(Clone, Copy)]
pub struct Node {
    /// It may be a guess, and count ranks that read the same samples.
    pub ranks: u64,
    /// Those that are known to be there, and to read different samples.
    pub distinct_ranks: u64,
    pub world_size: u64,
}

/// How a stream's windows are cut into phases.
#[derive(Clone, Copy)]
pub(super) struct Phasing {
    /// The most draws of a lane whose samples there is space for. At least 1.
    pub most_len: u64,
    /// Whether other nodes read the rest of each shard, so that a whole one is never wanted.
    pub is_node_part: bool,
}

/// What came of fitting.
#[derive(Default)]
pub struct Fit {
    /// What the whole shards take that the node reads side by side.
    pub needed_bytes: u64,
    /// Whether the space is so short that much is fetched more than twice.
    pub is_costly: bool,
}

/// What a node reads side by side.
#[derive(Default)]
pub struct Footprint {
    /// The whole shards.
    pub window_bytes: u64,
    pub strands: u64,
    /// One strip of each of them.
    pub band_bytes: u64,
}

impl Node {
    /// How many of a stream's lanes it reads, counting in whole runs of `spread` lanes.
    fn lanes(self, lanes: u64, spread: u64) -> u64 {
        let (share, whole) = (lanes / spread * self.ranks, self.world_size);
        // A node that has part of a run at one end may have part of another at the other.
        let parts = if whole.is_multiple_of(share) { 1 } else { 2 };
        ((share / whole + parts * u64::from(!share.is_multiple_of(whole))) * spread).min(lanes)
    }

    /// The lanes' worth of windows that it holds at a time.
    fn windows(self, shape: Shape, spread: u64) -> u64 {
        let lanes = self.lanes(shape.lanes, spread);
        // Lanes take turns to move on, and then need two windows.
        lanes + lanes.div_ceil(8 * spread) * spread
    }
}

impl StreamOrder {
    /// The bytes of that many lanes' windows.
    fn window_bytes(&self, windows: u64) -> u64 {
        let samples = windows.saturating_mul(self.lane_working_set());
        samples.saturating_mul(self.stream.selection.item_bytes())
    }

    /// The whole shards that a node reads side by side.
    fn whole_bytes(&self, node: Node) -> u64 {
        let Stream { shape, selection, .. } = &self.stream;
        self.window_bytes(node.windows(*shape, shape.spread)).min(selection.bytes())
    }

    /// Whether a phase of that length fetches more than twice its own bytes.
    fn is_costly(&self, phase_len: u64, grain_bytes: u64) -> bool {
        let (selection, strands) = (&self.stream.selection, self.stream.shape.strands);
        let run_bytes = phase_len.saturating_mul(selection.item_bytes()) / strands;
        strands == 1 || run_bytes < grain_bytes.max(LEAST_RUN_BYTES)
    }
}

impl Order {
    pub fn footprint(&self, node: Node) -> Footprint {
        let mut all = Footprint::default();
        let add = |total: &mut u64, more: u64| *total = total.saturating_add(more);
        for order in self.streams.iter().filter(|order| order.stream.weight > 0) {
            let Stream { shape, selection, .. } = &order.stream;
            let strands = node.lanes(shape.lanes, 1) * shape.strands;
            let strip_bytes = shape.strip_len.saturating_mul(selection.item_bytes());
            add(&mut all.window_bytes, order.whole_bytes(node));
            add(
                &mut all.strands,
                strands * selection.grouping.as_ref().map_or(1, |_| DOCUMENT_STRANDS),
            );
            add(&mut all.band_bytes, strands.saturating_mul(strip_bytes));
        }
        all
    }

    /// Cuts windows into phases if their shards do not fit, or if the node reads only a part of each.
    pub fn fit(&mut self, space: &Space, node: Node) -> Fit {
        if space.bytes == 0 || self.is_grouped() {
            return Fit::default();
        }
        let draws = self.schedule.cursors(self.positions.end);
        let streams = self.streams.iter_mut().zip(&space.grain_bytes);
        let streams = streams.filter(|(order, _)| order.stream.weight > 0);
        let mut streams =
            Vec::from_iter(streams.filter_map(|(order, &grain)| Some((order, grain?))));
        let total = |bytes: &dyn Fn(&StreamOrder) -> u64| {
            streams.iter().map(|(order, _)| bytes(order)).fold(0, u64::saturating_add)
        };
        let all_bytes = total(&|order| order.stream.selection.bytes());
        let in_phases = total(&|order| order.window_bytes(node.windows(order.stream.shape, 1)));
        let needed_bytes = total(&|order| order.whole_bytes(node));
        let mut is_costly = false;
        for (order, grain_bytes) in &mut streams {
            let (Shape { lanes, spread, .. }, whole) =
                (order.stream.shape, order.lane_working_set());
            let most_len = ((whole as f64 * PHASES_SHARE * space.bytes as f64 / in_phases as f64)
                as u64)
                .max(1);
            // A job that reads its data again is better off with whole shards, if it can keep all.
            let Stream { selection, round, offset, .. } = &order.stream;
            let is_read_again = *round > 0 || offset + draws[order.index] > selection.samples();
            let known = Node { ranks: node.distinct_ranks, ..node };
            let is_node_part = known.lanes(lanes, 1) < known.lanes(lanes, spread)
                && !(is_read_again && all_bytes <= space.bytes)
                && !order.is_costly(most_len.min(whole), *grain_bytes);
            if is_node_part || needed_bytes > space.bytes {
                order.phasing = Some(Phasing { most_len, is_node_part });
                is_costly |=
                    needed_bytes / 2 > space.bytes && order.is_costly(most_len, *grain_bytes);
            }
        }
        Fit { needed_bytes, is_costly }
    }
}
