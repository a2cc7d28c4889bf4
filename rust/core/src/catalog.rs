//! The shards of all of a dataset's streams, numbered as one list.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Kind, Result};
use crate::format::mds::Mds;
use crate::format::{FileInfo, Format, Listing, ShardInfo};
use crate::hash::Algorithm;
use crate::order::{Pick, Selection};
use crate::schema::Schema;
use crate::source::{SourceFile, Version};

const MAX_INDEX_BYTES: u64 = 2 << 30;
/// Keeps the products in the order's arithmetic within their types.
const MAX_SAMPLES: u64 = 1 << 52;
/// A content hash reads this many bytes from the middle and the end of this many shards.
/// Checkpoints store it.
const PROBE_BYTES: u64 = 2048;
const PROBED_SHARDS: usize = 16;

pub struct Catalog {
    pub schemas: Vec<Schema>,
    pub streams: Vec<Stream>,
    /// Whether an uncompressed shard is hashed before use. A compressed one always is.
    pub hashes_raw_files: bool,
    samples: u64,
}

pub struct Stream {
    directory: PathBuf,
    format: &'static dyn Format,
    pub listing: Listing,
    pub whole: Arc<Selection>,
    first_id: u64,
    first_shard: u32,
    first_schema: u32,
    index_version: Version,
    /// Of the index's bytes.
    index_hash: u64,
}

impl Catalog {
    pub fn open(directories: &[PathBuf], validate_hash: Option<Algorithm>) -> Result<Self> {
        let (mut schemas, mut streams) = (Vec::new(), Vec::new());
        let (mut first_id, mut first_shard) = (0, 0);
        for directory in directories {
            let format = &Mds;
            let path = directory.join(format.index_name());
            let index = find_index(&path)?;
            let (mut listing, index_hash) =
                index.read_hashing(|text| format.list(&path, text, validate_hash))?;
            let whole = Arc::new(Selection::whole(first_shard, listing.sizes()));
            let first_schema = schemas.len() as u32;
            schemas.append(&mut listing.schemas);
            let next = (first_id + whole.samples(), first_shard + listing.shard_count() as u32);
            if next.0 > MAX_SAMPLES {
                return Err(Error::config("a dataset can have at most 2^52 samples"));
            }
            streams.push(Stream {
                directory: directory.clone(),
                format,
                listing,
                whole,
                first_id,
                first_shard,
                first_schema,
                index_version: index.version,
                index_hash,
            });
            (first_id, first_shard) = next;
        }
        Ok(Self { schemas, streams, hashes_raw_files: validate_hash.is_some(), samples: first_id })
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        let bytes: u64 = self.streams.iter().map(|stream| stream.listing.raw_bytes).sum();
        bytes.div_ceil(self.samples.max(1)).max(1)
    }

    pub fn has_compression(&self) -> bool {
        self.streams.iter().any(|stream| stream.listing.has_compression)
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
        self.stream_of(shard).directory.join(file.name)
    }

    /// The file that holds a shard, and whether it is compressed.
    pub fn find(&self, number: u32) -> Result<(SourceFile, bool)> {
        let info = self.shard(number);
        let find = |file| SourceFile::find_listed(&self.path_of(number, file), file);
        match find(info.stored()) {
            // MosaicML's caches keep only the decompressed file. Beside the original it may be stale.
            Err(error) if error.kind == Kind::NotFound && info.compressed.is_some() => {
                Ok((find(info.raw).map_err(|_| error)?, false))
            }
            found => Ok((found?, info.compressed.is_some())),
        }
    }

    /// A hash of a little of a stream's stored bytes: two datasets can have the same index.
    pub fn content_hash(&self, stream: usize) -> Result<u64> {
        let Stream { listing, first_shard, .. } = &self.streams[stream];
        let (shards, mut hasher) = (listing.shard_count(), Xxh3::new());
        let probes = shards.min(PROBED_SHARDS);
        for probe in 0..probes {
            let shard = probe * (shards - 1) / (probes - 1).max(1);
            let (file, _) = self.find(first_shard + shard as u32)?;
            for end in [file.version.bytes / 2, file.version.bytes] {
                hasher.update(&file.read_range(end.saturating_sub(PROBE_BYTES)..end)?);
            }
        }
        Ok(hasher.digest())
    }

    /// A hash of each stream's index.
    pub fn index_hashes(&self) -> Vec<u64> {
        self.streams.iter().map(|stream| stream.index_hash).collect()
    }

    /// Checks that the indexes on disk are still the ones with these hashes.
    pub fn check_unchanged(&self, index_hashes: &[u64]) -> Result<()> {
        for (stream, &expected) in self.streams.iter().zip(index_hashes) {
            let path = stream.directory.join(stream.format.index_name());
            let index = find_index(&path)?;
            let is_same = stream.index_hash == expected
                && (index.version == stream.index_version
                    || index.read_hashing(|_| Ok(()))?.1 == expected);
            if !is_same {
                let path = path.display();
                let problem = format_args!("{path} has changed: build a new dataset to read it");
                return Err(Error::new(Kind::Usage, problem));
            }
        }
        Ok(())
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

fn find_index(path: &Path) -> Result<SourceFile> {
    let source = SourceFile::find(path)?;
    if source.version.bytes > MAX_INDEX_BYTES {
        let problem = format_args!("{} is above the limit of 2 GiB for an index", path.display());
        return Err(Error::config(problem));
    }
    Ok(source)
}
