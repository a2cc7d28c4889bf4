//! Where the values are in a shard that is ready to read. Nothing here copies one.

pub mod checksums;
pub mod header;
pub(crate) mod records;
pub mod schema;
pub mod tagged;

use std::ops::Range;

use header::{litdata, mds, npy};
pub use records::Records;
use schema::{ArrayType, Column, Framing, Schema};

use crate::error::Flaw;
use crate::sys::mapping::Bytes;

pub(crate) const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// A *table*, `u32 n | u32 offsets[n + 1]`, and later the samples. A sample is a `u32` length
    /// for each column of variable size, then every value.
    Mds,
    /// Like `Mds`, but with a length for every column.
    Chunk,
    /// Values of one column and one size, and nothing else.
    Rows,
    /// What [`Records`] writes.
    Records,
}

#[derive(Clone)]
pub struct Value {
    pub span: Range<usize>,
    /// Whether it is in the form of [`tagged`], and not that of its column.
    pub is_tagged: bool,
}

impl Layout {
    /// Checks that a shard's own header agrees with the index.
    pub fn check(self, shard: &Bytes, samples: u32) -> Result<(), Flaw> {
        let size = shard.size();
        match self {
            Self::Rows => check_end(size - size % samples as usize, size),
            Self::Records => check_end(records::end(shard, samples), size),
            Self::Mds | Self::Chunk => {
                let word = |range: Range<u64>| shard.u32_at(range.start as usize).unwrap_or(0);
                let [count, end] = header_ranges(samples).map(word);
                check_header(count, end, samples, size)
            }
        }
    }

    /// All the bytes that [`Layout::record`] reads to find samples.
    pub fn table(self, shard: &Bytes, samples: u32) -> Range<usize> {
        match self {
            Self::Mds | Self::Chunk => 0..table_bytes(samples),
            Self::Records => records::end_at(shard, samples, 0)..shard.size(),
            Self::Rows => 0..0,
        }
    }

    /// Where the table says where a sample is.
    #[inline]
    pub fn entry_at(self, shard: &Bytes, samples: u32, index: u32) -> Option<usize> {
        match self {
            Self::Mds | Self::Chunk => Some(offset_at(index)),
            Self::Records => Some(records::end_at(shard, samples, index)),
            Self::Rows => None,
        }
    }

    /// Asks the CPU to fetch what [`Layout::record`] will read.
    #[inline]
    pub fn prefetch(self, shard: &Bytes, samples: u32, index: u32) {
        self.entry_at(shard, samples, index).inspect(|&at| shard.prefetch(at));
    }

    /// Where a sample is. The range lies within the shard.
    #[inline]
    pub fn record(self, shard: &Bytes, samples: u32, index: u32) -> Result<Range<usize>, Flaw> {
        match self {
            Self::Mds | Self::Chunk => {
                let pointer: [u8; 2 * WORD] = shard.array(offset_at(index)).unwrap_or_default();
                follow(&pointer, samples, shard.size())
            }
            Self::Rows => {
                let len = shard.size() / samples as usize;
                Ok(index as usize * len..(index as usize + 1) * len)
            }
            Self::Records => records::record(shard, samples, index),
        }
    }

    /// Appends where each column's value is. The ranges lie within `record`, and one of a
    /// fixed-size column has that size unless it is tagged.
    #[inline]
    pub fn split(
        self,
        shard: &Bytes,
        record: Range<usize>,
        schema: &Schema,
        values: &mut Vec<Value>,
    ) -> Result<(), Flaw> {
        if self == Self::Records {
            return records::split(shard, record, schema, values);
        }
        let has_length = |column: &Column| self == Self::Chunk || column.fixed_bytes.is_none();
        let lengths = schema.iter().filter(|column| has_length(column)).count();
        let (mut length_at, mut at) = (record.start, record.start + WORD * lengths);
        for column in schema {
            length_at += WORD * usize::from(has_length(column));
            let len =
                column.fixed_bytes.unwrap_or_else(|| shard.u32_at(length_at - WORD).unwrap_or(0));
            values.push(Value { span: at..at + len, is_tagged: false });
            at += len;
        }
        if at != record.end {
            let (needed, found) = (at - record.start, record.len());
            return Err(format!("the sample has {found} bytes, but its columns need {needed}"));
        }
        Ok(())
    }
}

/// Reads the type of an array that states its own, and narrows `value` to exactly its elements.
pub fn array(shard: &Bytes, value: &mut Range<usize>, column: &Column) -> Result<ArrayType, Flaw> {
    let dtype = column.kind.dtype();
    let array = match column.framing {
        Framing::Bare => {
            dtype.map(|dtype| ArrayType { dtype, shape: [value.len() / dtype.bytes()][..].into() })
        }
        Framing::Mds => mds::read_header(shard, value, dtype),
        Framing::Npy => npy::read_header(shard, value),
        framing => litdata::read_header(shard, value, framing),
    };
    array
        .filter(|array| array.bytes() == Some(value.len()))
        .ok_or_else(|| "an array's type and shape do not match its size".into())
}

fn offset_at(index: u32) -> usize {
    WORD * (1 + index as usize)
}

pub(crate) fn table_bytes(samples: u32) -> usize {
    offset_at(samples) + WORD
}

/// Where a table has its number of samples, and the end of the last.
pub fn header_ranges(samples: u32) -> [Range<u64>; 2] {
    [0, offset_at(samples)].map(|at| at as u64..(at + WORD) as u64)
}

/// What [`Layout::check`] does, from the numbers at [`header_ranges`] alone.
pub fn check_header(count: usize, end: usize, samples: u32, size: usize) -> Result<(), Flaw> {
    if count != samples as usize {
        return Err(format!("it holds {count} samples, but the index says {samples}"));
    }
    check_end(end, size)
}

fn check_end(end: usize, size: usize) -> Result<(), Flaw> {
    if end != size {
        return Err(format!("its samples end at byte {end}, but it has {size} bytes"));
    }
    Ok(())
}

/// The bytes of a table that say where a sample is, for reading it without the rest.
pub fn pointer(index: u32) -> Range<u64> {
    offset_at(index) as u64..(offset_at(index) + 2 * WORD) as u64
}

/// What [`Layout::record`] would give, from those bytes alone.
#[inline]
pub fn follow(pointer: &[u8], samples: u32, shard_bytes: usize) -> Result<Range<usize>, Flaw> {
    let offsets: [u32; 2] = bytemuck::pod_read_unaligned(pointer);
    let [start, end] = offsets.map(|offset| u32::from_le(offset) as usize);
    if start < table_bytes(samples) || start > end || end > shard_bytes {
        return Err(format!("the sample's offsets, {start} to {end}, are impossible"));
    }
    Ok(start..end)
}
