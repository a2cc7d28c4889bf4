//! Builds one shard in memory.

use crate::error::Flaw;
use crate::io::compression::Compression;
use crate::io::hash::Algorithm;
use crate::layout::schema::Schema;
use crate::layout::{WORD, checksums, table_bytes};

const MAX_SHARD_BYTES: usize = u32::MAX as usize;

/// What the index says about one file.
pub struct FileRecord {
    pub bytes: usize,
    pub hashes: Vec<(&'static str, String)>,
}

pub struct Finished {
    /// The file is these two.
    pub head: Vec<u8>,
    pub samples: Vec<u8>,
    pub raw: FileRecord,
    pub compressed: Option<FileRecord>,
}

pub struct ShardBuilder {
    schema: Schema,
    config: Vec<u8>,
    size_limit: usize,
    adds_checksums: bool,
    samples: Vec<u8>,
    ends: Vec<u32>,
}

impl ShardBuilder {
    /// `samples` is memory to use again, because fresh pages cost more than the copy into them.
    pub fn new(
        schema: Schema,
        config: Vec<u8>,
        size_limit: Option<usize>,
        adds_checksums: bool,
        mut samples: Vec<u8>,
    ) -> Self {
        let size_limit = size_limit.unwrap_or(MAX_SHARD_BYTES).min(MAX_SHARD_BYTES);
        samples.clear();
        Self { schema, config, size_limit, adds_checksums, samples, ends: Vec::new() }
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    pub fn samples(&self) -> usize {
        self.ends.len()
    }

    /// Before compression.
    pub fn bytes(&self) -> usize {
        self.bytes_with(self.samples(), self.samples.len())
    }

    /// Adds a sample of one value per column, each in two pieces, or returns `false` if the shard
    /// is too full for it.
    /// An empty shard takes a sample of any size that the format can hold.
    pub fn push(&mut self, values: &[[&[u8]; 2]]) -> std::result::Result<bool, Flaw> {
        assert_eq!(values.len(), self.schema.len());
        let mut bytes = 0;
        let lens = values.iter().map(|[head, rest]| head.len() + rest.len());
        for (column, found) in self.schema.iter().zip(lens.clone()) {
            match column.fixed_bytes {
                Some(size) if size != found => {
                    let name = &column.name;
                    return Err(format!("column {name:?} needs {size} bytes, not {found}"));
                }
                Some(size) => bytes += size,
                None => bytes += WORD + found,
            }
        }
        if self.bytes_with(1, bytes) > MAX_SHARD_BYTES {
            return Err(format!("it has {bytes} bytes, and an MDS shard is below 4 GiB"));
        }
        let grown = self.bytes_with(self.samples() + 1, self.samples.len() + bytes);
        if self.samples() > 0 && grown > self.size_limit {
            return Ok(false);
        }
        for (column, len) in self.schema.iter().zip(lens) {
            if column.fixed_bytes.is_none() {
                self.samples.extend((len as u32).to_le_bytes());
            }
        }
        values.iter().flatten().for_each(|value| self.samples.extend_from_slice(value));
        self.ends.push(self.samples.len() as u32);
        Ok(true)
    }

    pub fn finish(
        self,
        compression: Option<Compression>,
        hashes: &[Algorithm],
    ) -> std::io::Result<Finished> {
        let start = (self.bytes() - self.samples.len()) as u32;
        let words = [self.ends.len() as u32, start].into_iter();
        let words = words.chain(self.ends.iter().map(|end| start + end));
        let mut head: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
        let seed = (self.checksum_bytes(self.samples(), self.samples.len()) > 0).then(|| {
            let bounds = [0].iter().chain(&self.ends).zip(&self.ends);
            let records = bounds.map(|(&start, &end)| &self.samples[start as usize..end as usize]);
            checksums::write(records, &mut head)
        });
        head.extend(self.config);
        let mut samples = self.samples;

        let record = |pieces: &[&[u8]]| {
            let hash = |algorithm: &Algorithm| {
                let mut hasher = algorithm.hasher();
                pieces.iter().for_each(|piece| hasher.update(piece));
                (algorithm.name(), hasher.finish_hex())
            };
            let bytes = pieces.iter().map(|piece| piece.len()).sum();
            FileRecord { bytes, hashes: hashes.iter().map(hash).collect() }
        };
        let (mut raw, mut compressed) = (record(&[&head, &samples]), None);
        raw.hashes.extend(seed.map(|seed| (checksums::SEED_NAME, seed.to_hex())));
        if let Some(method) = compression {
            samples.splice(0..0, head);
            head = method.compress(&samples)?;
            samples.clear();
            compressed = Some(record(&[&head]));
        }
        Ok(Finished { head, samples, raw, compressed })
    }

    /// The size of a shard whose `samples` hold `bytes` together.
    fn bytes_with(&self, samples: usize, bytes: usize) -> usize {
        table_bytes(samples as u32)
            + self.checksum_bytes(samples, bytes)
            + self.config.len()
            + bytes
    }

    fn checksum_bytes(&self, samples: usize, bytes: usize) -> usize {
        if self.adds_checksums { checksums::bytes_for(samples, bytes) } else { 0 }
    }
}
