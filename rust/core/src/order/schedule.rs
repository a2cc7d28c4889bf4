//! Which stream each position reads.
//!
//! The streams are the leaves of a Huffman tree, and each branch divides its turns between its two
//! sides as evenly as their weights allow. Apportioning among all streams at once would bring those
//! of equal weight in bursts. In a *chained* schedule, a branch gives its left side all its turns
//! first, and the tree keeps the streams in their order.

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
    /// Nodes are numbered through the streams and then the branches, each after its two sides.
    branches: Vec<Branch>,
    root: usize,
    /// The positions that a stream gets in one turn.
    pub(super) turn_len: u64,
    pub(super) is_chained: bool,
}

struct Branch {
    left: usize,
    right: usize,
    left_weight: u64,
    weight: u64,
}

impl Branch {
    /// How many of `turns` go left, and how near the next one is to that, out of twice the weight.
    /// In a chain, the second number is how many turns the branch has had of its weight.
    fn divide(&self, turns: u64, is_chained: bool) -> (u64, u64) {
        if is_chained {
            let (rounds, rest) = (turns / self.weight, turns % self.weight);
            return (rounds * self.left_weight + rest.min(self.left_weight), rest);
        }
        let weight = u128::from(self.weight);
        let scaled = 2 * u128::from(turns) * u128::from(self.left_weight) + weight;
        ((scaled / (2 * weight)) as u64, (scaled % (2 * weight)) as u64)
    }

    /// Whether the next turn goes left. It moves on the `remainder` that [`Self::divide`] gave.
    #[inline]
    fn take_turn(&self, remainder: &mut u64, is_chained: bool) -> bool {
        if is_chained {
            let next = if *remainder + 1 == self.weight { 0 } else { *remainder + 1 };
            return std::mem::replace(remainder, next) < self.left_weight;
        }
        let scaled = *remainder + 2 * self.left_weight;
        let is_left = scaled >= 2 * self.weight;
        *remainder = scaled - if is_left { 2 * self.weight } else { 0 };
        is_left
    }
}

impl Schedule {
    /// The weights sum to less than 2⁶¹. After that many turns, each stream has had its weight.
    pub fn new(weights: &[u64], turn_len: u64, is_chained: bool) -> Self {
        let weighted = weights.iter().copied().zip(0..).filter(|&(weight, _)| weight > 0);
        // The two trees of least priority are joined next. A chain is joined from its end.
        let priority = |weight, first| if is_chained { u64::MAX - first as u64 } else { weight };
        let leaves = weighted.map(|(weight, n)| Reverse((priority(weight, n), n, weight)));
        let mut trees: BinaryHeap<_> = leaves.collect();
        let (mut branches, mut root) = (Vec::new(), 0);
        while let Some(Reverse((_, right, right_weight))) = trees.pop() {
            root = right;
            if let Some(Reverse((_, left, left_weight))) = trees.pop() {
                let (weight, node) = (left_weight + right_weight, weights.len() + branches.len());
                trees.push(Reverse((priority(weight, left), node, weight)));
                branches.push(Branch { left, right, left_weight, weight });
            }
        }
        Self { streams: weights.len(), branches, root, turn_len, is_chained }
    }

    /// Whether neighbouring positions go to different streams.
    pub(super) fn is_mixing(&self) -> bool {
        !self.branches.is_empty() && self.turn_len == 1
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
        if self.branches.is_empty() {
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
    /// For a stream, the turns that it has had. For a branch, the remainder of [`Branch::divide`].
    nodes: SmallVec<[u64; 8]>,
}

impl<'a> Walk<'a> {
    fn new(schedule: &'a Schedule, turns: u64) -> Self {
        let mut nodes = smallvec![0; schedule.streams + schedule.branches.len()];
        nodes[schedule.root] = turns;
        for (branch, node) in schedule.branches.iter().zip(schedule.streams..nodes.len()).rev() {
            let (left, remainder) = branch.divide(nodes[node], schedule.is_chained);
            (nodes[branch.left], nodes[branch.right]) = (left, nodes[node] - left);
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
        let Schedule { streams, branches, root, is_chained, .. } = self.schedule;
        let mut node = *root;
        while let Some(branch) = node.checked_sub(*streams).map(|branch| &branches[branch]) {
            let is_left = branch.take_turn(&mut self.nodes[node], *is_chained);
            node = if is_left { branch.left } else { branch.right };
        }
        self.nodes[node] += 1;
        (node, self.nodes[node] - 1)
    }
}
