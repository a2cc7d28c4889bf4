//! Keeps files that are in use from being evicted.
//!
//! Whoever reads or fills a file *pins* it with a shared lock, which lasts as long as the file is
//! open or mapped, and ends with its process. A file is removed only under an exclusive lock.

use std::io;

use rustix::fs::OFlags;

use super::region::Directory;
use crate::sys::lock::{Access, LockFile};

const PIN_BYTE: u64 = 0;

/// What to do on a file system that has no locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WithoutLocks {
    Proceed,
    GiveUp,
}

/// Opens and pins a file. Gives `None` if it is being removed.
pub fn open(
    directory: &Directory,
    name: &str,
    flags: OFlags,
    without_locks: WithoutLocks,
) -> io::Result<Option<LockFile>> {
    let file = LockFile::open(directory, name, flags)?;
    Ok(lock(file, directory, name, Access::Shared, without_locks))
}

/// Keeps others from pinning a file until the result is dropped. Gives `None` if one has pinned it.
pub fn lock_for_removal(
    directory: &Directory,
    name: &str,
    without_locks: WithoutLocks,
) -> Option<LockFile> {
    let file = LockFile::open(directory, name, OFlags::empty()).ok()?;
    lock(file, directory, name, Access::Exclusive, without_locks)
}

fn lock(
    file: LockFile,
    directory: &Directory,
    name: &str,
    access: Access,
    without_locks: WithoutLocks,
) -> Option<LockFile> {
    let is_locked =
        file.try_lock(PIN_BYTE, access).unwrap_or(without_locks == WithoutLocks::Proceed);
    // It may have been removed between the open and the lock.
    (is_locked && file.is_named(directory, name)).then_some(file)
}
