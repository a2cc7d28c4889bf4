//! The shards of all of a dataset's streams, numbered as one list.

use std::path::{Path, PathBuf};

use crate::error::{Error, Kind, Result};
use crate::format::mds::Mds;
use crate::format::{FileInfo, Format, ShardInfo};
use crate::hash::Algorithm;
use crate::order::Pick;
use crate::schema::Schema;
use crate::source::{SourceFile, Version};

const MAX_INDEX_BYTES: u64 = 2 << 30;
/// Keeps the products in the order's arithmetic within their types.
const MAX_SAMPLES: u64 = 1 << 56;

pub struct Catalog {
    pub schemas: Vec<Schema>,
    pub shards: Vec<ShardInfo>,
    /// Whether an uncompressed shard is hashed before use. A compressed one always is.
    pub hashes_raw_files: bool,
    streams: Vec<Stream>,
    /// The id of each shard's first sample, then the total.
    starts: Vec<u64>,
}

struct Stream {
    directory: PathBuf,
    format: &'static dyn Format,
    end_shard: usize,
    index_version: Version,
    index_hash: u64,
}

impl Catalog {
    pub fn open(directories: &[PathBuf], validate_hash: Option<Algorithm>) -> Result<Self> {
        let (mut schemas, mut shards, mut streams) = (Vec::new(), Vec::new(), Vec::new());
        for directory in directories {
            let format = &Mds;
            let path = directory.join(format.index_name());
            let (index, index_version) = read_index(&path)?;
            let listing = format.list(&path, &index, validate_hash)?;
            if listing.shards.is_empty() {
                return Err(Error::config(format_args!("{} lists no samples", path.display())));
            }
            let renumbered = |shard: ShardInfo| ShardInfo {
                schema: shard.schema + schemas.len() as u32,
                ..shard
            };
            shards.extend(listing.shards.into_iter().map(renumbered));
            schemas.extend(listing.schemas);
            streams.push(Stream {
                directory: directory.clone(),
                format,
                end_shard: shards.len(),
                index_version,
                index_hash: xxhash_rust::xxh3::xxh3_64(&index),
            });
        }
        let ends = shards.iter().scan(0, |end, shard| {
            *end += u64::from(shard.samples);
            Some(*end)
        });
        let starts = [0].into_iter().chain(ends).collect();
        let hashes_raw_files = validate_hash.is_some();
        let catalog = Self { schemas, shards, hashes_raw_files, streams, starts };
        if !(1..=MAX_SAMPLES).contains(&catalog.samples()) {
            return Err(Error::config("a dataset needs between 1 and 2^56 samples"));
        }
        Ok(catalog)
    }

    pub fn samples(&self) -> u64 {
        self.starts[self.shards.len()]
    }

    /// Each stream's samples per shard.
    pub fn sizes(&self) -> Vec<Vec<u32>> {
        let mut start = 0;
        let sizes = |stream: &Stream| {
            let shards =
                &self.shards[std::mem::replace(&mut start, stream.end_shard)..stream.end_shard];
            shards.iter().map(|shard| shard.samples).collect()
        };
        self.streams.iter().map(sizes).collect()
    }

    pub fn mean_sample_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.raw.bytes).sum::<u64>().div_ceil(self.samples())
    }

    pub fn has_compression(&self) -> bool {
        self.shards.iter().any(|shard| shard.compressed.is_some())
    }

    pub fn id_of(&self, pick: Pick) -> u64 {
        self.starts[pick.shard as usize] + u64::from(pick.index)
    }

    /// The sample with this id. A negative one counts from the end.
    pub fn pick(&self, id: i128) -> Result<Pick> {
        let samples = i128::from(self.samples());
        if !(-samples..samples).contains(&id) {
            let problem = format_args!("there is no sample {id}: the dataset has {samples}");
            return Err(Error::new(Kind::OutOfRange, problem));
        }
        let id = id.rem_euclid(samples) as u64;
        let shard = self.starts.partition_point(|&start| start <= id) - 1;
        Ok(Pick { shard: shard as u32, index: (id - self.starts[shard]) as u32 })
    }

    /// Adds to an error which sample was being read.
    pub fn blame(&self, pick: Pick, error: Error) -> Error {
        let (id, index) = (self.id_of(pick), pick.index);
        error.during(format_args!("cannot read sample {id} (number {index} in its shard)"))
    }

    pub fn format_of(&self, shard: u32) -> &'static dyn Format {
        self.stream_of(shard).format
    }

    pub fn path_of(&self, shard: u32, file: &FileInfo) -> PathBuf {
        self.stream_of(shard).directory.join(&*file.name)
    }

    /// A hash of each stream's index.
    pub fn index_hashes(&self) -> Vec<u64> {
        self.streams.iter().map(|stream| stream.index_hash).collect()
    }

    /// Checks that the indexes on disk are still the ones with these hashes.
    pub fn check_unchanged(&self, index_hashes: &[u64]) -> Result<()> {
        for (stream, &expected) in self.streams.iter().zip(index_hashes) {
            let path = stream.directory.join(stream.format.index_name());
            let is_same = stream.index_hash == expected
                && (SourceFile::find(&path)?.version == stream.index_version
                    || xxhash_rust::xxh3::xxh3_64(&read_index(&path)?.0) == expected);
            if !is_same {
                let path = path.display();
                let problem = format_args!("{path} has changed: build a new dataset to read it");
                return Err(Error::new(Kind::Usage, problem));
            }
        }
        Ok(())
    }

    fn stream_of(&self, shard: u32) -> &Stream {
        &self.streams[self.streams.partition_point(|stream| stream.end_shard <= shard as usize)]
    }
}

fn read_index(path: &Path) -> Result<(Vec<u8>, Version)> {
    let source = SourceFile::find(path)?;
    if source.version.bytes > MAX_INDEX_BYTES {
        let problem = format_args!("{} is above the limit of 2 GiB for an index", path.display());
        return Err(Error::config(problem));
    }
    Ok((source.read_all()?, source.version))
}
