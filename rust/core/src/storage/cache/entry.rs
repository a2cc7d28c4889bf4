//! The files of a cache directory. No file with another name is ever touched.
//!
//! A finished file is a shard's bytes and then a checksum. Until then its name ends in `.part`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FileType, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::error::Interrupt;
use crate::storage::pin::{self, WithoutLocks};
use crate::storage::region::{Directory, Region};
use crate::sys::lock::LockFile;
use crate::sys::mapping::Bytes;
use crate::sys::{SECOND, nanoseconds, now};

pub const CHECKSUM_BYTES: u64 = size_of::<u128>() as u64;
/// Changes with the layout of the files, so that releases never read each other's.
const LAYOUT_VERSION: u64 = 1;
const PARTIAL_SUFFIX: &str = ".part";
const PIECE_BYTES: usize = 1 << 17;
/// Where locks cannot tell, a partial file is abandoned when it has not changed for this long.
const ABANDONED_AFTER: i64 = 60 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    /// The identity of the source that the file comes from.
    pub source: u64,
    /// Differs for each content.
    pub key: u128,
}

impl Name {
    pub(super) fn finished(self) -> String {
        format!("{:016x}-{:032x}", self.source, self.key ^ u128::from(LAYOUT_VERSION))
    }

    pub(super) fn partial(self) -> String {
        self.finished() + PARTIAL_SUFFIX
    }

    /// Starts the checksum. It covers the name too, so that a file under the wrong name fails.
    pub(super) fn hasher(self) -> Xxh3 {
        let mut hasher = Xxh3::new();
        hasher.update(self.finished().as_bytes());
        hasher
    }
}

/// A finished or partial file, as it was when it was listed.
pub struct Entry {
    pub name: String,
    pub source: u64,
    pub is_partial: bool,
    /// Its length. A partial file has the length that it is expected to reach.
    pub bytes: u64,
    /// What it takes on the disk.
    pub allocated_bytes: u64,
    /// When it was last opened, in nanoseconds since 1970.
    pub used: i64,
    pub modified: i64,
}

impl Entry {
    pub fn list(directory: &Directory) -> io::Result<Vec<Self>> {
        // One listing can miss a file that is being finished, under both of its names.
        let names = [directory.names()?, directory.names()?].concat();
        let finished = names.iter().filter_map(|name| name.strip_suffix(PARTIAL_SUFFIX));
        let names: BTreeSet<_> = names.iter().map(String::as_str).chain(finished).collect();
        // Backwards, which looks at each partial file before the name that it moves to.
        Ok(names.into_iter().rev().filter_map(|name| Self::find(directory, name)).collect())
    }

    pub fn find(directory: &Directory, name: &str) -> Option<Self> {
        let stem = name.strip_suffix(PARTIAL_SUFFIX);
        let (source, key) = stem.unwrap_or(name).split_once('-')?;
        let source = u64::from_be_bytes(hex::FromHex::from_hex(source).ok()?);
        <[u8; 16] as hex::FromHex>::from_hex(key).ok()?;
        let stat = directory.stat(name).ok()?;
        (FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile).then(|| Self {
            name: name.into(),
            source,
            is_partial: stem.is_some(),
            bytes: stat.st_size as u64,
            allocated_bytes: stat.st_blocks as u64 * 512,
            used: nanoseconds(stat.st_atime, stat.st_atime_nsec as i64),
            modified: nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64),
        })
    }

    /// Keeps others from opening the file until the result is dropped, unless it is in use.
    pub fn lock_if_unused(&self, directory: &Directory, is_on_network: bool) -> Option<LockFile> {
        let may_be_filling = self.is_partial && now() - self.modified < ABANDONED_AFTER;
        let without_locks = match may_be_filling {
            // Another node's lock may not show.
            true if is_on_network => return None,
            true => WithoutLocks::GiveUp,
            false => WithoutLocks::Proceed,
        };
        pin::lock_for_removal(directory, &self.name, without_locks)
    }

    /// Returns whether the file no longer takes any space.
    pub fn remove_if_unused(&self, directory: &Directory, is_on_network: bool) -> bool {
        match self.lock_if_unused(directory, is_on_network) {
            Some(_lock) => directory.unlink(&self.name).is_ok(),
            // Another may have removed it. But a partial file that is gone may have been finished.
            None => !self.is_partial && directory.stat(&self.name).is_err(),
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
    let file =
        pin::open(directory, &name.finished(), OFlags::empty(), WithoutLocks::Proceed).ok()??;
    let (len, version) = (file.file().metadata().ok()?.len(), version_of(file.file(), name).ok()?);
    if !job.is_some_and(|job| job.is_checked(version)) {
        if !has_checksum(file.file(), name, len, interrupt).unwrap_or(false) {
            if !interrupt() && file.is_named(directory, &name.finished()) {
                let _ = directory.unlink(&name.finished());
            }
            return None;
        }
        job.inspect(|job| job.note_checked(version));
    }
    set_used_now(file.file());
    Bytes::map_locked(file, (len - CHECKSUM_BYTES) as usize).ok()
}

/// Differs once the file has been written to.
pub fn version_of(file: &File, name: Name) -> io::Result<u64> {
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

/// Eviction goes by this time, which many mounts do not update by themselves.
pub fn set_used_now(file: &File) {
    set_times(file, UTIME_OMIT);
}

pub fn set_modified_now(file: &File) {
    set_times(file, UTIME_NOW);
}

fn set_times(file: &File, modification: i64) {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(UTIME_NOW), last_modification: time(modification) };
    let _ = rustix::fs::futimens(file, &times);
}
