//! Which stream each position reads.
//!
//! The streams are the leaves of a Huffman tree, and each fork deals its turns to its two sides as
//! evenly as their weights allow. Apportioning among all streams at once would bring those of equal
//! weight in bursts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

/// How many draws each stream has given.
pub type Cursors = SmallVec<[u64; 4]>;

/// A stream's draw number `number`.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub stream: usize,
    pub number: u64,
}

pub struct Schedule {
    streams: usize,
    /// Nodes are numbered through the streams and then the forks, each after its two sides.
    forks: Vec<Fork>,
    root: usize,
    /// The positions that a stream gets in one turn.
    pub(super) turn_len: u64,
}

struct Fork {
    left: usize,
    right: usize,
    left_weight: u64,
    weight: u64,
}

impl Fork {
    /// How many of `turns` go left, and how near the next one is to that, out of twice the weight.
    fn deal(&self, turns: u64) -> (u64, u64) {
        let weight = u128::from(self.weight);
        let dealt = 2 * u128::from(turns) * u128::from(self.left_weight) + weight;
        ((dealt / (2 * weight)) as u64, (dealt % (2 * weight)) as u64)
    }
}

impl Schedule {
    /// The weights sum to less than 2⁶¹. After that many turns, each stream has had its weight.
    pub fn new(weights: &[u64], turn_len: u64) -> Self {
        let weighted = weights.iter().copied().zip(0..).filter(|&(weight, _)| weight > 0);
        let mut trees: BinaryHeap<_> = weighted.map(Reverse).collect();
        let (mut forks, mut root) = (Vec::new(), 0);
        while let Some(Reverse((right_weight, right))) = trees.pop() {
            root = right;
            if let Some(Reverse((left_weight, left))) = trees.pop() {
                let weight = left_weight + right_weight;
                trees.push(Reverse((weight, weights.len() + forks.len())));
                forks.push(Fork { left, right, left_weight, weight });
            }
        }
        Self { streams: weights.len(), forks, root, turn_len }
    }

    pub fn cursors(&self, position: u64) -> Cursors {
        let mut walk = Walk::new(self, position / self.turn_len);
        let mut cursors: Cursors = walk.turns().map(|turns| turns * self.turn_len).collect();
        if !position.is_multiple_of(self.turn_len) {
            cursors[walk.next_turn().0] += position % self.turn_len;
        }
        cursors
    }

    pub(super) fn draws(&self, positions: Range<u64>, draws: &mut Vec<Draw>) {
        if self.forks.is_empty() {
            return draws.extend(positions.map(|number| Draw { stream: self.root, number }));
        }
        let mut walk = Walk::new(self, positions.start / self.turn_len);
        let mut skipped = positions.start % self.turn_len;
        let mut wanted = positions.end - positions.start;
        while wanted > 0 {
            let (stream, turn) = walk.next_turn();
            let (first, len) =
                (turn * self.turn_len + skipped, wanted.min(self.turn_len - skipped));
            draws.extend((first..first + len).map(|number| Draw { stream, number }));
            (skipped, wanted) = (0, wanted - len);
        }
    }
}

/// Goes through turns without dividing.
struct Walk<'a> {
    schedule: &'a Schedule,
    /// For a stream, the turns that it has had. For a fork, the remainder of [`Fork::deal`].
    nodes: SmallVec<[u64; 8]>,
}

impl<'a> Walk<'a> {
    fn new(schedule: &'a Schedule, turns: u64) -> Self {
        let mut nodes = smallvec![0; schedule.streams + schedule.forks.len()];
        nodes[schedule.root] = turns;
        for (fork, node) in schedule.forks.iter().zip(schedule.streams..nodes.len()).rev() {
            let (left, remainder) = fork.deal(nodes[node]);
            (nodes[fork.left], nodes[fork.right]) = (left, nodes[node] - left);
            nodes[node] = remainder;
        }
        Self { schedule, nodes }
    }

    fn turns(&self) -> impl Iterator<Item = u64> {
        self.nodes[..self.schedule.streams].iter().copied()
    }

    /// The stream whose turn is next, and how many it has had before.
    #[inline]
    fn next_turn(&mut self) -> (usize, u64) {
        let Schedule { streams, forks, root, .. } = self.schedule;
        let mut node = *root;
        while let Some(fork) = node.checked_sub(*streams).map(|fork| &forks[fork]) {
            let dealt = self.nodes[node] + 2 * fork.left_weight;
            let is_left = dealt >= 2 * fork.weight;
            self.nodes[node] = dealt - if is_left { 2 * fork.weight } else { 0 };
            node = if is_left { fork.left } else { fork.right };
        }
        self.nodes[node] += 1;
        (node, self.nodes[node] - 1)
    }
}
