//! A directory on a mounted file system. Its files are only ever opened for reading.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Handle, Source, SourceFile, Version};
use crate::error::{Error, Interrupt, Result};
use crate::sys::{nanoseconds, now};

pub struct Directory(pub PathBuf);

impl Source for Directory {
    fn root(&self) -> &Path {
        &self.0
    }

    fn identity(&self) -> u64 {
        xxh3_64(self.0.as_os_str().as_bytes())
    }

    fn is_mounted(&self) -> bool {
        true
    }

    fn find(&self, names: &[&str], _: Interrupt) -> Vec<Result<Version>> {
        let find = |path: PathBuf| {
            path.metadata().and_then(version_of).map_err(|cause| Error::io("open", &path, cause))
        };
        names.iter().map(|name| find(self.0.join(name))).collect()
    }

    fn open<'a>(&'a self, file: &'a SourceFile, _: Interrupt<'a>) -> Result<Box<dyn Read + 'a>> {
        Ok(Box::new(Unchanged(open(file)?, &file.version)))
    }

    fn read_ranges(
        &self,
        ranges: &[(&SourceFile, Range<u64>)],
        _: Interrupt,
    ) -> Result<Vec<Vec<u8>>> {
        let read = |(file, range): &(&SourceFile, Range<u64>)| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = open(file)?.read_exact_at(&mut bytes, range.start);
            read.map(|()| bytes).map_err(|cause| Error::io("read", &file.path, cause))
        };
        ranges.iter().map(read).collect()
    }
}

fn version_of(metadata: Metadata) -> io::Result<Version> {
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // The change time, which unlike the modification time cannot be set back.
    let changed = nanoseconds(metadata.ctime(), metadata.ctime_nsec()) as u64;
    let modified = nanoseconds(metadata.mtime(), metadata.mtime_nsec());
    Ok(Version {
        bytes: metadata.len(),
        tag: xxh3_128(bytemuck::bytes_of(&[metadata.len(), metadata.ino(), changed])),
        write_tag: xxh3_64(bytemuck::bytes_of(&[metadata.len(), modified as u64])),
        is_vague: false,
        modified,
        seen: now(),
        has_ranges: true,
        handle: Handle::Inode(metadata.ino()),
    })
}

pub(super) fn open(file: &SourceFile) -> Result<File> {
    let opened = File::open(&file.path).and_then(|f| check(&f, &file.version).map(|()| f));
    opened.map_err(|cause| Error::io("open", &file.path, cause))
}

fn check(file: &File, expected: &Version) -> io::Result<()> {
    let found = version_of(file.metadata()?)?;
    match found.write_tag == expected.write_tag && found.handle == expected.handle {
        true => Ok(()),
        false => Err(io::Error::other("it changed while it was being read")),
    }
}

/// Ends in an error if the file was written to meanwhile.
struct Unchanged<'a>(File, &'a Version);

impl Read for Unchanged<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut *buffer))? {
            0 => check(&self.0, self.1).map(|()| 0),
            len => Ok(len),
        }
    }
}
