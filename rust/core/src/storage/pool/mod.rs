//! A job's decoded shards: in shared memory while the budget lasts, then on local disk.

#[cfg(test)]
mod tests;
mod tier;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use tier::Tier;
pub use tier::{Budget, Key};

use crate::error::{Error, Kind, Result};
use crate::io::Sink;
use crate::storage::region::{Region, cleaner, job_name, roots};
use crate::sys::lock::Access;
use crate::sys::locked;
use crate::sys::mapping::Bytes;

/// A stopped process keeps its claim, so a claim without progress for this long is passed over.
pub const STALL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobSettings {
    /// Shown by `shmstream status`.
    pub label: String,
    /// Processes with the same label and token share a pool.
    pub token: Vec<u8>,
    pub shm_limit_bytes: Option<u64>,
    pub disk_limit_bytes: Option<u64>,
}

/// What came of asking for a shard.
pub enum Outcome<T> {
    Got(T),
    /// Someone else is at it, or the effort was too small. Ask again soon.
    Later,
    NoRoom,
}

impl<T> Outcome<T> {
    pub fn and_then<U>(self, convert: impl FnOnce(T) -> Result<U>) -> Result<Outcome<U>> {
        match self {
            Self::Got(value) => convert(value).map(Outcome::Got),
            Self::Later => Ok(Outcome::Later),
            Self::NoRoom => Ok(Outcome::NoRoom),
        }
    }
}

#[derive(Default)]
pub struct Pool {
    tiers: Vec<Tier>,
    watched: Mutex<FxHashMap<u128, Watch>>,
}

/// What we last saw of another process's work on a shard.
struct Watch {
    progress: u64,
    since: Instant,
    /// How many stalled claims we have passed over. Waiters thus agree on one successor.
    stalls: u64,
}

impl Pool {
    /// Joins the job. A root that cannot be used is left out: that costs speed, not correctness.
    pub fn join(job: &JobSettings, may_spill: bool) -> Self {
        let name = job_name(&job.label, &job.token);
        let memory = Region::join(&roots::memory(), &name).ok();
        let mut disk = None;
        for root in roots::disks() {
            if may_spill && disk.is_none() {
                disk = Region::join(&root, &name).ok();
            } else {
                cleaner::sweep(&root);
            }
        }
        let disk = disk.filter(|disk| memory.as_ref().is_none_or(|m| !Arc::ptr_eq(m, disk)));
        let tier = |region: Option<_>, limit: Option<u64>, default| {
            Some(Tier::new(region?, limit.map_or(default, Budget::Bytes)))
        };
        let memory = tier(memory, job.shm_limit_bytes, Budget::ShareOfMemory);
        let disk = tier(disk, job.disk_limit_bytes, Budget::ShareOfDisk);
        Self { tiers: memory.into_iter().chain(disk).collect(), watched: Mutex::default() }
    }

    /// The job's directory in the place that shards go to first.
    pub fn first_region(&self) -> Option<Arc<Region>> {
        self.tiers.first().map(|tier| tier.region.clone())
    }

    /// The budget of the place that shards go to first.
    pub fn first_limit(&self) -> u64 {
        self.tiers.first().and_then(Tier::limit).unwrap_or(0)
    }

    /// Each of the job's directories, and its budget.
    pub fn places(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.tiers.iter().map(|tier| (tier.region.path(), tier.limit().unwrap_or(0)))
    }

    /// Maps and pins the shard, if it has been decoded.
    pub fn open(&self, key: Key) -> Option<Bytes> {
        let bytes = self.tiers.iter().find_map(|tier| tier.open(key))?;
        locked(&self.watched).remove(&key.hash);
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
        let stalls = locked(&self.watched).get(&key.hash).map_or(0, |watch| watch.stalls);
        let claim_number = number.wrapping_add(stalls << 32);
        let mut regions = self.tiers.iter().map(|tier| &tier.region);
        let Some((region, claim)) =
            regions.find_map(|r| Some((r, r.lock(claim_number, Access::Exclusive).ok()?)))
        else {
            return Ok(Outcome::NoRoom);
        };
        let progress = region.progress(number);
        let Some(_claim) = claim else {
            self.watch(key, progress.load(Relaxed));
            return Ok(Outcome::Later);
        };
        progress.fetch_add(1, Relaxed);
        locked(&self.watched).remove(&key.hash);
        // Its last holder may have finished since we looked.
        if let Some(bytes) = self.open(key) {
            return Ok(Outcome::Got(bytes));
        }
        for tier in &self.tiers {
            let Some(mut draft) = tier.draft(key) else { continue };
            let mut fault = None;
            let decoded = decode(&mut |piece| {
                progress.fetch_add(1, Relaxed);
                let written = draft.write(piece).inspect_err(|cause| fault = Some(cause.kind()));
                written.map_err(|cause| Error::new(Kind::Io, cause))
            });
            if let Some(fault) = fault {
                drop(draft);
                if fault != std::io::ErrorKind::OutOfMemory {
                    tier.note_full();
                }
            } else if let Ok(bytes) = decoded.map(|()| draft.publish())? {
                return Ok(Outcome::Got(bytes));
            }
        }
        Ok(Outcome::NoRoom)
    }

    fn watch(&self, key: Key, progress: u64) {
        let now = Instant::now();
        let mut watched = locked(&self.watched);
        let watch = watched.entry(key.hash).or_insert(Watch { progress, since: now, stalls: 0 });
        if watch.progress != progress {
            (watch.progress, watch.since) = (progress, now);
        } else if now - watch.since > STALL {
            (watch.stalls, watch.since) = (watch.stalls + 1, now);
        }
    }
}
