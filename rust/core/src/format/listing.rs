//! What an index says, in a few dozen bytes per shard.

use xxhash_rust::xxh3::Xxh3;

use crate::compression::Compression;
use crate::hash::Algorithm;
use crate::schema::Schema;

#[derive(Clone, Copy)]
pub struct ShardInfo<'a> {
    pub samples: u32,
    /// An index into the schemas of its listing or catalog.
    pub schema: u32,
    pub raw: FileInfo<'a>,
    pub compressed: Option<(Compression, FileInfo<'a>)>,
}

impl<'a> ShardInfo<'a> {
    /// The file that the writer stored.
    pub fn stored(&self) -> FileInfo<'a> {
        self.compressed.map_or(self.raw, |(_, file)| file)
    }
}

#[derive(Clone, Copy)]
pub struct FileInfo<'a> {
    /// Relative to the dataset's directory, and never outside it.
    pub name: &'a str,
    pub bytes: u64,
    /// The hash to check when the file is read whole, in hex.
    pub hash: Option<(Algorithm, &'a str)>,
}

#[derive(Default)]
pub struct Listing {
    pub schemas: Vec<Schema>,
    /// Only those that hold a sample.
    shards: Vec<Packed>,
    /// Each shard's names and hashes, back to back.
    text: String,
    pub raw_bytes: u64,
    pub largest_raw_bytes: u64,
    pub has_compression: bool,
    pub lacks_hashes: bool,
    digest: Xxh3,
}

struct Packed {
    samples: u32,
    schema: u32,
    compression: Option<Compression>,
    /// The rest is for the raw file and then the compressed one.
    bytes: [u64; 2],
    algorithms: [Option<Algorithm>; 2],
    /// Where each name and hash ends in the text, which is smaller than its index.
    text_ends: [[u32; 2]; 2],
}

impl Listing {
    pub fn push(&mut self, shard: ShardInfo) {
        let absent = FileInfo { name: "", bytes: 0, hash: None };
        let files = [shard.raw, shard.compressed.map_or(absent, |(_, file)| file)];
        let mut append = |text| {
            self.text.push_str(text);
            self.text.len() as u32
        };
        self.shards.push(Packed {
            samples: shard.samples,
            schema: shard.schema,
            compression: shard.compressed.map(|(compression, _)| compression),
            bytes: files.map(|file| file.bytes),
            algorithms: files.map(|file| file.hash.map(|(algorithm, _)| algorithm)),
            text_ends: files.map(|f| [f.name, f.hash.map_or("", |(_, hex)| hex)].map(&mut append)),
        });
        self.raw_bytes += shard.raw.bytes;
        self.largest_raw_bytes = self.largest_raw_bytes.max(shard.raw.bytes);
        self.lacks_hashes |= shard.stored().hash.is_none();
        self.has_compression |= shard.compressed.is_some();
        self.describe(&shard.samples.to_le_bytes());
        self.describe(&shard.raw.bytes.to_le_bytes());
    }

    /// Adds to the digest something that the index says of the data's content.
    pub fn describe(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    /// The same for the same data, whatever its files are called. Checkpoints store it.
    pub fn digest(&self) -> u64 {
        self.digest.digest()
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn sizes(&self) -> impl Iterator<Item = u32> {
        self.shards.iter().map(|shard| shard.samples)
    }

    pub fn shard(&self, number: usize) -> ShardInfo<'_> {
        let Packed { samples, schema, compression, bytes, algorithms, text_ends } =
            self.shards[number];
        let mut start =
            number.checked_sub(1).map_or(0, |before| self.shards[before].text_ends[1][1]);
        let [raw, compressed] = [0, 1].map(|file| {
            let [name, hex] = text_ends[file]
                .map(|end| &self.text[std::mem::replace(&mut start, end) as usize..end as usize]);
            FileInfo { name, bytes: bytes[file], hash: algorithms[file].map(|found| (found, hex)) }
        });
        ShardInfo { samples, schema, raw, compressed: compression.map(|kind| (kind, compressed)) }
    }
}
