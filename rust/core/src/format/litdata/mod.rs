//! LitData's chunks. A plain one is read where it lies, and the others are rewritten.

mod chunk;
mod columns;
mod index;

pub use index::Index;

use super::{Format, ShardInfo, Task};
use crate::layout::Records;

pub struct LitData;

/// Of a chunk that is compressed as a whole.
fn packed_stem(name: &str) -> Option<&str> {
    name.rsplit_once(".zstd").map(|(stem, _)| stem)
}

impl Format for LitData {
    fn name(&self) -> &'static str {
        "litdata"
    }

    fn unpacked_name(&self, info: &ShardInfo) -> Option<String> {
        packed_stem(info.raw.name).map(|stem| format!("{stem}.bin"))
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> crate::Result<()> {
        chunk::rewrite(task, out)
    }
}
