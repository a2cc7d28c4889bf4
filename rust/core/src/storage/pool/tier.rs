//! A region used as a directory of immutable files under a byte budget.
//!
//! A reader pins a file with a shared lock, which its mapping keeps. Only a file that can be locked
//! exclusively is evicted, so the budget counts all the memory that is really held. Every file has
//! its size in its one name, and whoever unlinks that name gives the bytes back. A file whose size
//! was not known beforehand has 0 there, and always has the length that is reserved for it.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;

use crate::storage::region::{Directory, Region};
use crate::sys::lock::{Access, LockFile, PIN_BYTE};
use crate::sys::mapping::Bytes;
use crate::sys::{locked, memory, nonce};

const LIMIT_LIFETIME: Duration = Duration::from_millis(100);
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

#[derive(Clone, Copy)]
pub enum Budget {
    Bytes(u64),
    /// Half of the file system's room, and a quarter of the memory that the process may still use.
    ShareOfMemory,
    /// A quarter of the file system's room.
    ShareOfDisk,
}

impl Budget {
    /// For files in `directory` that now take `used_bytes`.
    pub fn limit(self, directory: &Directory, used_bytes: u64) -> io::Result<u64> {
        let stats = rustix::fs::fstatvfs(directory)?;
        let room = stats.f_bavail.saturating_mul(stats.f_frsize).saturating_add(used_bytes);
        Ok(match self {
            Self::Bytes(limit) => limit.min(room - room / 8),
            Self::ShareOfDisk => room / 4,
            Self::ShareOfMemory => {
                (room / 2).min(memory::headroom_bytes().saturating_add(used_bytes) / 4)
            }
        })
    }
}

pub struct Tier {
    pub region: Arc<Region>,
    budget: Budget,
    limit: Mutex<Option<(Instant, u64)>>,
    eviction: Mutex<Eviction>,
}

#[derive(Default)]
struct Eviction {
    /// Files from the last scan, oldest last.
    candidates: Vec<String>,
    no_scan_before: Option<Instant>,
}

impl Tier {
    pub fn new(region: Arc<Region>, budget: Budget) -> Self {
        Self { region, budget, limit: Mutex::default(), eviction: Mutex::default() }
    }

    /// Maps and pins the file, if it is here.
    pub fn open(&self, key: Key) -> Option<Bytes> {
        let name = key.name();
        let pinned = self.region.with_directory(|job| {
            let file = LockFile::open(job, &name, OFlags::empty())?;
            if !(file.try_lock(PIN_BYTE, Access::Shared)? && file.is_named(job, &name)) {
                return Err(io::ErrorKind::NotFound.into());
            }
            let bytes = if key.is_estimate { file.file().metadata()?.len() } else { key.bytes };
            Bytes::map_locked(file, bytes as usize)
        });
        pinned.ok()
    }

    /// Reserves room and creates a file of our own, or returns `None`. It never waits for room.
    pub fn draft(&self, key: Key) -> Option<Draft<'_>> {
        let (expected, key) =
            (key.bytes, Key { bytes: if key.is_estimate { 0 } else { key.bytes }, ..key });
        self.reserve(charge(key.bytes))?;
        let name = format!("{}-{:016x}", key.name(), nonce());
        let created = self.region.with_directory(|job| {
            let file = LockFile::open(job, &name, OFlags::CREATE | OFlags::EXCL)?;
            // An evictor can take the file before it is pinned, and then gives its bytes back.
            let is_pinned = file.try_lock(PIN_BYTE, Access::Shared).unwrap_or(false);
            Ok((is_pinned && file.is_named(job, &name)).then_some(file))
        });
        let file = created.inspect_err(|_| self.give_back(key.bytes)).ok()??;
        let reservation = Reservation { tier: self, name: Some(name) };
        let mut draft = Draft { key, file, written: 0, reservation };
        draft.resize(expected).ok().map(|()| draft)
    }

    /// Takes what is used now for the limit, for a while: a quota does not show in the free space.
    pub fn note_full(&self) {
        let used = self.region.used_bytes().load(Relaxed);
        *locked(&self.limit) = Some((Instant::now() + FULL_LIFETIME, used));
    }

    fn reserve(&self, bytes: u64) -> Option<()> {
        let limit = self.limit().filter(|&limit| bytes <= limit)?;
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit);
        while self.region.used_bytes().fetch_update(Relaxed, Relaxed, fits).is_err() {
            self.region.with_directory(|job| self.evict_one(job)).ok().filter(|&freed| freed)?;
        }
        Some(())
    }

    /// Measured again and again, so that the pool makes way for the trainer and for other jobs.
    pub fn limit(&self) -> Option<u64> {
        let mut cached = locked(&self.limit);
        if cached.is_none_or(|(expiry, _)| Instant::now() > expiry) {
            let used = self.region.used_bytes().load(Relaxed);
            let limit = self.region.with_directory(|job| self.budget.limit(job, used)).ok()?;
            *cached = Some((Instant::now() + LIMIT_LIFETIME, limit));
        }
        cached.map(|(_, limit)| limit)
    }

    /// Removes the oldest file that no one pins. Readers pin what their future order needs.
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
        eviction.candidates.retain(|name| size_in(name).is_some());
        eviction.candidates.sort_by_cached_key(|name| {
            std::cmp::Reverse(job.stat(name).map(|stat| (stat.st_mtime, stat.st_mtime_nsec)).ok())
        });
        let freed = evict_any(&mut eviction.candidates);
        eviction.no_scan_before = (!freed).then(|| started + started.elapsed() * SCAN_BACKOFF);
        Ok(freed)
    }

    fn evict(&self, job: &Directory, name: &str) -> bool {
        LockFile::open(job, name, OFlags::empty()).is_ok_and(|file| {
            file.try_lock(PIN_BYTE, Access::Exclusive).unwrap_or(false)
                && file.is_named(job, name)
                && self.unlink(job, name).is_ok()
        })
    }

    fn unlink(&self, job: &Directory, name: &str) -> io::Result<()> {
        let bytes = match size_in(name).unwrap_or(0) {
            0 => job.stat(name)?.st_size as u64,
            bytes => bytes,
        };
        job.unlink(name).map(|()| self.give_back(bytes))
    }

    fn give_back(&self, bytes: u64) {
        let less = |used: u64| Some(used.saturating_sub(charge(bytes)));
        let _ = self.region.used_bytes().fetch_update(Relaxed, Relaxed, less);
    }
}

/// A file being filled.
pub struct Draft<'a> {
    key: Key,
    file: LockFile,
    written: u64,
    reservation: Reservation<'a>,
}

/// Removes the file and gives its room back when dropped, unless its name has been taken out.
struct Reservation<'a> {
    tier: &'a Tier,
    name: Option<String>,
}

impl Draft<'_> {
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
        let (tier, old, new) = (self.reservation.tier, charge(self.key.bytes), charge(bytes));
        if !self.key.is_estimate {
            return Ok(());
        } else if new > old {
            let fits = tier.limit().is_some_and(|limit| new <= limit);
            fits.then(|| tier.reserve(new - old)).flatten().ok_or(io::ErrorKind::OutOfMemory)?;
        }
        let resized = self.file.file().set_len(bytes);
        tier.give_back(new.max(old) - if resized.is_ok() { new } else { old });
        resized.map(|()| self.key.bytes = bytes)
    }

    /// Maps the finished file and gives it its public name. If another filler was first, the file
    /// keeps its private name, and is evicted like any other once we let go of it.
    pub fn publish(mut self) -> io::Result<Bytes> {
        self.resize(self.written)?;
        let bytes = Bytes::map_locked(self.file, self.key.bytes as usize)?;
        let (private, public) = (self.reservation.name.take().unwrap_or_default(), self.key.name());
        let region = &self.reservation.tier.region;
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
            let _ = self.tier.region.with_directory(|job| self.tier.unlink(job, name));
        }
    }
}

fn charge(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(rustix::param::page_size() as u64).unwrap_or(u64::MAX)
}

fn size_in(name: &str) -> Option<u64> {
    name.split('-').nth(1)?.parse().ok()
}
