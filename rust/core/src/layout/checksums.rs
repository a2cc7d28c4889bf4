//! The checksums that shmstream's writer stores for the samples of an MDS shard.
//!
//! They follow the shard's offsets, as a `u32` for each sample. Each depends on a *seed* that only
//! the index holds and that all of the shard's samples went into. So a sample can be checked
//! without the others, and still fails if it comes from another shard or another version of it.

use std::ops::Range;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{WORD, table_bytes};
use crate::error::Flaw;
use crate::sys::mapping::Bytes;

/// What the index calls the seed, among a file's hashes.
pub const SEED_NAME: &str = "shmstream_samples";
/// With a mean sample below this, the checksums would add more than 4%.
const LEAST_SAMPLE_BYTES: usize = 100;
/// Mapped bytes can change, so they are hashed from a copy of this size.
const PIECE_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub struct Seed(u64);

impl Seed {
    pub fn from_hex(text: &str) -> Option<Self> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(u64::from_be_bytes(bytes)))
    }

    pub fn to_hex(self) -> String {
        hex::encode(self.0.to_be_bytes())
    }

    /// Checks a record against the bytes that were read from [`place`].
    pub fn check(self, index: u32, record: &[u8], stored: &[u8]) -> Result<(), Flaw> {
        self.compare(index, xxh3_64(record), stored)
    }

    /// The same for a record in a whole shard of so many `samples`.
    pub fn check_in(
        self,
        shard: &Bytes,
        samples: u32,
        index: u32,
        record: Range<usize>,
    ) -> Result<(), Flaw> {
        let stored = shard.array::<WORD>(place(samples, index).start as usize);
        let (stored, hash) = stored.zip(hash_of(shard, record)).ok_or_else(mismatch)?;
        self.compare(index, hash, &stored)
    }

    fn compare(self, index: u32, hash: u64, stored: &[u8]) -> Result<(), Flaw> {
        if self.checksum(index, hash) == stored { Ok(()) } else { Err(mismatch()) }
    }

    fn checksum(self, index: u32, hash: u64) -> [u8; WORD] {
        let words = [self.0, index.into(), hash].map(u64::to_le_bytes);
        (xxh3_64(words.as_flattened()) as u32).to_le_bytes()
    }
}

/// What the checksums of samples that hold `bytes` together take: nothing if those are too small.
pub fn bytes_for(samples: usize, bytes: usize) -> usize {
    if bytes / LEAST_SAMPLE_BYTES >= samples { samples * WORD } else { 0 }
}

/// Appends the checksums of a shard's records to `out`.
pub fn write<'a>(records: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) -> Seed {
    let hashes = Vec::from_iter(records.map(|record| xxh3_64(record).to_le_bytes()));
    let seed = Seed(xxh3_64(hashes.as_flattened()));
    out.extend(
        hashes.iter().zip(0..).flat_map(|(&h, at)| seed.checksum(at, u64::from_le_bytes(h))),
    );
    seed
}

/// Where a sample's checksum is in a shard of so many `samples`.
pub fn place(samples: u32, index: u32) -> Range<u64> {
    let start = table_bytes(samples) + index as usize * WORD;
    start as u64..(start + WORD) as u64
}

fn hash_of(shard: &Bytes, record: Range<usize>) -> Option<u64> {
    let mut buffer = [0; PIECE_BYTES];
    if let Some(copy) = buffer.get_mut(..record.len()) {
        return shard.copy(record.start, copy).map(|()| xxh3_64(copy));
    }
    let mut hasher = Xxh3Default::new();
    for at in record.clone().step_by(PIECE_BYTES) {
        let piece = &mut buffer[..PIECE_BYTES.min(record.end - at)];
        shard.copy(at, piece)?;
        hasher.update(piece);
    }
    Some(hasher.digest())
}

#[cold]
fn mismatch() -> Flaw {
    "the sample does not match its checksum".into()
}
