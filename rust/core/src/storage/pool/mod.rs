//! A job's decoded shards: in shared memory while the budget lasts, then on local disk.
//!
//! The process that decodes a shard holds a job-wide lock, its *claim*, so that the others wait for
//! its result and do not decode the shard too.

mod directory;
#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use directory::Key;
use directory::PoolDirectory;

use super::Outcome;
use super::budget::Budget;
use super::region::{Region, cleaner, job_name, roots};
use super::stall::{STALL_TIMEOUT, StallWatch};
use crate::error::{Error, Kind, Result, size};
use crate::io::Sink;
use crate::sys::lock::Access;
use crate::sys::mapping::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobSettings {
    /// Shown by `shmstream status`.
    pub label: String,
    /// Processes with the same label and token share a pool.
    pub token: Vec<u8>,
    pub shm_limit_bytes: Option<u64>,
    pub disk_limit_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Pool {
    /// In shared memory, and then on disk. Either may be missing.
    directories: Vec<PoolDirectory>,
    others_claims: StallWatch<u128>,
    has_used_disk: AtomicBool,
}

impl Pool {
    /// Joins the job. A root that cannot be used is left out: that costs speed, not correctness.
    pub fn join(job: &JobSettings, may_use_disk: bool) -> Self {
        let name = job_name(&job.label, &job.token);
        let memory = Region::join(&roots::memory(), &name);
        let mut disk = None;
        for root in roots::disks() {
            if may_use_disk && disk.is_none() {
                disk = Region::join(&root, &name).ok();
            } else {
                cleaner::remove_dead_jobs(&root);
            }
        }
        if let (Err(cause), Some(disk)) = (&memory, &disk) {
            log::warn!(
                "shared memory in {} cannot be used ({cause}), so shards are decoded to disk, in {}",
                roots::memory().display(),
                disk.path().display()
            );
        }
        let memory = memory.ok();
        let disk = disk.filter(|disk| memory.as_ref().is_none_or(|m| !Arc::ptr_eq(m, disk)));
        let directory = |region: Option<_>, limit: Option<u64>, default| {
            Some(PoolDirectory::new(region?, limit.map_or(default, Budget::Bytes)))
        };
        let memory = directory(memory, job.shm_limit_bytes, Budget::ShareOfMemory);
        let disk = directory(disk, job.disk_limit_bytes, Budget::ShareOfDisk);
        Self { directories: memory.into_iter().chain(disk).collect(), ..Self::default() }
    }

    /// The region that shards go to first.
    pub fn first_region(&self) -> Option<Arc<Region>> {
        self.directories.first().map(|directory| directory.region.clone())
    }

    /// The budget of the region that shards go to first.
    pub fn first_budget_bytes(&self) -> u64 {
        self.directories.first().and_then(PoolDirectory::budget_bytes).unwrap_or(0)
    }

    /// The path and the budget of each region, best first.
    pub fn budgets(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.directories.iter().map(|each| (each.region.path(), each.budget_bytes().unwrap_or(0)))
    }

    /// Maps and pins the shard, if it has been decoded.
    pub fn open(&self, key: Key) -> Option<Bytes> {
        let bytes = self.directories.iter().find_map(|directory| directory.open(key))?;
        self.others_claims.forget(&key.hash);
        Some(bytes)
    }

    /// Maps and pins the shard, after running `decode` if no one else has or is.
    pub fn open_or_fill(
        &self,
        key: Key,
        decode: impl Fn(Sink) -> Result<()>,
    ) -> Result<Outcome<Bytes>> {
        if let Some(bytes) = self.open(key) {
            return Ok(Outcome::Got(bytes));
        }
        let number = key.hash as u64;
        // A stalled process keeps its lock. All who waited move on to the same next one, so that
        // only one of them takes the work over.
        let claim_number = number.wrapping_add(self.others_claims.stalls(&key.hash) << 32);
        let mut regions = self.directories.iter().map(|directory| &directory.region);
        let Some((region, claim)) =
            regions.find_map(|r| Some((r, r.lock(claim_number, Access::Exclusive).ok()?)))
        else {
            return Ok(Outcome::NoRoom);
        };
        let progress = region.progress(number);
        let Some(_claim) = claim else {
            if self.others_claims.has_stalled(key.hash, progress.load(Relaxed), STALL_TIMEOUT) {
                log::warn!(
                    "a process of this job has made no progress in decoding a shard for {STALL_TIMEOUT:?}, \
                     so another takes the shard over"
                );
            }
            return Ok(Outcome::Later);
        };
        progress.fetch_add(1, Relaxed);
        self.others_claims.forget(&key.hash);
        // The claim's last holder may have finished since we looked.
        if let Some(bytes) = self.open(key) {
            return Ok(Outcome::Got(bytes));
        }
        for (at, directory) in self.directories.iter().enumerate() {
            let Some(mut partial) = directory.create(key) else { continue };
            let mut fault = None;
            let decoded = decode(&mut |piece| {
                progress.fetch_add(1, Relaxed);
                let written = partial.write(piece).inspect_err(|cause| fault = Some(cause.kind()));
                written.map_err(|cause| Error::new(Kind::Io, cause))
            });
            if let Some(fault) = fault {
                drop(partial);
                if fault != io::ErrorKind::OutOfMemory {
                    directory.note_full();
                }
            } else if let Ok(bytes) = decoded.map(|()| partial.publish())? {
                if at > 0 {
                    self.warn_once_of_disk(directory);
                }
                return Ok(Outcome::Got(bytes));
            }
        }
        Ok(Outcome::NoRoom)
    }

    fn warn_once_of_disk(&self, disk: &PoolDirectory) {
        // With `shm_limit=0` the user has asked for the disk.
        let is_chosen = self.directories[0].budget == Budget::Bytes(0);
        if !is_chosen && !self.has_used_disk.swap(true, Relaxed) {
            log::warn!(
                "shared memory is full at its budget of {}, so shards are also decoded to disk, in \
                 {}: raise shm_limit, or enlarge {}",
                size(self.first_budget_bytes()),
                disk.region.path().display(),
                roots::memory().display()
            );
        }
    }
}
