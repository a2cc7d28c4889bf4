//! The shards of all of a dataset's streams, numbered as one list.

pub mod stream_files;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use xxhash_rust::xxh3::Xxh3;

use crate::catalog::stream_files::{Caching, ShardFile, StreamFiles, StreamSpec};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::{Listing, Progress, ShardInfo, Task};
use crate::layout;
use crate::layout::Layout;
use crate::layout::schema::Schema;
use crate::order::{Pick, Selection};
use crate::parallel;
use crate::source::{FileInfo, Source};
use crate::storage::cache::Cache;

/// Keeps the products in the order's arithmetic within their types.
const MAX_SAMPLES: u64 = 1 << 52;
/// A content hash reads this many bytes from the middle and the end of this many shards.
/// Checkpoints store it.
const PROBE_BYTES: u64 = 2048;
const PROBED_SHARDS: usize = 16;
const TABLES_AT_ONCE: usize = 256;
/// The one that is being read, and the next.
const LEAST_CACHED_SHARDS: u64 = 2;

pub struct Catalog {
    /// As they are in shards that are ready to read.
    pub schemas: Vec<Schema>,
    /// For each schema.
    pub layouts: Vec<Layout>,
    pub streams: Vec<Stream>,
    /// If a stream is staged.
    pub cache: Option<Cache>,
    pub samples: u64,
    is_checked_before_use: AtomicBool,
}

pub struct Stream {
    pub files: StreamFiles,
    pub listing: Listing,
    pub whole: Arc<Selection>,
    first_id: u64,
    first_shard: u32,
    first_schema: u32,
}

impl Stream {
    /// Whether each sample is read from its own file, when it is needed.
    pub fn is_read_singly(&self) -> bool {
        self.listing.format.has_file_per_sample() && self.files.caching == Caching::Never
    }

    /// Where the catalog's shard of that number is in the listing.
    pub fn place_of(&self, shard: u32) -> usize {
        (shard - self.first_shard) as usize
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        self.listing.raw_bytes.div_ceil(self.whole.samples().max(1))
    }
}

impl Catalog {
    pub fn open(
        places: &[StreamSpec],
        cache_limit_bytes: Option<u64>,
        progress: &Progress,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let (mut staged, mut roots) = (Vec::new(), Vec::new());
        for place in places {
            let (caching, root) = place.caching()?;
            staged.push((place, caching));
            let sources =
                place.options.split.iter().map(|(_, parent)| parent).chain([&place.source]);
            roots.extend(sources.filter_map(|source| Some((source.identity(), root.clone()?))));
        }
        let cache = (!roots.is_empty()).then(|| Cache::new(roots, cache_limit_bytes));
        let threads = threads_for(places.iter().map(|place| &place.source));
        let opened = parallel::map(&staged, threads, interrupt, |&(place, caching), interrupt| {
            StreamFiles::open(place, caching, cache.as_ref(), progress, interrupt)
        })?;

        let (mut schemas, mut layouts, mut streams) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_id, mut first_shard) = (0, 0);
        for (files, listing) in opened {
            let whole = Arc::new(Selection::whole(first_shard, listing.sizes()));
            let first_schema = schemas.len() as u32;
            schemas.extend_from_slice(&listing.schemas);
            layouts.extend_from_slice(&listing.layouts);
            let next = (first_id + whole.samples(), first_shard + listing.shard_count() as u32);
            if next.0 > MAX_SAMPLES {
                return Err(Error::config("a dataset can have at most 2^52 samples"));
            }
            streams.push(Stream { files, listing, whole, first_id, first_shard, first_schema });
            (first_id, first_shard) = next;
        }
        let is_checked_before_use = AtomicBool::new(false);
        let catalog =
            Self { schemas, layouts, streams, cache, samples: first_id, is_checked_before_use };
        catalog.check_cache_room().map(|()| catalog)
    }

    /// Makes every later pass check each shard before it hands over a sample of it.
    pub fn check_before_use(&self) {
        self.is_checked_before_use.store(true, Relaxed);
    }

    pub fn is_checked_before_use(&self) -> bool {
        self.is_checked_before_use.load(Relaxed)
    }

    fn check_cache_room(&self) -> Result<()> {
        let staged = self.streams.iter().filter(|stream| stream.files.caching == Caching::Always);
        let listings = staged.map(|stream| &stream.listing);
        let shards = listings.clone().map(|listing| listing.shard_count() as u64).sum::<u64>();
        let (Some(cache), Some(largest)) =
            (&self.cache, listings.map(|l| l.largest_raw_bytes).max())
        else {
            return Ok(());
        };
        let shards = shards.min(LEAST_CACHED_SHARDS);
        cache.check_room(shards, shards.saturating_mul(largest))
    }

    pub fn raw_bytes(&self) -> u64 {
        self.streams.iter().map(|stream| stream.listing.raw_bytes).fold(0, u64::saturating_add)
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        self.raw_bytes().div_ceil(self.samples.max(1)).max(1)
    }

    /// Whether any shard may go to the job's pool.
    pub fn needs_pool(&self) -> bool {
        let is_pooled = |s: &Stream| s.files.caching != Caching::Always && !s.is_read_singly();
        self.streams.iter().any(|s| s.listing.needs_decoding && is_pooled(s))
    }

    pub fn shard(&self, number: u32) -> ShardInfo<'_> {
        let stream = self.stream_of(number);
        let shard = stream.listing.shard(stream.place_of(number));
        ShardInfo { schema: stream.first_schema + shard.schema, ..shard }
    }

    pub fn id_of(&self, pick: Pick) -> u64 {
        let stream = self.stream_of(pick.shard);
        let shard = stream.place_of(pick.shard);
        stream.first_id + stream.whole.start_of(shard) + u64::from(pick.index)
    }

    /// The sample with this id. A negative one counts from the end.
    pub fn pick(&self, id: i128) -> Result<Pick> {
        pick_among(self.streams.iter().map(|stream| &*stream.whole), id)
    }

    /// Adds to an error which sample was being read.
    pub fn name_sample(&self, pick: Pick, error: Error) -> Error {
        let (id, index) = (self.id_of(pick), pick.index);
        error.during(format_args!("cannot read sample {id} (number {index} in its shard)"))
    }

    /// The error for a flaw in a sample of the shard that is stored at `path`.
    pub fn flawed(&self, pick: Pick, path: &Path, flaw: &str) -> Error {
        let Stream { listing, files, .. } = self.stream_of(pick.shard);
        match self.shard(pick.shard).part {
            Some(part) if listing.format.has_file_per_sample() => {
                let (name, _) = listing.file(part.files.start + pick.index);
                Error::corrupt(&files.source.root().join(name), flaw)
            }
            Some(part) if listing.format.has_rows() => {
                let row = part.first + u64::from(pick.index);
                Error::corrupt(path, format_args!("row {row}: {flaw}"))
            }
            _ => Error::corrupt(path, flaw),
        }
    }

    /// `None` unless the shard is a part.
    pub fn task<'a>(
        &'a self,
        number: u32,
        stored: &'a ShardFile,
        interrupt: Interrupt<'a>,
    ) -> Option<Task<'a>> {
        let Stream { listing, first_shard, .. } = self.stream_of(number);
        let info = listing.shard((number - first_shard) as usize);
        let (ShardFile { file, is_compressed }, part) = (stored, info.part?);
        let schema = &self.schemas[self.shard(number).schema as usize];
        let is_compressed = *is_compressed;
        Some(Task { listing, info, part, file, is_compressed, schema, chosen: None, interrupt })
    }

    /// The length of each of a stream's arrays, if its format stores them apart.
    pub fn lengths(&self, stream: usize, interrupt: Interrupt) -> Result<Option<Vec<u32>>> {
        let Stream { listing, first_shard, files, .. } = &self.streams[stream];
        let numbers = Vec::from_iter(*first_shard..first_shard + listing.shard_count() as u32);
        let lengths = |&number: &u32, interrupt: Interrupt| {
            let stored = self.find_all(&[number], true, interrupt).remove(0)?;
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

    pub fn path_of(&self, shard: u32, file: FileInfo) -> PathBuf {
        self.files_of(shard).source.root().join(file.name)
    }

    pub fn files_of(&self, shard: u32) -> &StreamFiles {
        &self.stream_of(shard).files
    }

    /// The files that hold some shards of one stream. See [`StreamFiles::find_all`].
    pub fn find_all(
        &self,
        numbers: &[u32],
        will_hash: bool,
        interrupt: Interrupt,
    ) -> Vec<Result<ShardFile>> {
        let stream = numbers.first().map(|&number| self.stream_of(number));
        let find = |stream: &Stream| {
            let places = Vec::from_iter(numbers.iter().map(|&number| stream.place_of(number)));
            stream.files.find_all(&places, &stream.listing, will_hash, interrupt)
        };
        stream.map(find).unwrap_or_default()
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

    /// Checks that every index is still the one that the dataset was built on.
    pub fn check_unchanged(&self, interrupt: Interrupt) -> Result<()> {
        let threads = threads_for(self.streams.iter().map(|stream| &stream.files.source));
        let check = |stream: &Stream, interrupt: Interrupt| {
            stream.files.check_unchanged(stream.listing.lacks_hashes, interrupt)
        };
        parallel::map(&self.streams, threads, interrupt, check).map(drop)
    }

    pub fn stream_number(&self, shard: u32) -> usize {
        self.streams.partition_point(|stream| stream.first_shard <= shard) - 1
    }

    pub fn stream_of(&self, shard: u32) -> &Stream {
        &self.streams[self.stream_number(shard)]
    }
}

/// To overlap the round trips.
fn threads_for<'a>(sources: impl Iterator<Item = &'a Arc<dyn Source>>) -> usize {
    sources.filter(|source| !source.is_mounted()).count().min(parallel::REQUESTS)
}

/// The sample at `place` among those of all the selections. A negative one counts from the end.
pub fn pick_among<'a>(
    mut selections: impl Iterator<Item = &'a Selection> + Clone,
    place: i128,
) -> Result<Pick> {
    let samples = i128::from(selections.clone().map(Selection::samples).sum::<u64>());
    let mut rest =
        u64::try_from(if place < 0 { place + samples } else { place }).unwrap_or(u64::MAX);
    let found =
        selections.find(|s| rest.checked_sub(s.samples()).map(|after| rest = after).is_none());
    found.map(|selection| selection.pick(rest)).ok_or_else(|| {
        let problem = format_args!("there is no sample {place}: the dataset has {samples}");
        Error::new(Kind::OutOfRange, problem)
    })
}
