//! Where a dataset's files come from.

mod directory;
mod file;
pub mod ranges;
pub mod remote;

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use directory::Directory;
pub use file::{FileInfo, SourceFile};

use crate::error::{Interrupt, Result};

/// Differs whenever a file has been replaced or written to.
#[derive(Clone, Debug)]
pub struct Version {
    pub bytes: u64,
    /// A hash of all that the source tells about this version.
    pub tag: u128,
    /// Unlike the tag, it stays when only the file's mode or links change.
    pub write_tag: u64,
    /// Whether a later content could have the same tag.
    pub is_vague: bool,
    /// Nanoseconds since 1970, by the source's clock. 0 if it does not say.
    pub modified: i64,
    /// When it was looked up, by the same clock.
    pub seen: i64,
    /// Whether a part of it can be read without the rest.
    pub has_ranges: bool,
    handle: Handle,
}

impl Version {
    /// `None` unless the file is mounted.
    pub fn inode(&self) -> Option<u64> {
        if let Handle::Inode(inode) = self.handle { Some(inode) } else { None }
    }
}

/// A file in a listing.
pub struct Found {
    pub name: String,
    pub version: Version,
}

impl Found {
    pub fn file(self, source: &Arc<dyn Source>) -> SourceFile {
        let (source, path) = (source.clone(), source.root().join(&self.name).into());
        SourceFile { source, name: self.name.into(), path, version: self.version }
    }
}

/// What makes sure that a read gets this version.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Handle {
    Inode(u64),
    Etag(Option<Arc<str>>),
}

/// A directory of files. Names are relative to it, and never lead outside.
pub trait Source: Send + Sync {
    /// What messages call it. It holds no secret.
    fn root(&self) -> &Path;

    /// Differs between sources that could hold different files.
    fn identity(&self) -> u64;

    /// Whether its files can be mapped.
    fn is_mounted(&self) -> bool;

    /// Whether single samples are worth asking for, ahead of their shards.
    fn takes_small_reads(&self) -> bool {
        true
    }

    fn find(&self, names: &[&str], interrupt: Interrupt) -> Vec<Result<Version>>;

    /// Every file below it, leaving out the files and directories whose names are not wanted.
    fn list(&self, is_wanted: &dyn Fn(&str) -> bool, interrupt: Interrupt) -> Result<Vec<Found>>;

    /// An `io::Error` may wrap an [`Error`](crate::Error).
    fn open<'a>(
        &'a self,
        file: &'a SourceFile,
        range: Range<u64>,
        interrupt: Interrupt<'a>,
    ) -> Result<Box<dyn Read + 'a>>;

    fn read_ranges(
        &self,
        ranges: &[(&SourceFile, Range<u64>)],
        interrupt: Interrupt,
    ) -> Result<Vec<Vec<u8>>>;
}
