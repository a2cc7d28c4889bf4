//! Dataset formats. A format lists a dataset's shards and locates values in them; it copies nothing.

mod json;
mod listing;
pub mod mds;

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::error::Result;
use crate::hash::Algorithm;
use crate::schema::{ArrayType, Dtype, Schema};
use crate::sys::mapping::Bytes;
pub use listing::{FileInfo, Listing, ShardInfo};

/// What is wrong with stored bytes. The caller adds the file and the sample.
pub type Flaw = String;

pub trait Format: Sync {
    /// The file in a dataset's directory that describes it.
    fn index_name(&self) -> &'static str;

    /// Parses that file. With `required_hash`, every shard must have that one.
    fn list(
        &self,
        path: &Path,
        index: &mut dyn Read,
        required_hash: Option<Algorithm>,
    ) -> Result<Listing>;

    /// Checks that a shard's own header agrees with the index.
    fn check(&self, shard: &Bytes, samples: u32) -> std::result::Result<(), Flaw>;

    /// Starts loading what [`Format::record`] will read.
    fn prefetch(&self, shard: &Bytes, index: u32);

    /// Where a sample is. The range lies within the shard.
    fn record(
        &self,
        shard: &Bytes,
        samples: u32,
        index: u32,
    ) -> std::result::Result<Range<usize>, Flaw>;

    /// The bytes of a shard that say where a sample is, for reading it without the rest.
    fn pointer(&self, index: u32) -> Range<u64>;

    /// What [`Format::record`] would give, from those bytes alone.
    fn follow(
        &self,
        pointer: &[u8],
        samples: u32,
        shard_bytes: usize,
    ) -> std::result::Result<Range<usize>, Flaw>;

    /// Appends where each column's value is. The ranges lie within `record`, and one of a
    /// fixed-size column has that size.
    fn split(
        &self,
        shard: &Bytes,
        record: Range<usize>,
        schema: &Schema,
        values: &mut Vec<Range<usize>>,
    ) -> std::result::Result<(), Flaw>;

    /// Reads the type of an array that states its own, and narrows `value` to exactly its elements.
    fn array(
        &self,
        shard: &Bytes,
        value: &mut Range<usize>,
        dtype: Option<Dtype>,
    ) -> std::result::Result<ArrayType, Flaw>;
}
