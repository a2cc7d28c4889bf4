//! The samples of one stream that a dataset uses: all of them, or what is left after narrowing.
//!
//! A selection numbers its samples shard by shard, so the order treats it like a smaller stream.

use std::ops::Range;
use std::sync::Arc;

use super::permutation::{derive, permute, unpermute};
use super::{Grouping, Pick};

const PAGE_BYTES: u64 = 4096;

pub struct Selection {
    /// The number of the stream's first shard in its catalog.
    pub(super) first_shard: u32,
    /// The number of each shard's first sample, then the total.
    starts: Vec<u64>,
    shards_in_use: u64,
    sizes: Sizes,
    narrowing: Option<(Arc<Selection>, Narrowing)>,
    /// The order that the samples were asked for in, if it is not that of their numbers.
    pub(super) sequence: Option<Vec<u64>>,
    /// If its samples are groups, and its shards blocks.
    pub(super) grouping: Option<Box<Grouping>>,
}

/// What a stream's index says of its stored samples.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// On average, once decoded.
    pub sample_bytes: u64,
    /// The least of a shard that can be read without the rest.
    pub grain_bytes: u64,
}

/// How a sample's number here gives its number in the wider selection.
enum Narrowing {
    Strided {
        first: u64,
        step: u64,
    },
    Listed(Vec<u64>),
    /// Each shard is permuted, and a run of that is taken.
    Scattered {
        key: u64,
        firsts: Vec<u32>,
    },
}

impl Selection {
    pub fn whole(first_shard: u32, shard_lens: impl Iterator<Item = u32>, sizes: Sizes) -> Self {
        let ends = shard_lens.scan(0, |end, size| {
            *end += u64::from(size);
            Some(*end)
        });
        Self::new(first_shard, [0].into_iter().chain(ends).collect(), sizes, None)
    }

    pub(super) fn of_groups(grouping: Grouping, block_lens: Vec<u32>) -> Self {
        let groups = block_lens.iter().map(|&len| u64::from(len)).sum::<u64>();
        let sample_bytes = grouping.documents.bytes() / groups.max(1);
        let sizes = Sizes { sample_bytes, grain_bytes: u64::MAX };
        let blocks = Self::whole(grouping.documents.first_shard, block_lens.into_iter(), sizes);
        Self { grouping: Some(grouping.into()), ..blocks }
    }

    /// How many stored samples it covers.
    pub(super) fn documents(&self) -> u64 {
        self.grouping.as_ref().map_or(self, |grouping| &grouping.documents).samples()
    }

    fn new(
        first_shard: u32,
        starts: Vec<u64>,
        sizes: Sizes,
        narrowing: Option<(Arc<Self>, Narrowing)>,
    ) -> Self {
        let shards_in_use = starts.windows(2).filter(|pair| pair[0] < pair[1]).count() as u64;
        Self {
            first_shard,
            starts,
            shards_in_use,
            sizes,
            narrowing,
            sequence: None,
            grouping: None,
        }
    }

    fn narrowed(self: &Arc<Self>, starts: Vec<u64>, narrowing: Narrowing) -> Self {
        Self::new(self.first_shard, starts, self.sizes, Some((self.clone(), narrowing)))
    }

    /// Every `step`th sample of `range`, which lies within the selection.
    pub fn strided(self: &Arc<Self>, range: Range<u64>, step: u64) -> Self {
        if self.sequence.is_some() {
            return self.listed(range.step_by(step as usize).collect());
        }
        let before = |&start: &u64| start.min(range.end).saturating_sub(range.start).div_ceil(step);
        let starts = self.starts.iter().map(before).collect();
        self.narrowed(starts, Narrowing::Strided { first: range.start, step })
    }

    /// The samples at `indices`, which lie within the selection, in that order.
    pub fn listed(self: &Arc<Self>, mut indices: Vec<u64>) -> Self {
        indices.iter_mut().for_each(|index| *index = self.number_at(*index));
        let sequence = (!indices.is_sorted()).then(|| {
            let mut pairs: Vec<_> = indices.iter().copied().zip(0..).collect();
            pairs.sort_unstable();
            let mut sequence = vec![0; pairs.len()];
            for (number, (wider_number, index)) in pairs.into_iter().enumerate() {
                (indices[number], sequence[index]) = (wider_number, number as u64);
            }
            sequence
        });
        let before = |&start: &u64| indices.partition_point(|&number| number < start) as u64;
        let starts = self.starts.iter().map(before).collect();
        Self { sequence, ..self.narrowed(starts, Narrowing::Listed(indices)) }
    }

    /// One of the random parts with these `sizes`. They are disjoint, and each takes its share of
    /// every shard. Together they are no larger than the selection.
    pub fn part(self: &Arc<Self>, key: u64, sizes: &[u64], part: usize) -> Self {
        let mut rest = self.starts.clone();
        let mut starts = Vec::new();
        let mut firsts = vec![0; self.shards()];
        for (number, &size) in sizes[..=part].iter().enumerate() {
            let total = u128::from(rest[self.shards()].max(1));
            // Without the offset, a part with less than a sample per shard would be the same
            // shards for every key.
            let offset = u128::from(derive(key, u64::MAX - number as u64)) % total;
            let share = |&start: &u64| (u128::from(start) * u128::from(size) + offset) / total;
            starts = rest.iter().map(|start| share(start) as u64).collect();
            if number < part {
                rest.iter_mut().zip(&starts).for_each(|(rest, taken)| *rest -= taken);
                for (first, pair) in firsts.iter_mut().zip(starts.windows(2)) {
                    *first += (pair[1] - pair[0]) as u32;
                }
            }
        }
        self.narrowed(starts, Narrowing::Scattered { key, firsts })
    }

    pub fn samples(&self) -> u64 {
        self.starts[self.shards()]
    }

    pub fn shards_in_use(&self) -> u64 {
        self.shards_in_use
    }

    /// The samples in an average shard, and at least 1.
    pub(super) fn shard_len(&self) -> u64 {
        self.samples().div_ceil(self.shards_in_use.max(1)).max(1)
    }

    /// The size of an average sample or group, and at least 1.
    pub fn item_bytes(&self) -> u64 {
        self.sizes.sample_bytes.max(1)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.samples().saturating_mul(self.item_bytes())
    }

    pub fn grain_bytes(&self) -> u64 {
        self.sizes.grain_bytes
    }

    pub(super) fn shards(&self) -> usize {
        self.starts.len() - 1
    }

    /// The number of a shard's first sample.
    pub fn start_of(&self, shard: usize) -> u64 {
        self.starts[shard]
    }

    pub(super) fn size_of(&self, shard: usize) -> u64 {
        self.starts[shard + 1] - self.starts[shard]
    }

    /// The sample at `index`, which lies within the selection.
    pub fn pick(&self, index: u64) -> Pick {
        let number = self.number_at(index);
        let shard = self.starts.partition_point(|&start| start <= number) - 1;
        self.pick_in(shard, number - self.starts[shard], false)
    }

    /// The sample that has this `index` among those selected of a shard. With `is_near`, close
    /// indices give close samples even in a random part, as far as that can be done with no table.
    #[inline]
    pub(super) fn pick_in(&self, shard: usize, mut index: u64, mut is_near: bool) -> Pick {
        let mut selection = self;
        while let Some((wider, narrowing)) = &selection.narrowing {
            let number = selection.starts[shard] + index;
            index = match narrowing {
                Narrowing::Strided { first, step } => first + number * step - wider.starts[shard],
                Narrowing::Listed(numbers) => numbers[number as usize] - wider.starts[shard],
                Narrowing::Scattered { key, firsts } => {
                    let (key, first) = (derive(*key, shard as u64), u64::from(firsts[shard]));
                    let part = first..first + selection.size_of(shard);
                    scattered(key, wider.size_of(shard), part, index, is_near)
                }
            };
            // A narrower selection names samples by their indices here, so those must not change.
            (selection, is_near) = (wider, false);
        }
        Pick { shard: self.first_shard + shard as u32, index: index as u32 }
    }

    /// Whether the bytes around a sample are mostly of selected samples with nearby indices.
    pub(super) fn has_neighbours(&self, pick: Pick) -> bool {
        let (shard, mut selection) = ((pick.shard - self.first_shard) as usize, self);
        while let Some((wider, narrowing)) = &selection.narrowing {
            // See `pick_in`: only the narrowest random part keeps most of its samples in place.
            let is_in_place = std::ptr::eq(selection, self)
                && (wider.narrowing.is_some() || u64::from(pick.index) < self.size_of(shard));
            if matches!(narrowing, Narrowing::Scattered { .. }) && !is_in_place {
                return false;
            }
            selection = wider;
        }
        // Reading one sample reads its whole page anyway.
        let most_gap = 2 + PAGE_BYTES / self.item_bytes();
        self.size_of(shard) * most_gap >= selection.size_of(shard)
    }

    fn number_at(&self, index: u64) -> u64 {
        self.sequence.as_ref().map_or(index, |sequence| sequence[index as usize])
    }
}

/// Sample `index` of those that a permutation of `0..len` gives for `part`.
#[inline]
fn scattered(key: u64, len: u64, part: Range<u64>, index: u64, is_near: bool) -> u64 {
    let image = |index| permute(key, len, part.start + index);
    if !is_near {
        return image(index);
    } else if part.contains(&unpermute(key, len, index)) {
        return index;
    }
    // The part's samples below its size have kept their own indices. Following the permutation from
    // an index that is left over ends at a sample above, and no two end at the same.
    let images = std::iter::successors(Some(image(index)), |&sample| {
        (sample < part.end - part.start).then(|| image(sample))
    });
    images.last().unwrap_or(index)
}
