//! Listing, cleaning and leaving jobs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use pyo3::prelude::*;
use shmstream_core::region::{self, Region, cleaner};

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
struct Failure {
    path: OsString,
    error: String,
}

#[derive(IntoPyObject)]
pub struct Survey {
    regions: Vec<RegionReport>,
    foreign: Vec<OsString>,
    failures: Vec<Failure>,
}

#[pyfunction]
pub fn survey(py: Python, remove_dead: bool) -> Survey {
    let survey = py.detach(|| cleaner::survey(remove_dead));
    let regions = survey.regions.into_iter().map(|region| RegionReport {
        job: region.job,
        path: region.path.into(),
        live: region.is_live,
        removed: region.is_removed,
        bytes: region.bytes,
        decodes: region.decodes,
    });
    let failures = survey.failures.into_iter();
    Survey {
        regions: regions.collect(),
        foreign: survey.foreign.into_iter().map(Into::into).collect(),
        failures: failures
            .map(|(path, e)| Failure { path: path.into(), error: e.to_string() })
            .collect(),
    }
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
