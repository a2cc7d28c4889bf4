//! The files of a cache directory. No file with another name is ever touched.
//!
//! A draft's name is the claim to fill it. A shared lock pins a file, where there are locks.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FileType, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::error::Interrupt;
use crate::storage::region::{Directory, Region};
use crate::sys::lock::{Access, LockFile, PIN_BYTE};
use crate::sys::mapping::Bytes;
use crate::sys::{SECOND, nanoseconds, now};

pub const CHECKSUM_BYTES: u64 = size_of::<u128>() as u64;
/// Changes with the layout of the files, so that releases never read each other's.
const LAYOUT_VERSION: u64 = 1;
const DRAFT_SUFFIX: &str = ".part";
const PIECE_BYTES: usize = 1 << 17;
/// Where no lock tells, a draft is dead when it has not changed for this long.
const DEAD_AFTER: i64 = 60 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    /// Of the source.
    pub place: u64,
    /// Of the content.
    pub key: u128,
}

impl Name {
    pub(super) fn finished(self) -> String {
        format!("{:016x}-{:032x}", self.place, self.key ^ u128::from(LAYOUT_VERSION))
    }

    pub(super) fn draft(self) -> String {
        self.finished() + DRAFT_SUFFIX
    }

    /// For the checksum, which no file of another name has.
    pub(super) fn hasher(self) -> Xxh3 {
        let mut hasher = Xxh3::new();
        hasher.update(self.finished().as_bytes());
        hasher
    }
}

pub struct Entry {
    pub name: String,
    pub place: u64,
    pub is_draft: bool,
    /// For a draft, what it has reserved.
    pub bytes: u64,
    /// On the disk.
    pub taken_bytes: u64,
    pub used: i64,
    pub modified: i64,
}

impl Entry {
    pub fn list(directory: &Directory) -> io::Result<Vec<Self>> {
        // One listing can miss a draft that is being finished, under both of its names.
        let names = [directory.names()?, directory.names()?].concat();
        let finished = names.iter().filter_map(|name| name.strip_suffix(DRAFT_SUFFIX));
        let names: BTreeSet<_> = names.iter().map(String::as_str).chain(finished).collect();
        // Backwards, which looks at each draft before the name that it moves to.
        Ok(names.into_iter().rev().filter_map(|name| Self::find(directory, name)).collect())
    }

    pub fn find(directory: &Directory, name: &str) -> Option<Self> {
        let stem = name.strip_suffix(DRAFT_SUFFIX);
        let (place, key) = stem.unwrap_or(name).split_once('-')?;
        let place = u64::from_be_bytes(hex::FromHex::from_hex(place).ok()?);
        <[u8; 16] as hex::FromHex>::from_hex(key).ok()?;
        let stat = directory.stat(name).ok()?;
        (FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile).then(|| Self {
            name: name.into(),
            place,
            is_draft: stem.is_some(),
            bytes: stat.st_size as u64,
            taken_bytes: stat.st_blocks as u64 * 512,
            used: nanoseconds(stat.st_atime, stat.st_atime_nsec as i64),
            modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64),
        })
    }

    /// Holds the file so that no one can start to use it, unless someone does.
    pub fn seize(&self, directory: &Directory, is_shared: bool) -> Option<LockFile> {
        let file = LockFile::open(directory, &self.name, OFlags::empty()).ok()?;
        let is_young_draft = self.is_draft && now() - self.modified < DEAD_AFTER;
        // On a network, another node's lock may not show.
        let is_unused = !(is_young_draft && is_shared)
            && file.try_lock(PIN_BYTE, Access::Exclusive).unwrap_or(!is_young_draft);
        (is_unused && file.is_named(directory, &self.name)).then_some(file)
    }

    pub fn remove_if_unused(&self, directory: &Directory, is_shared: bool) -> bool {
        match self.seize(directory, is_shared) {
            Some(_seized) => directory.unlink(&self.name).is_ok(),
            // Another has removed it. But a draft that is gone may have been finished.
            None => !self.is_draft && directory.stat(&self.name).is_err(),
        }
    }
}

/// Maps and pins a finished file. One that is damaged is removed.
pub fn open(
    directory: &Directory,
    name: Name,
    job: Option<&Region>,
    interrupt: Interrupt,
) -> Option<Bytes> {
    let file = pinned(directory, &name.finished(), OFlags::empty()).ok()??;
    let (len, mark) = (file.file().metadata().ok()?.len(), mark_of(file.file(), name).ok()?);
    if !job.is_some_and(|job| job.has_mark(mark)) {
        if !has_checksum(file.file(), name, len, interrupt).unwrap_or(false) {
            if !interrupt() && file.is_named(directory, &name.finished()) {
                let _ = directory.unlink(&name.finished());
            }
            return None;
        }
        job.inspect(|job| job.set_mark(mark));
    }
    touch(file.file(), UTIME_OMIT);
    Bytes::map_locked(file, (len - CHECKSUM_BYTES) as usize).ok()
}

fn pinned(directory: &Directory, name: &str, flags: OFlags) -> io::Result<Option<LockFile>> {
    let file = LockFile::open(directory, name, flags)?;
    let is_pinned = file.try_lock(PIN_BYTE, Access::Shared).unwrap_or(true);
    Ok((is_pinned && file.is_named(directory, name)).then_some(file))
}

/// Differs once the file has been written to.
fn mark_of(file: &File, name: Name) -> io::Result<u64> {
    let stat = file.metadata()?;
    let modified = nanoseconds(stat.mtime(), stat.mtime_nsec()) as u64;
    Ok(xxh3_64(bytemuck::bytes_of(&[name.key as u64, stat.ino(), stat.len(), modified])))
}

fn has_checksum(file: &File, name: Name, len: u64, interrupt: Interrupt) -> io::Result<bool> {
    let Some(end) = len.checked_sub(CHECKSUM_BYTES) else { return Ok(false) };
    let (mut hasher, mut buffer) = (name.hasher(), vec![0; PIECE_BYTES.min(end as usize)]);
    for at in (0..end).step_by(PIECE_BYTES).take_while(|_| !interrupt()) {
        let piece = &mut buffer[..PIECE_BYTES.min((end - at) as usize)];
        file.read_exact_at(piece, at)?;
        hasher.update(piece);
    }
    let mut stored = [0; CHECKSUM_BYTES as usize];
    file.read_exact_at(&mut stored, end)?;
    Ok(u128::from_le_bytes(stored) == hasher.digest128())
}

/// Sets the time of last use, whatever the mount's options.
fn touch(file: &File, modification: i64) {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(UTIME_NOW), last_modification: time(modification) };
    let _ = rustix::fs::futimens(file, &times);
}

/// A file being filled. It is removed when dropped.
pub struct Draft<'a> {
    directory: &'a Directory,
    name: Name,
    /// `None` once published.
    file: Option<LockFile>,
}

impl<'a> Draft<'a> {
    /// `None` if someone else has it.
    pub fn claim(directory: &'a Directory, name: Name) -> io::Result<Option<Self>> {
        match pinned(directory, &name.draft(), OFlags::CREATE | OFlags::EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            file => Ok(file?.map(|file| Self { directory, name, file: Some(file) })),
        }
    }

    pub fn file(&self) -> &File {
        self.file.as_ref().expect("the draft has not been published").file()
    }

    pub fn show_life(&self) {
        touch(self.file(), UTIME_NOW);
    }

    pub fn publish(
        &mut self,
        len: u64,
        checksum: u128,
        is_shared: bool,
        job: Option<&Region>,
    ) -> io::Result<Bytes> {
        let Self { directory, name, .. } = *self;
        self.file().write_all_at(&checksum.to_le_bytes(), len)?;
        self.file().set_len(len + CHECKSUM_BYTES)?;
        if is_shared {
            self.file().sync_data()?;
        }
        touch(self.file(), UTIME_OMIT);
        let mark = mark_of(self.file(), name)?;
        job.inspect(|job| job.set_mark(mark));
        // If it was taken for stalled, it has no name any more and serves only us.
        if self.is_named() {
            let _ = rustix::fs::renameat(directory, name.draft(), directory, name.finished());
        }
        let file = self.file.take().expect("the draft has not been published");
        Bytes::map_locked(file, len as usize)
    }

    pub fn was_taken(&self) -> bool {
        self.file.is_some() && !self.is_named()
    }

    fn is_named(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_named(self.directory, &self.name.draft()))
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.is_named() {
            let _ = self.directory.unlink(&self.name.draft());
        }
    }
}
