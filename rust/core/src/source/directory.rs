//! A directory on a mounted file system. Its files are only ever opened for reading.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Found, Handle, Source, SourceFile, Version};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::parallel;
use crate::sys::{SECOND, nanoseconds, now};

const FILES_AT_ONCE: usize = 1024;
/// How far a file's times can lag behind the clock, if they have fractions of a second and if not.
const FINE_TICK: i64 = SECOND / 50;
const COARSE_TICK: i64 = 2 * SECOND;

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

    fn list(&self, is_wanted: &dyn Fn(&str) -> bool, interrupt: Interrupt) -> Result<Vec<Found>> {
        let name_of = |path: &Path| path.strip_prefix(&self.0).ok()?.to_str().map(String::from);
        let is_wanted = |path: &Path| name_of(path).is_none_or(|name| is_wanted(&name));
        let walk = walkdir::WalkDir::new(&self.0).follow_links(true).min_depth(1).into_iter();
        let mut names = Vec::new();
        for entry in walk.filter_entry(|entry| is_wanted(entry.path())) {
            Error::check(interrupt)?;
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    let path = entry.path();
                    let unnamed = || Error::config(format_args!("the name {path:?} is not UTF-8"));
                    names.push(name_of(path).ok_or_else(unnamed)?);
                }
                // A link that leads nowhere may stand for data, and must not shorten the dataset.
                Err(cause)
                    if cause.loop_ancestor().is_none() && cause.path().is_none_or(is_wanted) =>
                {
                    let (path, is_root) =
                        (cause.path().unwrap_or(&self.0).to_owned(), cause.depth() == 0);
                    let error = Error::io("list", &path, io::Error::from(cause));
                    let is_hole = error.kind == Kind::NotFound && !is_root;
                    return Err(if is_hole { Error::new(Kind::Io, error) } else { error });
                }
                _ => {}
            }
        }
        let batches: Vec<_> = names.chunks(FILES_AT_ONCE).collect();
        let versions = parallel::map(&batches, parallel::REQUESTS, interrupt, |names, stop| {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            self.find(&names, stop).into_iter().collect::<Result<Vec<_>>>()
        })?;
        let found = names.into_iter().zip(versions.into_iter().flatten());
        Ok(found.map(|(name, version)| Found { name, version }).collect())
    }

    fn open<'a>(
        &'a self,
        file: &'a SourceFile,
        range: Range<u64>,
        _: Interrupt<'a>,
    ) -> Result<Box<dyn Read + 'a>> {
        Ok(Box::new(Unchanged(open(file)?, &file.version, range)))
    }

    fn read_ranges(
        &self,
        ranges: &[(&SourceFile, Range<u64>)],
        _: Interrupt,
    ) -> Result<Vec<Vec<u8>>> {
        let read = |(file, range): &(&SourceFile, Range<u64>)| {
            file.check_holds(range)?;
            let len = range.end - range.start;
            let mut bytes = bytemuck::try_zeroed_vec(len as usize)
                .map_err(|()| Error::out_of_memory(len, file.path.display()))?;
            let read = Unchanged(open(file)?, &file.version, range.clone()).read_exact(&mut bytes);
            read.map(|()| bytes).map_err(|cause| Error::io("read", &file.path, cause))
        };
        ranges.iter().map(read).collect()
    }
}

/// Whether the file, or a link or directory between the source and it, may have changed since then.
pub(super) fn is_newer_than(file: &SourceFile, moment: i64) -> bool {
    let is_newer = |metadata: &Metadata| {
        let tick = if metadata.ctime_nsec() == 0 { COARSE_TICK } else { FINE_TICK };
        nanoseconds(metadata.ctime(), metadata.ctime_nsec()).saturating_add(tick) > moment
    };
    let depth = Path::new(&*file.name).iter().filter(|&part| part != ".").count();
    file.path.ancestors().take(depth).any(|path| match path.symlink_metadata() {
        Ok(own) if !is_newer(&own) => {
            own.is_symlink() && !path.metadata().is_ok_and(|target| !is_newer(&target))
        }
        _ => true,
    })
}

pub(super) fn version_of(metadata: Metadata) -> io::Result<Version> {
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

/// Fails instead of giving bytes that were written after the file was found.
struct Unchanged<'a>(File, &'a Version, Range<u64>);

impl Read for Unchanged<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, version, rest) = self;
        let len = (buffer.len() as u64).min(rest.end - rest.start) as usize;
        let read = || rustix::io::pread(&*file, &mut buffer[..len], rest.start);
        let len = rustix::io::retry_on_intr(read)?;
        rest.start += len as u64;
        check(file, version).map(|()| len)
    }
}
