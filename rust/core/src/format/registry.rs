//! The one list of the formats that can be read. Python reads it too.

use super::folder::Folder;
use super::json_lines::JsonLines;
use super::litdata::LitData;
use super::mds::Mds;
use super::parquet::Parquet;
use super::tokens::Tokens;
use super::webdataset::WebDataset;
use super::{Format, Unindexed};
use crate::io::compression::Compression;

/// Those that have an `index.json`.
const INDEXED: [&dyn Format; 2] = [&Mds, &LitData];
/// Those that are recognised by the names of their files.
pub(super) const RECOGNISED: &[&dyn Unindexed] =
    &[&Parquet, &WebDataset, &JsonLines, &Tokens, &Folder::<true>];
/// It would take any file, so a user has to ask for it.
const ANY_FILES: &dyn Unindexed = &Folder::<false>;

pub fn all() -> impl Iterator<Item = &'static dyn Format> {
    INDEXED.into_iter().chain(unindexed().map(|format| format as &dyn Format))
}

pub(super) fn unindexed() -> impl Iterator<Item = &'static dyn Unindexed> {
    RECOGNISED.iter().copied().chain([ANY_FILES])
}

/// Whether the format of that name has an `index.json`.
pub fn has_index(name: &str) -> bool {
    INDEXED.iter().any(|format| format.name() == name)
}

/// Whether a name ends like that of a file with many samples, which may be compressed.
pub fn may_be_data_file(name: &str) -> bool {
    let name = name.to_lowercase();
    let stem = Compression::stem(&name);
    RECOGNISED.iter().any(|format| !format.has_file_per_sample() && format.has_ending(stem))
}
