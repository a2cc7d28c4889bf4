//! Listing, cleaning and leaving jobs.

use std::ffi::OsString;

use pyo3::prelude::*;
use shmstream_core::region::{Region, cleaner};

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
