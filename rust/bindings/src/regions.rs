//! Listing, cleaning and leaving jobs, trimming caches, and shared memory outside a job.

use std::ffi::OsString;
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use shmstream_core::storage::cache::cleaner::{self as caches, Trim};
use shmstream_core::storage::pool::JobSettings;
use shmstream_core::storage::region::{self, Region, cleaner};
use shmstream_core::sys;

#[derive(IntoPyObject)]
struct RegionReport {
    job: String,
    path: OsString,
    live: bool,
    removed: bool,
    bytes: u64,
    decodes: u64,
}

#[derive(IntoPyObject)]
pub struct Failure {
    path: OsString,
    error: String,
}

#[derive(IntoPyObject)]
pub struct JobsReport {
    regions: Vec<RegionReport>,
    foreign: Vec<OsString>,
    failures: Vec<Failure>,
}

#[pyfunction]
pub fn scan_jobs(py: Python, remove_dead: bool) -> JobsReport {
    let report = py.detach(|| cleaner::scan_jobs(remove_dead));
    let regions = report.regions.into_iter().map(|region| RegionReport {
        job: region.job,
        path: region.path.into(),
        live: region.is_live,
        removed: region.is_removed,
        bytes: region.bytes,
        decodes: region.decodes,
    });
    let failures = report.failures.into_iter();
    JobsReport {
        regions: regions.collect(),
        foreign: report.foreign.into_iter().map(Into::into).collect(),
        failures: failures
            .map(|(path, e)| Failure { path: path.into(), error: e.to_string() })
            .collect(),
    }
}

#[derive(IntoPyObject)]
pub struct CacheReport {
    path: OsString,
    files: u64,
    bytes: u64,
    removed_files: u64,
    removed_bytes: u64,
}

/// `trim` is an age in seconds, a size, and whether it is a dry run.
#[pyfunction]
pub fn scan_caches(
    py: Python,
    local: Option<PathBuf>,
    trim: Option<(Option<u64>, Option<u64>, bool)>,
) -> (Vec<CacheReport>, Vec<Failure>) {
    let trim = trim.map(|(seconds, max_bytes, is_dry_run)| Trim {
        older_than: seconds.map(Duration::from_secs),
        max_bytes,
        is_dry_run,
    });
    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    for (path, report) in py.detach(|| caches::scan_caches(local.as_deref(), trim)) {
        let path = path.into();
        match report {
            Ok(caches::CacheReport { files, bytes, removed_files, removed_bytes }) => {
                reports.push(CacheReport { path, files, bytes, removed_files, removed_bytes });
            }
            Err(error) => failures.push(Failure { path, error: error.to_string() }),
        }
    }
    (reports, failures)
}

pub fn job_settings(
    label: OsString,
    token: OsString,
    shm_limit_bytes: Option<u64>,
    disk_limit_bytes: Option<u64>,
) -> JobSettings {
    let (label, token) = (label.to_string_lossy().into(), token.as_bytes().into());
    JobSettings { label, token, shm_limit_bytes, disk_limit_bytes }
}

#[pyfunction]
pub fn leave_jobs(py: Python) {
    py.detach(Region::leave_all);
}

/// The root in shared memory, and those on disk.
#[pyfunction]
pub fn roots() -> (OsString, Vec<OsString>) {
    (region::roots::memory().into(), region::roots::disks().into_iter().map(Into::into).collect())
}

#[pyfunction]
pub fn job_name(label: OsString, token: OsString) -> String {
    region::job_name(&label.to_string_lossy(), token.as_bytes())
}

/// `os.memfd_create`, which conda-forge's Python lacks. The caller closes the descriptor.
#[pyfunction]
pub fn memory_file(label: &str) -> io::Result<RawFd> {
    sys::memory_file(label).map(IntoRawFd::into_raw_fd)
}
