//! Some of a shard's samples, and how they are stored without the others.
//!
//! The bytes of such an *extract* are the samples' records back to back, and then a table with the
//! index and the end of each, as two `u32`, in order of index.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use crate::format::ShardInfo;
use crate::sys::mapping::Bytes;

pub(super) const ROW_BYTES: usize = 2 * size_of::<u32>();

pub struct Subset {
    /// Ascending, each once.
    pub indices: Vec<u32>,
    /// A hash of the indices.
    pub id: u128,
}

impl Subset {
    pub fn new(indices: impl IntoIterator<Item = u32>) -> Self {
        let mut indices = Vec::from_iter(indices);
        indices.sort_unstable();
        indices.dedup();
        Self { id: xxh3_128(bytemuck::cast_slice(&indices)), indices }
    }

    /// About how large its extract is.
    pub fn expected_bytes(&self, shard: ShardInfo) -> u64 {
        let sample_bytes = shard.raw.bytes.div_ceil(shard.samples.into());
        sample_bytes.saturating_add(ROW_BYTES as u64).saturating_mul(self.indices.len() as u64)
    }

    /// The index and the record of each sample, in an extract that this process has just made.
    pub(super) fn records<'a>(&self, extract: &'a [u8]) -> impl Iterator<Item = (u32, &'a [u8])> {
        let table = &extract[extract.len() - self.indices.len() * ROW_BYTES..];
        table.chunks(ROW_BYTES).scan(0, |start, row| {
            let [index, end] = bytemuck::pod_read_unaligned::<[u32; 2]>(row).map(u32::from_le);
            Some((index, &extract[std::mem::replace(start, end as usize)..end as usize]))
        })
    }

    /// Appends the table to its `records`, which end at `ends`. `None` if they are too large.
    pub(super) fn append_table(&self, mut records: Vec<u8>, ends: &[usize]) -> Option<Vec<u8>> {
        records.try_reserve_exact(ends.len() * ROW_BYTES).ok()?;
        for (&index, &end) in self.indices.iter().zip(ends) {
            records.extend([index, u32::try_from(end).ok()?].map(u32::to_le_bytes).as_flattened());
        }
        records.shrink_to_fit();
        Some(records)
    }
}

/// Where the table is in an extract of `count` samples.
pub(super) fn table(extract: &Bytes, count: usize) -> Range<usize> {
    extract.size().saturating_sub(count * ROW_BYTES)..extract.size()
}

/// Where sample `index` is in an extract of `count` samples. `None` if it is absent or damaged.
pub(super) fn find_record(extract: &Bytes, count: usize, index: u32) -> Option<Range<usize>> {
    let table = extract.size().checked_sub(count * ROW_BYTES)?;
    let cell = |row, column| extract.u32_at(table + row * ROW_BYTES + column * ROW_BYTES / 2);
    let mut rows = 0..count;
    while rows.len() > 1 {
        let middle = rows.start.midpoint(rows.end);
        match cell(middle, 0)? <= index as usize {
            true => rows.start = middle,
            false => rows.end = middle,
        }
    }
    let start = rows.start.checked_sub(1).map_or(Some(0), |previous| cell(previous, 1))?;
    let end = cell(rows.start, 1)?;
    (cell(rows.start, 0)? == index as usize && start <= end && end <= table).then_some(start..end)
}
