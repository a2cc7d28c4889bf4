//! The native half of `from_generator`.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shmstream_core::storage::shared_build;
use shmstream_core::sys::fork::Owned;
use shmstream_core::sys::mapping::release_freed_memory;

use crate::errors::{UsageError, interruptibly};
use crate::regions::job_settings;

#[pyclass(frozen, module = "shmstream._native")]
pub struct SharedBuild {
    inner: Owned<shared_build::SharedBuild>,
    key: u64,
}

#[pymethods]
impl SharedBuild {
    #[new]
    fn new(
        py: Python,
        label: OsString,
        token: OsString,
        limits: (Option<u64>, Option<u64>),
        key: u64,
    ) -> PyResult<Self> {
        let job = job_settings(label, token, limits.0, limits.1);
        let inner =
            interruptibly(py, |interrupt| shared_build::SharedBuild::join(&job, key, interrupt))?;
        Ok(Self { inner: Owned::new(inner), key })
    }

    fn directories(&self) -> PyResult<Vec<(PathBuf, u64)>> {
        Ok(self.inner()?.directories())
    }

    /// Calls `work` while no other process of the job does.
    fn run_exclusively(&self, work: &Bound<PyAny>) -> PyResult<()> {
        let inner = self.inner()?;
        let _claim = interruptibly(work.py(), |interrupt| inner.lock_for_building(interrupt))?;
        // A writer's buffers would otherwise stay with the process that built.
        work.call0().map(|_| release_freed_memory())
    }

    fn post_failure(&self, text: &str) -> PyResult<bool> {
        Ok(self.inner()?.region.post_note(self.key, text).is_ok())
    }

    fn failure(&self) -> PyResult<Option<String>> {
        Ok(self.inner()?.region.read_note(self.key).ok())
    }
}

impl SharedBuild {
    fn inner(&self) -> PyResult<&shared_build::SharedBuild> {
        self.inner.get().ok_or_else(|| UsageError::new_err("a build cannot go on after a fork"))
    }
}
