//! MosaicML's formats. An MDS shard is `u32 n | u32 offsets[n + 1] | config JSON | samples`.
//! shmstream's writer may put [checksums](crate::layout::checksums) before the config.

mod encoding;
mod index;
mod text;
mod writer;

pub use encoding::column;
pub(super) use index::Parser;
pub use writer::{FileRecord, Finished, ShardBuilder};

use super::{Format, Task};
use crate::layout::Records;

pub struct Mds;

impl Format for Mds {
    fn name(&self) -> &'static str {
        "mds"
    }

    fn title(&self) -> &'static str {
        "MDS"
    }

    fn rewrite(&self, task: &Task, out: &mut Records) -> crate::Result<()> {
        text::rewrite(task, out)
    }
}
