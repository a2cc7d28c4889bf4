//! The shards of all of a dataset's streams, numbered as one list.

mod index;
mod partial_reads;
pub mod stream_files;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::catalog::stream_files::{Caching, ShardFile, StreamFiles, StreamSpec};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::{Listing, Progress, ShardInfo, Task};
use crate::layout::Layout;
use crate::layout::schema::Schema;
use crate::order::{Pick, Selection, Sizes};
use crate::parallel;
use crate::source::{FileInfo, Source};
use crate::storage::cache::Cache;

/// Keeps the products in the order's arithmetic within their types.
const MAX_SAMPLES: u64 = 1 << 52;
/// The cache must hold the shard that is being read, and the next.
const LEAST_CACHED_SHARDS: u64 = 2;

pub struct Catalog {
    /// The columns of shards that are ready to read, which may be fewer than those stored.
    pub schemas: Vec<Schema>,
    /// For each schema.
    pub layouts: Vec<Layout>,
    pub streams: Vec<Stream>,
    /// Present if any stream goes through the cache.
    pub cache: Option<Cache>,
    pub samples: u64,
    is_checked_before_use: AtomicBool,
}

pub struct Stream {
    pub files: StreamFiles,
    pub listing: Listing,
    /// All of its samples.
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

    /// Whether its shards may go to the job's pool.
    pub fn needs_pool(&self) -> bool {
        self.listing.needs_decoding
            && self.files.caching != Caching::Always
            && !self.is_read_singly()
    }

    /// The index in the listing of the catalog's shard of that number.
    pub fn index_of(&self, shard: u32) -> usize {
        (shard - self.first_shard) as usize
    }

    fn log_choice(&self, spec: &StreamSpec) {
        let split = spec.options.split.as_ref();
        log::info!(
            "opened {}: format {}, {}, {} files, {} samples",
            self.files.source.root().display(),
            self.listing.format.name(),
            split.map_or("no split".into(), |(name, _)| format!("split {name:?}")),
            self.file_count(),
            self.whole.samples(),
        );
    }

    /// One file can be several shards in a row, and one shard can be many files.
    fn file_count(&self) -> usize {
        let (mut count, mut previous) = (0, None);
        for info in (0..self.listing.shard_count()).map(|index| self.listing.shard(index)) {
            if previous.replace(info.stored().name) != Some(info.stored().name) {
                count += info.part.map_or(1, |part| part.files.len().max(1));
            }
        }
        count
    }
}

impl Catalog {
    pub fn open(
        specs: &[StreamSpec],
        cache_limit_bytes: Option<u64>,
        progress: &Progress,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let (mut cachings, mut roots) = (Vec::new(), Vec::new());
        for spec in specs {
            let (caching, root) = spec.caching()?;
            cachings.push((spec, caching));
            let sources = spec.options.split.iter().map(|(_, parent)| parent).chain([&spec.source]);
            roots.extend(sources.filter_map(|source| Some((source.identity(), root.clone()?))));
        }
        let cache = (!roots.is_empty()).then(|| Cache::new(roots, cache_limit_bytes));
        let threads = threads_for(specs.iter().map(|spec| &spec.source));
        let opened =
            parallel::map(&cachings, threads, interrupt, |&(spec, caching), interrupt| {
                StreamFiles::open(spec, caching, cache.as_ref(), progress, interrupt)
            })?;

        let (mut schemas, mut layouts, mut streams) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_id, mut first_shard) = (0, 0);
        for (spec, (files, listing)) in specs.iter().zip(opened) {
            let samples = listing.sizes().map(u64::from).sum::<u64>();
            let sample_bytes = listing.raw_bytes.div_ceil(samples.max(1));
            let sizes = Sizes { sample_bytes, grain_bytes: listing.grain_bytes() };
            let whole = Arc::new(Selection::whole(first_shard, listing.sizes(), sizes));
            let first_schema = schemas.len() as u32;
            schemas.extend_from_slice(&listing.schemas);
            layouts.extend_from_slice(&listing.layouts);
            let next = (first_id + whole.samples(), first_shard + listing.shard_count() as u32);
            if next.0 > MAX_SAMPLES {
                return Err(Error::config("a dataset can have at most 2^52 samples"));
            }
            let stream = Stream { files, listing, whole, first_id, first_shard, first_schema };
            // A worker's copy of the dataset would only say it again.
            if spec.built_on.is_none() {
                stream.log_choice(spec);
            }
            streams.push(stream);
            (first_id, first_shard) = next;
        }
        let is_checked_before_use = AtomicBool::new(false);
        let catalog =
            Self { schemas, layouts, streams, cache, samples: first_id, is_checked_before_use };
        catalog.check_cache_budget().map(|()| catalog)
    }

    /// Makes every later pass check each shard before it hands over a sample of it.
    pub fn check_before_use(&self) {
        self.is_checked_before_use.store(true, Relaxed);
    }

    pub fn is_checked_before_use(&self) -> bool {
        self.is_checked_before_use.load(Relaxed)
    }

    fn check_cache_budget(&self) -> Result<()> {
        let cached = self.streams.iter().filter(|stream| stream.files.caching == Caching::Always);
        let listings = cached.map(|stream| &stream.listing);
        let shards = listings.clone().map(|listing| listing.shard_count() as u64).sum::<u64>();
        let (Some(cache), Some(largest)) =
            (&self.cache, listings.map(|l| l.largest_raw_bytes).max())
        else {
            return Ok(());
        };
        let shards = shards.min(LEAST_CACHED_SHARDS);
        cache.check_budget(shards, shards.saturating_mul(largest))
    }

    pub fn raw_bytes(&self) -> u64 {
        self.streams.iter().map(|stream| stream.listing.raw_bytes).fold(0, u64::saturating_add)
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        self.raw_bytes().div_ceil(self.samples.max(1)).max(1)
    }

    /// Whether any shard may go to the job's pool.
    pub fn needs_pool(&self) -> bool {
        self.streams.iter().any(Stream::needs_pool)
    }

    pub fn shard(&self, number: u32) -> ShardInfo<'_> {
        let stream = self.stream_of(number);
        let shard = stream.listing.shard(stream.index_of(number));
        ShardInfo { schema: stream.first_schema + shard.schema, ..shard }
    }

    pub fn id_of(&self, pick: Pick) -> u64 {
        let stream = self.stream_of(pick.shard);
        let shard = stream.index_of(pick.shard);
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

    /// What the format needs to rewrite the shard. `None` if the shard is a whole file.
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

    pub fn path_of(&self, shard: u32, file: FileInfo) -> PathBuf {
        self.files_of(shard).source.root().join(file.name)
    }

    pub fn files_of(&self, shard: u32) -> &StreamFiles {
        &self.stream_of(shard).files
    }

    /// The file of a shard that will be read whole, and so checked against any hash that it has.
    pub fn find(&self, number: u32, interrupt: Interrupt) -> Result<ShardFile> {
        self.find_all(&[number], true, interrupt).remove(0)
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
            let indices = Vec::from_iter(numbers.iter().map(|&number| stream.index_of(number)));
            stream.files.find_all(&indices, &stream.listing, will_hash, interrupt)
        };
        stream.map(find).unwrap_or_default()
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

/// One for each remote source, to overlap the round trips.
fn threads_for<'a>(sources: impl Iterator<Item = &'a Arc<dyn Source>>) -> usize {
    sources.filter(|source| !source.is_mounted()).count().min(parallel::REQUESTS)
}

/// The sample at `index` among those of all the selections. A negative one counts from the end.
pub fn pick_among<'a>(
    mut selections: impl Iterator<Item = &'a Selection> + Clone,
    index: i128,
) -> Result<Pick> {
    let samples = i128::from(selections.clone().map(Selection::samples).sum::<u64>());
    let mut rest =
        u64::try_from(if index < 0 { index + samples } else { index }).unwrap_or(u64::MAX);
    let found =
        selections.find(|s| rest.checked_sub(s.samples()).map(|after| rest = after).is_none());
    found.map(|selection| selection.pick(rest)).ok_or_else(|| {
        let problem = format_args!("there is no sample {index}: the dataset has {samples}");
        Error::new(Kind::OutOfRange, problem)
    })
}
