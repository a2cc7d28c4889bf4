//! Dataset formats. A format lists a dataset's shards. One whose files cannot be read where they
//! lie also rewrites each shard, when it is needed, in a [`Layout`](crate::layout::Layout) that can.

mod arrow;
mod files;
mod folder;
mod index;
mod json;
mod json_lines;
mod json_values;
mod listing;
mod litdata;
mod marks;
pub mod mds;
mod parquet;
pub mod placeholder;
mod recognition;
pub mod registry;
mod splits;
mod survey;
mod task;
mod tokens;
mod webdataset;

use std::sync::Arc;

pub use index::read as read_index;
pub use listing::{Listing, Part, ShardInfo};
pub use recognition::recognise;
pub use survey::{Opening, Progress};
pub use task::{Task, runs};

use crate::error::{Error, Interrupt, Kind, Result};
use crate::io::hash::Algorithm;
use crate::layout::Records;
use crate::layout::schema::Dtype;
use crate::source::{Found, Source};

/// A file without an index is cut into shards of about this size. Checkpoints depend on it.
const SHARD_BYTES: u64 = 32 << 20;
const MAX_COLUMNS: usize = 4096;

/// What the user says of a stream's files.
#[derive(Clone, Default)]
pub struct Options {
    /// Globs or names below the source. With none, it is read as a directory.
    pub patterns: Vec<String>,
    pub are_globs: bool,
    /// Every file, for a source that cannot list its own.
    pub names: Option<Vec<String>>,
    /// The split, and where to look for files that are named after it.
    pub split: Option<(String, Arc<dyn Source>)>,
    pub format: Option<String>,
    /// The tokens in a sample, for files that are one run of them.
    pub block_len: Option<u64>,
    pub dtype: Option<Dtype>,
    /// Whether the fields of a tar file are decoded by their names.
    pub decodes: bool,
    /// Every shard must have this hash, and is checked even if it is not compressed.
    pub hash: Option<Algorithm>,
    /// Whether a malformed record fails only when it is read.
    pub is_tolerant: bool,
}

/// Each one is listed in [`registry`].
pub trait Format: Sync {
    /// What users pass as `format=`.
    fn name(&self) -> &'static str;

    /// What `shmstream inspect` calls it.
    fn title(&self) -> &'static str;

    /// Writes the readable form of a shard that has a [`Part`] other than a slice.
    fn rewrite(&self, task: &Task, out: &mut Records) -> Result<()>;

    /// Into how many pieces that can be read alone a rewritten shard falls. `None` if `rewrite`
    /// does not heed [`Task::chosen`].
    fn grains(&self, _part: &Part, _samples: u32) -> Option<u32> {
        None
    }

    /// Whether each sample is a file, and so can be rewritten without its neighbours.
    fn has_file_per_sample(&self) -> bool {
        false
    }

    /// What the format's own reader leaves in a file's place once it has decompressed that.
    fn unpacked_name(&self, info: &ShardInfo) -> Option<String> {
        info.compressed.map(|_| info.raw.name.into())
    }

    /// Whether users know a sample by its row in its file.
    fn has_rows(&self) -> bool {
        false
    }

    /// The lengths of a shard's arrays, if they are stored apart from them.
    fn lengths(&self, _task: &Task) -> Result<Option<Vec<u32>>> {
        Ok(None)
    }
}

/// A format that is known by its files' names, and has no `index.json`.
trait Unindexed: Format {
    /// Of the names of its files, in lower case.
    fn endings(&self) -> &'static [&'static str];

    fn has_ending(&self, name: &str) -> bool {
        self.endings().iter().any(|ending| name.ends_with(ending))
    }

    /// Whether a name, in lower case, shows that a file holds samples of this format.
    fn claims(&self, name: &str) -> bool {
        self.has_ending(name)
    }

    fn list(&self, files: Vec<Found>, opening: &Opening, interrupt: Interrupt) -> Result<Listing>;
}

/// Makes an error of a panic, which other libraries' parsers have on some damaged files.
fn contained<T>(path: &std::path::Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::corrupt(path, "it does not parse")))
}

fn refusal(path: &std::path::Path, reason: impl std::fmt::Display) -> Error {
    Error::new(Kind::Config, format_args!("{}: {reason}", path.display()))
}
