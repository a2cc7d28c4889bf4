//! MosaicML's MDS format.
//!
//! A shard is `u32 n | u32 offsets[n + 1] | config JSON | samples`. A sample is a `u32` length for
//! each column of variable size, then every value.

mod encoding;
mod index;
mod writer;

use std::io::Read;
use std::ops::Range;
use std::path::Path;

pub use encoding::{array_header, column};
pub use writer::{FileRecord, ShardBuilder};

use super::{Flaw, Format, Listing};
use crate::hash::Algorithm;
use crate::schema::{ArrayType, Dtype, Schema};
use crate::sys::mapping::Bytes;

const WORD: usize = size_of::<u32>();

pub struct Mds;

fn offset_at(index: u32) -> usize {
    WORD * (1 + index as usize)
}

fn header_bytes(samples: u32) -> usize {
    offset_at(samples) + WORD
}

impl Format for Mds {
    fn index_name(&self) -> &'static str {
        "index.json"
    }

    fn list(
        &self,
        path: &Path,
        index: &mut dyn Read,
        hash: Option<Algorithm>,
    ) -> crate::Result<Listing> {
        index::parse(path, index, hash)
    }

    fn check(&self, shard: &Bytes, samples: u32) -> Result<(), Flaw> {
        let stored = shard.u32_at(0).unwrap_or(0);
        if stored != samples as usize {
            return Err(format!("it holds {stored} samples, but the index says {samples}"));
        }
        let (end, size) = (shard.u32_at(offset_at(samples)).unwrap_or(0), shard.size());
        if end != size {
            return Err(format!("its samples end at byte {end}, but it has {size} bytes"));
        }
        Ok(())
    }

    fn prefetch(&self, shard: &Bytes, index: u32) {
        shard.prefetch(offset_at(index));
    }

    fn record(&self, shard: &Bytes, samples: u32, index: u32) -> Result<Range<usize>, Flaw> {
        let pointer: [u8; 2 * WORD] = shard.array(offset_at(index)).unwrap_or_default();
        self.follow(&pointer, samples, shard.size())
    }

    fn pointer(&self, index: u32) -> Range<u64> {
        offset_at(index) as u64..(offset_at(index) + 2 * WORD) as u64
    }

    #[inline]
    fn follow(&self, pointer: &[u8], samples: u32, bytes: usize) -> Result<Range<usize>, Flaw> {
        let offsets: [u32; 2] = bytemuck::pod_read_unaligned(pointer);
        let [start, end] = offsets.map(|offset| u32::from_le(offset) as usize);
        if start < header_bytes(samples) || start > end || end > bytes {
            return Err(format!("the sample's offsets, {start} to {end}, are impossible"));
        }
        Ok(start..end)
    }

    fn split(
        &self,
        shard: &Bytes,
        record: Range<usize>,
        schema: &Schema,
        values: &mut Vec<Range<usize>>,
    ) -> Result<(), Flaw> {
        let variable = schema.iter().filter(|column| column.fixed_bytes.is_none()).count();
        let (mut length_at, mut at) = (record.start, record.start + WORD * variable);
        for column in schema {
            let len = column.fixed_bytes.unwrap_or_else(|| {
                length_at += WORD;
                shard.u32_at(length_at - WORD).unwrap_or(0)
            });
            values.push(at..at + len);
            at += len;
        }
        if at != record.end {
            let (needed, found) = (at - record.start, record.len());
            return Err(format!("the sample has {found} bytes, but its columns need {needed}"));
        }
        Ok(())
    }

    fn array(
        &self,
        shard: &Bytes,
        value: &mut Range<usize>,
        dtype: Option<Dtype>,
    ) -> Result<ArrayType, Flaw> {
        encoding::read_array_header(shard, value, dtype)
            .filter(|array| array.bytes() == Some(value.len()))
            .ok_or_else(|| "an array's type and shape do not match its size".into())
    }
}
