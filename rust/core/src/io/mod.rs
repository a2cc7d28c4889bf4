//! Buffers, compression and hashes: work on bytes that knows nothing of datasets.

pub mod buffer;
pub mod compression;
pub mod hash;
