//! A job's place for a dataset that one of its processes builds for all.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Interrupt, Kind, Result};
use crate::storage::pool::{JobSettings, Pool};
use crate::storage::region::Region;
use crate::sys::lock::{Access, LockFile};

const POLL: Duration = Duration::from_millis(10);

/// The data lasts until the last process lets go of this.
pub struct Workshop {
    pool: Pool,
    pub region: Arc<Region>,
    key: u64,
    using: Option<LockFile>,
}

impl Workshop {
    pub fn enter(job: &JobSettings, key: u64, interrupt: Interrupt) -> Result<Self> {
        let pool = Pool::join(job, true);
        let region = pool.first_region().ok_or_else(|| {
            Error::new(Kind::Io, "neither shared memory nor a local disk can be written to")
                .advising("Set SHMSTREAM_CACHE_DIR, or pass persist=")
        })?;
        let mut workshop = Self { pool, region, key, using: None };
        workshop.using = Some(workshop.wait_for(!key, Access::Shared, interrupt)?);
        Ok(workshop)
    }

    /// Waits until no live process is building, however long that takes, and keeps others out.
    pub fn claim(&self, interrupt: Interrupt) -> Result<LockFile> {
        self.wait_for(self.key, Access::Exclusive, interrupt)
    }

    /// The directories for the data, best first, each with its budget. They need not exist.
    pub fn places(&self) -> Vec<(PathBuf, u64)> {
        let name = format!("built.{:016x}", self.key);
        self.pool.places().map(|(job, limit)| (job.join(&name), limit)).collect()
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

impl Drop for Workshop {
    fn drop(&mut self) {
        self.using = None;
        if let Ok(Some(_alone)) = self.region.lock(!self.key, Access::Exclusive) {
            for (directory, _) in self.places() {
                let _ = std::fs::remove_dir_all(directory);
            }
        }
    }
}
