//! Facts about a whole stream that take only a little of each shard to find.

use xxhash_rust::xxh3::Xxh3;

use super::stream_files::ShardFile;
use super::{Catalog, Stream};
use crate::error::{Error, Interrupt, Result};
use crate::layout;
use crate::parallel;

/// A content hash reads this many bytes from the middle and the end of this many shards.
/// Checkpoints store it.
const PROBE_BYTES: u64 = 2048;
const PROBED_SHARDS: usize = 16;
const TABLES_AT_ONCE: usize = 256;

impl Catalog {
    /// The length of each of a stream's arrays, if its format stores them apart.
    pub fn lengths(&self, stream: usize, interrupt: Interrupt) -> Result<Option<Vec<u32>>> {
        let Stream { listing, first_shard, files, .. } = &self.streams[stream];
        let numbers = Vec::from_iter(*first_shard..first_shard + listing.shard_count() as u32);
        let lengths = |&number: &u32, interrupt: Interrupt| {
            let stored = self.find(number, interrupt)?;
            self.task(number, &stored, interrupt)
                .map_or(Ok(None), |task| listing.format.lengths(&task))
        };
        // Most formats have none, which the first shard shows.
        let first = numbers.first().filter(|&&number| self.shard(number).part.is_some());
        if first.map_or(Ok(None), |number| lengths(number, interrupt))?.is_none() {
            return Ok(None);
        }
        let threads = if files.source.is_mounted() { 1 } else { parallel::REQUESTS };
        let all: Option<Vec<_>> =
            parallel::map(&numbers, threads, interrupt, lengths)?.into_iter().collect();
        Ok(all.map(|shards| shards.concat()))
    }

    /// A hash of a little of a stream's stored bytes: two datasets can have the same index.
    pub fn content_hash(&self, stream: usize, interrupt: Interrupt) -> Result<u64> {
        let Stream { listing, first_shard, files, .. } = &self.streams[stream];
        let shards = listing.shard_count();
        let probes = shards.min(PROBED_SHARDS);
        let number = |probe| first_shard + (probe * (shards - 1) / (probes - 1).max(1)) as u32;
        let found = self.find_all(&Vec::from_iter((0..probes).map(number)), true, interrupt);
        let found = found.into_iter().collect::<Result<Vec<_>>>()?;
        let mut ranges = Vec::new();
        for ShardFile { file, .. } in &found {
            let ends = [file.version.bytes / 2, file.version.bytes];
            ranges.extend(ends.map(|end| (file, end.saturating_sub(PROBE_BYTES)..end)));
        }
        let mut hasher = Xxh3::new();
        files.source.read_ranges(&ranges, interrupt)?.iter().for_each(|bytes| hasher.update(bytes));
        Ok(hasher.digest())
    }

    /// The stored size of each of a stream's samples, from the shards' tables alone. `None` unless
    /// the shards are uncompressed and alike.
    pub fn record_sizes(&self, stream: usize, interrupt: Interrupt) -> Result<Option<Vec<u32>>> {
        let Stream { listing, first_shard, files, .. } = &self.streams[stream];
        let numbers = Vec::from_iter(*first_shard..first_shard + listing.shard_count() as u32);
        let is_alike = |&n: &u32| self.shard(n).schema == self.shard(*first_shard).schema;
        let has_table = |&n: &u32| self.shard(n).has_open_table();
        if !numbers.iter().all(|n| has_table(n) && is_alike(n)) {
            return Ok(None);
        }
        let mut sizes = Vec::new();
        for numbers in numbers.chunks(TABLES_AT_ONCE) {
            let found: Vec<_> =
                self.find_all(numbers, true, interrupt).into_iter().collect::<Result<_>>()?;
            if found.iter().any(|stored| !stored.file.version.has_ranges) {
                return Ok(None);
            }
            let infos = numbers.iter().map(|&number| self.shard(number)).zip(&found);
            let table = |samples: u32| 0..layout::pointer(samples - 1).end;
            let ranges: Vec<_> = infos.clone().map(|(i, s)| (&s.file, table(i.samples))).collect();
            for (table, (info, stored)) in
                files.source.read_ranges(&ranges, interrupt)?.iter().zip(infos)
            {
                for pointer in (0..info.samples).map(layout::pointer) {
                    let pointer = &table[pointer.start as usize..pointer.end as usize];
                    let record = layout::follow(pointer, info.samples, info.raw.bytes as usize);
                    sizes.push(
                        record.map_err(|flaw| Error::corrupt(&stored.file.path, flaw))?.len()
                            as u32,
                    );
                }
            }
        }
        Ok(Some(sizes))
    }
}
