//! The directories and locks for a dataset that one of a job's processes builds for all of them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Interrupt, Kind, Result};
use crate::storage::pool::{JobSettings, Pool};
use crate::storage::region::Region;
use crate::sys::lock::{Access, LockFile};

const POLL: Duration = Duration::from_millis(10);

/// The data is removed when the last process drops this.
pub struct SharedBuild {
    pool: Pool,
    pub region: Arc<Region>,
    /// Names the dataset. The builder holds the lock of this number.
    key: u64,
    /// Every process that uses the data holds the lock `!key`, shared.
    usage_lock: Option<LockFile>,
}

impl SharedBuild {
    pub fn join(job: &JobSettings, key: u64, interrupt: Interrupt) -> Result<Self> {
        let pool = Pool::join(job, true);
        let region = pool.first_region().ok_or_else(|| {
            Error::new(Kind::Io, "neither shared memory nor a local disk can be written to")
                .advising("Set SHMSTREAM_CACHE_DIR, or pass persist=")
        })?;
        let mut build = Self { pool, region, key, usage_lock: None };
        build.usage_lock = Some(build.wait_for(!key, Access::Shared, interrupt)?);
        Ok(build)
    }

    /// Waits until no live process is building, however long that takes, and keeps others out.
    pub fn lock_for_building(&self, interrupt: Interrupt) -> Result<LockFile> {
        self.wait_for(self.key, Access::Exclusive, interrupt)
    }

    /// The directories for the data, best first, each with its budget. They need not exist.
    pub fn directories(&self) -> Vec<(PathBuf, u64)> {
        let name = format!("built.{:016x}", self.key);
        self.pool.budgets().map(|(job, budget)| (job.join(&name), budget)).collect()
    }

    fn wait_for(&self, number: u64, access: Access, interrupt: Interrupt) -> Result<LockFile> {
        loop {
            let locked = self.region.lock(number, access);
            match locked.map_err(|cause| Error::io("lock", self.region.path(), cause))? {
                Some(lock) => return Ok(lock),
                None => Error::check(interrupt)?,
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for SharedBuild {
    fn drop(&mut self) {
        self.usage_lock = None;
        if let Ok(Some(_alone)) = self.region.lock(!self.key, Access::Exclusive) {
            for (directory, _) in self.directories() {
                let _ = std::fs::remove_dir_all(directory);
            }
        }
    }
}
