//! Turns a shard's stored file into readable bytes: mapped in place, pooled, or private.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::catalog::Catalog;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::pool::{JobSettings, Key, Outcome, Pool, Sink};
use crate::shard::{Residence, Shard};
use crate::source::SourceFile;
use crate::sys::locked;
use crate::sys::mapping::Bytes;

/// How far to go for a compressed shard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    OnlyIfDecoded,
    DecodeIntoPool,
    DecodeAnywhere,
}

/// The file that holds a shard.
pub struct Stored {
    source: SourceFile,
    is_compressed: bool,
}

pub struct Loader {
    catalog: Arc<Catalog>,
    pub pool: Pool,
    /// What reading a whole file showed, by its identity, so that none is read again to find out.
    verdicts: Mutex<FxHashMap<u128, Result<()>>>,
}

impl Loader {
    pub fn new(catalog: Arc<Catalog>, job: &JobSettings) -> Self {
        Self {
            pool: Pool::join(job, catalog.has_compression()),
            catalog,
            verdicts: Mutex::default(),
        }
    }

    pub fn find(&self, number: u32) -> Result<Stored> {
        self.catalog.find(number).map(|(source, is_compressed)| Stored { source, is_compressed })
    }

    pub fn load(
        &self,
        number: u32,
        stored: &Stored,
        effort: Effort,
        interrupt: Interrupt,
    ) -> Result<Outcome<Shard>> {
        let (info, source) = (self.catalog.shard(number), &stored.source);
        let key = Key { hash: source.identity(), bytes: info.raw.bytes };
        let (compression, file) = match info.compressed {
            Some((compression, file)) if stored.is_compressed => (Some(compression), file),
            _ => (None, info.raw),
        };
        let is_verified = locked(&self.verdicts).get(&key.hash).cloned().transpose()?.is_some();
        let decode = |sink: Sink| {
            let verdict = source.decode(file, compression, key.bytes, interrupt, sink);
            if verdict.as_ref().err().is_none_or(|error| error.kind == Kind::Corrupt) {
                locked(&self.verdicts).insert(key.hash, verdict.clone());
            }
            verdict
        };
        let (bytes, residence) = if stored.is_compressed {
            let pooled = match effort {
                Effort::OnlyIfDecoded => self.pool.open(key).map_or(Outcome::Later, Outcome::Got),
                _ => self.pool.open_or_fill(key, decode)?,
            };
            match pooled {
                Outcome::Got(bytes) => (bytes, Residence::Pool),
                Outcome::Later => return Ok(Outcome::Later),
                Outcome::NoRoom if effort != Effort::DecodeAnywhere => return Ok(Outcome::NoRoom),
                Outcome::NoRoom => {
                    (decode_privately(source, key.bytes, decode)?, Residence::Private)
                }
            }
        } else {
            if self.catalog.hashes_raw_files && !is_verified {
                decode(&mut |_| Ok(()))?;
            }
            (source.map()?, Residence::Source)
        };
        let format = self.catalog.format_of(number);
        Shard::new(bytes, source.clone(), format, info.schema, info.samples, residence)
            .map(Outcome::Got)
    }
}

/// Grows with what is really decoded, because `raw_bytes` is only the index's word.
fn decode_privately(
    source: &SourceFile,
    raw_bytes: u64,
    decode: impl Fn(Sink) -> Result<()>,
) -> Result<Bytes> {
    let no_memory = |_| Error::out_of_memory(raw_bytes, source.path.display());
    let mut bytes = Vec::new();
    decode(&mut |piece| {
        bytes.try_reserve(piece.len()).map_err(no_memory)?;
        bytes.extend_from_slice(piece);
        Ok(())
    })?;
    Ok(bytes.into())
}
