//! Builds one shard in memory.

use crate::compression::Compression;
use crate::format::Flaw;
use crate::format::layout::{WORD, table_bytes};
use crate::hash::Algorithm;
use crate::schema::Schema;

const MAX_SHARD_BYTES: usize = u32::MAX as usize;

/// What the index says about one file.
pub struct FileRecord {
    pub bytes: usize,
    pub hashes: Vec<(&'static str, String)>,
}

pub struct ShardBuilder {
    schema: Schema,
    config: Vec<u8>,
    size_limit: usize,
    samples: Vec<u8>,
    ends: Vec<u32>,
}

impl ShardBuilder {
    pub fn new(schema: Schema, config: Vec<u8>, size_limit: Option<usize>) -> Self {
        let size_limit = size_limit.unwrap_or(MAX_SHARD_BYTES).min(MAX_SHARD_BYTES);
        Self { schema, config, size_limit, samples: Vec::new(), ends: Vec::new() }
    }

    pub fn samples(&self) -> usize {
        self.ends.len()
    }

    /// Before compression.
    pub fn bytes(&self) -> usize {
        self.start() + self.samples.len()
    }

    /// Adds a sample of one value per column, or returns `false` if the shard is too full for it.
    /// An empty shard takes a sample of any size that the format can hold.
    pub fn push(&mut self, values: &[&[u8]]) -> std::result::Result<bool, Flaw> {
        assert_eq!(values.len(), self.schema.len());
        let mut bytes = 0;
        for (column, value) in self.schema.iter().zip(values) {
            match column.fixed_bytes {
                Some(size) if size != value.len() => {
                    let (name, found) = (&column.name, value.len());
                    return Err(format!("column {name:?} needs {size} bytes, not {found}"));
                }
                Some(size) => bytes += size,
                None => bytes += WORD + value.len(),
            }
        }
        if table_bytes(1) + self.config.len() + bytes > MAX_SHARD_BYTES {
            return Err(format!("it has {bytes} bytes, and an MDS shard is below 4 GiB"));
        }
        if self.samples() > 0 && self.bytes() + WORD + bytes > self.size_limit {
            return Ok(false);
        }
        for (column, value) in self.schema.iter().zip(values) {
            if column.fixed_bytes.is_none() {
                self.samples.extend((value.len() as u32).to_le_bytes());
            }
        }
        values.iter().for_each(|value| self.samples.extend_from_slice(value));
        self.ends.push(self.samples.len() as u32);
        Ok(true)
    }

    /// The bytes to store, and the records of the raw form and, if it is compressed, of that form.
    pub fn finish(
        self,
        compression: Option<Compression>,
        hashes: &[Algorithm],
    ) -> std::io::Result<(Vec<u8>, FileRecord, Option<FileRecord>)> {
        let start = self.start() as u32;
        let words = [self.ends.len() as u32, start].into_iter();
        let words = words.chain(self.ends.iter().map(|end| start + end));
        let header: Vec<u8> = words.flat_map(u32::to_le_bytes).chain(self.config).collect();
        let mut raw = self.samples;
        raw.splice(0..0, header);

        let record = |bytes: &[u8]| {
            let hash = |algorithm: &Algorithm| {
                let mut hasher = algorithm.hasher();
                hasher.update(bytes);
                (algorithm.name(), hasher.finish_hex())
            };
            FileRecord { bytes: bytes.len(), hashes: hashes.iter().map(hash).collect() }
        };
        let compressed = compression.map(|method| method.compress(&raw)).transpose()?;
        let records = (record(&raw), compressed.as_deref().map(record));
        Ok((compressed.unwrap_or(raw), records.0, records.1))
    }

    /// Where the first sample will be in the file.
    fn start(&self) -> usize {
        table_bytes(self.ends.len() as u32) + self.config.len()
    }
}
