//! The pool's files in one region. They never change once complete, and stay within a budget.
//!
//! A mapped file is pinned and so never evicted, which makes the budget cover all the memory that
//! is really held. The job counts its bytes in a shared counter. A file's name states its size, and
//! whoever unlinks the name subtracts that. If the size was not known beforehand the name has 0,
//! and the file's length is always what has been counted for it.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use crate::error::size;
use crate::storage::budget::Budget;
use crate::storage::pin::{self, WithoutLocks};
use crate::storage::region::{Directory, Region};
use crate::sys::lock::LockFile;
use crate::sys::mapping::Bytes;
use crate::sys::{locked, nonce};

/// How long a measured budget is used, and how long after a write has found no space.
const BUDGET_LIFETIME: Duration = Duration::from_millis(100);
const FULL_LIFETIME: Duration = Duration::from_secs(60);
/// After a scan that freed nothing, wait this many times its duration, to bound the time in scans.
const SCAN_BACKOFF: u32 = 10;

/// Names one version of one shard, and gives its decoded size.
#[derive(Clone, Copy)]
pub struct Key {
    pub hash: u128,
    pub bytes: u64,
    pub is_estimate: bool,
}

impl Key {
    fn name(self) -> String {
        format!("{:032x}-{}", self.hash, if self.is_estimate { 0 } else { self.bytes })
    }
}

pub struct PoolDirectory {
    pub region: Arc<Region>,
    pub budget: Budget,
    /// The budget in bytes, and when to measure it again.
    measured: Mutex<Option<(Instant, u64)>>,
    eviction: Mutex<Eviction>,
}

#[derive(Default)]
struct Eviction {
    /// Files from the last scan, oldest last.
    candidates: Vec<String>,
    no_scan_before: Option<Instant>,
}

impl PoolDirectory {
    pub fn new(region: Arc<Region>, budget: Budget) -> Self {
        Self { region, budget, measured: Mutex::default(), eviction: Mutex::default() }
    }

    /// Maps and pins the file, if it is here.
    pub fn open(&self, key: Key) -> Option<Bytes> {
        let name = key.name();
        let pinned = self.region.with_directory(|job| {
            let file = pin::open(job, &name, OFlags::empty(), WithoutLocks::GiveUp)?;
            let file = file.ok_or(io::ErrorKind::NotFound)?;
            let bytes = if key.is_estimate { file.file().metadata()?.len() } else { key.bytes };
            Bytes::map_locked(file, bytes as usize)
        });
        pinned.ok()
    }

    /// Creates a file to fill, under a private name. Gives `None` at once if the budget is spent.
    pub fn create(&self, key: Key) -> Option<PartialFile<'_>> {
        let (expected, key) =
            (key.bytes, Key { bytes: if key.is_estimate { 0 } else { key.bytes }, ..key });
        self.reserve(in_whole_pages(key.bytes))?;
        let name = format!("{}-{:016x}", key.name(), nonce());
        let flags = OFlags::CREATE | OFlags::EXCL;
        // If it is evicted before it is pinned, whoever evicts it subtracts its bytes.
        let created =
            self.region.with_directory(|job| pin::open(job, &name, flags, WithoutLocks::GiveUp));
        let file = created.inspect_err(|_| self.subtract(key.bytes)).ok()??;
        let reservation = Reservation { directory: self, name: Some(name) };
        let mut partial = PartialFile { key, file, written: 0, reservation };
        partial.resize(expected).ok().map(|()| partial)
    }

    /// For a while, lowers the budget to what is used now: a quota does not show in the free space.
    pub fn note_full(&self) {
        let used = self.region.used_bytes().load(Relaxed);
        *locked(&self.measured) = Some((Instant::now() + FULL_LIFETIME, used));
    }

    fn reserve(&self, bytes: u64) -> Option<()> {
        let budget = self.budget_bytes().filter(|&budget| bytes <= budget)?;
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= budget);
        while self.region.used_bytes().fetch_update(Relaxed, Relaxed, fits).is_err() {
            self.region.with_directory(|job| self.evict_one(job)).ok().filter(|&freed| freed)?;
        }
        Some(())
    }

    /// Measured again and again, so that the pool makes way for the trainer and for other jobs.
    pub fn budget_bytes(&self) -> Option<u64> {
        let mut measured = locked(&self.measured);
        if measured.is_none_or(|(expiry, _)| Instant::now() > expiry) {
            let used = self.region.used_bytes().load(Relaxed);
            let bytes = self.region.with_directory(|job| self.budget.measure(job, used)).ok()?;
            if measured.replace((Instant::now() + BUDGET_LIFETIME, bytes)).is_none() {
                let (path, budget) = (self.region.path().display(), size(bytes));
                log::info!("the job's shards can go to {path}, with a budget of {budget}");
            }
        }
        measured.map(|(_, bytes)| bytes)
    }

    /// Removes the oldest file that no one pins. Readers pin the shards that they will read soon.
    fn evict_one(&self, job: &Directory) -> io::Result<bool> {
        let mut eviction = locked(&self.eviction);
        let evict_any = |candidates: &mut Vec<String>| {
            std::iter::from_fn(|| candidates.pop()).any(|name| self.evict(job, &name))
        };
        if evict_any(&mut eviction.candidates) {
            return Ok(true);
        }
        let started = Instant::now();
        if eviction.no_scan_before.is_some_and(|moment| started < moment) {
            return Ok(false);
        }
        eviction.candidates = job.names()?;
        eviction.candidates.retain(|name| size_in_name(name).is_some());
        eviction.candidates.sort_by_cached_key(|name| {
            std::cmp::Reverse(job.stat(name).map(|stat| (stat.st_mtime, stat.st_mtime_nsec)).ok())
        });
        let freed = evict_any(&mut eviction.candidates);
        eviction.no_scan_before = (!freed).then(|| started + started.elapsed() * SCAN_BACKOFF);
        Ok(freed)
    }

    fn evict(&self, job: &Directory, name: &str) -> bool {
        pin::lock_for_removal(job, name, WithoutLocks::GiveUp)
            .is_some_and(|_lock| self.unlink(job, name).is_ok())
    }

    fn unlink(&self, job: &Directory, name: &str) -> io::Result<()> {
        let bytes = match size_in_name(name).unwrap_or(0) {
            0 => job.stat(name)?.st_size as u64,
            bytes => bytes,
        };
        job.unlink(name).map(|()| self.subtract(bytes))
    }

    fn subtract(&self, bytes: u64) {
        let less = |used: u64| Some(used.saturating_sub(in_whole_pages(bytes)));
        let _ = self.region.used_bytes().fetch_update(Relaxed, Relaxed, less);
    }
}

/// A file being filled.
pub struct PartialFile<'a> {
    key: Key,
    file: LockFile,
    written: u64,
    reservation: Reservation<'a>,
}

/// When dropped, it removes the file and subtracts its bytes, unless that has been published.
struct Reservation<'a> {
    directory: &'a PoolDirectory,
    /// `None` once published.
    name: Option<String>,
}

impl PartialFile<'_> {
    /// Written, not mapped: a full file system is then an error instead of a signal.
    pub fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.written += piece.len() as u64;
        if self.written > self.key.bytes {
            self.resize(self.written)?;
        }
        self.file.file().write_all(piece)
    }

    /// Fails as `OutOfMemory` if the budget is spent.
    fn resize(&mut self, bytes: u64) -> io::Result<()> {
        let (directory, old, new) =
            (self.reservation.directory, in_whole_pages(self.key.bytes), in_whole_pages(bytes));
        if !self.key.is_estimate {
            return Ok(());
        } else if new > old {
            let fits = directory.budget_bytes().is_some_and(|budget| new <= budget);
            fits.then(|| directory.reserve(new - old))
                .flatten()
                .ok_or(io::ErrorKind::OutOfMemory)?;
        }
        let resized = self.file.file().set_len(bytes);
        directory.subtract(new.max(old) - if resized.is_ok() { new } else { old });
        resized.map(|()| self.key.bytes = bytes)
    }

    /// Maps the finished file and gives it its public name. If another process was first, the file
    /// keeps its private name, and is evicted like any other once we let go of it.
    pub fn publish(mut self) -> io::Result<Bytes> {
        self.resize(self.written)?;
        let bytes = Bytes::map_locked(self.file, self.key.bytes as usize)?;
        let (private, public) = (self.reservation.name.take().unwrap_or_default(), self.key.name());
        let region = &self.reservation.directory.region;
        let _ = region.with_directory(|job| {
            match rustix::fs::renameat_with(job, &private, job, &public, RenameFlags::NOREPLACE) {
                Err(Errno::INVAL) => Ok(rustix::fs::renameat(job, &private, job, &public)?),
                renamed => Ok(renamed?),
            }
        });
        region.decodes().fetch_add(1, Relaxed);
        Ok(bytes)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = self.directory.region.with_directory(|job| self.directory.unlink(job, name));
        }
    }
}

/// What a file of this size takes.
fn in_whole_pages(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(rustix::param::page_size() as u64).unwrap_or(u64::MAX)
}

fn size_in_name(name: &str) -> Option<u64> {
    name.split('-').nth(1)?.parse().ok()
}
