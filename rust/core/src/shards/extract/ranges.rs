//! Reads single samples of uncompressed shards by their byte ranges.

use std::ops::Range;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Result};
use crate::layout;
use crate::source::SourceFile;

/// Ranges that are closer than this are read as one.
const GAP_BYTES: u64 = 32 << 10;

/// A shard's number, its file, and an index in it.
type Sample<'a> = (u32, &'a SourceFile, u32);

/// It takes two round trips: one for the samples' offsets, and one for their records.
pub fn read_records(
    samples: &[Sample],
    catalog: &Catalog,
    interrupt: Interrupt,
) -> Result<Vec<Vec<u8>>> {
    let pointers = samples.iter().map(|&(_, file, index)| (file, layout::pointer(index)));
    let pointers = read_merged(pointers.collect(), interrupt)?;
    let mut ranges = Vec::with_capacity(samples.len());
    for (&(number, file, _), pointer) in samples.iter().zip(&pointers) {
        let info = catalog.shard(number);
        let record = layout::follow(pointer, info.samples, info.raw.bytes as usize);
        let record = record.map_err(|flaw| Error::corrupt(&file.path, flaw))?;
        ranges.push((file, record.start as u64..record.end as u64));
    }
    read_merged(ranges, interrupt)
}

/// Reads ranges of one source's files, with one request for those that follow closely.
fn read_merged(
    ranges: Vec<(&SourceFile, Range<u64>)>,
    interrupt: Interrupt,
) -> Result<Vec<Vec<u8>>> {
    let (mut merged, mut merged_into) = (Vec::<(&SourceFile, Range<u64>)>::new(), Vec::new());
    for (file, range) in &ranges {
        match merged.last_mut() {
            Some((last, span))
                if last.name == file.name
                    && (span.start..span.end + GAP_BYTES).contains(&range.start) =>
            {
                span.end = span.end.max(range.end);
            }
            _ => merged.push((file, range.clone())),
        }
        merged_into.push(merged.len() - 1);
    }
    let Some((first, _)) = ranges.first() else { return Ok(Vec::new()) };
    let read = first.source.read_ranges(&merged, interrupt)?;
    let cut = |((_, range), at): (&(_, Range<u64>), usize)| {
        let start = (range.start - merged[at].1.start) as usize;
        read[at][start..][..(range.end - range.start) as usize].to_vec()
    };
    Ok(ranges.iter().zip(merged_into).map(cut).collect())
}
