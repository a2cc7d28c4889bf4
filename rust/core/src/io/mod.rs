//! Buffers, compression and hashes: work on bytes that knows nothing of datasets.

pub mod buffer;
pub mod compression;
pub mod hash;

use crate::error::Result;

/// Receives a shard's decoded bytes, piece by piece.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
