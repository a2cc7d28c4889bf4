//! Reads some samples of uncompressed shards by their byte ranges.

use std::ops::Range;

use bytes::Bytes;

use super::Gathered;
use crate::error::{Error, Flaw, Interrupt, Result};
use crate::format::ShardInfo;
use crate::layout::{self, WORD, checksums};
use crate::source::{SourceFile, ranges};

/// Samples of a shard that has an open table, or is a slice.
pub struct Wanted<'a> {
    pub info: ShardInfo<'a>,
    pub file: &'a SourceFile,
    /// Ascending.
    pub runs: Vec<Range<u32>>,
}

/// Where the wanted samples are.
#[derive(Default)]
struct Located {
    /// For each run, the bytes of the file that hold it.
    spans: Vec<Range<u64>>,
    /// For each sample, where it ends once the spans are joined.
    ends: Vec<usize>,
    /// For each run, if the shard has them.
    checksums: Vec<Bytes>,
}

/// It takes two round trips: one for the samples' offsets and checksums, and one for their records.
pub fn read_records(all: &[Wanted], interrupt: Interrupt) -> Result<Vec<Gathered>> {
    let tables = read_each(all, all.iter().map(Wanted::table_ranges), interrupt)?;
    let located = all.iter().zip(tables).map(|(wanted, table)| wanted.locate(table));
    let located = located.collect::<Result<Vec<_>>>()?;
    let spans = read_each(all, located.iter().map(|each| each.spans.clone()), interrupt)?;
    let parts = all.iter().zip(located).zip(spans);
    parts.map(|((wanted, located), spans)| wanted.gather(located, &spans)).collect()
}

/// Reads a list of ranges from each file, all together.
fn read_each(
    all: &[Wanted],
    lists: impl Iterator<Item = Vec<Range<u64>>>,
    interrupt: Interrupt,
) -> Result<Vec<Vec<Bytes>>> {
    let (mut joined, mut counts) = (Vec::new(), Vec::new());
    for (wanted, list) in all.iter().zip(lists) {
        counts.push(list.len());
        joined.extend(list.into_iter().map(|range| (wanted.file, range)));
    }
    let mut read = ranges::read(&joined, interrupt)?.into_iter();
    Ok(counts.into_iter().map(|count| read.by_ref().take(count).collect()).collect())
}

impl Wanted<'_> {
    /// Without any hash, a shard's own header is all that shows it to be the one in the index.
    fn checks_header(&self) -> bool {
        self.info.checksum_seed.is_none() && self.info.raw.hash.is_none()
    }

    /// The offsets of each run, and then what they are checked by.
    fn table_ranges(&self) -> Vec<Range<u64>> {
        let samples = self.info.samples;
        let of_runs = |place: &dyn Fn(u32) -> Range<u64>| {
            Vec::from_iter(
                self.runs.iter().map(|run| place(run.start).start..place(run.end - 1).end),
            )
        };
        if self.info.part.is_some() {
            Vec::new()
        } else if self.checks_header() {
            let [count, end] = layout::header_ranges(samples);
            [vec![count], of_runs(&layout::pointer), vec![end]].concat()
        } else if self.info.checksum_seed.is_some() {
            [of_runs(&layout::pointer), of_runs(&|index| checksums::place(samples, index))].concat()
        } else {
            of_runs(&layout::pointer)
        }
    }

    /// `table` is what was read from [`Self::table_ranges`].
    fn locate(&self, mut table: Vec<Bytes>) -> Result<Located> {
        let (samples, size) = (self.info.samples, self.info.raw.bytes as usize);
        if let Some(part) = self.info.part {
            return self.file.check_holds(&part.span).map(|()| self.locate_rows(part.span.start));
        } else if self.checks_header() {
            let [count, end] = [table.remove(0), table.remove(self.runs.len())]
                .map(|word| u32::from_le(bytemuck::pod_read_unaligned(&word)) as usize);
            layout::check_header(count, end, samples, size)
                .map_err(|flaw| Error::corrupt(&self.file.path, flaw))?;
        }
        let mut found =
            Located { checksums: table.split_off(self.runs.len()), ..Located::default() };
        for (run, offsets) in self.runs.iter().zip(table) {
            let pointers = offsets.windows(2 * WORD).step_by(WORD);
            for (index, pointer) in run.clone().zip(pointers) {
                let record = layout::follow(pointer, samples, size);
                let record = record.map_err(|flaw| self.flawed(index, flaw))?;
                found.ends.push(found.ends.last().unwrap_or(&0) + record.len());
                let (start, end) = (record.start as u64, record.end as u64);
                match found.spans.last_mut() {
                    Some(span) if index > run.start => span.end = end,
                    // Runs that overlap could add up to many times the file's size.
                    Some(span) if start < span.end => {
                        return Err(self.flawed(index, "it begins inside an earlier one".into()));
                    }
                    _ => found.spans.push(start..end),
                }
            }
        }
        Ok(found)
    }

    fn locate_rows(&self, start: u64) -> Located {
        let row_bytes = self.info.raw.bytes / u64::from(self.info.samples);
        let place = |index: u32| start + u64::from(index) * row_bytes;
        let rows = self.runs.iter().map(Range::len).sum();
        Located {
            spans: self.runs.iter().map(|run| place(run.start)..place(run.end)).collect(),
            ends: (1..=rows).map(|count| count * row_bytes as usize).collect(),
            checksums: Vec::new(),
        }
    }

    fn gather(&self, located: Located, spans: &[Bytes]) -> Result<Gathered> {
        let Located { ends, checksums, .. } = located;
        let mut gathered = Gathered::with_room(*ends.last().unwrap_or(&0), ends.len())?;
        spans.iter().for_each(|span| gathered.bytes.extend_from_slice(span));
        if let Some(seed) = self.info.checksum_seed {
            let indices = self.runs.iter().flat_map(Range::clone);
            let stored = checksums.iter().flat_map(|run| run.chunks(WORD));
            let mut start = 0;
            for ((index, stored), &end) in indices.zip(stored).zip(&ends) {
                let record = &gathered.bytes[std::mem::replace(&mut start, end)..end];
                seed.check(index, record, stored).map_err(|flaw| self.flawed(index, flaw))?;
            }
        }
        Ok(Gathered { ends, ..gathered })
    }

    fn flawed(&self, index: u32, flaw: Flaw) -> Error {
        Error::corrupt(&self.file.path, format_args!("at its sample {index}, {flaw}"))
    }
}
