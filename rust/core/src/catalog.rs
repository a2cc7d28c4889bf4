//! The shards of all of a dataset's streams, numbered as one list.

use std::path::PathBuf;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::cache::Cache;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::format::mds::Mds;
use crate::format::{FileInfo, Format, Listing, ShardInfo};
use crate::hash::Algorithm;
use crate::order::{Pick, Selection};
use crate::origin::{Origin, Place, Staging, Stored};
use crate::parallel;
use crate::schema::Schema;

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
    pub schemas: Vec<Schema>,
    pub streams: Vec<Stream>,
    /// Whether an uncompressed shard is hashed before use. A compressed one always is.
    pub hashes_raw_files: bool,
    /// If a stream is staged.
    pub cache: Option<Cache>,
    samples: u64,
}

pub struct Stream {
    pub origin: Origin,
    format: &'static dyn Format,
    pub listing: Listing,
    pub whole: Arc<Selection>,
    first_id: u64,
    first_shard: u32,
    first_schema: u32,
}

impl Stream {
    pub fn mean_sample_bytes(&self) -> u64 {
        self.listing.raw_bytes.div_ceil(self.whole.samples().max(1))
    }
}

impl Catalog {
    pub fn open(
        places: &[Place],
        validate_hash: Option<Algorithm>,
        cache_limit_bytes: Option<u64>,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let (mut staged, mut roots) = (Vec::new(), Vec::new());
        for place in places {
            let (staging, root) = place.staging()?;
            staged.push((place, staging));
            roots.extend(root.map(|root| (place.source.identity(), root)));
        }
        let cache = (!roots.is_empty()).then(|| Cache::new(roots, cache_limit_bytes));
        let format = &Mds;
        let is_remote = |(place, _): &(&Place, _)| !place.source.is_mounted();
        let opened =
            parallel::map(&staged, is_remote, interrupt, |&(place, staging), interrupt| {
                let (name, cache) = (format.index_name(), cache.as_ref());
                let path = place.source.root().join(name);
                Origin::open(place, staging, cache, name, interrupt, |text| {
                    format.list(&path, text, validate_hash)
                })
            })?;

        let (mut schemas, mut streams) = (Vec::new(), Vec::new());
        let (mut first_id, mut first_shard) = (0, 0);
        for (origin, mut listing) in opened {
            let whole = Arc::new(Selection::whole(first_shard, listing.sizes()));
            let first_schema = schemas.len() as u32;
            schemas.append(&mut listing.schemas);
            let next = (first_id + whole.samples(), first_shard + listing.shard_count() as u32);
            if next.0 > MAX_SAMPLES {
                return Err(Error::config("a dataset can have at most 2^52 samples"));
            }
            streams.push(Stream {
                origin,
                format,
                listing,
                whole,
                first_id,
                first_shard,
                first_schema,
            });
            (first_id, first_shard) = next;
        }
        let hashes_raw_files = validate_hash.is_some();
        let catalog = Self { schemas, streams, hashes_raw_files, cache, samples: first_id };
        catalog.check_cache_room().map(|()| catalog)
    }

    fn check_cache_room(&self) -> Result<()> {
        let staged = self.streams.iter().filter(|stream| stream.origin.staging == Staging::Always);
        let listings = staged.map(|stream| &stream.listing);
        let shards = listings.clone().map(|listing| listing.shard_count() as u64).sum::<u64>();
        let (Some(cache), Some(largest)) =
            (&self.cache, listings.map(|l| l.largest_raw_bytes).max())
        else {
            return Ok(());
        };
        let shards = shards.min(LEAST_CACHED_SHARDS);
        cache.check_room(shards, shards * largest)
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        let bytes: u64 = self.streams.iter().map(|stream| stream.listing.raw_bytes).sum();
        bytes.div_ceil(self.samples.max(1)).max(1)
    }

    /// Whether any shard may go to the job's pool.
    pub fn needs_pool(&self) -> bool {
        self.streams
            .iter()
            .any(|s| s.listing.has_compression && s.origin.staging != Staging::Always)
    }

    pub fn shard(&self, number: u32) -> ShardInfo<'_> {
        let stream = self.stream_of(number);
        let shard = stream.listing.shard((number - stream.first_shard) as usize);
        ShardInfo { schema: stream.first_schema + shard.schema, ..shard }
    }

    pub fn id_of(&self, pick: Pick) -> u64 {
        let stream = self.stream_of(pick.shard);
        let shard = (pick.shard - stream.first_shard) as usize;
        stream.first_id + stream.whole.start_of(shard) + u64::from(pick.index)
    }

    /// The sample with this id. A negative one counts from the end.
    pub fn pick(&self, id: i128) -> Result<Pick> {
        pick_among(self.streams.iter().map(|stream| &*stream.whole), id)
    }

    /// Adds to an error which sample was being read.
    pub fn blame(&self, pick: Pick, error: Error) -> Error {
        let (id, index) = (self.id_of(pick), pick.index);
        error.during(format_args!("cannot read sample {id} (number {index} in its shard)"))
    }

    pub fn format_of(&self, shard: u32) -> &'static dyn Format {
        self.stream_of(shard).format
    }

    pub fn path_of(&self, shard: u32, file: FileInfo) -> PathBuf {
        self.origin_of(shard).source.root().join(file.name)
    }

    pub fn origin_of(&self, shard: u32) -> &Origin {
        &self.stream_of(shard).origin
    }

    /// The files that hold some shards of one stream. See [`Origin::find_all`].
    pub fn find_all(
        &self,
        numbers: &[u32],
        will_hash: bool,
        interrupt: Interrupt,
    ) -> Vec<Result<Stored>> {
        let shards: Vec<_> = numbers.iter().map(|&number| (number, self.shard(number))).collect();
        let origin = numbers.first().map(|&number| self.origin_of(number));
        origin.map(|origin| origin.find_all(&shards, will_hash, interrupt)).unwrap_or_default()
    }

    /// A hash of a little of a stream's stored bytes: two datasets can have the same index.
    pub fn content_hash(&self, stream: usize, interrupt: Interrupt) -> Result<u64> {
        let Stream { listing, first_shard, origin, .. } = &self.streams[stream];
        let shards = listing.shard_count();
        let probes = shards.min(PROBED_SHARDS);
        let number = |probe| first_shard + (probe * (shards - 1) / (probes - 1).max(1)) as u32;
        let found = self.find_all(&Vec::from_iter((0..probes).map(number)), true, interrupt);
        let found = found.into_iter().collect::<Result<Vec<_>>>()?;
        let mut ranges = Vec::new();
        for Stored { file, .. } in &found {
            let ends = [file.version.bytes / 2, file.version.bytes];
            ranges.extend(ends.map(|end| (file, end.saturating_sub(PROBE_BYTES)..end)));
        }
        let mut hasher = Xxh3::new();
        origin
            .source
            .read_ranges(&ranges, interrupt)?
            .iter()
            .for_each(|bytes| hasher.update(bytes));
        Ok(hasher.digest())
    }

    /// The stored size of each of a stream's samples, from the shards' tables alone. `None` unless
    /// the shards are uncompressed and alike.
    pub fn record_sizes(&self, stream: usize, interrupt: Interrupt) -> Result<Option<Vec<u32>>> {
        let Stream { listing, first_shard, origin, format, .. } = &self.streams[stream];
        let numbers = Vec::from_iter(*first_shard..first_shard + listing.shard_count() as u32);
        let is_alike = |&n: &u32| self.shard(n).schema == self.shard(*first_shard).schema;
        if listing.has_compression || !numbers.iter().all(is_alike) {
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
            let table = |samples: u32| 0..format.pointer(samples - 1).end;
            let ranges: Vec<_> = infos.clone().map(|(i, s)| (&s.file, table(i.samples))).collect();
            for (table, (info, stored)) in
                origin.source.read_ranges(&ranges, interrupt)?.iter().zip(infos)
            {
                for pointer in (0..info.samples).map(|index| format.pointer(index)) {
                    let pointer = &table[pointer.start as usize..pointer.end as usize];
                    let record = format.follow(pointer, info.samples, info.raw.bytes as usize);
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
        let is_remote = |stream: &Stream| !stream.origin.source.is_mounted();
        let check = |stream: &Stream, interrupt: Interrupt| {
            stream.origin.check_unchanged(stream.listing.lacks_hashes, interrupt)
        };
        parallel::map(&self.streams, is_remote, interrupt, check).map(drop)
    }

    pub fn stream_number(&self, shard: u32) -> usize {
        self.streams.partition_point(|stream| stream.first_shard <= shard) - 1
    }

    fn stream_of(&self, shard: u32) -> &Stream {
        &self.streams[self.stream_number(shard)]
    }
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
