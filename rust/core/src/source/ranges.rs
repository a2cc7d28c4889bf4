//! Reads several ranges with few requests, and judges whether that beats reading everything.

use std::ops::Range;

use bytes::Bytes;

use super::file::LONG_RANGE_BYTES;
use super::{Source, SourceFile};
use crate::error::{Interrupt, Result};

/// Reading a whole shard takes about this many requests too.
const FREE_REQUESTS: u64 = 4;
/// A gap between two ranges is read with them if it costs less than this share of a request.
const GAP_DIVISOR: u64 = 8;

/// How many bytes could be read for the cost of one more request.
fn request_bytes(source: &dyn Source) -> u64 {
    match (source.is_mounted(), source.takes_small_reads()) {
        (true, _) => 16 << 10,
        (false, true) => 256 << 10,
        (false, false) => 4 << 20,
    }
}

pub type FileRange<'a> = (&'a SourceFile, Range<u64>);

/// Whether reading these ascending ranges of the file costs less than reading `whole_bytes` of it.
pub fn is_cheaper(
    file: &SourceFile,
    ranges: impl IntoIterator<Item = Range<u64>>,
    whole_bytes: u64,
) -> bool {
    let (merged, _) = merge(ranges.into_iter().map(|range| (file, range)));
    let lengths = merged.iter().map(|(_, range)| range.end.saturating_sub(range.start));
    let requests = (merged.len() as u64).saturating_sub(FREE_REQUESTS);
    let cost = lengths.fold(requests * request_bytes(&*file.source), u64::saturating_add);
    file.version.has_ranges && cost < whole_bytes
}

/// Reads ranges of one source's files together, with one request for those that follow closely.
pub fn read(ranges: &[FileRange], interrupt: Interrupt) -> Result<Vec<Bytes>> {
    let Some((first, _)) = ranges.first() else { return Ok(Vec::new()) };
    ranges.iter().try_for_each(|(file, range)| file.check_holds(range))?;
    let (merged, places) = merge(ranges.iter().cloned());
    let is_short = |(_, range): &FileRange| range.end - range.start < LONG_RANGE_BYTES;
    let short = Vec::from_iter(merged.iter().filter(|range| is_short(range)).cloned());
    let mut short = first.source.read_ranges(&short, interrupt)?.into_iter();
    let take = |whole @ (file, range): &FileRange| match is_short(whole) {
        true => Ok(short.next().expect("each short range was read").into()),
        false => file.read_range(range.clone(), interrupt).map(Bytes::from),
    };
    let read = merged.iter().map(take).collect::<Result<Vec<_>>>()?;
    let cut = |((_, range), at): (&FileRange, usize)| {
        let start = merged[at].1.start;
        read[at].slice((range.start - start) as usize..(range.end - start) as usize)
    };
    Ok(ranges.iter().zip(places).map(cut).collect())
}

/// The ranges to ask for, and which of them holds each of the given ones.
fn merge<'a>(ranges: impl Iterator<Item = FileRange<'a>>) -> (Vec<FileRange<'a>>, Vec<usize>) {
    let (mut merged, mut places) = (Vec::<FileRange>::new(), Vec::new());
    for (file, range) in ranges {
        let gap = request_bytes(&*file.source) / GAP_DIVISOR;
        match merged.last_mut() {
            Some((last, span))
                if last.name == file.name
                    && (span.start..span.end.saturating_add(gap)).contains(&range.start) =>
            {
                span.end = span.end.max(range.end);
            }
            _ => merged.push((file, range)),
        }
        places.push(merged.len() - 1);
    }
    (merged, places)
}
